"""Pooling of feature embeddings over sparse rows of features."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jaxrec.data.features import Features
from jaxrec.data.pairs import get_ragged_rows
from jaxrec.errors import InputError
from jaxrec.ops.embedding import lookup

MIN_DENSE_FRACTION = 1 / 32
MAX_PADDED_FEATURES = 256

SparseProduct = Callable[[Any, int], Any]
"""Maps `(table, power)` to `(matrix ** power) @ table` for a sparse matrix, with an elementwise power."""


def compute_fm_terms(table: Any, multiply_features: SparseProduct, has_pairs: bool) -> Any:
    """Computes one side's terms of a factorisation machine (Rendle, ICDM 2010), in JAX or NumPy.

    Args:
        table: [..., F, D] feature embeddings.
        multiply_features: Multiplies the feature matrix by a table.
        has_pairs: Whether the last column of `table` holds linear weights, to whose sum the pairwise
            interactions of the features are added.

    Returns:
        [..., D] pooled embeddings.
    """
    sums = multiply_features(table, 1)
    if not has_pairs:
        return sums
    factors, feature_factors = sums[..., :-1], table[..., :-1]
    self_interactions = multiply_features((feature_factors * feature_factors).sum(axis=-1, keepdims=True), 2)
    interactions = (factors * factors).sum(axis=-1, keepdims=True) - self_interactions
    return sums.__array_namespace__().concatenate([factors, sums[..., -1:] + interactions / 2], axis=-1)


def pool_rows(rows: Array, values: Array) -> Array:
    """Pools [..., F, D] `rows` with [..., F] `values`. On a CPU, einsum is ten times as fast as a sum."""
    return jnp.einsum("...fk,...f->...k", rows, values)


class PaddedFeatures(NamedTuple):
    """A sparse matrix as [R, F] feature `indices`, padded with -1, and `values`. None is the identity matrix."""

    indices: Any
    values: Any

    @classmethod
    def from_csr(cls, matrix: sparse.csr_array | None) -> Self:
        if matrix is None:
            return cls(None, None)
        matrix = matrix.sorted_indices()
        rows = get_ragged_rows(matrix)
        if (width := int(rows.lengths.max())) > MAX_PADDED_FEATURES:
            raise InputError(
                f"A user or an item has {width - 1:,} features; the limit is {MAX_PADDED_FEATURES - 1}. "
                "Keep only the most frequent features, or use a model without this limit."
            )
        values = replace(rows, values=matrix.data).to_padded(width, 0)
        return cls(rows.to_padded(width).astype(np.int32), values)

    @property
    def width(self) -> int:
        return 1 if self.indices is None else self.indices.shape[1]

    def get_rows(self, rows: Array) -> tuple[Array, Array]:
        """Returns the [..., F] feature indices and values of [...] `rows`; -1 is padding."""
        is_valid = rows[..., None] >= 0
        if self.indices is None:
            return rows[..., None], is_valid.astype(jnp.float32)
        return jnp.where(is_valid, self.indices[rows], -1), is_valid * self.values[rows]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class FeaturePooling:
    """An [I, F] feature matrix: the frequent `common` columns in `dense`, and the rest in row-sorted COO form."""

    common: Any
    dense: Any
    rows: Any
    columns: Any
    values: Any

    @classmethod
    def from_features(cls, features: Features, rows: np.ndarray | slice = slice(None)) -> Self:
        """Builds the matrix of `features[rows]`, scaled so that pooling about preserves an embedding's norm."""
        selected = features[rows]
        sqrt_lengths = np.sqrt(np.maximum(selected.rows.lengths, 1))[:, None]
        matrix = (selected.matrix / features.scales / sqrt_lengths).astype(np.float32)
        is_common = selected.counts > MIN_DENSE_FRACTION * len(selected)
        entries = matrix.tocsr().tocoo()
        is_rare = ~is_common[entries.col]
        dense = matrix.tocsc()[:, is_common].toarray()
        rare_entries = entries.row[is_rare], entries.col[is_rare], entries.data[is_rare]
        return cls(np.flatnonzero(is_common), dense, *rare_entries)

    def append_columns(self, columns: np.ndarray, start: int) -> Self:
        """Returns this matrix with the dense [I, K] `columns`, which read the table's rows from `start` on."""
        common = np.append(self.common, start + np.arange(columns.shape[1]))
        return replace(self, common=common, dense=np.hstack([self.dense, columns]))

    def __call__(self, table: Array) -> Array:
        """Pools an [F, D] `table` to [I, D]."""
        table = jnp.asarray(table)
        return self._add_rare_features(jnp.matmul(self.dense, table[self.common], precision="highest"), table)

    def pool_selected_rows(self, table: Array, indices: Array) -> Array:
        """Returns the [..., D] rows `indices` of the pooled `table`, with the smaller matrix product."""
        if indices.size >= len(self.dense):
            return lookup(self(table), indices)
        rare_sums = self._add_rare_features(jnp.zeros((len(self.dense), table.shape[1])), table)
        sums = jnp.matmul(lookup(self.dense, indices), table[self.common], precision="highest")
        return sums + lookup(rare_sums, indices) if len(self.rows) else sums

    def _add_rare_features(self, sums: Array, table: Array) -> Array:
        return sums.at[self.rows].add(self.values[:, None] * table[self.columns], indices_are_sorted=True)
