"""Selection of targets among held-out events, so that none is predicted from a copy and no user dominates."""

from collections.abc import Mapping

import numpy as np

from jaxrec.data.array_utils import stable_argsort
from jaxrec.data.duplicates import find_copies
from jaxrec.data.holdout import Holdout, Predict, Protocol
from jaxrec.data.interactions import Interactions
from jaxrec.data.ratings import mask_rated_events
from jaxrec.errors import InputError

# Under `predict="set"`, the fraction of an entirely held-out user's events that is predicted from the rest.
NEW_USER_TARGET_FRACTION = 0.2
# An outlier, such as a bot, exceeds both this multiple of the 90th percentile and this fraction of all events.
OUTLIER_FACTOR, OUTLIER_FRACTION, MIN_USER_COUNT = 20, 0.02, 10


def count_skipped(test_data: Interactions, is_held_out: np.ndarray) -> dict[str, int]:
    """Counts by cause the rows of a test file that reading skipped, or that were already known."""
    known_count = len(test_data) - int(is_held_out.sum())
    return {**test_data.source.get("skipped", {}), **({"known": known_count} if known_count > 0 else {})}


def build_holdout(
    data: Interactions, is_held_out: np.ndarray, protocol: Protocol, skipped: Mapping[str, int] | None = None
) -> Holdout | None:
    """Returns a holdout of the events in the mask `is_held_out` that are valid targets, or None if none is."""
    holdout = Holdout(data, is_held_out, protocol, skipped or {})
    if protocol.predict in ("next", "last"):
        check_ordered(data, f"Predicting the {protocol.predict} event")
        starts = 1 if protocol.predict == "next" else np.maximum(data.lengths - 1, 1)
        holdout = holdout.exclude(~mask_suffixes(data, starts), "history")
    elif protocol.predict == "set" or protocol.split == "users":
        holdout = holdout.exclude(_mask_new_user_histories(data, is_held_out), "history")
    if protocol.predict == "rating":
        is_separate_file = protocol.split == "given" and holdout.is_target.any()
        is_rated = mask_rated_events(data, holdout.is_target if is_separate_file else None)
        holdout = holdout.exclude(~is_rated, "unrated")
    if not holdout.is_target.any():
        return None
    holdout = holdout.exclude(_mask_leaking_copies(holdout), "copy")
    if protocol.predict != "set" or data.context is not None:  # Otherwise each user is one query.
        target_counts = np.add.reduceat(holdout.is_target, data.offsets[:-1], dtype=np.int64)
        holdout = holdout.exclude(find_outliers(target_counts).repeat(data.lengths), "outlier_user")
    return holdout if holdout.is_target.any() else None


def find_outliers(counts: np.ndarray) -> np.ndarray:
    """Returns a mask of the users with disproportionately large `counts`. Zeros are ignored."""
    if np.count_nonzero(counts) < MIN_USER_COUNT:
        return np.zeros(len(counts), bool)
    typical = np.quantile(counts[counts > 0], 0.9, method="lower")
    return counts > max(OUTLIER_FACTOR * typical, OUTLIER_FRACTION * counts.sum())


def find_protocol_copies(data: Interactions, split: str, predict: Predict) -> tuple[np.ndarray, np.ndarray]:
    """Applies `find_copies` with the key that distinguishes a user's events with one item under a protocol."""
    if not data.ordered or (predict == "rating" and (data.times is None or split == "random")):
        return find_copies(data, by_time=False)
    if data.times is None:  # In a sequence, the position distinguishes them.
        return np.empty(0, int), np.empty(0, int)
    return find_copies(data, by_time=True)


def mask_suffixes(data: Interactions, starts: np.ndarray | int) -> np.ndarray:
    """Returns a mask of each user's events from the position `starts[user]` on."""
    prefix_lengths = np.minimum(starts, data.lengths)
    run_lengths = np.stack([prefix_lengths, data.lengths - prefix_lengths], axis=1)
    return np.tile([False, True], len(data.users)).repeat(run_lengths.ravel())


def check_ordered(data: Interactions, purpose: str) -> None:
    """Raises an `InputError` that names `purpose` if `data` is unordered."""
    if not data.ordered:
        raise InputError(
            f"{purpose} needs ordered events, and these have no order. "
            "Pass `method='random'` and `predict='set'`, or order them with `time=` or `order='file'`."
        )


def _mask_new_user_histories(data: Interactions, is_held_out: np.ndarray) -> np.ndarray:
    """Masks the events that an entirely held-out user needs as a history."""
    lengths, is_new = data.lengths, np.logical_and.reduceat(is_held_out, data.offsets[:-1])
    target_counts = np.ceil(NEW_USER_TARGET_FRACTION * lengths).astype(int)
    is_target = mask_suffixes(data, np.where(is_new, np.maximum(lengths - target_counts, 1), 0))
    # Unordered events are sorted by item, so their last ones are not a uniform sample.
    if is_new.any() and not data.ordered:
        indices = np.flatnonzero(is_new.repeat(lengths))
        shuffled = np.random.default_rng(0).permutation(len(indices))
        user_indices = data.histories[is_new].compute_row_ids()
        is_target[indices] = is_target[indices[shuffled[stable_argsort(user_indices[shuffled])]]]
    return ~is_target


def _mask_leaking_copies(holdout: Holdout) -> np.ndarray:
    """Masks the events that have a copy in the training set or in their query's history."""
    protocol, is_held_out = holdout.protocol, holdout.is_target
    copies, originals = find_protocol_copies(holdout.interactions, protocol.split, protocol.predict)
    is_leaking = np.zeros(len(is_held_out), bool)
    is_leaking[originals[~(is_held_out[copies] & is_held_out[originals])]] = True
    is_leaking[copies] = is_leaking[originals] | (protocol.predict in ("next", "last"))
    return is_leaking
