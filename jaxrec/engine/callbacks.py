"""The callback interface of `fit`, and callbacks for a time limit and for TensorBoard."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from jaxrec.errors import InputError, require_extra
from jaxrec.models.base import Model
from jaxrec.serving.recommender import Recommender


@dataclass(frozen=True)
class Epoch:
    """The result of one epoch, as `fit` passes it to each callback.

    Attributes:
        model: The model, with its options resolved. For an ensemble, the member that is being trained.
        metric: The name of the validation metric.
        epoch: The epoch number, starting at 1.
        loss: The mean loss per target, or None if the model has no loss.
        train_seconds: Training time of all epochs so far, excluding compilation and validation.
        targets_per_second: Throughput in this epoch.
        recommender: Returns a recommender with the current parameters. Valid only until the callback returns.
        validation: The validation score, or None if this epoch was not validated.
    """

    model: Model
    metric: str
    epoch: int
    loss: float | None
    train_seconds: float
    targets_per_second: float
    recommender: Callable[[], Recommender]
    validation: float | None = None


Callback = Callable[[Epoch], bool | None]
"""Called after every epoch. Returning True stops training."""


def time_limit(seconds: float) -> Callback:
    """Limits the wall-clock time of training.

    Args:
        seconds: The limit, counted from this call.

    Returns:
        A callback that stops training after the first epoch that ends past the limit.
    """
    deadline = time.monotonic() + seconds
    return lambda epoch: time.monotonic() >= deadline


def tensorboard(log_directory: str | os.PathLike) -> Callback:
    """Logs training to TensorBoard. Requires the `tensorboard` extra.

    Args:
        log_directory: The directory for the event files. It is created if it does not exist.

    Returns:
        A callback that logs the loss, the throughput and the validation score under the model's name.
    """
    with require_extra("tensorboard", "Logging to TensorBoard"):
        from tensorboard.summary import Writer
    try:
        Path(log_directory).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {log_directory}: {error.strerror}.") from error
    writer = Writer(str(Path(log_directory).resolve()))

    def log_epoch(epoch: Epoch) -> None:
        scalars = {"loss": epoch.loss, "targets_per_second": epoch.targets_per_second}
        for name, value in (scalars | {epoch.metric: epoch.validation}).items():
            if value is not None:
                writer.add_scalar(f"{epoch.model.name}/{name}", value, epoch.epoch)
        writer.flush()

    return log_epoch
