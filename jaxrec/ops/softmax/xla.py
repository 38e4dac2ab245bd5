"""The log-partition in XLA operations, over all rows at once or in chunks."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrec.ops.embedding import pad_to_multiple
from jaxrec.ops.softmax.inputs import MASKED, LogPartitionInputs, LogPartitionTerms

MIN_CHUNK_ROWS = 128  # With fewer, reading the table and adding up its gradient outweigh the products.


def compute_unchunked(inputs: LogPartitionInputs) -> LogPartitionTerms:
    """Materialises all [R, I] logits, which is fastest for small catalogues."""
    return _compute_terms(inputs, inputs.hidden, inputs.weights, jnp.arange(len(inputs.hidden)))


def compute_chunked(inputs: LogPartitionInputs) -> LogPartitionTerms:
    """Materialises `hardware.tile_size` logits at a time."""
    row_count = len(inputs.hidden)
    chunk_count = -(-row_count // max(MIN_CHUNK_ROWS, inputs.hardware.tile_size // len(inputs.table)))
    chunks = [
        pad_to_multiple(x, chunk_count).reshape(chunk_count, -1, *x.shape[1:])
        for x in (inputs.hidden, inputs.weights, jnp.arange(row_count))
    ]

    def accumulate(sums: tuple, chunk: list[Array]) -> tuple[tuple, tuple]:
        terms = _compute_terms(inputs, *chunk)
        return jax.tree.map(jnp.add, sums, (terms.table, terms.bias)), (terms.lse, terms.hidden)

    zeros = jax.tree.map(jnp.zeros_like, (inputs.table, inputs.bias))
    sums, (lse, hidden) = lax.scan(accumulate, zeros, chunks)
    return LogPartitionTerms(lse.ravel()[:row_count], hidden.reshape(-1, hidden.shape[-1])[:row_count], *sums)


def _compute_terms(
    inputs: LogPartitionInputs, hidden: Array, weights: Array, row_indices: Array
) -> LogPartitionTerms:
    """Computes the terms of the rows at `row_indices`, given their `hidden` vectors and `weights`."""
    dtype = inputs.hardware.dtype
    table = inputs.table.astype(dtype)
    logits = hidden.astype(dtype) @ table.T
    if inputs.excluded is not None:
        logits = _mask_excluded(inputs, logits, row_indices)
    logits = logits.astype(jnp.float32)
    if inputs.bias is not None:
        logits += inputs.bias

    max_logit = logits.max(axis=1)
    exponentials = jnp.exp(logits - max_logit[:, None])
    total = exponentials.sum(axis=1)
    lse = max_logit + jnp.log(total)
    if inputs.extra_logits is not None:
        inputs = replace(inputs, extra_logits=inputs.extra_logits[row_indices])
    global_lse = inputs.merge_shards(lse)
    # Normalising the narrow factors, not the [R, I] one, saves a pass over it.
    row_scales = (inputs.compute_shard_weights(weights, lse, global_lse) / total)[:, None]
    exponentials = exponentials.astype(dtype)

    def multiply(a: Array, b: Array) -> Array:
        return jnp.matmul(a, b.astype(dtype), preferred_element_type=jnp.float32)

    hidden_gradient = row_scales * multiply(exponentials, table)
    scaled, width = row_scales * hidden, hidden.shape[1]
    if inputs.bias is None:
        return LogPartitionTerms(global_lse, hidden_gradient, multiply(exponentials.T, scaled), None)
    # The bias acts as a table column whose input is 1. Tensor cores need a multiple of 8 columns.
    table_gradient = multiply(exponentials.T, pad_to_multiple(jnp.hstack([scaled, row_scales]), 8, axis=1))
    return LogPartitionTerms(global_lse, hidden_gradient, table_gradient[:, :width], table_gradient[:, width])


def _mask_excluded(inputs: LogPartitionInputs, logits: Array, row_indices: Array) -> Array:
    assert inputs.excluded is not None
    items, shard_size = jnp.asarray(inputs.excluded.items), logits.shape[1]
    length = items.shape[1]
    is_excluded = inputs.excluded.compute_mask().reshape(-1, length)[row_indices]
    shard_start = 0 if inputs.axis_name is None else lax.axis_index(inputs.axis_name) * shard_size
    column = jnp.where(is_excluded, items[row_indices // length] - shard_start, shard_size)
    entries = logits.at[jnp.arange(len(row_indices))[:, None], column]
    return entries.set(MASKED, mode="drop", wrap_negative_indices=False)
