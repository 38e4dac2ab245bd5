"""When the training loop saves a checkpoint, and how it resumes from one."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from jaxrec.distributed import multihost
from jaxrec.distributed.devices import Devices
from jaxrec.distributed.sharded_table import is_sharded
from jaxrec.engine.checkpoint_format import load_checkpoint, load_metadata, lock_checkpoint, save_checkpoint
from jaxrec.engine.interrupts import DeferredInterrupts
from jaxrec.engine.loop_state import LoopState
from jaxrec.engine.run_identity import complete_identity
from jaxrec.errors import InputError
from jaxrec.models.base import Model

MAX_OVERHEAD_FRACTION = 0.05  # Time spent saving, relative to the time between saves.
MID_EPOCH_INTERVAL_SECONDS = 600


class Checkpointer:
    """Saves and restores the `LoopState` of the runs that have one `run_identity`."""

    def __init__(
        self, directory: Path, run_identity: dict[str, Any], devices: Devices, interrupts: DeferredInterrupts
    ) -> None:
        self._directory, self._devices, self._interrupts = directory, devices, interrupts
        self._run_identity = json.loads(json.dumps(run_identity))  # As it is read back: tuples are lists.
        self._saved_position = (0, 0)
        self._last_save_time, self._last_save_seconds = time.monotonic(), 0.0
        self._is_interrupted = False

    def should_suspend_epoch(self) -> bool:
        """Returns whether the learner should suspend its epoch, so that a checkpoint can be saved."""
        return self._is_due(MID_EPOCH_INTERVAL_SECONDS)

    def save_if_due(self, state: LoopState, *, force: bool = False) -> None:
        """Saves `state` after an interrupt, in a suspended epoch, or if the overhead allows. All hosts call it."""
        self._is_interrupted = multihost.is_true_on_any_host(self._interrupts.pending_signal)
        is_required = force or self._is_interrupted or state.is_mid_epoch
        is_due = is_required or multihost.is_true_on_any_host(self._is_due(0))
        if not is_due or state.position == self._saved_position:
            return
        start_time = time.monotonic()
        metadata = {"identity": self._run_identity, "run": state.to_json()}
        learner_state = self._devices.whole(state.learner_state)
        multihost.run_on_primary(
            lambda: save_checkpoint(self._directory, metadata, learner_state, state.best_params)
        )
        self._saved_position, self._last_save_time = state.position, time.monotonic()
        self._last_save_seconds = self._last_save_time - start_time

    def raise_if_interrupted(self) -> None:
        """Delivers the deferred signal, if the last `save_if_due` found one on any host."""
        if self._is_interrupted:
            self._interrupts.deliver()

    def restore(self, initial_state: LoopState, model: Model, max_epochs: int) -> LoopState:
        """Returns the saved state, sharded like `initial_state`; or `initial_state` if there is no checkpoint."""
        metadata = load_metadata(self._directory)
        multihost.check_same_on_all_hosts(
            lambda: metadata, f"The hosts find different checkpoints in {self._directory}. It must be shared."
        )
        if metadata is None:
            return initial_state
        state = LoopState.from_json(metadata["run"])
        self._check_resumable(
            complete_identity(metadata["identity"], model), state.epoch + state.is_mid_epoch, max_epochs
        )
        leaves, best_params = load_checkpoint(self._directory, initial_state.learner_state)
        templates, structure = jax.tree.flatten(initial_state.learner_state, is_leaf=is_sharded)
        leaves = [
            self._devices.split_table(leaf) if is_sharded(template) else leaf
            for leaf, template in zip(leaves, templates, strict=True)
        ]
        self._saved_position = state.position
        return replace(state, learner_state=jax.tree.unflatten(structure, leaves), best_params=best_params)

    def _check_resumable(self, saved_identity: dict[str, Any], saved_epoch: int, max_epochs: int) -> None:
        hint = "Repeat the original arguments, or omit `resume` to train from scratch."
        for name, value in self._run_identity.items():
            if (saved_value := saved_identity.get(name)) != value:
                detail = "" if name.endswith("data") else f" ({saved_value}, not {value})"
                raise InputError(f"The checkpoint in {self._directory} differs in its {name}{detail}. {hint}")
        if saved_epoch > max_epochs:
            raise InputError(
                f"The checkpoint in {self._directory} is at epoch {saved_epoch}, "
                f"past `epochs={max_epochs}`. {hint}"
            )

    def _is_due(self, min_interval_seconds: float) -> bool:
        interval = max(min_interval_seconds, self._last_save_seconds / MAX_OVERHEAD_FRACTION)
        elapsed_seconds = time.monotonic() - self._last_save_time
        return self._interrupts.pending_signal is not None or elapsed_seconds >= interval


@contextmanager
def open_checkpointer(directory: Path, identity: dict[str, Any], devices: Devices) -> Iterator[Checkpointer]:
    """Yields a `Checkpointer`. Meanwhile `directory` is locked, and SIGINT and SIGTERM are deferred."""
    with ExitStack() as stack:
        multihost.run_on_primary(lambda: stack.enter_context(lock_checkpoint(directory)))
        yield Checkpointer(directory, identity, devices, stack.enter_context(DeferredInterrupts()))
