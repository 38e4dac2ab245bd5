"""The objective of a `SequenceModel`: cross-entropy of the next items, under a full or a sampled softmax."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxrec.data.batching.batch import SequenceBatch
from jaxrec.distributed.hardware import Hardware
from jaxrec.layers.linear import default_init
from jaxrec.layers.repeat_head import RepeatQuery
from jaxrec.models.sequential.inference import ITEM_TABLES
from jaxrec.models.sequential.side_tables import FEATURE_TABLES, TableConverter, pool_item_features
from jaxrec.objectives import softmax_losses
from jaxrec.objectives.base import Objective, StepInputs
from jaxrec.objectives.distributions import AliasTable, compute_popularity_distribution
from jaxrec.ops.dropout import is_zero
from jaxrec.ops.embedding import Lookups, lookup
from jaxrec.ops.feature_pooling import FeaturePooling
from jaxrec.ops.softmax import ExcludedItems
from jaxrec.ops.sparse_optimizers import RowOptimizer, SparseRowOptimizer
from jaxrec.training import optimizers
from jaxrec.types import Params

TableShapes = tuple[tuple[str, tuple[int, ...]], ...]


class _Constants(NamedTuple):
    """The arrays that `NextItemObjective` reads. A field that does not apply is None."""

    item_features: FeaturePooling | None
    context_scales: Any
    alias_table: Any = None  # The distribution of the negatives.
    log_expected_counts: Any = None  # [I], among a step's negatives.


class _Batch(NamedTuple):
    events: SequenceBatch
    negatives: Array | None  # [N], shared by all rows.


class _Tables(nn.Module):
    """Declares the embedding tables. Biases and feature tables start at zero."""

    shapes: TableShapes

    @nn.compact
    def __call__(self) -> None:
        for name, shape in self.shapes:
            starts_at_zero = len(shape) == 1 or name in FEATURE_TABLES.values()
            self.param(name, nn.initializers.zeros if starts_at_zero else default_init, shape)


@dataclass(frozen=True)
class NextItemObjective(Objective):
    """Trains a causal network to predict the items that follow each position.

    Attributes:
        model: The resolved `SequenceModel`, which provides the network, its inputs and the options.
        table_shapes: The name and shape of each embedding table.
        decay_steps: The number of steps over which the learning rate decays.
        hardware: The platform, which sets the dtype of matrix products.
        softmax: The implementation of the full softmax.
        stack_kernels: The fields of the network's stack that select its kernels, and their values.
    """

    model: Any
    table_shapes: TableShapes
    decay_steps: int
    hardware: Hardware
    softmax: str
    stack_kernels: tuple[tuple[str, str], ...]

    def build_constants(self, converter: TableConverter, event_counts: np.ndarray) -> _Constants:
        """Returns the learner's constants, given the [I] `event_counts` of the items that training covers."""
        constants = _Constants(converter.training_features, converter.context_scales)
        if not self.model.negatives:
            return constants
        probabilities = compute_popularity_distribution(event_counts, self.model.popularity_exponent)
        return constants._replace(
            alias_table=AliasTable.from_probabilities(probabilities),
            log_expected_counts=np.log(self.model.negatives * probabilities + 1e-30, dtype=np.float32),
        )

    def init(self, key: Array) -> Params:
        tables = dict(_Tables(self.table_shapes).init(key)["params"])
        return tables | self.model.init_network(key, tables)

    def optimizer(self) -> optax.GradientTransformation:
        model, optimizer = self.model, self._build_adamw()
        if self.matrix_modules:
            optimizer = optimizers.add_muon(optimizer, self._build_schedule(), model.weight_decay)
        if is_zero(model.clip_norm):
            return optimizer
        return optax.chain(optimizers.clip_by_global_norm(model.clip_norm), optimizer)

    def row_optimizer(self) -> RowOptimizer:
        return SparseRowOptimizer(self._build_adamw())

    @property
    def matrix_modules(self) -> tuple[str, ...]:
        return ("stack",) if self.model.optimizer == "muon" else ()

    @property
    def sparse_tables(self) -> tuple[str, ...]:
        item_tables = ITEM_TABLES if self.model.negatives else ()
        return self._filter_tables(*item_tables, "users")

    @property
    def shardable_tables(self) -> tuple[str, ...]:
        # Pooled item features are an unsharded table themselves, so sharding the item tables would save nothing.
        item_tables = () if self._filter_tables(*FEATURE_TABLES.values()) else ITEM_TABLES
        return self._filter_tables(*item_tables, "users")

    def add_samples(self, batch: SequenceBatch, constants: _Constants, key: Array, seeds: Array) -> _Batch:
        if batch.context is not None:
            features, values = batch.context
            context = features, values / constants.context_scales[features]
            batch = batch._replace(columns=batch.columns | {"context": context})
        if not self.model.negatives:
            return _Batch(batch, None)
        return _Batch(batch, constants.alias_table.sample(key, self.model.negatives))

    def reads(self, batch: _Batch) -> Lookups:
        lookups = self.model.reads(batch.events)
        if batch.negatives is not None:
            output_table = self._filter_tables("table", "embedding")[0]
            for role, items in (("targets", batch.events.targets), ("samples", batch.negatives)):
                lookups[role] = output_table, items
                if self._filter_tables("item_bias"):
                    lookups[f"{role}_bias"] = "item_bias", items
        return lookups

    def weights(self, batch: _Batch) -> tuple[Array, Array]:
        model, events = self.model, batch.events
        weights = softmax_losses.compute_target_weights(events, model.look_ahead, model.hide_seen)
        if model.sub_sessions and model.train_on == "all":
            weights *= softmax_losses.count_prefixes(events.segment_position)[..., None]
        return weights, (weights[..., 0] > 0).sum()

    def loss(self, params: Params, rows: dict[str, Array], step: StepInputs) -> tuple[Array, None]:
        events, negatives = step.batch
        pooled_features = pool_item_features(params, step.constants.item_features)
        for role, (name, indices) in self.reads(step.batch).items():
            if name in pooled_features and negatives is None:
                rows = rows | {role: rows[role] + lookup(pooled_features[name], indices)}
            elif name in pooled_features:  # A sampled softmax needs no product over all items.
                pooled = step.constants.item_features.pool_selected_rows(
                    params[FEATURE_TABLES[name]], indices
                )
                rows = rows | {role: rows[role] + pooled}
        network = self.model.network(self.hardware.dtype)
        if self.stack_kernels:
            network = network.clone(stack=network.stack.clone(**dict(self.stack_kernels)))
        outputs: Any = network.apply({"params": params}, *self.model.build_inputs(rows, events, step.seeds))
        hidden, repeats = jax.tree.map(lambda x: x[:, -events.targets.shape[1] :], outputs), None
        if isinstance(hidden, RepeatQuery):
            hidden, repeats = hidden.vectors, softmax_losses.Repeats(hidden.items, hidden.logits)
        if negatives is not None:
            logits = jnp.einsum("bld,bltd->blt", hidden, rows["targets"]) + rows.get("targets_bias", 0)
            bias = rows.get("samples_bias", 0) - step.constants.log_expected_counts[negatives]
            return softmax_losses.compute_sampled_cross_entropy(
                hidden,
                events.targets,
                logits,
                step.weights,
                negatives,
                rows["samples"],
                bias,
                self.hardware,
                repeats,
            ), None
        item_tables = {name: params[name] + pooled for name, pooled in pooled_features.items()}
        table, item_bias = self.model.item_table(params | item_tables)
        return softmax_losses.compute_softmax_cross_entropy(
            hidden,
            table,
            item_bias,
            events.targets,
            step.weights,
            smoothing=self.model.label_smoothing,
            excluded=ExcludedItems(events.items, events.segment_position) if self.model.hide_seen else None,
            repeats=repeats,
            implementation=self.softmax,
            hardware=self.hardware,
        ), None

    def _build_adamw(self) -> optax.GradientTransformation:
        return optax.adamw(self._build_schedule(), b2=self.model.beta2, weight_decay=self.model.weight_decay)

    def _build_schedule(self) -> optax.ScalarOrSchedule:
        model = self.model
        return optimizers.build_schedule(
            model.learning_rate, model.schedule_type, model.warmup_steps, self.decay_steps
        )

    def _filter_tables(self, *names: str) -> tuple[str, ...]:
        """Returns those of `names` that are among the model's tables."""
        return tuple(name for name in names if name in dict(self.table_shapes))
