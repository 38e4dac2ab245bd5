"""The interface between a training algorithm and `fit` or a custom training loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrec.types import Params

State = TypeVar("State")


class EpochStats(NamedTuple):
    """Training statistics. Reading a field may wait for the device.

    Attributes:
        loss: The mean loss per target, or None if the learner has no loss.
        targets: The number of targets.
    """

    loss: Array | None
    targets: Array | int


ProgressCallback = Callable[[float, EpochStats], None]
"""Called with the completed fraction of an epoch and the statistics so far."""


class EpochProgress(NamedTuple):
    """The completed steps of an epoch, and their sums. Checkpoints store the fields in this order."""

    step_count: int = 0
    loss_sum: float = 0
    weight_sum: float = 0
    target_count: float = 0


class Learner(ABC, Generic[State]):
    """Fits one model to one training set. Its state is a pytree that holds everything needed to resume."""

    @property
    def max_epochs(self) -> int | None:
        """The number of epochs after which nothing is left to learn, or None if there is no such limit."""
        return None

    @abstractmethod
    def init(self, key: Array) -> State:
        """Returns the initial training state for the PRNG key `key`."""

    @abstractmethod
    def epoch(
        self, state: State, key: Array, progress: ProgressCallback | None = None
    ) -> tuple[State, EpochStats]:
        """Runs one pass over the training set.

        Args:
            state: The training state. It stays valid after the call.
            key: The epoch's PRNG key, for shuffling, sampling and dropout.
            progress: Called at intervals with the completed fraction and the statistics so far.

        Returns:
            The new state and the epoch's statistics.
        """

    def resume_epoch(
        self,
        state: State,
        key: Array,
        epoch_progress: EpochProgress,
        progress: ProgressCallback | None,
        should_checkpoint: Callable[[], bool],
    ) -> tuple[State, EpochStats | EpochProgress]:
        """Runs the remaining steps of an epoch.

        Args:
            state: The training state. Its buffers may be donated; do not use it after the call.
            key: The PRNG key with which the epoch was started.
            epoch_progress: The steps that are already complete.
            progress: Called at intervals with the completed fraction and the statistics so far.
            should_checkpoint: Polled between dispatches. If it returns True, the epoch may be suspended.

        Returns:
            The new state, and `EpochStats` if the epoch is complete or `EpochProgress` if it is suspended.
        """
        return self.epoch(state, key, progress)

    def lower_epoch(self, key: Array) -> jax.stages.Lowered | None:
        """Returns what `epoch(state, key)` dispatches, to compile it ahead; or None if that needs the state."""
        return None

    def prefetch(self, key: Array) -> None:
        """Starts any host work of a later `epoch` with this `key` in the background."""

    @abstractmethod
    def params(self, state: State) -> Params:
        """Returns the inference parameters of `state`, for a `Recommender`."""

    def with_initial_params(self, params: Params) -> "Learner | None":
        """Returns a learner that starts near the inference `params`, or None if it cannot warm-start."""
        return None

    def describe(self) -> dict[str, Any]:
        """Returns the choices that affect speed but not the result, for `Recommender.record`."""
        return {}


@dataclass(frozen=True, eq=False)
class Computed(Learner[Params]):
    """The learner of a model whose parameters are computed from the data in one step. They are its state.

    Attributes:
        template: A pytree with the structure of the parameters. Its leaves are ignored.
        compute: Returns the parameters. It is called at most once.
        target_count: The number of training targets to report.
    """

    template: Params
    compute: Callable[[], Params]
    target_count: int

    @property
    def max_epochs(self) -> int:
        return 1

    def init(self, key: Array) -> Params:
        return jax.tree.map(lambda _: np.zeros(1, np.float32), self.template)

    def epoch(
        self, state: Params, key: Array, progress: ProgressCallback | None = None
    ) -> tuple[Params, EpochStats]:
        return self._result, EpochStats(None, self.target_count)

    def params(self, state: Params) -> Params:
        return state

    @cached_property
    def _result(self) -> Params:
        return self.compute()


def create_host_rng(key: Array) -> np.random.Generator:
    """Returns a NumPy generator seeded with `key`, for shuffling on the host."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)).tolist())


def has_finite_values(tree: Any) -> bool:
    """Returns whether every element of every array in `tree` is finite. Only accelerators compile the check."""
    leaves = jax.tree.leaves(tree)
    arrays = [leaf for leaf in leaves if isinstance(leaf, Array)]
    if any(device.platform != "cpu" for array in arrays for device in array.devices()):
        return bool(_check_finite_in_one_dispatch(tree))
    shards = [shard.data for array in arrays for shard in array.addressable_shards if shard.replica_id == 0]
    return all(
        np.isfinite(x).all() for x in shards + [leaf for leaf in leaves if not isinstance(leaf, Array)]
    )


@jax.jit
def _check_finite_in_one_dispatch(tree: Any) -> Array:
    return jnp.array([jnp.isfinite(array).all() for array in jax.tree.leaves(tree)]).all()
