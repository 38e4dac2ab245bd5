"""The log-partition through cuDNN's fused attention, for NVIDIA GPUs from Ampere on.

With the hidden rows as queries and the table as keys and values, attention's output is the gradient for the
rows, and its value gradient under the cotangent `hidden` is the gradient for the table.
"""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrec.ops.embedding import pad_to_multiple
from jaxrec.ops.softmax.inputs import LogPartitionInputs, LogPartitionTerms

WIDTH_MULTIPLE = 8
BIAS_COLUMNS = 2


def compute_with_attention(
    inputs: LogPartitionInputs, implementation: Literal["cudnn", "xla"] = "cudnn"
) -> LogPartitionTerms:
    """Computes the terms, with `lse` rounded to bfloat16. `implementation="xla"` runs on any device, slowly."""
    (row_count, width), item_count = inputs.hidden.shape, len(inputs.table)
    queries, keys = inputs.hidden, inputs.table
    if inputs.bias is not None:
        # The bias takes two extra columns, because one bfloat16 column would keep only 8 bits of it.
        coarse = lax.reduce_precision(inputs.bias, exponent_bits=8, mantissa_bits=7)
        queries = jnp.pad(queries, ((0, 0), (0, BIAS_COLUMNS)), constant_values=1)
        keys = jnp.column_stack([keys, coarse, inputs.bias - coarse])

    def to_attention_head(x: Array) -> Array:
        """Pads `x` to an even length, which cuDNN requires, and adds the batch and head axes."""
        x = pad_to_multiple(x.astype(jnp.bfloat16), 2)
        return pad_to_multiple(x, WIDTH_MULTIPLE, axis=1)[None, :, None]

    def attend(values: Array) -> tuple[Array, Array]:
        return jax.nn.dot_product_attention(
            to_attention_head(queries),
            to_attention_head(keys),
            values,
            scale=1.0,
            key_value_seq_lengths=jnp.array([item_count], jnp.int32) if item_count % 2 else None,
            implementation=implementation,
            return_residual=True,
        )

    mean_rows, pull_back, lse = jax.vjp(attend, to_attention_head(keys), has_aux=True)
    lse = lse.ravel()[:row_count].astype(jnp.float32)
    global_lse = inputs.merge_shards(lse)
    weights = inputs.compute_shard_weights(inputs.weights, lse, global_lse)[:, None]
    table_gradient = pull_back(to_attention_head(weights * queries))[0][0, :item_count, 0].astype(jnp.float32)
    bias = None if inputs.bias is None else table_gradient[:, width]
    return LogPartitionTerms(
        global_lse, weights * mean_rows[0, :row_count, 0, :width], table_gradient[:, :width], bias
    )
