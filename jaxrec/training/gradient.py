"""The host side of mini-batch gradient descent.

To keep the devices busy, one dispatch runs a *block* of steps while a thread builds the next block's batches.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, Generic, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrec.distributed.devices import Devices
from jaxrec.objectives.base import BatchSource, Objective
from jaxrec.training.hyperparameters import Hyperparameters, get_hyperparameters, strip_hyperparameters
from jaxrec.training.learner import EpochProgress, EpochStats, Learner, ProgressCallback, create_host_rng
from jaxrec.training.prefetch import Prefetcher
from jaxrec.training.train_step import TrainState, build_block_runner, build_state_initializer
from jaxrec.types import Params

MAX_BLOCK_STEPS = 128
# About half a second of arithmetic: dispatch overhead is then negligible, and progress and Ctrl-C are prompt.
BLOCK_FLOPS = {"cpu": 1e11, "gpu": 1e14, "tpu": 1e14}
MIN_BLOCK_COUNT = 2  # Per epoch on an accelerator, which waits for the first block unless it was prefetched.
TABLE_COPY_COUNT = 5  # The table, its gradient, two moments and an average.

ObjectiveT = TypeVar("ObjectiveT", bound=Objective, covariant=True)


@dataclass(frozen=True, eq=False)
class GradientLearner(Learner[TrainState], Generic[ObjectiveT]):
    """Minimises an objective's weighted mean loss. The result does not depend on the number of devices.

    Attributes:
        objective: The parameters, loss and optimiser.
        batch_source: The source of each epoch's batches.
        flops_per_step: A rough estimate, which only sets the number of steps in a block.
        averaging: Decay rate of the moving average of the parameters that `params` returns; 0 disables it.
        devices: The devices across which each batch is sharded.
        implementations: The selected kernel implementations, which `describe` reports.
        constants: A pytree of arrays that the objective reads but does not learn, such as a sampler's tables.
        initial_params: Inference parameters that replace randomly initialised ones.
        export: Converts trained parameters to inference parameters.
        restore: Converts `initial_params` to trained parameters: the inverse of `export`.
    """

    objective: ObjectiveT
    batch_source: BatchSource
    flops_per_step: float
    averaging: float = 0.0
    devices: Devices = field(default_factory=Devices)
    implementations: Mapping[str, Any] = field(default_factory=dict)
    constants: Any = None
    initial_params: Params = field(default_factory=dict)
    export: Callable[[Params], Params] = dict
    restore: Callable[[Params], Params] = dict
    _prefetchers: dict[bytes, Prefetcher] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "constants", self.devices.replicate(self.constants))

    def init(self, key: Array) -> TrainState:
        return self.devices.create(*self._get_initializer(key))

    def with_initial_params(self, params: Params) -> Self:
        return replace(self, initial_params=params)

    def batches(self, key: Array) -> Iterator[Any]:
        """Yields this host's shard of each batch of `epoch(state, key)`, for `step`."""
        for block in self._build_blocks(key, 1):
            yield jax.tree.map(lambda x: x[0], block)

    def step(self, state: TrainState, batch: Any, key: Array) -> tuple[TrainState, EpochStats]:
        """Applies one update.

        Args:
            state: The training state. It stays valid after the call.
            batch: A batch from `batches`.
            key: A PRNG key. It may be the same at every step, since the step number is folded into it.

        Returns:
            The new state and the step's statistics.
        """
        block = jax.tree.map(lambda x: np.asarray(x)[None], batch)
        return self._run_host_block(self.devices.replicate(state), block, key, donate=False)

    def blocks(self, key: Array) -> Iterator[Any]:
        """Yields the batches of `epoch(state, key)` stacked in blocks of about half a second, for `run`."""
        return Prefetcher(self._build_blocks(key, self._steps_per_block))

    def run(self, state: TrainState, block: Any, key: Array) -> tuple[TrainState, EpochStats]:
        """Applies all updates of a block in one dispatch.

        Args:
            state: The training state. Its buffers are donated; do not use it after the call.
            block: Stacked batches from `blocks`.
            key: A PRNG key. It may be the same for every block, since the step number is folded into it.

        Returns:
            The new state and the block's statistics.
        """
        return self._run_host_block(state, block, key, donate=True)

    def epoch(
        self, state: TrainState, key: Array, progress: ProgressCallback | None = None
    ) -> tuple[TrainState, EpochStats]:
        state_copy = self._copy_tree(self.devices.replicate(state))
        state, stats = self.resume_epoch(state_copy, key, EpochProgress(), progress, lambda: False)
        assert isinstance(stats, EpochStats)
        return state, stats

    def prefetch(self, key: Array) -> None:
        if len(self._prefetchers) > 1:  # Only two epochs can be pending. A resumed run leaves an older one.
            del self._prefetchers[next(iter(self._prefetchers))]
        self._prefetchers[_to_bytes(key)] = self._prefetch_blocks(key, self._steps_per_block)

    def resume_epoch(
        self,
        state: TrainState,
        key: Array,
        epoch_progress: EpochProgress,
        progress: ProgressCallback | None,
        should_checkpoint: Callable[[], bool],
    ) -> tuple[TrainState, EpochStats | EpochProgress]:
        completed_steps = epoch_progress.step_count
        # The checkpoint may come from other devices, whose blocks had another size.
        steps_per_block = math.gcd(self._steps_per_block, completed_steps)
        state, sums = self.devices.replicate(state), np.array([*epoch_progress[1:], 0], float)
        blocks = self._prefetchers.pop(_to_bytes(key), None)
        if completed_steps or blocks is None:
            blocks = self._prefetch_blocks(key, steps_per_block, completed_steps // steps_per_block)
        run_block = self._get_runner(self.batch_source.batch_size)
        pending_sums: list[Array] = []
        try:
            for block in blocks:
                # All hosts must suspend together, so their requests are summed on the devices with the loss.
                state, block_sums = run_block(*self._build_arguments(state, block, key, should_checkpoint()))
                pending_sums.append(block_sums)
                fraction = completed_steps / self.batch_source.step_count  # Without this block.
                completed_steps += steps_per_block
                # Wait only for the previous block, so that the device always has the next one queued.
                if len(pending_sums) > 1:
                    sums += np.asarray(pending_sums.pop(0))
                    if progress is not None:
                        progress(fraction, _to_stats(sums))
                    if sums[-1]:  # A host has requested a checkpoint.
                        break
        except BaseException:
            jax.block_until_ready(pending_sums)  # XLA can crash if Python exits while a block runs.
            raise
        sums += np.asarray(pending_sums[0])
        if completed_steps == self.batch_source.step_count:
            return state, _to_stats(sums)
        return state, EpochProgress(completed_steps, *sums[:-1].tolist())

    def params(self, state: TrainState) -> Params:
        # The state's buffers may be donated later.
        params = self._copy_tree(state.params | (state.average or {}))
        return self.export(self.devices.whole(params))

    def describe(self) -> dict[str, Any]:
        return {**self.devices.describe(), "sharded": list(self._sharded_names), **self.implementations}

    def lower(self, state: TrainState, key: Array, platform: str | None = None) -> jax.stages.Lowered:
        """Lowers the first block of `epoch(state, key)` for `platform`, to inspect its code or its memory use."""
        arguments = self._build_arguments(state, next(self._prefetch_blocks(key, self._steps_per_block)), key)
        traced = jax.jit(self._get_runner(self.batch_source.batch_size), donate_argnums=1).trace(*arguments)
        return traced.lower(lowering_platforms=None if platform is None else (platform,))

    def lower_epoch(self, key: Array) -> jax.stages.Lowered:
        self.prefetch(key)
        state = self.devices.create_abstract(*self._get_initializer(key))
        arguments = self._build_arguments(state, self._prefetchers[_to_bytes(key)].peek(), key)
        return self._get_runner(self.batch_source.batch_size).lower(*arguments)

    def _copy_tree(self, tree: Any) -> Any:
        if self.devices.hardware.platform == "cpu":  # Avoids a compilation for each shape of `tree`.
            return jax.device_put(tree, may_alias=False)
        return _copy_in_one_dispatch(tree)

    def _get_initializer(self, key: Array) -> tuple:
        """Returns the function that creates the state, followed by its arguments."""
        # Copied to the host first, since the parameters may be on other devices.
        initial_params = self.initial_params and self.restore(jax.device_get(self.initial_params))
        initial_params = self.devices.split_tables(initial_params, self._sharded_names)
        has_average, batch_size = bool(self.averaging), self.batch_source.batch_size
        init_state = build_state_initializer(
            self._static_objective, has_average, batch_size, self.devices, self._sharded_names
        )
        return init_state, key, initial_params, self._hyperparameters

    @cached_property
    def _static_objective(self) -> Objective:
        return strip_hyperparameters(self.objective)

    @cached_property
    def _hyperparameters(self) -> Hyperparameters:
        return self.devices.replicate(get_hyperparameters(self.objective))

    @cached_property
    def _sharded_names(self) -> tuple[str, ...]:
        devices = self.devices
        may_shard = devices.memory_bytes < math.inf if devices.shard_tables is None else devices.shard_tables
        if len(devices) == 1 or not may_shard:  # Avoids tracing the network.
            return ()
        shapes = jax.eval_shape(self.objective.init, jax.random.key(0))
        return devices.select_tables_to_shard(shapes, self.objective.shardable_tables, TABLE_COPY_COUNT)

    @property
    def _steps_per_block(self) -> int:
        """A divisor of the epoch's step count, so that all blocks have one shape and compile once."""
        platform, step_count = self.devices.hardware.platform, self.batch_source.step_count
        limit = BLOCK_FLOPS[platform] * len(self.devices) / self.flops_per_step
        if platform != "cpu":
            limit = min(limit, step_count / MIN_BLOCK_COUNT)
        return max(n for n in range(1, MAX_BLOCK_STEPS + 1) if step_count % n == 0 and n <= max(1, limit))

    def _build_blocks(self, key: Array, steps_per_block: int) -> Iterator[Any]:
        row_slice = self.devices.get_host_slice(self.batch_source.batch_size)
        return self.batch_source.blocks(create_host_rng(key), steps_per_block, row_slice)

    def _prefetch_blocks(self, key: Array, steps_per_block: int, first_block: int = 0) -> Prefetcher:
        """Builds an epoch's blocks and transfers them to the devices, in the background."""
        devices, batch_size = self.devices, self.batch_source.batch_size  # Avoids a reference cycle.
        blocks = islice(self._build_blocks(key, steps_per_block), first_block, None)
        return Prefetcher(devices.put_shards(devices.shard(x, axis=1, row_count=batch_size)) for x in blocks)

    def _run_host_block(
        self, state: TrainState, block: Any, key: Array, donate: bool
    ) -> tuple[TrainState, EpochStats]:
        """Runs an unsharded `block`. With several hosts it has this host's rows of a batch; with one, any rows."""
        is_single_host = self.devices == self.devices.local
        batch_size = jax.tree.leaves(block)[0].shape[1] if is_single_host else self.batch_source.batch_size
        block = self.devices.shard(block, axis=1, row_count=batch_size)
        state, sums = self._get_runner(batch_size, donate)(*self._build_arguments(state, block, key))
        return state, _to_stats(sums)

    def _get_runner(self, batch_size: int, donate: bool = True) -> Any:
        return build_block_runner(self._static_objective, self.averaging, batch_size, self.devices, donate)

    def _build_arguments(
        self, state: TrainState, block: Any, key: Array, should_checkpoint: bool = False
    ) -> tuple:
        """Returns the runner's arguments for a `block` that has a leading device axis."""
        scalars = map(self.devices.broadcast, (jax.random.key_data(key), np.float32(should_checkpoint)))
        return (block, *scalars), state, self.constants, self._hyperparameters


def _to_bytes(key: Array) -> bytes:
    return np.asarray(jax.random.key_data(key)).tobytes()


def _to_stats(sums: Any) -> EpochStats:
    loss_sum, weight_sum, target_count, _ = sums
    # Avoids 0 / 0 without reading `weight_sum`, which may still be on a device.
    return EpochStats(loss_sum / (weight_sum + (weight_sum == 0)), target_count)


@jax.jit
def _copy_in_one_dispatch(tree: Any) -> Any:
    return jax.tree.map(jnp.copy, tree)
