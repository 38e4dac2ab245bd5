"""Rendle, *Factorization Machines*, ICDM 2010; with the base class and the objective that DeepFM shares.

The loss is squared for ratings, and logistic for observed pairs and sampled negatives.
Shapes: N examples, B examples per batch, C scored items per example, F features per row or item.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from scipy import sparse

from jaxrec.data.batching.batch import StratifiedBatches
from jaxrec.data.features import Features
from jaxrec.data.interactions import Interactions
from jaxrec.data.pairs import get_ragged_rows
from jaxrec.data.queries import Queries, get_default_seen
from jaxrec.data.ratings import get_observed_ratings, mask_rated_events
from jaxrec.distributed.devices import Devices
from jaxrec.models.base import Schedule
from jaxrec.models.factorization import cold_start, design_matrix
from jaxrec.models.factorization.base import (
    FactorModel,
    FeatureOptions,
    has_known_inputs,
    pad_item_table,
    resolve_input_options,
)
from jaxrec.models.factorization.options import penalty_option, scale_option, training_size_option
from jaxrec.models.factorization.training_set import PairTrainingSet
from jaxrec.models.options import AUTO, When, round_to_power_of_two, same_option
from jaxrec.models.ratings.base import DotProductRatingModel, RatingModel, export_baseline, get_baseline
from jaxrec.models.ratings.baseline import Baseline
from jaxrec.objectives.base import Objective, StepInputs
from jaxrec.objectives.distributions import UserItems
from jaxrec.ops.embedding import Lookups
from jaxrec.ops.feature_pooling import PaddedFeatures, SparseProduct, compute_fm_terms, pool_rows
from jaxrec.ops.sparse_optimizers import RowAdagrad, RowOptimizer
from jaxrec.training.gradient import GradientLearner
from jaxrec.training.learner import Learner
from jaxrec.types import Params

DEFAULT_STEPS_PER_EPOCH = 128
FLOPS_PER_UPDATED_ELEMENT = 200
FOLD_IN_DAMPING = 20  # Added to a new user's rating count, because few ratings give noisy factors.
TABLE_NAMES = ("users", "items")  # By side.
INIT_STDDEV = 0.01


@dataclass(frozen=True, kw_only=True)
class FactorizationMachine(FeatureOptions, RatingModel):
    """A factorisation machine with a pointwise loss. A subclass implements `score` and `score_pairs`.

    Side 0 is a user in a context, and side 1 an item. The last column of a table holds the linear weights.
    """

    schedule = Schedule(epochs=30, max_epochs=200, validate_every=2, patience=5)
    uses_query_context = True
    shardable = ("items", "users")
    derived_params = RatingModel.derived_params | {"facts", "fields", "fold_in", "item_map", "content_map"}

    dim: int = same_option(FactorModel, "dim", 32)
    l2: float = penalty_option(AUTO, "L2 penalty on the embeddings that each example reads.")
    learning_rate: float = scale_option(AUTO, "Adagrad learning rate of the embeddings, per example.")
    batch_size: int = training_size_option(AUTO, "Number of observed examples per step.", most=1 << 20)
    negatives: int = training_size_option(
        4,
        "Number of unobserved items sampled per observed pair.",
        most=256,
        applies_when=When("feedback", "implicit"),
    )

    @property
    def parameter_tables(self) -> dict[str, tuple[str, ...]]:
        return {"users": design_matrix.get_row_blocks(self), "items": ("items",)}

    def compute_feedback_defaults(self, train: Interactions) -> dict[str, Any]:
        return resolve_input_options(self, train) | {
            "l2": 0.1 if self.predicts_ratings else 0.02,
            "learning_rate": 0.1,
            "batch_size": round_to_power_of_two(len(train) / DEFAULT_STEPS_PER_EPOCH, 64, 1 << 13),
        }

    def build_dense_optimizer(self) -> optax.GradientTransformation:
        """Returns the optimiser of all parameters other than the embedding tables."""
        return optax.adam(1e-3)

    def init_dense_params(self, key: Array, field_counts: tuple[int, ...]) -> Params:
        """Returns a subclass's additional parameters, given the number of fields of each side."""
        return {}

    def compute_side_vectors(
        self, params: Params, side: int, table: Any, fields: Any, pool: SparseProduct
    ) -> Any:
        """Pools the feature embeddings of one side, in JAX or NumPy.

        Args:
            params: The dense parameters.
            side: 0 for rows, 1 for items.
            table: [..., F, dim + 1] feature embeddings.
            fields: [..., F], the field of each feature.
            pool: Sums embeddings, weighted by a power of the feature values.

        Returns:
            [..., dim + 2] vectors. The dot product of a row's and an item's vector is the machine's score.
        """
        sums = compute_fm_terms(table, pool, has_pairs=True)
        xp, bias = sums.__array_namespace__(), sums[..., -1:]
        ones = xp.ones_like(bias)
        bias_columns = (bias + params["offset"], ones) if side == 0 else (ones, bias)
        return xp.concatenate([sums[..., :-1], *bias_columns], axis=-1)

    def compute_pair_scores(
        self, params: Params, queries: Any, items: Any, seeds: Array | None = None
    ) -> Any:
        """Maps [B, 1, K] `queries` and [B, C, K] `items` to [B, C] scores, in JAX or NumPy."""
        return queries.__array_namespace__().einsum("bk,bck->bc", queries[:, 0], items)

    def build_learner(self, train: Interactions, devices: Devices) -> Learner:
        baseline, fields = self.fit_baseline(train), design_matrix.compute_column_fields(self, train)
        events = train.with_columns(values=None) if self.predicts_ratings else train
        training_set = PairTrainingSet.from_interactions(self, events)
        examples = PointwiseExamples.from_training_set(train, training_set, fields, baseline)
        field_counts = tuple(int(side_fields.max()) + 1 for side_fields in fields)
        objective = PointwiseObjective(self, training_set.table_sizes, field_counts)
        batches = StratifiedBatches(np.arange(len(examples.rows)), self.batch_size)
        items_per_example = 1 if self.predicts_ratings else 1 + self.negatives
        lookups_per_example = examples.features[0].width + items_per_example * examples.features[1].width
        flops = FLOPS_PER_UPDATED_ELEMENT * self.batch_size * self.dim * lookups_per_example

        def export(trained: Params) -> Params:
            params = jax.device_get(trained) | export_baseline(baseline)
            pool = design_matrix.create_host_product(training_set.item_matrix)
            item_vectors = self.compute_side_vectors(params, 1, params["items"], fields[1], pool)
            params |= cold_start.build_item_params(
                item_vectors, training_set.item_matrix, training_set.content_prior
            )
            users = cold_start.subsample_evenly(np.arange(len(train.users)))
            queries = Queries(users, train.histories[users], train.columns)
            summaries = self._summarize_histories(params, queries)
            fold_in = cold_start.fit_user_regression(summaries, params["users"][users])
            return params | {"fold_in": fold_in, "facts": training_set.statistics, "fields": fields[0]}

        restore = objective.restore_params
        return GradientLearner(
            objective, batches, flops, devices=devices, constants=examples, export=export, restore=restore
        )

    def can_score(self, queries: Queries) -> np.ndarray:
        return has_known_inputs(queries)

    def encode(self, params: Params, queries: Queries, devices: Devices) -> np.ndarray:
        params = jax.device_get(params)
        summarize_histories = partial(self._summarize_histories, params)
        user_vectors = cold_start.predict_user_vectors(params, queries, summarize_histories)
        user_count = params["facts"]["sizes"][0]
        features = design_matrix.build_query_matrix(self, params, queries)[:, user_count:]
        feature_rows = np.arange(user_count, len(params["users"]))
        features, used_rows = design_matrix.drop_unused_columns(features, feature_rows)
        matrix = sparse.hstack([sparse.eye_array(len(queries), dtype=np.float32), features], format="csr")
        table = np.vstack([user_vectors, params["users"][used_rows]])
        fields = np.pad(params["fields"][used_rows], (len(queries), 0))
        return self.compute_side_vectors(params, 0, table, fields, design_matrix.create_host_product(matrix))

    def get_similarity_vectors(self, params: Params) -> Array:
        """Returns the [I, dim] item factors, without biases."""
        return params["items"][:, : self.dim]

    def with_new_items(self, params: Params, features: Features, item_count: int) -> Params:
        params = super().with_new_items(params, features, item_count)
        if not self.predicts_ratings:
            return params
        baseline = get_baseline(params)
        item_biases = np.pad(baseline.item_biases, (0, len(features)))
        return params | export_baseline(baseline._replace(item_biases=item_biases))

    def _summarize_histories(self, params: Params, queries: Queries) -> np.ndarray:
        """Returns the fold-in regression's inputs: mean item factors, weighted by any ratings, and the bias."""
        targets, items = self.build_query_targets(params, queries, len(params["items"])), params["items"]
        if not self.predicts_ratings:
            return design_matrix.mean_pool(targets, items)[:, : self.dim]
        baseline, counts = get_baseline(params), np.diff(targets.indptr).astype(np.float32)[:, None]
        residuals = baseline.compute_residuals(targets)
        mean_factors = (residuals @ items)[:, : self.dim] / (counts + FOLD_IN_DAMPING)
        return np.hstack([mean_factors, baseline.compute_user_biases(targets)[:, None], np.ones_like(counts)])


