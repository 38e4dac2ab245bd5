"""The options that several sequence models declare, and the defaults that are derived from the data.

`docs/sequence-models.md` gives the reasons for the defaults.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxrec.data.interactions import Interactions
from jaxrec.data.queries import Seen
from jaxrec.models.options import AUTO, LinearRange, Multiples, Unless, option, round_to_two_digits
from jaxrec.ops.softmax.selection import SMALL_CATALOGUE

dim_option = partial(option, least=1, most=4096, search=Multiples((0.5, 1, 2)), affects_memory=True)
size_option = partial(option, least=1, affects_memory="training")
dropout_option = partial(option, least=0, below=1, traced=True, search=LinearRange(0.01, 0.7))
popularity_exponent_option = partial(
    option,
    description="Negatives are sampled in proportion to their event counts raised to this power.",
    least=0,
    most=4,
    traced=True,
    applies_when=Unless("negatives", 0),
)

SHORT_HISTORY_LENGTH, LONG_HISTORY_LENGTH = 5.5, 50  # Thresholds of the mean of `clipped_lengths`.
DENSE_TARGETS_PER_ITEM = 50
MIN_EPOCH_STEPS, MAX_EPOCH_STEPS = 80, 2000  # As far as the bounds on the batch size allow.
MIN_BATCH_SIZE, MAX_BATCH_SIZE = 4, 512
MAX_DECAY_EPOCHS = 40
MAX_EPOCH_DECAY = 80  # Of `weight_decay` times the steps in an epoch.


class _Preset(NamedTuple):
    """The default options for one kind of data. `step_count` and `min_epochs` set `decay_epochs`."""

    dropout: float
    input_dropout: float
    look_ahead: float
    label_smoothing: float
    weight_decay: float
    learning_rate: float
    length: int
    batch_size: int
    step_count: int
    min_epochs: int = 8


_SESSION_PRESET = _Preset(
    dropout=0.3,
    input_dropout=0.3,
    look_ahead=0.25,
    label_smoothing=0.0,
    weight_decay=0.2,
    learning_rate=5e-3,
    length=32,
    batch_size=128,
    step_count=1000,
)
_DENSE_PRESET = _Preset(
    dropout=0.2,
    input_dropout=0.2,
    look_ahead=0.0,
    label_smoothing=0.0,
    weight_decay=0.15,
    learning_rate=6e-3,
    length=50,
    batch_size=32,
    step_count=1850,
)
_SPARSE_PRESET = _Preset(
    dropout=0.5,
    input_dropout=0.4,
    look_ahead=0.5,
    label_smoothing=0.2,
    weight_decay=0.5,
    learning_rate=4e-3,
    length=50,
    batch_size=32,
    step_count=1250,
    min_epochs=15,
)


def has_long_histories(train: Interactions) -> bool:
    """Returns whether the mean clipped history length is at least `LONG_HISTORY_LENGTH`."""
    return bool(train.clipped_lengths.mean() >= LONG_HISTORY_LENGTH)


def compute_training_defaults(model: Any, train: Interactions, seen: Seen) -> dict[str, Any]:
    """Returns the default training options, which depend only on history lengths and the item count.

    Args:
        model: The `SequenceModel`. The defaults adapt to the options that it sets.
        train: The training set.
        seen: Whether seen items remain candidates.
    """
    target_count, is_long = len(train) - len(train.users), has_long_histories(train)
    preset, last_only = _select_preset(train), model.train_on == "last"
    if last_only:  # Each target costs a whole row.
        preset = preset._replace(length=20, batch_size=512)
    length = model.length or (200 if is_long and not last_only else preset.length)
    row_count = max(1, target_count if last_only else target_count / length)
    preferred_size = np.clip(preset.batch_size, row_count / MAX_EPOCH_STEPS, row_count / MIN_EPOCH_STEPS)
    batch_size = model.batch_size or round(np.clip(preferred_size, MIN_BATCH_SIZE, MAX_BATCH_SIZE))
    epoch_steps = row_count / batch_size

    # Decay acts in every step, so in a long epoch it would erase an item's embedding before its next event.
    weight_decay, learning_rate = (
        min(preset.weight_decay, MAX_EPOCH_DECAY / epoch_steps),
        preset.learning_rate,
    )
    if model.schedule_type == "constant":  # Training is longer, and must end at a low rate.
        learning_rate /= 4
    # A step shrinks the weights by the product of the two.
    weight_decay *= min(1, learning_rate / (model.learning_rate or learning_rate))
    # On a large catalogue, hiding seen items would rule out the fused softmax kernels.
    can_hide_seen = len(train.items) <= SMALL_CATALOGUE and not (
        last_only or model.repeat_head or model.negatives
    )
    return {
        "dropout": preset.dropout,
        # A lower explicit dropout is meant for the whole network.
        "input_dropout": min(preset.input_dropout, 1 if model.dropout is AUTO else model.dropout),
        "look_ahead": preset.look_ahead,
        "label_smoothing": 0 if model.negatives else preset.label_smoothing,
        "hide_seen": seen == "remove" and is_long and can_hide_seen,
        "length": length,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "weight_decay": round_to_two_digits(weight_decay),
        "decay_epochs": round(np.clip(preset.step_count / epoch_steps, preset.min_epochs, MAX_DECAY_EPOCHS)),
    }


def _select_preset(train: Interactions) -> _Preset:
    if train.clipped_lengths.mean() < SHORT_HISTORY_LENGTH:
        return _SESSION_PRESET
    targets_per_item = (train.clipped_lengths - 1).sum() / len(train.items)
    return _DENSE_PRESET if targets_per_item >= DENSE_TARGETS_PER_ITEM else _SPARSE_PRESET
