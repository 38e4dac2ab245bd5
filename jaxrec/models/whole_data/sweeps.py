"""The learner of the whole-data models: an epoch is one compiled sweep over the users and then the items."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol, Self

import jax
import numpy as np
from jax import Array

from jaxrec.data.batching.length_buckets import Bucket, Chunking
from jaxrec.distributed.devices import AXIS, Devices
from jaxrec.distributed.hardware import limit_blas_threads
from jaxrec.training.hyperparameters import bind_hyperparameters, get_hyperparameters, strip_hyperparameters
from jaxrec.training.learner import EpochStats, Learner, ProgressCallback
from jaxrec.types import Params

INIT_STDDEV = 0.01
MAX_SHARED_INIT_SIZE = 1 << 23  # In floats. Sampling more takes longer than compiling a second shape.
MAX_PADDING = 3 << 14  # In entries. A whole run over this many takes as long as compiling one more bucket.

SolverMethod = Literal["gradient", "cg", "exact", "coordinate"]
# Floats per chunk. A few passes over a chunk need it in the cache; a loop needs enough work per iteration.
CPU_CHUNK_SIZES = {"gradient": 1 << 16, "cg": 1 << 16, "exact": 1 << 18, "coordinate": 1 << 18}
ACCELERATOR_CHUNK_SIZE = 1 << 27
HOST_CHUNK_SIZE = 1 << 19
HOST_PADDING_FRACTION = 0.003  # In NumPy, another bucket costs almost nothing.
MAX_HOST_SWEEP_SIZE = 1 << 28  # Pairs times factors. Beyond it, XLA's faster sweeps repay their compilation.


class SweepSolver(Protocol):
    """A hashable dataclass that defines one epoch. Equal solvers share compiled code."""

    def __hash__(self) -> int: ...

    def sweep(self, state: Any, inputs: Any, axis_name: str | None) -> tuple[Any, Array]:
        """Returns the next state and the loss of `state`. Each device has a shard of the chunks in `inputs`."""


@dataclass(frozen=True, eq=False)
class SweepLearner(Learner):
    """Runs one `solver.sweep` per epoch.

    Attributes:
        solver: The update rule.
        inputs: The training data, from `place_buckets`.
        pair_count: The number of observed pairs, by which the reported loss is divided.
        devices: The devices that share each sweep.
        init_state: Maps a PRNG key to the initial state.
        export_params: Maps a state to the model's parameters.
        restore_state: Maps the model's parameters to a state, for a warm start.
    """

    solver: SweepSolver
    inputs: Any
    pair_count: int
    devices: Devices
    init_state: Callable[[Array], Any]
    export_params: Callable[[Any], Params]
    restore_state: Callable[[Params], Any]

    def init(self, key: Array) -> Any:
        return self.devices.replicate(self.init_state(key))

    def with_initial_params(self, params: Params) -> Self:
        return replace(self, init_state=lambda key: self.restore_state(params))

    def epoch(
        self, state: Any, key: Array, progress: ProgressCallback | None = None
    ) -> tuple[Any, EpochStats]:
        sweep = _compile_sweep(strip_hyperparameters(self.solver), self.devices)
        with limit_blas_threads(for_jax=True):
            state, hyperparameters = self.devices.replicate((state, get_hyperparameters(self.solver)))
            state, loss = jax.block_until_ready(sweep(self.inputs, state, hyperparameters))
        return state, EpochStats(loss / float(self.pair_count), self.pair_count)

    def params(self, state: Any) -> Params:
        return self.export_params(state)

    def lower(self, state: Any, key: Array, platform: str | None = None) -> jax.stages.Lowered:
        """Returns what `epoch` dispatches, lowered for `platform`."""
        sweep = _compile_sweep(strip_hyperparameters(self.solver), self.devices)
        traced = jax.jit(lambda *arguments: sweep(*arguments)).trace(
            self.inputs, state, get_hyperparameters(self.solver)
        )
        return traced.lower(lowering_platforms=None if platform is None else (platform,))

    def describe(self) -> dict[str, Any]:
        return self.devices.describe()


class HostSweepLearner(SweepLearner):
    """Runs the sweeps in NumPy, without compilation. For XLA, each bucket takes about a second to compile."""

    def init(self, key: Array) -> Any:
        return jax.device_get(self.init_state(key))

    def epoch(
        self, state: Any, key: Array, progress: ProgressCallback | None = None
    ) -> tuple[Any, EpochStats]:
        with limit_blas_threads(), np.errstate(all="ignore"):
            state, loss = self.solver.sweep(jax.device_get(state), self.inputs, None)
        return state, EpochStats(loss / float(self.pair_count), self.pair_count)


class SweepBackend(NamedTuple):
    """Where the sweeps run.

    Attributes:
        chunking: The limits on the chunks of the buckets.
        place_inputs: Prepares a pytree of buckets and other host arrays for the learner.
        learner_class: The learner that takes those inputs.
    """

    chunking: Chunking
    place_inputs: Callable[[Any], Any]
    learner_class: type[SweepLearner]


def choose_backend(devices: Devices, pair_count: int, width: int, method: SolverMethod) -> SweepBackend:
    """Returns NumPy for a short fit on a single CPU device, if `method` supports it; otherwise XLA."""
    if method == "cg" and devices.is_single_cpu and pair_count * width <= MAX_HOST_SWEEP_SIZE:
        chunking = Chunking(
            HOST_CHUNK_SIZE // width, HOST_CHUNK_SIZE, max_padding_fraction=HOST_PADDING_FRACTION
        )
        return SweepBackend(chunking, lambda inputs: inputs, HostSweepLearner)
    place_inputs = functools.partial(place_buckets, devices=devices)
    return SweepBackend(choose_chunking(devices, width, method), place_inputs, SweepLearner)


@functools.lru_cache(maxsize=16)
def _compile_sweep(static_solver: SweepSolver, devices: Devices) -> Callable:
    axis_name = AXIS if len(devices) > 1 else None

    def sweep(inputs: Any, state: Any, hyperparameters: Any) -> tuple[Any, Array]:
        return bind_hyperparameters(static_solver, hyperparameters).sweep(state, inputs, axis_name)

    return devices.map(sweep, updates=True)


def init_factors(key: Array, pair_counts: Sequence[np.ndarray], dim: int) -> tuple[Array, ...]:
    """Returns random user and item tables, in which a row's variance is inversely proportional to its pair count.

    With equal variances, popular items dominate every factor, and undoing that takes a sweep.
    """
    # Small tables share one shape, which compiles once. A row's values do not depend on the row count.
    shared_row_count = min(max(map(len, pair_counts)), MAX_SHARED_INIT_SIZE // dim)

    def init_table(table_key: Array, counts: np.ndarray) -> Array:
        variances = 1 / np.maximum(counts, 1)
        stddevs = (INIT_STDDEV * np.sqrt(variances / variances.mean())).astype(np.float32)
        shape = max(len(counts), shared_row_count), dim
        return jax.random.normal(table_key, shape)[: len(counts)] * stddevs[:, None]

    return tuple(map(init_table, jax.random.split(key), pair_counts))


def place_buckets(inputs: Any, devices: Devices) -> Any:
    """Shards every `Bucket` in the pytree `inputs` over `devices`, and replicates all other leaves."""
    return devices.distribute(inputs, is_split=lambda node: isinstance(node, Bucket))


def choose_chunking(devices: Devices, width: int, method: SolverMethod) -> Chunking:
    """Sizes chunks so that their vectors, and the "exact" solver's matrices, fit a CPU cache or fill a chip."""
    chunk_size = CPU_CHUNK_SIZES[method] if devices.hardware.platform == "cpu" else ACCELERATOR_CHUNK_SIZE
    max_row_count = max(1, 4 * chunk_size // width**2) if method == "exact" else chunk_size
    return Chunking(chunk_size // width, max_row_count, len(devices), MAX_PADDING)
