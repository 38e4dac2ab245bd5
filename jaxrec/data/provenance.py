"""Tracking of the events that a model was trained on, so that evaluation excludes them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxrec.data.array_utils import concatenate_ranges, map_in_threads, pack_keys
from jaxrec.data.filters import is_cut_into_sessions
from jaxrec.data.holdout import Holdout
from jaxrec.data.interactions import Interactions
from jaxrec.data.overlap import find_matching_events, find_originals, find_overlap

# Two files without user ids have the same line numbering if this fraction of lines start with the same item.
MIN_EQUAL_LINE_FRACTION = 0.75


class EventSubset(NamedTuple):
    """The events of `interactions` that the Boolean `mask` selects, or all of them if it is None."""

    interactions: Interactions
    mask: np.ndarray | None = None


def find_trained_events(training: Iterable[EventSubset], holdout: Holdout) -> np.ndarray:
    """Returns a mask, over all events of `holdout`, of the targets that are in `training`."""
    is_trained = np.zeros(len(holdout.interactions), bool)
    for subset in training:
        is_trained |= _find_in_subset(subset, holdout)
    return is_trained & holdout.is_target


def add_earlier_training(train: Interactions, earlier: Iterable[EventSubset]) -> tuple[EventSubset, ...]:
    """Returns `train`, followed by the events of the `earlier` training sets that it lacks."""
    subsets = [EventSubset(train)]
    for data, mask in earlier:
        if data is train:
            continue
        is_missing = ~find_matching_events(train, data)
        if mask is not None:
            is_missing &= mask
        if is_missing.any():
            # Without times, a pair's events are identified by their occurrence number, so all must be kept.
            subset = EventSubset(data, mask) if data.times is None else EventSubset(data.select(is_missing))
            subsets.append(subset)
    return tuple(subsets)


def rebase_subset(subset: EventSubset, data: Interactions) -> EventSubset:
    """Returns `subset` as a mask over `data` if its histories are prefixes of those there; else unchanged."""
    source = subset.interactions
    if source is data or subset.mask is not None or (source.order, source.named) != (data.order, data.named):
        return subset
    users, items = data.users.find(source.users.ids), data.items.find(source.items.ids)
    if (users < 0).any() or (data.lengths[users] < source.lengths).any():
        return subset
    lengths, mask = source.lengths, np.zeros(len(data), bool)
    for chunk in source.histories.iter_chunks():
        indices = concatenate_ranges(data.offsets[users[chunk]], lengths[chunk])
        rows = slice(source.offsets[chunk.start], source.offsets[chunk.stop])
        has_equal_times = source.times is None or (
            data.times is not None and (data.times[indices] == source.times[rows]).all()
        )
        if not has_equal_times or (data.events[indices] != items[source.events[rows]]).any():
            return subset
        mask[indices] = True
    return EventSubset(data, mask)


def _find_in_subset(subset: EventSubset, holdout: Holdout) -> np.ndarray:
    (known, mask), data = subset, holdout.interactions
    is_timed = known.times is not None and data.times is not None
    if not is_timed and not (known.named and data.named) and not _have_same_numbering(known, data):
        return find_overlap(known if mask is None else known.select(mask), data)[0]

    resolution = max(known.time_resolution, data.time_resolution)
    if is_timed and any(map(is_cut_into_sessions, (known, data))):
        return find_matching_events(known if mask is None else known.select(mask), data, resolution)

    # Only the few (user, item) pairs that are both trained on and held out need an exact comparison.
    indices = np.flatnonzero(holdout.is_target)
    users, user_indices = np.unique(data.find_users(indices), return_inverse=True)
    known_users = known.users.find(data.users.ids[users])[user_indices]
    known_items = known.items.find(data.items.ids)[data.events[indices]]
    is_possible = (known_users >= 0) & (known_items >= 0)
    if known.times is not None and data.times is not None:
        is_possible &= data.times[indices] < known.times[known.offsets[known_users + 1] - 1] + resolution
    is_candidate = _mask_pairs(known, known_users[is_possible], known_items[is_possible])
    is_candidate = is_candidate if mask is None else is_candidate & mask
    is_trained = np.zeros(len(data), bool)
    if not is_candidate.any():
        return is_trained
    is_related = _mask_pairs(data, users[user_indices[is_possible]], data.events[indices[is_possible]])
    known = replace(known, item_features=None).select(is_candidate)
    related = replace(data, item_features=None).select(is_related)
    if is_timed or (data.ordered and holdout.protocol.split != "random"):
        is_trained[is_related] = find_matching_events(known, related, resolution)
    else:  # A pair's events are indistinguishable, so a held-out one is new if training has fewer of them.
        related_pairs = pack_keys(related.histories.compute_row_ids(), related.events)
        is_trained[is_related] = ~np.isin(related_pairs, related_pairs[find_originals(known, related) < 0])
    return is_trained


def _mask_pairs(data: Interactions, users: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Masks the events whose (user, item) pair is in `zip(users, items)`."""
    pairs, distinct_users = np.sort(pack_keys(users, items)), np.unique(users)
    histories, is_match = data.histories[distinct_users], np.zeros(len(data), bool)

    def search_chunk(chunk: slice) -> None:
        lengths = histories[chunk].lengths
        indices = concatenate_ranges(histories.starts[chunk], lengths)
        keys = pack_keys(distinct_users[chunk].repeat(lengths), data.events[indices])
        is_match[indices] = pairs.take(pairs.searchsorted(keys), mode="clip") == keys

    map_in_threads(search_chunk, histories.iter_chunks() if len(distinct_users) else ())
    return is_match


def _have_same_numbering(known: Interactions, data: Interactions) -> bool:
    lines = known.users.find(data.users.ids)
    first_items = known.items.find(data.items.ids)[data.events[data.offsets[:-1]]]
    is_equal = (first_items == known.events[known.offsets[lines].clip(max=len(known) - 1)])[lines >= 0]
    return len(is_equal) > 0 and is_equal.mean() >= MIN_EQUAL_LINE_FRACTION