@dataclass(frozen=True, kw_only=True)
class FM(FactorizationMachine, DotProductRatingModel):
    """A factorisation machine over users, items, their features and context, with a pointwise loss."""

    name = "fm"
    supports_numpy = True


class PointwiseExamples(NamedTuple):
    """The training examples, which stay on the device.

    Attributes:
        rows: [N], each example's user, or user in a context.
        items: [N], each example's item.
        targets: [N], standardised ratings or ones.
        features: The features of the rows and of the items.
        fields: The field of each row feature and of each item feature.
        observed: The items that are not sampled as negatives; None for ratings.
        observed_row_ids: For each row, its row of `observed`; None for ratings.
    """

    rows: Any
    items: Any
    targets: Any
    features: tuple[PaddedFeatures, PaddedFeatures]
    fields: tuple[Any, Any]
    observed: UserItems | None = None
    observed_row_ids: Any = None

    @classmethod
    def from_training_set(
        cls, train: Interactions, training_set: PairTrainingSet, fields: Any, baseline: Baseline | None
    ) -> Self:
        """Returns an example for each rated event or, if `baseline` is None, for each observed pair."""
        features, context_rows = training_set.pad_features(), training_set.context_rows
        if baseline is not None:
            event_indices = np.flatnonzero(mask_rated_events(train))
            rows = context_rows.event_rows
            rows = train.histories.compute_row_ids() if rows is None else rows
            items = np.searchsorted(training_set.trained_items, train.events[event_indices]).astype(np.int32)
            targets = baseline.standardize(get_observed_ratings(train))
            return cls(rows[event_indices], items, targets, features, fields)
        pairs = get_ragged_rows(training_set.row_pairs)
        # With repeats, an item observed in one context is a negative in the others.
        if get_default_seen(train) == "keep":
            observed, row_ids = pairs, np.arange(len(pairs), dtype=np.int32)
        else:
            observed, row_ids = get_ragged_rows(training_set.user_pairs), context_rows.users
        observed_items = UserItems.from_histories(observed, len(training_set.trained_items))
        items, targets = pairs.values.astype(np.int32), training_set.row_pairs.data
        return cls(pairs.compute_row_ids(), items, targets, features, fields, observed_items, row_ids)


