"""Tang and Wang, *Personalized Top-N Sequential Recommendation via Convolutional Sequence Embedding*, WSDM 2018.

As in the authors' PyTorch code, negatives are sampled per window and not per target. Unlike there, Adam and
the penalty act only on the rows that a step reads, and padding is a zero vector.
"""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxrec.data.batching.batch import SequenceBatch
from jaxrec.data.interactions import Interactions
from jaxrec.data.queries import Queries, Seen
from jaxrec.distributed.devices import Devices
from jaxrec.errors import InputError
from jaxrec.layers.caser import CaserEncoder
from jaxrec.models.options import AUTO, Unless, When, option, same_option
from jaxrec.models.sequential.defaults import dropout_option, size_option
from jaxrec.models.sequential.windowed import WindowBatch, WindowModel, WindowObjective, init_normal_tables
from jaxrec.objectives.base import StepInputs
from jaxrec.objectives.distributions import UserItems
from jaxrec.objectives.softmax_losses import compute_softmax_cross_entropy
from jaxrec.ops.embedding import Lookups
from jaxrec.ops.softmax import choose_implementation
from jaxrec.training.gradient import GradientLearner
from jaxrec.types import Params

Activation = Literal["relu", "tanh", "sigmoid", "identity"]
_HAS_FILTERS = Unless("horizontal_filters", 0, alternative=Unless("vertical_filters", 0))


