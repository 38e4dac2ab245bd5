"""A factorisation machine as a dot product, so that the whole-data loss applies to it (Yuan et al., UAI 2018).

Each side has a table with a row for each feature: k factors and then, but for "mf", a linear weight. With X the
features and s = X times the factors,

    row    = [s, bias, 1],    column = [s, 1, bias],    bias = X times the weights + pairs,

where `pairs`, for "fm" alone, is the sum of the pairwise interactions among one side's features.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrec.data.batching.length_buckets import Buckets
from jaxrec.ops.bucketed_matrix import multiply_table
from jaxrec.ops.feature_pooling import SparseProduct, compute_fm_terms

ScorerKind = Literal["mf", "svdfeature", "fm"]


class Design(NamedTuple):
    """A side's [M, A] features and their transpose, or None for the identity."""

    by_row: Buckets | None
    by_feature: Buckets | None


def create_sparse_product(matrix: Buckets | None, axis_name: str | None = None) -> SparseProduct:
    """Returns the function that multiplies `matrix` by a table. None is the identity matrix."""
    return lambda table, power: table if matrix is None else multiply_table(matrix, table, axis_name, power)


@dataclass(frozen=True)
class Scorer:
    """The row side or the column side of the model."""

    kind: ScorerKind
    is_rows: bool

    @property
    def bias_index(self) -> int:
        return -2 if self.is_rows else -1

    def compute_vectors(self, table: Any, multiply_features: SparseProduct, offset: Any = 0) -> Any:
        """Maps an [A, k + 1] `table` to [M, k + 2] vectors, in JAX or NumPy. `offset` is added to the bias."""
        sums = compute_fm_terms(table, multiply_features, has_pairs=self.kind == "fm")
        if self.kind == "mf":
            return sums
        factors, bias = sums[:, :-1], sums[:, -1:] + offset
        xp = sums.__array_namespace__()
        ends = [bias, xp.ones_like(bias)]
        return xp.concatenate([factors, *(ends if self.is_rows else ends[::-1])], axis=1)

    def pull_back(
        self, table: Array, vectors: Array, gradient: Array, multiply_transposed: SparseProduct
    ) -> Array:
        """Maps the `gradient` with respect to `vectors` to the gradient with respect to `table`."""
        if self.kind == "mf":
            return multiply_transposed(gradient, 1)
        factor_gradient, bias_gradient = gradient[:, :-2], gradient[:, self.bias_index, None]
        if self.kind == "svdfeature":
            return multiply_transposed(jnp.hstack([factor_gradient, bias_gradient]), 1)
        factor_gradient = factor_gradient + bias_gradient * vectors[:, :-2]
        result = multiply_transposed(jnp.hstack([factor_gradient, bias_gradient]), 1)
        return result - multiply_transposed(bias_gradient, 2) * table.at[:, -1].set(0)
