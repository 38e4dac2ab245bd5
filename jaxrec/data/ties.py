"""Ties: one user's events with equal times, whose order may only reflect how the file was sorted."""

import numpy as np

from jaxrec.data.array_utils import map_in_threads, pack_keys
from jaxrec.data.interactions import Interactions

MIN_TIE_COUNT = 16  # Fewer may be sorted by chance.
MIN_SORTED_FRACTION = 0.9


def mask_ties(data: Interactions, users: slice) -> np.ndarray:
    """Masks the events of `users` that have the same time as that user's previous event."""
    assert data.times is not None
    offsets = data.offsets[users.start : users.stop + 1]
    times = data.times[offsets[0] : offsets[-1]]
    is_tied = np.concatenate([[False], times[1:] == times[:-1]])
    is_tied[offsets[:-1] - offsets[0]] = False
    return is_tied


def shuffle_sorted_ties(data: Interactions) -> Interactions:
    """Shuffles ties with a fixed seed if they are sorted by item id, and records their statistics in `source`."""
    if data.times is None:
        return data
    chunks = list(data.histories.iter_chunks())
    is_tied = np.concatenate(map_in_threads(lambda users: mask_ties(data, users), chunks))
    if not (tie_count := int(np.count_nonzero(is_tied))):
        return data
    is_sorted = _are_sorted_by_item(data, is_tied)
    # An export may sort by session or event type before the item.
    type_codes = None if data.event_types is None else data.event_types.codes
    if not is_sorted and (columns := [x for x in (data.sessions, type_codes) if x is not None]):
        is_comparable = is_tied.copy()
        for column in columns:
            is_comparable[1:] &= column[1:] == column[:-1]
        is_sorted = _are_sorted_by_item(data, is_comparable)
    if is_sorted:
        permutation, rng = np.arange(len(data)), np.random.default_rng(0)
        for users in chunks:
            start, stop = data.offsets[users.start], data.offsets[users.stop]
            keys = pack_keys(np.cumsum(~is_tied[start:stop]), rng.permutation(stop - start))
            permutation[start:stop] = start + np.argsort(keys)
        data = data.reorder(permutation)
    return data.with_source(tie_share=tie_count / len(data), tie_order="random" if is_sorted else "file")


def _are_sorted_by_item(data: Interactions, is_tied: np.ndarray) -> bool:
    """Returns whether ties ascend or descend by item id, as a number or as text. Users have equal weight."""
    if (tie_count := np.count_nonzero(is_tied)) < MIN_TIE_COUNT:
        return False
    indices = np.flatnonzero(is_tied)[:: 1 + tie_count // 100_000]
    user_indices = data.find_users(indices)
    weights = 1 / np.bincount(user_indices)[user_indices]
    previous, current = data.events[indices - 1], data.events[indices]
    as_text = [data.items.ids[items].astype(np.dtypes.StringDType()) for items in (previous, current)]
    ascending_fractions = [np.average(a < b, weights=weights) for a, b in ((previous, current), as_text)]
    return any(max(fraction, 1 - fraction) >= MIN_SORTED_FRACTION for fraction in ascending_fractions)
