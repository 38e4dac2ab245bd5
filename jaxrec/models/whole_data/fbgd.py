"""Yuan, Xin, He, Guo, Zhang, Chua and Jose, *fBGD: Learning Embeddings From Positive Unlabeled Data with BGD*,
UAI 2018.

All features of a side are updated together, whereas the authors' code updates one feature at a time.
"""

from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
import optax
from jax import Array
from scipy import sparse

from jaxrec.data.batching.length_buckets import Chunking, bucket_by_length
from jaxrec.data.pairs import get_ragged_rows
from jaxrec.models.base import Schedule
from jaxrec.models.factorization.options import scale_option
from jaxrec.models.options import option
from jaxrec.models.whole_data.feature_base import (
    ITEMS,
    ROWS,
    FeatureFactorModel,
    FeatureTables,
    SweepInputs,
    SweepState,
)
from jaxrec.ops.whole_data import loss_and_gradient
from jaxrec.ops.whole_data.scorers import Design, create_sparse_product


@dataclass(frozen=True, kw_only=True)
class FBGD(FeatureFactorModel):
    """Embeddings of ids, features and context, fitted to all pairs by batch gradient descent without sampling."""

    name = "fbgd"
    schedule = Schedule(epochs=100, max_epochs=500, validate_every=10, patience=5)
    divergence_hint = "Lower `learning_rate`, or use `optimizer='adagrad'`."
    dense_popularity_exponent = 0.5

    optimizer: Literal["adagrad", "descent"] = option(
        "adagrad", "adagrad, or descent: plain gradient descent, which is unstable with shared features."
    )
    learning_rate: float = scale_option(0.05, "Learning rate of the optimiser.")

    def prepare_features(self, matrix: sparse.csr_array | None, row_count: int, chunking: Chunking) -> Design:
        if matrix is None:
            return Design(None, None)
        layouts = matrix, matrix.T.tocsr()
        return Design(*(bucket_by_length(get_ragged_rows(x), [x.data], chunking) for x in layouts))

    def init_solver_state(self, tables: FeatureTables) -> tuple[optax.OptState, optax.OptState]:
        optimizer = self._build_optimizer()
        return optimizer.init((tables.rows, tables.offset)), optimizer.init(tables.items)

    def sweep(
        self, state: SweepState, inputs: SweepInputs, axis_name: str | None
    ) -> tuple[SweepState, Array]:
        tables, (row_state, item_state) = state
        pairs, designs = zip(*inputs, strict=True)

        def compute_vectors(side: int, table: Array, offset: Array | float = 0) -> Array:
            multiply_features = create_sparse_product(designs[side].by_row, axis_name)
            return self.scorers[side].compute_vectors(table, multiply_features, offset)

        def compute_gradients(side: int, table: Array, vectors: Array, other_vectors: Array) -> Any:
            """Returns the loss, and its gradients with respect to `table` and, for the rows, the offset."""
            loss, cotangent = loss_and_gradient(vectors, other_vectors, pairs[side], axis_name)
            transposed_product = create_sparse_product(designs[side].by_feature, axis_name)
            table_gradient = self.scorers[side].pull_back(table, vectors, cotangent, transposed_product)
            offset_gradient = cotangent[:, -2:-1].sum() if self.has_biases else jnp.zeros(())
            return loss, (table_gradient + 2 * self.l2 * table, offset_gradient)

        item_vectors = compute_vectors(ITEMS, tables.items)
        row_vectors = compute_vectors(ROWS, tables.rows, tables.offset)
        loss, row_gradients = compute_gradients(ROWS, tables.rows, row_vectors, item_vectors)
        (row_table, offset), row_state = self._update((tables.rows, tables.offset), row_gradients, row_state)
        row_vectors = compute_vectors(ROWS, row_table, offset)
        _, (item_gradient, _) = compute_gradients(ITEMS, tables.items, item_vectors, row_vectors)
        item_table, item_state = self._update(tables.items, item_gradient, item_state)
        penalty = self.l2 * (jnp.square(tables.rows).sum() + jnp.square(tables.items).sum())
        return (FeatureTables(row_table, item_table, offset), (row_state, item_state)), loss + penalty

    def _update(self, params: Any, gradient: Any, state: optax.OptState) -> tuple[Any, optax.OptState]:
        updates, state = self._build_optimizer().update(gradient, state)
        return optax.apply_updates(params, updates), state

    def _build_optimizer(self) -> optax.GradientTransformation:
        if self.optimizer == "descent":
            return optax.sgd(self.learning_rate)
        return optax.adagrad(self.learning_rate, initial_accumulator_value=0, eps=1e-14)