@dataclass(frozen=True, kw_only=True)
class Caser(WindowModel):
    """Horizontal and vertical convolutions over the last few items, concatenated with a user embedding."""

    name = "caser"

    dim: int = same_option(WindowModel, "dim", 50)
    negatives: int = same_option(WindowModel, "negatives", 3, applies_when=When("loss", "logistic"))
    batch_size: int = same_option(WindowModel, "batch_size", 512)
    learning_rate: float = same_option(WindowModel, "learning_rate", 1e-3)
    l2: float = same_option(WindowModel, "l2", 1e-6)
    length: int = size_option(5, "Number of items in a window (L).", most=256)
    horizon: int = option(3, "Number of items after a window that are its targets (T).", least=1, most=256)
    use_user: bool = option(AUTO, "Concatenate a learned user embedding (p) with the filters' output.")
    horizontal_filters: int = option(
        16, "Horizontal filters of each height (h); 0 for none.", least=0, most=1024
    )
    vertical_filters: int = option(
        4, "Vertical filters, or weighted sums of the window (v); 0 for none.", least=0, most=1024
    )
    filter_activation: Activation = option(
        "relu", "Activation of the horizontal filters.", applies_when=Unless("horizontal_filters", 0)
    )
    activation: Activation = option(
        "relu", "Activation of the dense layer above the filters.", applies_when=_HAS_FILTERS
    )
    dropout: float = dropout_option(0.5, "Dropout rate of the filters' outputs.", applies_when=_HAS_FILTERS)
    loss: Literal["logistic", "softmax"] = option(
        "logistic", "The paper's logistic loss with sampled negatives, or a softmax over all items."
    )
    sub_sessions: bool = option(True, "Also train on incomplete windows, at the start and end of a history.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_user is False and not self._has_filters:
            raise InputError(
                "Caser has no input with use_user=False, horizontal_filters=0 and vertical_filters=0. "
                "Enable at least one of them."
            )

    def defaults(self, train: Interactions, seen: Seen) -> dict[str, Any]:
        # A session id never recurs, so its embedding would only overfit the session's few events.
        return {"use_user": not (train.has_short_histories and self._has_filters)}

    @property
    def recent(self) -> int:
        return self.length

    @property
    def _has_filters(self) -> bool:
        return self.horizontal_filters + self.vertical_filters > 0

    @property
    def _query_width(self) -> int:
        return 2 * self.dim if self._has_filters and self.use_user else self.dim

    def network(self, dtype: DTypeLike = jnp.float32) -> CaserEncoder:
        """Builds the module that maps [B, length, dim] embeddings to [B, dim]."""
        activations = getattr(jax.nn, self.filter_activation), getattr(jax.nn, self.activation)
        return CaserEncoder(self.horizontal_filters, self.vertical_filters, *activations, self.dropout, dtype)

    def init(self, key: Array, user_count: int, item_count: int) -> Params:
        tables_key, network_key = jax.random.split(key)
        tables = {"table": (item_count, self._query_width, 1 / (2 * self.dim))}
        if self.use_user:
            tables["users"] = user_count, self.dim, 1 / self.dim
        if self._has_filters:
            tables["embedding"] = item_count, self.dim, 1 / self.dim
        params = init_normal_tables(tables_key, **tables) | {"item_bias": jnp.zeros(item_count)}
        if self._has_filters:
            params |= self.network().init(network_key, jnp.zeros((1, self.length, self.dim)))["params"]
        return params

    def reads(self, items: Array, users: Array) -> Lookups:
        lookups = {"inputs": ("embedding", items)} if self._has_filters else {}
        return lookups | {"users": ("users", users)} if self.use_user else lookups

    def query(self, params: Params, rows: dict[str, Array], seeds: Array | None, dtype: DTypeLike) -> Array:
        vectors: list[Any] = []
        if self._has_filters:
            vectors.append(self.network(dtype).apply({"params": params}, rows["inputs"], seeds))
        if self.use_user:
            vectors.append(rows["users"])
        return jnp.concatenate(vectors, axis=1)

    def can_score(self, queries: Queries) -> np.ndarray:
        return (super().can_score(queries) & self._has_filters) | ((queries.users >= 0) & self.use_user)

    def build_learner(self, train: Interactions, devices: Devices) -> GradientLearner:
        windows = self.build_windows(train, self.horizon, self.sub_sessions)
        user_count, item_count, hardware = len(train.users), len(train.items), devices.hardware
        filter_cost = self.length**3 * self.horizontal_filters / 4 + self.length * self.horizontal_filters
        softmax_cost = 2 * item_count if self.loss == "softmax" else 0
        flops = self.flops_per_step + 6 * self.batch_size * self.dim * (filter_cost + softmax_cost)
        if self.loss != "softmax":
            objective = WindowObjective(self, user_count, item_count, hardware, self.loss)
            user_items = UserItems.from_histories(train.histories, item_count)
            return GradientLearner(objective, windows, flops, devices=devices, constants=user_items)
        shape = devices.get_shard_size(self.batch_size), item_count, self._query_width
        softmax = choose_implementation(*shape, hardware, biased=True)
        objective = _FullSoftmaxObjective(self, user_count, item_count, hardware, self.loss, softmax)
        return GradientLearner(
            objective, windows, flops, devices=devices, implementations={"softmax": softmax}
        )


@dataclass(frozen=True)
class _FullSoftmaxObjective(WindowObjective):
    """The loss under which Yuan et al. compare Caser with NextItNet. `softmax` names its implementation."""

    softmax: str = "chunked"

    @property
    def sparse_tables(self) -> tuple[str, ...]:
        return self.input_tables

    @property
    def shardable_tables(self) -> tuple[str, ...]:
        return *self.sparse_tables, "table", "item_bias"

    def add_samples(self, batch: SequenceBatch, constants: Any, key: Array, seeds: Array) -> WindowBatch:
        return WindowBatch(batch.items, batch.users[:, -1], batch.targets[:, 0], negatives=batch.items[:, :0])

    def reads(self, batch: WindowBatch) -> Lookups:
        return self.model.reads(batch.items, batch.users)

    def loss(self, params: Params, rows: dict[str, Array], step: StepInputs) -> tuple[Array, None]:
        return compute_softmax_cross_entropy(
            self.model.query(params, rows, step.seeds, self.hardware.dtype),
            *self.model.item_table(params),
            step.batch.targets,
            step.weights,
            implementation=self.softmax,
            hardware=self.hardware,
        ), None
