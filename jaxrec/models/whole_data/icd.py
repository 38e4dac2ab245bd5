"""Bayer, He, Kanagal and Rendle, *A Generic Coordinate Descent Framework for Learning from Implicit Feedback*,
WWW 2017, with the weights of eALS instead of the paper's uniform weights, and without a global bias.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jaxrec.data.batching.length_buckets import Chunking, bucket_by_length
from jaxrec.data.context_rows import group_disjoint_columns
from jaxrec.data.interactions import Interactions
from jaxrec.data.pairs import get_ragged_rows
from jaxrec.models.base import Schedule
from jaxrec.models.whole_data.feature_base import ITEMS, ROWS, FeatureFactorModel, SweepInputs, SweepState
from jaxrec.ops.whole_data import loss_and_gradient
from jaxrec.ops.whole_data.feature_descent import FeatureGroups, minimize_feature_coordinates
from jaxrec.ops.whole_data.scorers import create_sparse_product


@dataclass(frozen=True, kw_only=True)
class ICD(FeatureFactorModel):
    """The models of fBGD, solved by exact coordinate descent, which needs no learning rate."""

    name = "icd"
    schedule = Schedule(epochs=30, max_epochs=200, validate_every=2, patience=5)

    def is_applicable(self, train: Interactions) -> bool:
        """Returns whether there is side information, without which iCD equals eALS."""
        return bool(train.side_information)

    def prepare_features(self, matrix: sparse.csr_array | None, row_count: int, chunking: Chunking) -> Any:
        """Returns the bucketed matrix, and the groups of features that can be updated in parallel."""
        if matrix is None:
            ids = np.arange(row_count, dtype=np.int32)[None]
            return None, FeatureGroups(ids, np.ones(ids.shape, np.float32))
        buckets = bucket_by_length(get_ragged_rows(matrix), [matrix.data], chunking)
        return buckets, FeatureGroups(*group_disjoint_columns(matrix))

    def sweep(
        self, state: SweepState, inputs: SweepInputs, axis_name: str | None
    ) -> tuple[SweepState, Array]:
        tables, scorers = [state[0].rows, state[0].items], self.scorers
        vectors = [
            scorers[side].compute_vectors(tables[side], create_sparse_product(matrix, axis_name))
            for side, (_, (matrix, _)) in enumerate(inputs)
        ]
        loss = loss_and_gradient(vectors[ROWS], vectors[ITEMS], inputs[ROWS][0], axis_name)[0]
        loss += self.l2 * sum(jnp.square(table).sum() for table in tables)
        for side, (pairs, (_, groups)) in enumerate(inputs):
            other_vectors = vectors[1 - side]
            tables[side], vectors[side] = minimize_feature_coordinates(
                scorers[side], tables[side], vectors[side], other_vectors, pairs, groups, self.l2, axis_name
            )
        return (state[0]._replace(rows=tables[ROWS], items=tables[ITEMS]), None), loss
