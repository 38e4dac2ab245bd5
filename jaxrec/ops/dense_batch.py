"""Converts a batch of sparse rows to a dense matrix on the device, so that a layer is a matrix product."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jaxrec.data.array_utils import stable_argsort
from jaxrec.data.batching.batch import StratifiedBatches

SPARSE_COST_RATIO = 2  # Cost of gathering and updating a table row, relative to a dense pass.


class DenseBatch(NamedTuple):
    """B rows of a sparse matrix, densified over U columns.

    Attributes:
        columns: [U] column indices. In a compact batch they may repeat, and -1 is padding.
        values: [B, U], with 0 for missing entries.
        mask: [B, U], 1 for observed entries.
        lengths: [B] number of entries in each row.
        column_fractions: [U] fraction of each column's entries that the batch holds. It sums to 1 over an epoch.
    """

    columns: Array
    values: Array
    mask: Array
    lengths: Array
    column_fractions: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SparseRows:
    """A CSR matrix whose batches have at most `capacity` entries.

    If `is_compact`, a batch has one column for each entry, so its cost is independent of the column count.
    """

    offsets: Any
    columns: Any
    values: Any
    column_counts: Any
    capacity: int = field(metadata={"static": True})
    is_compact: bool = field(metadata={"static": True})

    @classmethod
    def from_csr(
        cls, matrix: sparse.csr_array, batch_size: int, is_masked: bool
    ) -> tuple[Self, StratifiedBatches]:
        """Returns the matrix and its batch source. Batches can be compact only if the loss `is_masked`."""
        lengths = np.diff(matrix.indptr)
        # Stratifying by length gives every batch about the same number of entries.
        batches = StratifiedBatches(stable_argsort(-lengths)[: np.count_nonzero(lengths)], batch_size)
        capacity = int(lengths[batches.order[:: batches.step_count]].sum())
        counts = np.maximum(np.bincount(matrix.indices, minlength=matrix.shape[1]), 1).astype(np.float32)
        arrays = matrix.indptr.astype(np.int32), matrix.indices.astype(np.int32), matrix.data, counts
        return cls(*arrays, capacity, is_masked and capacity < matrix.shape[1] / SPARSE_COST_RATIO), batches

    @property
    def width(self) -> int:
        return self.capacity if self.is_compact else len(self.column_counts)

    def densify(self, rows: Array) -> DenseBatch:
        """Densifies the [B] `rows`; -1 is padding."""
        starts, positions = self.offsets[rows], jnp.arange(self.capacity)
        lengths = jnp.where(rows < 0, 0, self.offsets[rows + 1] - starts)
        ends = lengths.cumsum()
        row_ids = jnp.zeros_like(positions).at[ends].add(1, mode="drop").cumsum()  # B past the last entry.
        entry_indices = positions + (starts + lengths - ends).at[row_ids].get(mode="clip")
        columns = jnp.where(row_ids < len(rows), self.columns[entry_indices], -1)
        cells = jnp.zeros((len(rows), self.width)).at[row_ids, positions if self.is_compact else columns]
        values, mask = (cells.set(x, mode="drop") for x in (self.values[entry_indices], 1))
        columns = columns if self.is_compact else jnp.arange(self.width)
        return DenseBatch(columns, values, mask, lengths, mask.sum(axis=0) / self.column_counts[columns])
