"""The split methods. Each maps (data, fraction of its events, generator) to a mask of the events to hold out."""

from collections.abc import Callable

import numpy as np

from jaxrec.data.interactions import Interactions
from jaxrec.data.targets import find_outliers, mask_suffixes


def mask_last_events(data: Interactions, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Holds out each user's last event, unless it is the only one."""
    return mask_suffixes(data, np.maximum(data.lengths - 1, 1))


def mask_last_fraction(data: Interactions, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Holds out the last `fraction` of each user's events, but never the first event."""
    return mask_suffixes(data, np.maximum(data.lengths - np.round(fraction * data.lengths).astype(int), 1))


def mask_latest_events(data: Interactions, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Holds out all events after one point in time, which outlier users do not affect."""
    if data.times is None:
        return mask_latest_sessions(data, fraction, rng)
    is_outlier = find_outliers(data.lengths)
    times = data.times[~is_outlier.repeat(data.lengths)] if is_outlier.any() else data.times
    return data.times > np.quantile(times, 1 - fraction, method="lower")


def mask_latest_sessions(data: Interactions, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Holds out the sessions that end last. Without a session column, each user is one session."""
    offsets, is_outlier = data.offsets, find_outliers(data.lengths)
    if data.sessions is not None and data.times is not None:
        offsets = np.union1d(offsets, np.flatnonzero(np.diff(data.sessions)) + 1)
        is_outlier = is_outlier[data.find_users(offsets[:-1])]
    end_times = np.arange(len(offsets) - 1) if data.times is None else data.times[offsets[1:] - 1]
    return _mask_groups(np.diff(offsets), is_outlier, np.argsort(end_times, kind="stable")[::-1], fraction)


def mask_random_users(data: Interactions, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Holds out all events of random users."""
    return _mask_groups(data.lengths, find_outliers(data.lengths), rng.permutation(len(data.users)), fraction)


def mask_random_events(data: Interactions, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Holds out random events. Every user keeps one event for training."""
    is_candidate = np.ones(len(data), bool)
    is_candidate[data.offsets[:-1] + rng.integers(data.lengths)] = False
    candidates = np.flatnonzero(is_candidate)
    mask = np.zeros(len(data), bool)
    mask[rng.choice(candidates, min(round(fraction * len(data)), len(candidates)), replace=False)] = True
    return mask


def _mask_groups(
    lengths: np.ndarray, is_outlier: np.ndarray, order: np.ndarray, fraction: float
) -> np.ndarray:
    """Masks the first groups of `order` that total `fraction` of the non-outlier events. One group is kept."""
    weights = np.where(is_outlier, 0, lengths)
    group_count = np.searchsorted(np.cumsum(weights[order]), fraction * weights.sum()) + 1
    is_selected = np.zeros(len(lengths), bool)
    is_selected[order[: min(int(group_count), len(order) - 1)]] = True
    return is_selected.repeat(lengths)


SPLIT_METHODS: dict[str, Callable[[Interactions, float, np.random.Generator], np.ndarray]] = {
    "last": mask_last_events,
    "time": mask_latest_events,
    "fraction": mask_last_fraction,
    "random": mask_random_events,
    "users": mask_random_users,
    "none": lambda data, fraction, rng: np.zeros(len(data), bool),
}
ORDERED_METHODS = ("last", "time", "fraction")