class PointwiseBatch(NamedTuple):
    """[B, C] targets and mask, the observed item first; and (indices, values) of shape [B, 1, F] and [B, C, F]."""

    targets: Array
    is_valid: Array
    features: tuple[tuple[Array, Array], ...]


@dataclass(frozen=True)
class PointwiseObjective(Objective):
    """Sums the examples' losses and penalties, so that `learning_rate` is per example at any batch size."""

    model: FactorizationMachine
    table_sizes: tuple[int, int]
    field_counts: tuple[int, ...]

    sparse_tables = TABLE_NAMES

    def init(self, key: Array) -> Params:
        *table_keys, dense_key = jax.random.split(key, 3)
        tables = {}
        for name, table_key, size in zip(TABLE_NAMES, table_keys, self.table_sizes, strict=True):
            factors = INIT_STDDEV * jax.random.normal(table_key, (size, self.model.dim))
            tables[name] = jnp.pad(factors, ((0, 0), (0, 1)))
        return tables | {"offset": jnp.zeros(())} | self.model.init_dense_params(dense_key, self.field_counts)

    def restore_params(self, params: Params) -> Params:
        """Converts inference parameters to those of `init`, for a warm start."""
        trained = {name: params[name] for name in jax.eval_shape(self.init, jax.random.key(0))}
        id_rows = params["items"][:, [*range(self.model.dim), self.model.dim + 1]]
        return trained | {"items": pad_item_table(id_rows, self.table_sizes[1])}

    def optimizer(self) -> optax.GradientTransformation:
        return self.model.build_dense_optimizer()

    def row_optimizer(self) -> RowOptimizer:
        return RowAdagrad(self.model.learning_rate)

    def complete_batch(
        self, batch: Array, params: Params, constants: PointwiseExamples, sampler_state: Any, seeds: Array
    ) -> PointwiseBatch:
        rows, items = (jnp.where(batch < 0, -1, x[batch])[:, None] for x in (constants.rows, constants.items))
        if constants.observed is not None:
            row_ids = jnp.where(batch < 0, -1, constants.observed_row_ids[rows[:, 0]])
            negatives = constants.observed.sample_unseen(row_ids, seeds, self.model.negatives)
            items = jnp.hstack([items, negatives])
        targets = jnp.zeros(items.shape).at[:, 0].set(constants.targets[batch])
        features = constants.features[0].get_rows(rows), constants.features[1].get_rows(items)
        return PointwiseBatch(targets, items >= 0, features)

    def reads(self, batch: PointwiseBatch) -> Lookups:
        return {name: (name, indices) for name, (indices, _) in zip(TABLE_NAMES, batch.features, strict=True)}

    def weights(self, batch: PointwiseBatch) -> tuple[Array, Array]:
        return batch.is_valid.astype(jnp.float32), batch.is_valid[:, 0].sum()

    def compute_loss_divisor(self, weight: Array) -> Array:
        return jnp.ones_like(weight)

    def loss(self, params: Params, rows: dict[str, Array], step: StepInputs) -> tuple[Array, None]:
        batch: PointwiseBatch = step.batch
        examples: PointwiseExamples = step.constants

        def compute_vectors(side: int) -> Array:
            (indices, values), embeddings = batch.features[side], rows[TABLE_NAMES[side]]
            fields = examples.fields[side][indices]
            return self.model.compute_side_vectors(
                params, side, embeddings, fields, lambda x, power: pool_rows(x, values**power)
            )

        scores = self.model.compute_pair_scores(params, compute_vectors(0), compute_vectors(1), step.seeds)
        compute_losses = optax.l2_loss if examples.observed is None else optax.sigmoid_binary_cross_entropy
        squared_norm = sum(jnp.square(embeddings).sum() for embeddings in rows.values())
        losses = step.weights * compute_losses(scores, batch.targets)
        return losses.sum() + self.model.l2 / 2 * squared_norm, None
