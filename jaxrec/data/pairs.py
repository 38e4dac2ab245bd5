"""Sparse user-item matrices, and weights over all pairs stored at the size of the observed ones."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from jaxrec.data.array_utils import compute_offsets, count_values, remap_values
from jaxrec.data.ragged import Ragged

SPARSE_DENSITY = 1e-3  # Below this density, models use other defaults.
PREFIX_STRIDE = 64  # Histories that end within this many events share the counts of one prefix, recursively.


@dataclass(frozen=True, eq=False)
class WeightedPairs:
    """A weight and a target for every pair of M rows and N columns, of which P are observed.

    An unobserved pair's weight is the product of its row weight and its column weight.

    Attributes:
        observed: The distinct observed columns of each row. Rows must be contiguous in `observed.values`.
        weights: [P] weights of the observed pairs.
        targets: [P] targets of the observed pairs.
        row_weights: [M] row factors of the unobserved pairs' weights.
        column_weights: [N] column factors of the unobserved pairs' weights.
        negative_target: The target of every unobserved pair.
    """

    observed: Ragged
    weights: np.ndarray
    targets: np.ndarray
    row_weights: np.ndarray
    column_weights: np.ndarray
    negative_target: float = 0.0

    @classmethod
    def from_uniform_weights(
        cls, targets: sparse.csr_array, negative_weight: float, negative_target: float = 0.0
    ) -> Self:
        """Gives each entry of the [M, N] `targets` the weight 1, and all other pairs `negative_weight`."""
        weights, rows, columns = (np.ones(size, np.float32) for size in (targets.nnz, *targets.shape))
        observed = get_ragged_rows(targets)
        return cls(observed, weights, targets.data, rows, negative_weight * columns, negative_target)

    def transposed(self) -> Self:
        """Returns the same pairs with rows and columns exchanged."""
        entry_indices = np.arange(len(self.weights), dtype=np.int32)
        entries = entry_indices, self.observed.values, compute_offsets(self.observed.lengths).astype(np.int32)
        by_column = sparse.csr_array(entries, (len(self.row_weights), len(self.column_weights))).T.tocsr()
        weights = remap_values(by_column.data, self.weights)
        targets = weights if self.targets is self.weights else remap_values(by_column.data, self.targets)
        observed = get_ragged_rows(by_column)
        return type(self)(
            observed, weights, targets, self.column_weights, self.row_weights, self.negative_target
        )

    def compute_corrections(self) -> tuple[np.ndarray, np.ndarray, float]:
        """Returns what the loss adds to that of treating every pair as unobserved.

        An observed pair with the prediction y adds `a * y**2 - 2 * b * y`.

        Returns:
            The [P] coefficients `a` and `b`, and the constant term of the entire loss.
        """
        unobserved_weights = self.row_weights.repeat(self.observed.lengths)
        unobserved_weights *= remap_values(self.observed.values, self.column_weights)
        weighted_targets = self.weights * self.targets
        constant = np.sum(weighted_targets * self.targets, dtype=float)
        if self.negative_target:
            total_weight = np.sum(self.row_weights, dtype=float) * np.sum(self.column_weights, dtype=float)
            constant += self.negative_target**2 * (total_weight - np.sum(unobserved_weights, dtype=float))
            weighted_targets -= self.negative_target * unobserved_weights
        extra_weights = np.subtract(self.weights, unobserved_weights, out=unobserved_weights)
        return extra_weights, weighted_targets, constant

    def compute_row_totals(self) -> np.ndarray:
        """Returns the [M] total weight of each row's pairs."""
        row_ids, extra_weights = self.observed.compute_row_ids(), self.compute_corrections()[0]
        unobserved_totals = self.row_weights * self.column_weights.sum()
        return np.bincount(row_ids, extra_weights, len(self.observed)) + unobserved_totals


def get_ragged_rows(matrix: sparse.csr_array) -> Ragged:
    """Returns the column indices of each row of `matrix`, without a copy."""
    return Ragged(matrix.indices, matrix.indptr[:-1], matrix.indptr[1:])


def with_values(matrix: sparse.csr_array, values: np.ndarray | float) -> sparse.csr_array:
    """Returns the sparsity pattern of `matrix` with other `values`. Unlike arithmetic, this keeps zeros."""
    data = np.full(matrix.nnz, values, np.float32)
    return sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)


def count_pairs(
    rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int], weights: np.ndarray | None = None
) -> sparse.csr_array:
    """Returns a matrix of the number of occurrences of each (row, column) pair, or the sum of their `weights`."""
    weights = np.ones(len(rows), np.float32) if weights is None else weights
    return sparse.csr_array((weights, (rows, columns)), shape)


def item_counts(histories: Ragged, item_count: int) -> sparse.csr_array:
    """Counts the occurrences of each item in each history.

    Adjacent prefixes of one history share partial counts, so the cost is not quadratic in its length.

    Args:
        histories: Q rows of item indices.
        item_count: The number of items, I.

    Returns:
        A float32 [Q, I] CSR matrix.
    """

    def count_each_row(rows: Ragged) -> sparse.csr_array:
        chunks = [count_row_values(rows[chunk], item_count) for chunk in rows.iter_chunks()]
        return chunks[0] if len(chunks) == 1 else sparse.vstack(chunks, format="csr")

    def count_with_shared_prefixes(rows: Ragged, stride: int) -> sparse.csr_array:
        is_prefix = np.ones(len(rows), bool)
        if len(rows) > 1:
            starts_history = (np.diff(rows.starts) != 0) | (np.diff(rows.stops) < 0)
            is_prefix[1:] = starts_history | (np.diff(rows.stops // stride) > 0)
        if is_prefix.all():
            return count_each_row(rows)
        prefixes, prefix_ids = rows[is_prefix], np.cumsum(is_prefix) - 1
        suffixes = Ragged(rows.values, prefixes.stops[prefix_ids], rows.stops)
        prefix_counts = count_with_shared_prefixes(prefixes, PREFIX_STRIDE * stride)
        return prefix_counts[prefix_ids] + count_each_row(suffixes)

    return count_with_shared_prefixes(histories, PREFIX_STRIDE)


def count_row_values(rows: Ragged, column_count: int, weights: np.ndarray | None = None) -> sparse.csr_array:
    """Applies `count_pairs` to values that are already grouped by row. `weights` may be modified in place."""
    offsets = compute_offsets(rows.lengths)
    weights = np.ones(offsets[-1], np.float32) if weights is None else weights
    index_dtype = sparse.get_index_dtype(maxval=offsets[-1])
    columns = rows.flatten().astype(index_dtype, copy=False)
    matrix = sparse.csr_array((weights, columns, offsets.astype(index_dtype)), (len(rows), column_count))
    matrix.sum_duplicates()
    return matrix


def compute_density(counts: sparse.csr_array) -> tuple[float, int]:
    """Returns the fraction of observed pairs, and the number of all pairs. Items without events are excluded."""
    pair_count = counts.shape[0] * int(np.count_nonzero(count_values(counts.indices, counts.shape[1])))
    return counts.nnz / pair_count, pair_count
