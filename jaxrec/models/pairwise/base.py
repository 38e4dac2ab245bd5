"""Base class of the pairwise models. Each combines a scorer, a sampler and a loss."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrec.data.batching.batch import StratifiedBatches, round_up_step_count
from jaxrec.data.interactions import Interactions
from jaxrec.data.pairs import SPARSE_DENSITY, compute_density, item_counts
from jaxrec.data.queries import Queries, Seen, get_default_seen
from jaxrec.data.ratings import build_feedback_matrix
from jaxrec.distributed.devices import Devices
from jaxrec.errors import InputError
from jaxrec.models.base import Schedule
from jaxrec.models.factorization import cold_start, design_matrix
from jaxrec.models.factorization.base import FactorModel, pad_item_table
from jaxrec.models.factorization.options import (
    exponent_option,
    penalty_option,
    scale_option,
    training_size_option,
)
from jaxrec.models.factorization.training_set import PairTrainingSet
from jaxrec.models.options import AUTO, LinearRange, option, round_to_power_of_two
from jaxrec.models.pairwise.objective import Comparison, PairConstants, PairObjective
from jaxrec.objectives.negatives import Pairs, Sampler, StatefulSampler, UniformSampler
from jaxrec.objectives.pairwise_losses import compute_cross_entropy_loss
from jaxrec.ops.feature_pooling import compute_fm_terms
from jaxrec.training.gradient import GradientLearner
from jaxrec.training.learner import Learner
from jaxrec.types import Params

DEFAULT_STEPS_PER_EPOCH = 256
FLOPS_PER_UPDATED_ELEMENT = 100  # The arithmetic that takes as long as a sparse update of one table element.


@dataclass(frozen=True, kw_only=True)
class Pairwise(FactorModel):
    """Samples observed pairs, and trains each to score higher than an unobserved item.

    A subclass overrides any of `query`, `negatives`, `prepare`, `compare`, `margin_loss` and `terms`.
    Shapes: B pairs, C compared items, S peers, D = `dim`.

    Attributes:
        item_dim_multiplier: The width of an item vector, without its bias, as a multiple of `dim`.
        always_observes_per_row: Whether an item observed in one context is a negative in the user's others, even
            if the data has no repeats.
    """

    schedule = Schedule(epochs=100, max_epochs=500, validate_every=10, patience=4)
    divergence_hint = "Lower `learning_rate`, or use `optimizer='adagrad'`."
    derived_params = frozenset({"facts", "fold_in", "item_map", "content_map"})
    training_hooks = FactorModel.training_hooks.union(
        {"get_sampler_defaults", "negatives", "prepare", "compare", "margin_loss", "terms"}
    )
    item_dim_multiplier: ClassVar[int] = 1
    always_observes_per_row: ClassVar[bool] = False

    item_bias: bool = option(True, "Learn a bias for each item.")
    l2: float = penalty_option(AUTO, "L2 penalty on the embeddings that each pair reads.")
    learning_rate: float = scale_option(0.1, "Learning rate per pair; a step sums its pairs' losses.")
    optimizer: Literal["adagrad", "sgd"] = option(
        "adagrad", "adagrad: Adagrad with one accumulator per embedding; sgd: stochastic gradient descent."
    )
    batch_size: int = training_size_option(
        AUTO, "Number of pairs per step. Above 128, it is rounded up to a multiple of 128.", most=1 << 20
    )
    activity_exponent: float = exponent_option(
        1.0,
        "Users are sampled by their item count to this power: 1 is uniform over pairs, 0 over users.",
        most=1,
        search=LinearRange(0.01, 1),
    )
    fold_in: Literal["regression", "mean"] = option(
        "regression",
        "Vector of a new history. mean: the mean of its item vectors; regression: a linear map of that mean, "
        "fitted to the training users.",
    )

    def query(self, user_vectors: Any, feature_sums: Any) -> Any:
        """Combines a row's embeddings into its query vector. It must accept both JAX and NumPy arrays.

        Args:
            user_vectors: [..., D], the embeddings of the user ids.
            feature_sums: [..., D], the weighted sums of the embeddings of the user features and the context.

        Returns:
            [..., item_dim_multiplier * D] query vectors.
        """
        return user_vectors + feature_sums

    def negatives(self) -> Sampler:
        """Returns the sampler that draws a negative item for each pair."""
        return UniformSampler()

    def prepare(self, train: Interactions, training_set: PairTrainingSet) -> Any:
        """Precomputes constants for `compare` on the host.

        Args:
            train: The training interactions.
            training_set: Their observed pairs and design matrices.

        Returns:
            A pytree of arrays, which `compare` receives as `Pairs.tables`.
        """
        pairs = training_set.row_pairs
        return self.negatives().prepare(np.bincount(pairs.indices, minlength=pairs.shape[1]))

    def compare(self, pairs: Pairs) -> Comparison:
        """Samples the items, and any peers, whose scores `terms` compares. It is not differentiated.

        Args:
            pairs: A batch of B observed pairs.

        Returns:
            The C items and the loss weight of each pair.
        """
        negatives, weights = self.negatives()(pairs)
        return Comparison(jnp.stack([pairs.items, negatives], axis=1), weights * (negatives >= 0))

    def margin_loss(self, margin: Array) -> Array:
        """Computes the loss of a comparison of two items.

        Args:
            margin: [B], the score of the preferred item minus the score of the other.

        Returns:
            [B] losses.
        """
        return compute_cross_entropy_loss(margin)

    def terms(self, scores: Array, comparison: Comparison) -> Array:
        """Computes the loss of each pair, without the L2 penalty.

        Args:
            scores: [B, 1 + S, C], the scores of `comparison.items` for the pair's row and then for its peers.
            comparison: The result of `compare`.

        Returns:
            [B] losses.
        """
        return comparison.weights * self.margin_loss(scores[:, 0, 0] - scores[:, 0, 1])

    def defaults(self, train: Interactions, seen: Seen) -> dict[str, Any]:
        row_pairs = build_feedback_matrix(train, design_matrix.build_context_rows(self, train).event_rows)
        user_pairs = row_pairs if row_pairs.shape[0] == len(train.users) else build_feedback_matrix(train)
        defaults = super().defaults(train, seen) | self.get_sampler_defaults(compute_density(user_pairs)[0])
        if defaults.get("use_context") and self.observes_per_row(train):
            # Each context has few of a user's items, and separating contexts requires vectors of large norm.
            defaults["l2"] = 0.003
        batch_size = round_to_power_of_two(row_pairs.nnz / DEFAULT_STEPS_PER_EPOCH, 128, 1 << 14)
        return defaults | {"batch_size": batch_size}

    def get_sampler_defaults(self, density: float) -> dict[str, Any]:
        """Returns the defaults that depend on the sampler and on `density`, the fraction of observed pairs."""
        return {"l2": 0.006 if density < SPARSE_DENSITY else 0.015}

    def observes_per_row(self, train: Interactions) -> bool:
        """Returns whether each context of a user has separate observed items, as in data with repeats."""
        return self.always_observes_per_row or get_default_seen(train) == "keep"

    def build_learner(self, train: Interactions, devices: Devices) -> Learner:
        return build_pair_learner(self, train, devices)

    def encode(self, params: Params, queries: Queries, devices: Devices) -> np.ndarray:
        row_table, item_table = np.asarray(params["users"]), np.asarray(params["items"])

        def average_item_vectors(new_queries: Queries) -> np.ndarray:
            indicators = item_counts(new_queries.histories, len(item_table)).sign()
            return design_matrix.mean_pool(indicators, item_table)[:, : row_table.shape[1]]

        user_vectors = cold_start.predict_user_vectors(params, queries, average_item_vectors)
        feature_sums = np.zeros_like(user_vectors)
        if self.side_information - {"item_features"} or self.uses_order:
            user_count = int(params["facts"]["sizes"][0])
            features = design_matrix.build_query_matrix(self, params, queries)[:, user_count:]
            features, embeddings = design_matrix.drop_unused_columns(features, row_table[user_count:])
            feature_sums = features @ embeddings
        return self.compute_queries(user_vectors, feature_sums)

    def compute_queries(self, user_vectors: Any, feature_sums: Any) -> Any:
        """Returns `query`, followed by a 1 that multiplies the item's bias if `item_bias` is set."""
        queries = self.query(user_vectors, feature_sums)
        xp = queries.__array_namespace__()
        return xp.concat([queries, xp.ones_like(queries[..., :1])], axis=-1) if self.item_bias else queries

    def get_similarity_vectors(self, params: Params) -> Array:
        return params["items"][:, : -1 if self.item_bias else None]


