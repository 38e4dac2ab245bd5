"""The state of the training loop: everything that a checkpoint holds."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from jaxrec.training.learner import EpochProgress
from jaxrec.types import Params

_FIELDS_BY_JSON_KEY = {
    "place": "epoch_progress",
    "best_epoch": "best_epoch",
    "best_score": "best_score",
    "targets": "target_count",
    "seconds": "seconds",
    "curve": "epoch_history",
}


@dataclass(frozen=True, eq=False)
class LoopState:
    """The state between two calls to the learner.

    Attributes:
        learner_state: The learner's pytree.
        epoch_progress: The completed steps of a suspended epoch; zero between epochs.
        best_params: The parameters after `best_epoch`.
        best_epoch: The epoch with the best validation score, starting at 1.
        best_score: The validation score of `best_epoch`.
        target_count: The number of training targets in all completed epochs.
        seconds: The total time of each phase.
        epoch_history: The statistics of each completed epoch, under the field names of `Epoch`.
    """

    learner_state: Any
    epoch_progress: EpochProgress = EpochProgress()
    best_params: Params = field(default_factory=dict)
    best_epoch: int = 0
    best_score: float | None = None
    target_count: float = 0
    seconds: dict[str, float] = field(default_factory=lambda: {"train": 0, "compile": 0, "validation": 0})
    epoch_history: list[dict[str, Any]] = field(default_factory=list)

    @property
    def epoch(self) -> int:
        """The number of completed epochs."""
        return len(self.epoch_history)

    @property
    def position(self) -> tuple[int, int]:
        """The number of completed epochs, and of completed steps in the next."""
        return self.epoch, self.epoch_progress.step_count

    @property
    def is_mid_epoch(self) -> bool:
        return self.position[1] > 0

    def add_seconds(self, **seconds: float) -> Self:
        """Returns the state with `seconds` added to the totals of the named phases."""
        totals = {phase: total + seconds.get(phase, 0) for phase, total in self.seconds.items()}
        return replace(self, seconds=totals)

    def summarize(self) -> dict[str, Any]:
        """Returns the loop's entries of `Recommender.record`."""
        return {
            "epochs": self.epoch,
            "best_epoch": self.best_epoch,
            "best_score": self.best_score,
            **{f"{phase}_seconds": total for phase, total in self.seconds.items()},
            "targets_per_second": self.target_count / self.seconds["train"],
            "curve": self.epoch_history,
        }

    def to_json(self) -> dict[str, Any]:
        """Returns the fields that hold no arrays, under the keys of the checkpoint format."""
        return {key: getattr(self, name) for key, name in _FIELDS_BY_JSON_KEY.items()}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        """Inverts `to_json`. The result has no learner state and no best parameters."""
        fields = {name: values[key] for key, name in _FIELDS_BY_JSON_KEY.items()}
        return cls(None, EpochProgress(*fields.pop("epoch_progress")), **fields)
