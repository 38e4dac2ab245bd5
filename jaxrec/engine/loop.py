"""The training loop of every model: epochs, validation, early stopping, checkpoints and callbacks."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property

import jax

from jaxrec.data.holdout import Holdout
from jaxrec.distributed import multihost
from jaxrec.distributed.devices import Devices
from jaxrec.engine.callbacks import Callback, Epoch
from jaxrec.engine.checkpointing import Checkpointer
from jaxrec.engine.loop_state import LoopState
from jaxrec.engine.progress import ProgressBar
from jaxrec.engine.timing import Stopwatch
from jaxrec.errors import InputError
from jaxrec.evaluation import resolve_validation_metric
from jaxrec.evaluation.validation import Validator
from jaxrec.models.base import Model
from jaxrec.serving.recommender import Recommender
from jaxrec.training.learner import EpochProgress, Learner, has_finite_values
from jaxrec.types import Params

DIVERGENCE_FACTOR = 1e6  # Training has diverged if the loss exceeds the first epoch's by this factor.


@dataclass(frozen=True, eq=False)
class TrainingLoop:
    """The training loop, configured with the resolved arguments of `fit`."""

    model: Model
    learner: Learner
    build_recommender: Callable[[Params], Recommender]
    validation: Holdout | None
    metric: str
    max_epochs: int
    patience: int
    callbacks: Sequence[Callback]
    devices: Devices

    def run(
        self, state: LoopState, key: jax.Array, checkpointer: Checkpointer | None, progress_bar: ProgressBar
    ) -> tuple[LoopState, bool]:
        """Trains from `state` to the end. Returns the final state, and whether a callback stopped training."""
        validate_every, stopped_by_callback = self.model.schedule.validate_every, False
        should_suspend = checkpointer.should_suspend_epoch if checkpointer else lambda: False

        while not stopped_by_callback and self._should_continue(state):
            state = self._train_epoch(state, key, should_suspend, progress_bar)
            is_validation_epoch = not state.is_mid_epoch and state.epoch % validate_every == 0
            if is_validation_epoch:
                state = self._validate(state)
            if checkpointer:  # Before printing, which fails if a signal has closed the output pipe.
                checkpointer.save_if_due(state)
            if is_validation_epoch:
                progress_bar.report(state, self.metric)
            if not state.is_mid_epoch:
                stopped_by_callback = self._run_callbacks(state) and self._should_continue(state)
            if checkpointer:
                checkpointer.raise_if_interrupted()

        if checkpointer:
            checkpointer.save_if_due(state, force=True)
            checkpointer.raise_if_interrupted()
        if state.epoch % validate_every:  # Not checkpointed, because a longer run would not validate here.
            state = self._validate(state)
            progress_bar.report(state, self.metric)
        if self.validation is None:
            params = self.learner.params(state.learner_state)
            state = replace(state, best_params=params, best_epoch=state.epoch)
        return state, stopped_by_callback

    def init(self, init_key: jax.Array, train_key: jax.Array) -> LoopState:
        """Returns the initial state. On an accelerator, compiles the training step and validation concurrently."""
        # On a CPU the extra validation costs too much, and multiple hosts must dispatch in the same order.
        precompile = self.devices.hardware.platform != "cpu" and jax.process_count() == 1
        with Stopwatch() as stopwatch, ThreadPoolExecutor() as pool:
            # The futures are not awaited for errors: the real call raises the same error later.
            if precompile and (lowered := self.learner.lower_epoch(jax.random.fold_in(train_key, 0))):
                pool.submit(lowered.compile)
            learner_state = self.learner.init(init_key)
            if precompile:
                pool.submit(has_finite_values, learner_state)
            if precompile and self.validation is not None and self.max_epochs > 1:
                pool.submit(lambda: self._compute_score(self.learner.params(learner_state)))
        compile_seconds = stopwatch.compile_seconds + (stopwatch.seconds if precompile else 0)
        return LoopState(learner_state).add_seconds(compile=compile_seconds)

    def _should_continue(self, state: LoopState) -> bool:
        max_epochs_since_best = self.patience * self.model.schedule.validate_every
        stop_early = self.validation is not None and state.epoch - state.best_epoch >= max_epochs_since_best
        return state.is_mid_epoch or (state.epoch < self.max_epochs and not stop_early)

    def _train_epoch(
        self, state: LoopState, key: jax.Array, should_suspend: Callable[[], bool], progress_bar: ProgressBar
    ) -> LoopState:
        """Trains to the end of the epoch, or until `should_suspend()`. May donate `state.learner_state`."""
        epoch_key = jax.random.fold_in(key, state.epoch)
        if state.epoch + 1 < self.max_epochs:
            self.learner.prefetch(jax.random.fold_in(key, state.epoch + 1))
        progress_bar.start_epoch(state)
        with Stopwatch() as stopwatch:
            learner_state, stats = jax.block_until_ready(
                self.learner.resume_epoch(
                    state.learner_state, epoch_key, state.epoch_progress, progress_bar.advance, should_suspend
                )
            )
        state = replace(state, learner_state=learner_state)
        state = state.add_seconds(train=stopwatch.seconds, compile=stopwatch.compile_seconds)
        loss = None if isinstance(stats, EpochProgress) or stats.loss is None else float(stats.loss)
        self._check_divergence(state, loss or 0)
        if isinstance(stats, EpochProgress):
            return replace(state, epoch_progress=stats)

        progress_bar.advance(1, stats)
        previous_seconds = state.epoch_history[-1]["train_seconds"] if state.epoch else 0
        entry = {
            "epoch": state.epoch + 1,
            "loss": loss,
            "train_seconds": state.seconds["train"],
            "targets_per_second": float(stats.targets) / (state.seconds["train"] - previous_seconds),
        }
        return replace(
            state,
            epoch_progress=EpochProgress(),
            target_count=state.target_count + float(stats.targets),
            epoch_history=[*state.epoch_history, entry],
        )

    def _check_divergence(self, state: LoopState, loss: float) -> None:
        first_loss = abs(state.epoch_history[0]["loss"] or 0) if state.epoch else math.inf
        is_bounded = abs(loss) < DIVERGENCE_FACTOR * max(first_loss, 1)
        if multihost.is_true_on_any_host(not (is_bounded and has_finite_values(state.learner_state))):
            raise InputError(f"Training diverged in epoch {state.epoch + 1}. {self.model.divergence_hint}")

    def _validate(self, state: LoopState) -> LoopState:
        """Records the validation score of the last epoch, and keeps its parameters if they are the best."""
        if self.validation is None:
            return state
        params = self.learner.params(state.learner_state)
        with Stopwatch() as stopwatch:
            score = multihost.broadcast_from_primary(self._compute_score(params))
        state = state.add_seconds(validation=stopwatch.seconds, compile=stopwatch.compile_seconds)
        *earlier_entries, entry = state.epoch_history
        state = replace(state, epoch_history=[*earlier_entries, entry | {"validation": score}])
        sign = resolve_validation_metric(self.metric, self.model, self.validation)[1].sign
        if state.best_score is not None and sign * (score - state.best_score) <= 0:
            return state
        return replace(state, best_params=params, best_epoch=state.epoch, best_score=score)

    def _compute_score(self, params: Params) -> float:
        return self._validator.compute_score(self.build_recommender(params))

    @cached_property
    def _validator(self) -> Validator:
        assert self.validation is not None
        return Validator(self.validation, self.metric)

    def _run_callbacks(self, state: LoopState) -> bool:
        """Calls every callback. Returns whether one of them, on any host, requests a stop."""

        def build_recommender() -> Recommender:
            return self.build_recommender(self.learner.params(state.learner_state))

        epoch = Epoch(self.model, self.metric, recommender=build_recommender, **state.epoch_history[-1])
        stop_requests = [callback(epoch) for callback in self.callbacks]
        return multihost.is_true_on_any_host(any(stop_requests))