def build_pair_learner(
    model: Pairwise, train: Interactions, devices: Devices
) -> GradientLearner[PairObjective]:
    """Builds a learner of `PairObjective`. An epoch samples as many pairs as are observed."""
    if "item_features" in model.side_information and isinstance(model.negatives(), StatefulSampler):
        raise InputError(
            f"{type(model.negatives()).__name__} does not support item features, because it reads the item "
            "table directly. Pass `use_item_features=False`."
        )
    training_set = PairTrainingSet.from_interactions(model, train)
    is_per_row = training_set.row_pairs is training_set.user_pairs or model.observes_per_row(train)
    tables = model.prepare(train, training_set)
    constants = PairConstants.from_training_set(training_set, model.activity_exponent, is_per_row, tables)
    objective = PairObjective(model, training_set.table_sizes)
    # The device samples a group of pairs for each row of a batch, so the host's batches only count steps.
    group_count = -(-model.batch_size // objective.group_size)
    step_count = round_up_step_count(-(-training_set.row_pairs.nnz // (group_count * objective.group_size)))
    batches = StratifiedBatches(np.zeros(step_count * group_count, np.int8), group_count)
    lookups_per_pair = constants.row_features.width + 2 * constants.item_features.width
    flops = FLOPS_PER_UPDATED_ELEMENT * model.batch_size * model.dim * lookups_per_pair
    export, restore = partial(_export_params, model, training_set), partial(_restore_tables, training_set)
    return GradientLearner(
        objective, batches, flops, devices=devices, constants=constants, export=export, restore=restore
    )


def _export_params(model: Pairwise, training_set: PairTrainingSet, tables: Params) -> Params:
    """Converts the trained tables to inference parameters: one vector per item, and the fold-in regression."""
    row_table, item_vectors = np.asarray(tables["users"]), np.asarray(tables["items"])
    if (item_matrix := training_set.item_matrix) is not None:
        multiply_features = design_matrix.create_host_product(item_matrix)
        item_vectors = compute_fm_terms(item_vectors, multiply_features, model.item_bias)
    users = cold_start.subsample_evenly(np.arange(training_set.user_pairs.shape[0]))
    width = row_table.shape[1]
    if model.fold_in == "regression":
        trained_vectors = item_vectors[training_set.trained_items, :width]
        history_means = design_matrix.mean_pool(training_set.user_pairs[users], trained_vectors)
        fold_in = cold_start.fit_user_regression(history_means, row_table[users])
    else:
        fold_in = np.vstack([np.eye(width, dtype=np.float32), row_table[users].mean(axis=0)])
    params = {"users": row_table, "fold_in": fold_in, "facts": training_set.statistics}
    return params | cold_start.build_item_params(item_vectors, item_matrix, training_set.content_prior)


def _restore_tables(training_set: PairTrainingSet, params: Params) -> Params:
    return {"users": params["users"], "items": pad_item_table(params["items"], training_set.table_sizes[1])}
