"""The training objective of the pairwise models. All sampling runs on the device.

Shapes: B pairs, C compared items, S peers, F features per row or item, D embedding width.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrec.data.pairs import get_ragged_rows
from jaxrec.distributed.sharded_table import is_sharded
from jaxrec.models.factorization.training_set import PairTrainingSet
from jaxrec.objectives.base import Objective, StepInputs
from jaxrec.objectives.distributions import (
    SAMPLING_STREAM_ID,
    AliasTable,
    UserItems,
    bits_to_index,
    compute_popularity_distribution,
)
from jaxrec.objectives.negatives import ObservedItems, Pairs, Sampler, StatefulSampler
from jaxrec.ops.embedding import Lookups, lookup, lookup_materialized
from jaxrec.ops.feature_pooling import PaddedFeatures, compute_fm_terms, pool_rows
from jaxrec.ops.random_bits import sample_bits
from jaxrec.ops.sparse_optimizers import RowAdagrad, RowOptimizer
from jaxrec.types import Params

MAX_GROUP_SIZE = 128
INIT_STDDEV = 0.01


class Comparison(NamedTuple):
    """The items and rows whose scores enter the loss of each of B pairs. An index of -1 is padding.

    Attributes:
        items: int32 [B, C]. Column 0 is the observed item.
        weights: [B], passed to `Pairwise.terms`.
        peers: int32 [B, S], other rows for which the items are also scored; or None.
    """

    items: Array
    weights: Array
    peers: Array | None = None


class PairwiseConfig(Protocol):
    """The options and hooks of `Pairwise` that the objective reads."""

    item_dim_multiplier: ClassVar[int]

    @property
    def dim(self) -> int: ...
    @property
    def item_bias(self) -> bool: ...
    @property
    def l2(self) -> float: ...
    @property
    def learning_rate(self) -> float: ...
    @property
    def optimizer(self) -> str: ...
    @property
    def batch_size(self) -> int: ...

    def compute_queries(self, user_vectors: Any, feature_sums: Any) -> Any: ...
    def negatives(self) -> Sampler: ...
    def compare(self, pairs: Pairs) -> Comparison: ...
    def terms(self, scores: Array, comparison: Comparison) -> Array: ...


class PairConstants(NamedTuple):
    """The device arrays from which pairs are sampled.

    Attributes:
        row_distribution: The sampling probability of each row.
        observed: The items that are not negatives, per row or per user.
        row_users: The user of each row if `observed` is per user, otherwise None.
        row_items: The items of each row if `observed` is per user, otherwise None.
        row_features: The features of each row.
        item_features: The features of each item.
        tables: The result of `Pairwise.prepare`.
        pair_weights: The loss weight of each observed pair, or None for 1.
    """

    row_distribution: AliasTable
    observed: ObservedItems
    row_users: Any
    row_items: UserItems | None
    row_features: PaddedFeatures
    item_features: PaddedFeatures
    tables: Any
    pair_weights: Any = None

    @classmethod
    def from_training_set(
        cls, training_set: PairTrainingSet, activity_exponent: float, is_per_row: bool, tables: Any
    ) -> Self:
        """Builds the constants. `is_per_row` selects whether `observed` is per row or per user."""
        row_items, item_count = get_ragged_rows(training_set.row_pairs), len(training_set.trained_items)
        row_probabilities = compute_popularity_distribution(row_items.lengths, activity_exponent)
        observed_rows = row_items if is_per_row else get_ragged_rows(training_set.user_pairs)
        return cls(
            AliasTable.from_probabilities(row_probabilities),
            ObservedItems.from_rows(observed_rows, item_count),
            None if is_per_row else training_set.context_rows.users,
            None if is_per_row else UserItems.from_histories(row_items, item_count),
            *training_set.pad_features(),
            tables,
        )

    @property
    def positives(self) -> UserItems:
        """The observed items of each row."""
        return self.row_items or self.observed.lists


class PairBatch(NamedTuple):
    """Sampled pairs. Features are (indices, values), of shape [B, 1 + S, F] for rows and [B, C, F] for items."""

    comparison: Comparison
    is_valid: Array
    pair_weights: Array | float
    row_features: tuple[Array, Array]
    item_features: tuple[Array, Array]


@dataclass(frozen=True)
class PairObjective(Objective):
    """Sums the pairs' losses and penalties, so that `learning_rate` is per pair at any batch size."""

    model: PairwiseConfig
    table_sizes: tuple[int, int]

    sparse_tables = ("users", "items")

    @property
    def shardable_tables(self) -> tuple[str, ...]:
        return ("users",) if isinstance(self.model.negatives(), StatefulSampler) else self.sparse_tables

    @property
    def group_size(self) -> int:
        """The number of pairs sampled for each row of a host batch."""
        return min(MAX_GROUP_SIZE, self.model.batch_size)

    @property
    def sampler_refresh_interval(self) -> int:
        item_count = self.table_sizes[1]
        return math.ceil((item_count * math.log(item_count) + 1) / self.model.batch_size)

    def init(self, key: Array) -> Params:
        model, (row_key, item_key) = self.model, jax.random.split(key)
        row_table = INIT_STDDEV * jax.random.normal(row_key, (self.table_sizes[0], model.dim))
        item_shape = self.table_sizes[1], model.item_dim_multiplier * model.dim
        item_table = INIT_STDDEV * jax.random.normal(item_key, item_shape)
        return {"users": row_table, "items": jnp.pad(item_table, ((0, 0), (0, int(model.item_bias))))}

    def optimizer(self) -> optax.GradientTransformation:
        return optax.sgd(self.model.learning_rate)

    def row_optimizer(self) -> RowOptimizer:
        is_sgd = self.model.optimizer == "sgd"
        return super().row_optimizer() if is_sgd else RowAdagrad(self.model.learning_rate)

    def compute_sampler_state(self, params: Params) -> Any:
        sampler = self.model.negatives()
        return sampler.compute_state(params["items"]) if isinstance(sampler, StatefulSampler) else None

    def complete_batch(
        self, batch: Array, params: Params, constants: PairConstants, sampler_state: Any, seeds: Array
    ) -> PairBatch:
        pair_seeds, positives = sample_bits(seeds, (self.group_size,), 0).ravel(), constants.positives
        row_bits, acceptance_bits, position_bits = sample_bits(pair_seeds, (3,), SAMPLING_STREAM_ID + 2).T
        rows = constants.row_distribution.sample_from_bits(row_bits, acceptance_bits)
        positions = bits_to_index(position_bits, positives.count_items(rows))
        items = positives.get_items(rows, positions)
        pairs = self.build_pairs(params, constants, rows, items, pair_seeds)
        comparison = self.model.compare(replace(pairs, sampler_state=sampler_state))

        is_valid, pair_weights = (batch >= 0).repeat(self.group_size), 1.0
        if constants.pair_weights is not None:
            pair_weights = constants.pair_weights[positives.offsets[rows] + positions]
        rows = rows[:, None] if comparison.peers is None else jnp.hstack([rows[:, None], comparison.peers])
        rows, items = (jnp.where(is_valid[:, None], indices, -1) for indices in (rows, comparison.items))
        features = constants.row_features.get_rows(rows), constants.item_features.get_rows(items)
        return PairBatch(comparison, is_valid, pair_weights, *features)

    def build_pairs(
        self, params: Params, constants: PairConstants, rows: Array, items: Array, seeds: Array
    ) -> Pairs:
        """Returns the samplers' view of the [B] pairs of `rows` and `items`."""

        def embed(table: Any, indices: Array) -> Array:
            # A padding feature has the value 0, so its embedding need not be zeroed.
            return lookup(table, indices) if is_sharded(table) else jnp.take(table, indices, 0, mode="clip")

        def get_item_vectors(items: Array) -> Array:
            indices, values = constants.item_features.get_rows(items)
            return self._pool_item_features(embed(params["items"], indices), values)

        indices, values = constants.row_features.get_rows(rows)
        return Pairs(
            row_ids=rows if constants.row_users is None else constants.row_users[rows],
            items=items,
            seeds=seeds,
            queries=self._pool_row_features(embed(params["users"], indices), values),
            get_item_vectors=get_item_vectors,
            observed=constants.observed,
            tables=constants.tables,
            group_size=self.group_size,
        )

    def reads(self, batch: PairBatch) -> Lookups:
        return {"users": ("users", batch.row_features[0]), "items": ("items", batch.item_features[0])}

    def gather_rows(self, tables: Params, lookups: Lookups) -> dict[str, Array]:
        return {role: lookup_materialized(tables[name], indices) for role, (name, indices) in lookups.items()}

    def weights(self, batch: PairBatch) -> tuple[Array, Array]:
        return batch.is_valid.astype(jnp.float32), batch.is_valid.sum()

    def compute_loss_divisor(self, weight: Array) -> Array:
        return jnp.ones_like(weight)

    def loss(self, params: Params, rows: dict[str, Array], step: StepInputs) -> tuple[Array, None]:
        batch: PairBatch = step.batch
        queries = self._pool_row_features(rows["users"], batch.row_features[1])
        item_vectors = self._pool_item_features(rows["items"], batch.item_features[1])
        losses = self.model.terms(jnp.einsum("bsk,bck->bsc", queries, item_vectors), batch.comparison)
        squared_norm = sum(jnp.square(embeddings).sum() for embeddings in rows.values())
        return (step.weights * batch.pair_weights * losses).sum() + self.model.l2 / 2 * squared_norm, None

    def _pool_row_features(self, embeddings: Array, values: Array) -> Array:
        """Maps [..., F, D] embeddings, of which the first is the user id's, to query vectors."""
        feature_sums = pool_rows(embeddings[..., 1:, :], values[..., 1:])
        return self.model.compute_queries(embeddings[..., 0, :], feature_sums)

    def _pool_item_features(self, embeddings: Array, values: Array) -> Array:
        if embeddings.shape[-2] == 1:
            return embeddings[..., 0, :]
        return compute_fm_terms(
            embeddings, lambda x, power: pool_rows(x, values**power), self.model.item_bias
        )
