"""He and McAuley, *Fusing Similarity Models with Markov Chains for Sparse Sequential Recommendation*,
ICDM 2016, with Adam instead of plain SGD.

Training leaves the target out of its user's set of items, as the paper does. A recommendation sums the whole
history, so if seen items remain candidates, their scores include their similarity to themselves.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxrec.data.batching.batch import SequenceBatch
from jaxrec.data.interactions import Interactions
from jaxrec.data.pairs import item_counts
from jaxrec.data.queries import Queries
from jaxrec.distributed.devices import Devices
from jaxrec.models.options import option
from jaxrec.models.sequential.windowed import (
    INIT_STDDEV,
    WindowBatch,
    WindowModel,
    WindowObjective,
    init_normal_tables,
)
from jaxrec.objectives.base import StepInputs
from jaxrec.objectives.distributions import UserItems
from jaxrec.ops.embedding import Lookups, lookup
from jaxrec.training.gradient import GradientLearner
from jaxrec.types import Params


@dataclass(frozen=True, kw_only=True)
class Fossil(WindowModel):
    """Similarity to all of a user's items, plus a Markov chain over the last few with personalised weights."""

    name = "fossil"

    length: int = option(3, "Order of the Markov chain (L).", least=1, most=256, affects_memory="training")
    alpha: float = option(
        0.6,
        "The sum of a user's item embeddings is divided by the item count to this power.",
        least=0,
        most=1,
        traced=True,
    )

    @property
    def parameter_tables(self) -> dict[str, tuple[str, ...]]:
        return super().parameter_tables | {"user_lags": ("users",)}

    @property
    def recent(self) -> int:
        return self.length

    @property
    def window(self) -> None:
        return None

    def init(self, key: Array, user_count: int, item_count: int) -> Params:
        item_table = item_count, self.dim, INIT_STDDEV
        return init_normal_tables(key, embedding=item_table, table=item_table) | {
            "lags": 1 / jnp.arange(self.length, 0, -1),  # 1 for the last item, 1/2 for the one before, ...
            "user_lags": jnp.zeros((user_count, self.length)),
            "item_bias": jnp.zeros(item_count),
        }

    def reads(self, items: Array, users: Array) -> Lookups:
        return {"inputs": ("embedding", items), "user_lags": ("user_lags", users)}

    def query(self, params: Params, rows: dict[str, Array], seeds: Array | None, dtype: DTypeLike) -> Array:
        """Returns the Markov chain's [B, D] term. Callers add the similarity term."""
        return ((params["lags"] + rows["user_lags"])[..., None] * rows["inputs"]).sum(axis=1)

    def encode(self, params: Params, queries: Queries, devices: Devices) -> np.ndarray:
        embedding = np.asarray(params["embedding"])
        membership = item_counts(queries.histories, len(embedding)).sign()
        set_sizes = np.diff(membership.indptr).astype(np.float32)[:, None]
        return super().encode(params, queries, devices) + membership @ embedding * set_sizes**-self.alpha

    def encode_padded(self, params: Params, items: Array, users: Array, gaps: Array | None = None) -> Array:
        sorted_items = jnp.sort(items, axis=1)
        distinct_items = jnp.where(jnp.diff(sorted_items, axis=1, prepend=-1) > 0, sorted_items, -1)
        set_sizes = jnp.maximum((distinct_items >= 0).sum(axis=1, keepdims=True), 1)
        set_sums = lookup(params["embedding"], distinct_items).sum(axis=1)
        return super().encode_padded(params, items, users) + set_sums * set_sizes**-self.alpha

    def build_learner(self, train: Interactions, devices: Devices) -> GradientLearner:
        windows = replace(self.build_windows(train), shuffle_by_sequence=True)
        user_items = UserItems.from_histories(train.histories, len(train.items))
        objective = _FossilObjective(self, len(train.users), len(train.items), devices.hardware)
        flops = self.flops_per_step * (1 + user_items.max_length / self.batch_size)
        return GradientLearner(objective, windows, flops, devices=devices, constants=user_items)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _FossilBatch(WindowBatch):
    """Windows and their users' item sets. A user's windows are adjacent, and the first holds the user's set."""

    set_items: Array  # [M] items of all the batch's users, padded with -1.
    set_rows: Array  # [M] row that holds each of those items.
    first_rows: Array  # [B] first row with the same user.
    set_sizes: Array  # [B]


@dataclass(frozen=True)
class _FossilObjective(WindowObjective):
    """Sums each user's item embeddings once per step, however many of the step's windows the user has."""

    model: Fossil

    def add_samples(
        self, batch: SequenceBatch, constants: UserItems, key: Array, seeds: Array
    ) -> _FossilBatch:
        windows = super().add_samples(batch, constants, key, seeds)
        users, rows = windows.users, jnp.arange(len(seeds))
        is_first, set_sizes = users != jnp.roll(users, 1).at[0].set(-1), constants.count_items(users)
        counts = set_sizes * is_first
        # A user has one more event than windows. Only the first and last user may have windows in other batches.
        capacity = 2 * len(rows) + 2 * constants.max_length
        set_rows, slots = jnp.repeat(rows, counts, total_repeat_length=capacity), jnp.arange(capacity)
        set_items = constants.get_items(users[set_rows], slots - (jnp.cumsum(counts) - counts)[set_rows])
        return _FossilBatch(
            **vars(windows),
            set_items=jnp.where(slots < counts.sum(), set_items, -1),
            set_rows=set_rows,
            first_rows=jax.lax.cummax(rows * is_first),
            set_sizes=set_sizes,
        )

    def reads(self, batch: Any) -> Lookups:
        set_lookups = {"members": ("embedding", batch.set_items), "target": ("embedding", batch.targets)}
        return super().reads(batch) | set_lookups

    def compute_scores(self, params: Params, rows: dict[str, Array], step: StepInputs) -> Array:
        batch, candidates = step.batch, rows["scored"]
        batch_size = len(candidates)
        set_sums = jax.ops.segment_sum(rows["members"], batch.set_rows, batch_size, indices_are_sorted=True)
        is_target = jnp.arange(candidates.shape[1]) == 0
        other_sums = set_sums[batch.first_rows][:, None] - is_target[:, None] * rows["target"]
        similarities = (other_sums * candidates).sum(axis=-1)
        other_counts = jnp.maximum(batch.set_sizes[:, None] - is_target, 1)
        return super().compute_scores(params, rows, step) + similarities * other_counts**-self.model.alpha
