"""Training progress on standard error: a live bar on a terminal, and one line per validation."""

import time
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from jaxrec.engine.loop_state import LoopState
from jaxrec.training.learner import EpochStats


class ProgressBar:
    """Shows the progress from `state`. The time remaining assumes `max_epochs`, so it is an upper bound."""

    def __init__(self, state: LoopState, max_epochs: int, *, enabled: bool) -> None:
        self._console = Console(stderr=True, quiet=not enabled, highlight=False, markup=False)
        self._progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[status]}"),
            TimeRemainingColumn(compact=True),
            TextColumn("left"),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            speed_estimate_period=600,
            disable=not (enabled and self._console.is_terminal),
        )
        self._task = self._progress.add_task("", total=max_epochs, completed=state.epoch, status="compiling")
        self._max_epochs, self._initial_epoch, self._start_time = max_epochs, state.epoch, time.perf_counter()
        self.start_epoch(state)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def start_epoch(self, state: LoopState) -> None:
        """Starts or resumes the display of the epoch that follows `state`."""
        self._completed_epochs, self._initial_target_count = state.epoch, state.epoch_progress.target_count
        self._epoch_start_time = time.perf_counter()
        self._progress.update(self._task, description=f"epoch {state.epoch + 1}/{self._max_epochs}")

    def advance(self, epoch_fraction: float, stats: EpochStats) -> None:
        """Shows the completed fraction of the current epoch and its running statistics."""
        target_count = float(stats.targets) - self._initial_target_count
        status = _format_status(stats.loss, target_count / (time.perf_counter() - self._epoch_start_time))
        self._progress.update(self._task, completed=self._completed_epochs + epoch_fraction, status=status)

    def report(self, state: LoopState, metric: str) -> None:
        """Prints a line for the last completed epoch. An asterisk marks the best validation score so far."""
        entry = state.epoch_history[-1]
        line = f"epoch {state.epoch:>3}/{self._max_epochs}  "
        line += _format_status(entry["loss"], entry["targets_per_second"])
        if "validation" in entry:
            marker = "*" if state.best_epoch == state.epoch else " "
            line += f"  validation {metric} {entry['validation']:.4f} {marker}"
        epoch_seconds = (time.perf_counter() - self._start_time) / max(1, state.epoch - self._initial_epoch)
        if remaining_seconds := int(epoch_seconds * (self._max_epochs - state.epoch)):
            line += f"  at most {remaining_seconds // 60}:{remaining_seconds % 60:02} left"
        self._console.print(line, soft_wrap=True)


def _format_status(loss: Any, targets_per_second: float) -> str:
    return ("" if loss is None else f"loss {float(loss):.4f}  ") + f"{targets_per_second:,.0f} targets/s"
