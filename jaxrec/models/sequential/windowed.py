"""`WindowModel`, the base of Caser and the Markov models: a query vector depends on a user and a few items."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike

from jaxrec.data.array_utils import round_up_to_bucket_size
from jaxrec.data.batching.batch import EventSequences, SequenceBatch
from jaxrec.data.batching.windows import Windows, right_align_spans
from jaxrec.data.interactions import Interactions
from jaxrec.data.queries import Queries
from jaxrec.distributed.devices import Devices
from jaxrec.distributed.hardware import Hardware
from jaxrec.models.base import DotProductModel, Schedule
from jaxrec.models.options import LogRange, option
from jaxrec.models.sequential.defaults import dim_option, size_option
from jaxrec.models.sequential.inference import ITEM_TABLES
from jaxrec.objectives.base import Objective, StepInputs
from jaxrec.objectives.distributions import sample_other_items
from jaxrec.objectives.sampled_losses import SAMPLED_LOSSES
from jaxrec.ops.embedding import Lookups, gather_lookups
from jaxrec.training.gradient import GradientLearner
from jaxrec.training.hyperparameters import strip_hyperparameters
from jaxrec.types import Params

INIT_STDDEV = 0.01
MAX_ENCODING_BATCH_SIZE = 512  # Per device and dispatch.


@dataclass(frozen=True, kw_only=True)
class WindowModel(DotProductModel):
    """Computes a query vector from a user and the last few items, and scores it against the parameter "table".

    A subclass implements `recent`, `init`, `reads` and `query`. By default it is trained with BPR.

    Attributes:
        has_item_bias: Whether the parameter "item_bias" is added to the scores.
    """

    needs_order = True
    shardable = (*ITEM_TABLES, "users")
    schedule = Schedule(epochs=20, max_epochs=200, patience=5)
    has_item_bias: ClassVar[bool] = True

    dim: int = dim_option(64, "Width of the embeddings.")
    negatives: int = size_option(4, "Negatives sampled for each window.", most=4096)
    batch_size: int = size_option(1024, "Windows per step, over all devices.", most=1 << 20)
    learning_rate: float = option(0.005, "Learning rate of Adam.", above=0, traced=True, search=LogRange(5))
    l2: float = option(
        1e-5, "L2 penalty on the parameters that a step reads.", least=0, traced=True, search=LogRange(10)
    )

    @property
    @abstractmethod
    def recent(self) -> int:
        """The window length L: the number of most recent items that `query` reads."""

    @abstractmethod
    def init(self, key: Array, user_count: int, item_count: int, /) -> Params:
        """Initialises the parameters.

        Args:
            key: A PRNG key.
            user_count: The number of users in the training set.
            item_count: The number of items in the training set.

        Returns:
            The parameters, including the [item_count, D] "table", and [item_count] "item_bias" if `has_item_bias`.
        """

    @abstractmethod
    def reads(self, items: Array, users: Array) -> Lookups:
        """Selects the embedding lookups that `query` needs.

        Args:
            items: int32 [B, L] windows, oldest item first and left-padded with -1.
            users: int32 [B] user indices; -1 is an unknown user.

        Returns:
            `{role: (table name, [B, ...] row indices)}`.
        """

    @abstractmethod
    def query(self, params: Params, rows: dict[str, Array], seeds: Array | None, dtype: DTypeLike) -> Array:
        """Computes the query vectors.

        Args:
            params: The parameters. In training they lack the tables that `reads` names.
            rows: The [B, ..., width] result of each lookup of `reads`, by role. The index -1 gives zeros.
            seeds: uint32 [B] dropout seeds in training, and None in inference.
            dtype: The dtype of matrix products.

        Returns:
            [B, D] query vectors.
        """

    @property
    def parameter_tables(self) -> dict[str, tuple[str, ...]]:
        return dict.fromkeys(ITEM_TABLES, ("items",)) | {"users": ("users",)}

    @property
    def window(self) -> int | None:
        return self.recent

    @property
    def flops_per_step(self) -> float:
        """A step's cost. Updating one table element takes as long as about 500 operations of a matrix product."""
        return 500 * self.batch_size * self.dim * (self.recent + self.negatives + 2)

    def item_table(self, params: Params) -> tuple[Array, Array | None]:
        return params["table"], params.get("item_bias")

    def encode(self, params: Params, queries: Queries, devices: Devices) -> np.ndarray:
        shard_size = round_up_to_bucket_size(devices.get_shard_size(len(queries)), MAX_ENCODING_BATCH_SIZE)
        batch_size = len(devices) * shard_size
        encode_batch, outputs = _build_batch_encoder(strip_hyperparameters(self), devices), []
        for rows in np.resize(np.arange(len(queries)), (-(-len(queries) // batch_size), batch_size)):
            event_indices, _ = right_align_spans(queries.histories[rows], self.recent)
            items, is_event = np.full(event_indices.shape, -1, np.int32), event_indices >= 0
            items[is_event] = queries.histories.values[event_indices[is_event]]
            outputs.append(encode_batch(devices.shard((items, queries.users[rows])), params))
        return np.concatenate([np.asarray(x).reshape(batch_size, -1) for x in outputs])[: len(queries)]

    def encode_padded(self, params: Params, items: Array, users: Array, gaps: Array | None = None) -> Array:
        windows = jnp.pad(items, ((0, 0), (self.recent, 0)), constant_values=-1)[:, -self.recent :]
        return self.query(params, gather_lookups(params, self.reads(windows, users)), None, jnp.float32)

    def build_learner(self, train: Interactions, devices: Devices) -> GradientLearner:
        objective = WindowObjective(self, len(train.users), len(train.items), devices.hardware)
        return GradientLearner(objective, self.build_windows(train), self.flops_per_step, devices=devices)

    def build_windows(
        self, train: Interactions, horizon: int = 1, include_incomplete: bool = True
    ) -> Windows:
        """Returns the batch source of all windows of `train`, each with its user and the next `horizon` items.

        Without `include_incomplete`, it omits the incomplete windows at the start and end of a history.
        """
        events = EventSequences(train.histories, np.arange(len(train.users), dtype=np.int32))
        return Windows.create_sliding(events, self.batch_size, self.recent, horizon, include_incomplete)


def init_normal_tables(key: Array, **tables: tuple[int, int, float]) -> Params:
    """Returns normally distributed tables, each specified as (row count, width, standard deviation)."""
    keys = jax.random.split(key, len(tables))
    return {
        name: stddev * jax.random.normal(table_key, shape)
        for table_key, (name, (*shape, stddev)) in zip(keys, tables.items(), strict=True)
    }


@functools.lru_cache(maxsize=16)
def _build_batch_encoder(model: WindowModel, devices: Devices) -> Callable:
    def compute_query(shard: tuple[Array, Array], params: Params) -> Array:
        with jax.default_matmul_precision("highest"):  # As in the exported encoder.
            return model.query(params, gather_lookups(params, model.reads(*shard)), None, jnp.float32)

    return devices.map(compute_query)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class WindowBatch:
    """B training windows with their sampled negatives. The index -1 is padding."""

    items: Array  # [B, L]
    users: Array  # [B]
    targets: Array  # [B, T]
    negatives: Array  # [B, N]


@dataclass(frozen=True)
class WindowObjective(Objective):
    """Contrasts each window's targets with uniformly sampled negatives, under one of `SAMPLED_LOSSES`.

    If the learner's constants are `UserItems`, negatives are items that the user lacks; otherwise they are any
    items but the first target.
    """

    model: WindowModel
    user_count: int
    item_count: int
    hardware: Hardware
    loss_name: str = "bpr"

    def init(self, key: Array) -> Params:
        return self.model.init(key, self.user_count, self.item_count)

    def optimizer(self) -> optax.GradientTransformation:
        return optax.chain(optax.add_decayed_weights(self.model.l2), optax.adam(self.model.learning_rate))

    @property
    def sparse_tables(self) -> tuple[str, ...]:
        output_tables = ("table", "item_bias") if self.model.has_item_bias else ("table",)
        return tuple(dict.fromkeys(self.input_tables + output_tables))

    @property
    def input_tables(self) -> tuple[str, ...]:
        """The tables that the model's `reads` names."""
        items: Any = np.zeros((1, self.model.recent), np.int32)
        return tuple(dict.fromkeys(name for name, _ in self.model.reads(items, items[:, 0]).values()))

    def add_samples(self, batch: SequenceBatch, constants: Any, key: Array, seeds: Array) -> WindowBatch:
        users, targets = batch.users[:, -1], batch.targets[:, 0]
        if constants is None:
            negatives = sample_other_items(targets[:, 0], seeds, self.model.negatives, self.item_count)
        else:
            negatives = constants.sample_unseen(users, seeds, self.model.negatives)
        return WindowBatch(batch.items, users, targets, negatives)

    def reads(self, batch: WindowBatch) -> Lookups:
        candidates = jnp.concatenate([batch.targets, batch.negatives], axis=1)
        lookups = self.model.reads(batch.items, batch.users) | {"scored": ("table", candidates)}
        if self.model.has_item_bias:
            lookups["bias"] = "item_bias", candidates
        return lookups

    def weights(self, batch: WindowBatch) -> tuple[Array, Array]:
        is_target = batch.targets >= 0
        return is_target / jnp.maximum(is_target.sum(axis=1, keepdims=True), 1), is_target[:, 0].sum()

    def compute_scores(self, params: Params, rows: dict[str, Array], step: StepInputs) -> Array:
        """Returns the [B, T + N] scores of the targets and then the negatives."""
        query = self.model.query(params, rows, step.seeds, self.hardware.dtype)
        return jnp.einsum("bd,bnd->bn", query, rows["scored"]) + rows.get("bias", 0)

    def loss(self, params: Params, rows: dict[str, Array], step: StepInputs) -> tuple[Array, None]:
        scores = self.compute_scores(params, rows, step)
        positive, negatives = jnp.split(scores, [step.weights.shape[1]], axis=1)
        is_negative = step.batch.negatives[:, None] >= 0
        losses = SAMPLED_LOSSES[self.loss_name](positive, negatives[:, None], is_negative)
        return (step.weights * losses).sum(), None
