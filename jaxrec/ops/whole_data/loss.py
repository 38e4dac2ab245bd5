"""The whole-data loss and its gradient for the row table. For the column table, transpose the pairs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrec.data.batching.length_buckets import Bucket, Buckets, Chunking, bucket_by_length
from jaxrec.data.pairs import WeightedPairs
from jaxrec.distributed.sharded_table import slice_local_rows
from jaxrec.ops.bucketed_matrix import map_rows, map_rows_numpy, take
from jaxrec.ops.embedding import lookup, pad_to_multiple


class Side(NamedTuple):
    """`WeightedPairs` in length buckets, whose values are the excess weights and the weighted targets."""

    pairs: Buckets
    row_weights: Any
    column_weights: Any
    negative_target: Any
    constant: Any

    @classmethod
    def of(cls, pairs: WeightedPairs, chunking: Chunking = Chunking()) -> Self:
        """Buckets the rows of `pairs` by length, in chunks of the size that `chunking` sets."""
        excess_weights, weighted_targets, constant = pairs.compute_corrections()
        if (weighted_targets == 1).all():  # int8 saves a quarter of the memory.
            weighted_targets = weighted_targets.astype(np.int8)
        scalars = np.array([pairs.negative_target, constant], pairs.weights.dtype)
        buckets = bucket_by_length(pairs.observed, [excess_weights, weighted_targets], chunking)
        return cls(buckets, pairs.row_weights, pairs.column_weights, *scalars)


class RowSystems(NamedTuple):
    """The least-squares problems of a chunk of P rows with W observed columns each, in JAX or NumPy.

    Attributes:
        x: [P, K] row vectors.
        columns: [P, W, K] vectors of the observed columns.
        excess_weights: [P, W] weight of each observed pair, minus its weight if it were unobserved.
        weighted_targets: [P, W] the same difference for weight times target.
        weights: [P, 1] row weights of unobserved pairs.
        penalties: [P, 1] L2 coefficients.
        gram: [K, K] weighted Gram matrix of all columns, or [K] if it is diagonal.
        negative_target_term: [K] weighted sum of all columns, times the target of unobserved pairs.
    """

    x: Any
    columns: Any
    excess_weights: Any
    weighted_targets: Any
    weights: Any
    penalties: Any
    gram: Any
    negative_target_term: Any

    def compute_scores(self, vectors: Any) -> Any:
        """Returns the [P, W] products of [P, K] `vectors` with their observed columns."""
        return _contract(self.columns, vectors, axis=2)

    def combine_columns(self, coefficients: Any) -> Any:
        """Returns the [P, K] sums of the observed columns, weighted by [P, W] `coefficients`."""
        return _contract(self.columns, coefficients, axis=1)

    def apply_unobserved_hessian(self, vectors: Any) -> Any:
        """Multiplies [P, K] `vectors` by half the Hessian that a row without observed pairs would have."""
        product = vectors @ self.gram if self.gram.ndim == 2 else vectors * self.gram
        return self.weights * product + self.penalties * vectors

    def compute_loss_and_half_gradient(self) -> tuple[Any, Any]:
        """Returns the [P] losses, up to a constant, and half of their [P, K] gradients."""
        scores = self.compute_scores(self.x)
        unobserved_term = self.apply_unobserved_hessian(self.x)
        target_term = self.weights * self.negative_target_term
        errors = self.excess_weights * scores - self.weighted_targets
        observed_loss = dot_rows(scores, errors - self.weighted_targets)
        loss = observed_loss + dot_rows(self.x, unobserved_term - 2 * target_term)
        return loss[:, 0], self.combine_columns(errors) + unobserved_term - target_term


def get_namespace(*trees: Any) -> Any:
    """Returns `jax.numpy` if any leaf of `trees` is a JAX array, and otherwise `numpy`."""
    return jnp if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(trees)) else np


def dot_rows(a: Any, b: Any) -> Any:
    """Returns the [P, 1] dot products of the rows of two [P, K] arrays, in JAX or NumPy."""
    return np.vecdot(a, b)[:, None] if isinstance(a, np.ndarray) else (a * b).sum(axis=1, keepdims=True)


def multiply_matrices(a: Any, b: Any) -> Any:
    """Returns `a @ b` in full precision, in JAX or NumPy."""
    with jax.default_matmul_precision("highest"):
        return a @ b


def _contract(blocks: Any, vectors: Any, axis: int) -> Any:
    """Contracts `axis` of each of the [P, W, K] `blocks` with the corresponding vector."""
    if isinstance(blocks, np.ndarray):
        return (vectors[:, None] @ blocks)[:, 0] if axis == 1 else (blocks @ vectors[..., None])[..., 0]
    subscripts = "pwk,pw->pk" if axis == 1 else "pwk,pk->pw"
    # On a CPU the product is twice as fast as the sum. For a GPU, XLA would transpose it, and read across rows.
    return lax.platform_dependent(
        cpu=lambda: jnp.einsum(subscripts, blocks, vectors),
        default=lambda: (blocks * jnp.expand_dims(vectors, 3 - axis)).sum(axis),
    )


def compute_gram(table: Array, weights: Array, axis_name: str | None = None) -> Array:
    """Returns the [K, K] Gram matrix of an [N, K] `table` with [N] `weights`, sharded over any `axis_name`."""
    if axis_name is not None:
        device_count = lax.axis_size(axis_name)
        table, weights = (
            slice_local_rows(pad_to_multiple(x, device_count), axis_name) for x in (table, weights)
        )
    total = multiply_matrices(table.T, weights[:, None] * table)
    return total if axis_name is None else lax.psum(total, axis_name)


def map_row_systems(
    function: Callable[[RowSystems], tuple[Array, Array]],
    rows: Array,
    columns: Array,
    side: Side,
    penalties: Array | float = 0.0,
    axis_name: str | None = None,
    known_gram: Array | None = None,
) -> tuple[Array, Array]:
    """Maps each chunk to [P] losses and [P, K] results, and returns the total loss and all results.

    Unless an argument is a JAX array, it runs in NumPy and compiles nothing.
    """
    xp = get_namespace(rows, columns, side, penalties)
    penalties = xp.full(len(rows), penalties, rows.dtype)
    get_rows, get_columns = (_take_numpy, _take_numpy) if xp is np else (lookup, take)

    def process_chunk(chunk: Bucket) -> tuple[Array, Array]:
        weights, l2 = (get_rows(x, chunk.rows)[:, None] for x in (side.row_weights, penalties))
        x, observed = get_rows(rows, chunk.rows), get_columns(columns, chunk.columns)
        excess, targets = chunk.values
        return function(RowSystems(x, observed, excess, targets, weights, l2, column_gram, target_term))

    with jax.default_matmul_precision("highest"):
        column_gram = (
            compute_gram(columns, side.column_weights, axis_name) if known_gram is None else known_gram
        )
        target_term = side.negative_target * (side.column_weights @ columns)
        map_chunks: Callable = map_rows_numpy if xp is np else partial(map_rows, axis_name=axis_name)
        losses, results = map_chunks(process_chunk, side.pairs)
    return losses.sum() + side.constant, results


def _take_numpy(table: Any, indices: Any) -> Any:
    return table.take(indices, axis=0, mode="clip")  # The results of padding rows are discarded.


def loss_and_gradient(
    rows: Array, columns: Array, side: Side, axis_name: str | None = None
) -> tuple[Array, Array]:
    """Computes the loss over all pairs, and its gradient with respect to `rows`.

    Args:
        rows: [M, K] row vectors.
        columns: [N, K] column vectors.
        side: The observed pairs, grouped by row.
        axis_name: The mapped axis over which the chunks of `side` are sharded.

    Returns:
        The scalar loss and the [M, K] gradient.
    """
    loss, half_gradient = map_row_systems(
        RowSystems.compute_loss_and_half_gradient, rows, columns, side, axis_name=axis_name
    )
    return loss, 2 * half_gradient
