"""Yuan, Guo, Jose, Chen, Yu and Zhang, *BoostFM: Boosted Factorization Machines for Top-N Feature-based
Recommendation*, IUI 2017.

The pair weights are scaled to a mean of 1, so that `learning_rate` has the same meaning as in PRFM.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrec.data.interactions import Interactions
from jaxrec.distributed.devices import Devices
from jaxrec.errors import InputError
from jaxrec.models.base import Schedule
from jaxrec.models.options import option, same_option
from jaxrec.models.pairwise.base import build_pair_learner
from jaxrec.models.pairwise.lambdafm import LambdaFM
from jaxrec.models.pairwise.objective import PairConstants, PairObjective
from jaxrec.ops.random_bits import mix_bits
from jaxrec.training.gradient import GradientLearner
from jaxrec.training.hyperparameters import strip_hyperparameters
from jaxrec.training.learner import EpochStats, Learner, ProgressCallback
from jaxrec.types import Params

MAX_ROUNDS, MAX_WIDTH = 64, 4096
AUC_SAMPLE_COUNT = 64  # Items per pair. Every round uses the same ones.
AUC_CHUNK_SIZE = 1 << 12  # In pairs.


@dataclass(frozen=True, kw_only=True)
class BoostFM(LambdaFM):
    """A boosted sum of small LambdaFMs, each of which up-weights the pairs that the earlier ones rank badly.

    The inherited options and hooks configure the components. Their sum is again one factorisation machine.
    """

    name = "boostfm"
    schedule = Schedule(epochs=MAX_ROUNDS, max_epochs=MAX_ROUNDS, patience=3)

    dim: int = same_option(LambdaFM, "dim", 16, description="Number of latent factors of each component.")
    rounds: int = option(
        4, "Number of components. Each epoch trains one.", least=1, most=MAX_ROUNDS, affects_memory=True
    )
    passes: int = option(100, "Number of passes over the pairs for each component.", least=1, most=10_000)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rounds * self.dim > MAX_WIDTH:
            raise InputError(
                f"`rounds` times `dim` must be at most {MAX_WIDTH:,}; got rounds={self.rounds} and dim={self.dim}."
            )

    def build_learner(self, train: Interactions, devices: Devices) -> Learner:
        # The merged tables are replicated, so sharding a component's tables would save no memory.
        return BoostingLearner(self, build_pair_learner(self, train, replace(devices, shard_tables=False)))


class BoostingState(NamedTuple):
    """The merged `tables`, preallocated for all rounds, and the number of completed `rounds`."""

    tables: Params
    rounds: Array


@dataclass(frozen=True, eq=False)
class BoostingLearner(Learner[BoostingState]):
    """Trains one component per epoch with `component_learner`, and adds it to the merged tables."""

    model: BoostFM
    component_learner: GradientLearner[PairObjective]

    @property
    def max_epochs(self) -> int:
        return self.model.rounds

    def init(self, key: Array) -> BoostingState:
        objective, width = self.component_learner.objective, self.model.rounds * self.model.dim
        tables = {
            "users": jnp.zeros((objective.table_sizes[0], width)),
            "items": jnp.zeros((objective.table_sizes[1], width + int(self.model.item_bias))),
        }
        return self.component_learner.devices.replicate(BoostingState(tables, jnp.int32(0)))

    def epoch(
        self, state: BoostingState, key: Array, progress: ProgressCallback | None = None
    ) -> tuple[BoostingState, EpochStats]:
        """Runs one boosting round. After the last round, returns `state` unchanged."""
        model, round_index = self.model, int(state.rounds)
        if round_index == model.rounds:
            return state, EpochStats(None, 0)
        distribution = self.compute_pair_distribution(state.tables)
        constants = self.component_learner.constants._replace(pair_weights=len(distribution) * distribution)
        learner = replace(self.component_learner, constants=constants)
        init_key, *pass_keys = jax.random.split(jax.random.fold_in(key, round_index), 1 + model.passes)
        component, target_count = learner.init(init_key), 0
        for pass_count, pass_key in enumerate(pass_keys, 1):
            component, stats = learner.epoch(component, pass_key)
            target_count += int(stats.targets)
            if progress is not None:
                progress(pass_count / model.passes, EpochStats(stats.loss, target_count))
        auc = np.dot(distribution, self.estimate_aucs(component.params))
        weight = np.log((1 + auc) / max(1 - auc, 1e-6)) / 2
        tables = add_component(state.tables, component.params, weight, round_index)
        return BoostingState(tables, state.rounds + 1), EpochStats(stats.loss, target_count)

    def params(self, state: BoostingState) -> Params:
        return self.component_learner.export(state.tables)

    def describe(self) -> dict[str, Any]:
        return self.component_learner.describe()

    def compute_pair_distribution(self, tables: Params) -> np.ndarray:
        """Returns the next round's weight of each observed pair. The weights sum to 1."""
        weights = np.exp(-self.estimate_aucs(tables))
        return weights / weights.sum()

    def estimate_aucs(self, tables: Params) -> np.ndarray:
        """Returns, for each observed pair, the fraction of sampled unobserved items that score lower."""
        learner = self.component_learner
        return np.asarray(_estimate_aucs(strip_hyperparameters(learner.objective), tables, learner.constants))


def add_component(tables: Params, component: Params, weight: float, round_index: int) -> Params:
    """Returns tables that score as `tables` plus `weight` times `component`. The round's columns must be zero."""
    dim, width = component["users"].shape[1], tables["users"].shape[1]
    start = round_index * dim
    merged = {
        name: lax.dynamic_update_slice(tables[name], weight**0.5 * component[name][:, :dim], (0, start))
        for name in ("users", "items")
    }
    return merged | {"items": merged["items"].at[:, width:].add(weight * component["items"][:, dim:])}


@functools.partial(jax.jit, static_argnums=0)
def _estimate_aucs(objective: PairObjective, tables: Params, constants: PairConstants) -> Array:
    positives = constants.positives
    chunk_size = objective.group_size * (AUC_CHUNK_SIZE // objective.group_size)

    def estimate_chunk(start: Array) -> Array:
        pair_indices = jnp.minimum(start + jnp.arange(chunk_size), positives.pair_count - 1)
        rows = jnp.searchsorted(positives.offsets, pair_indices, side="right") - 1
        items = positives.get_items(rows, pair_indices - positives.offsets[rows])
        seeds = mix_bits(pair_indices.astype(jnp.uint32))
        pairs = objective.build_pairs(tables, constants, rows, items, seeds)
        negative_scores = pairs.sample_shared_candidates(AUC_SAMPLE_COUNT)[1]
        positive_scores = pairs.score(items[:, None]).reshape(len(negative_scores), -1, 1)
        inversion_counts = (negative_scores >= positive_scores).sum(axis=-1)
        return 1 - inversion_counts / jnp.maximum((negative_scores > -jnp.inf).sum(axis=-1), 1)

    aucs = lax.map(estimate_chunk, jnp.arange(0, positives.pair_count, chunk_size))
    return aucs.ravel()[: positives.pair_count]
