"""Appending later events, such as a test file, to known interaction data."""

from dataclasses import replace

import numpy as np

from jaxrec.data.array_utils import compute_offsets, stable_argsort
from jaxrec.data.columns import MISSING_TIME, EventColumns, fill_missing_times
from jaxrec.data.interactions import Interactions
from jaxrec.data.overlap import find_originals, find_overlap
from jaxrec.data.targets import count_skipped
from jaxrec.data.vocabulary import Vocabulary
from jaxrec.errors import InputError


def merge(known: Interactions, later: Interactions) -> tuple[Interactions, np.ndarray]:
    """Returns the union of `known` and `later`, and a bool [events] mask of the events that `later` added.

    A user's later events follow the known ones, or are interleaved by time if both sides have times. Copies of
    known events, as in a test file of complete histories, count once and as known. If only one side of ordered
    data has times, the result's order is "file", and the other side's events have `MISSING_TIME`.
    """
    if known.ordered and not later.ordered:
        raise InputError(
            "The training data is ordered but the held-out file is not. "
            "Read both with `order='file'`, or both with `order='none'`."
        )
    is_copy, shares_users = find_overlap(known, later)
    later = later.select(~is_copy)
    if not shares_users:
        later = replace(later, users=_make_ids_disjoint(later.users, known.users))
    if not len(later):
        raise InputError(
            "Every event of the held-out file is in the training data, so there is nothing to test."
        )
    if later.sessions is not None:
        # Session numbers are local to a file. Known sessions are never held out again, so they may be absent.
        known_sessions = np.zeros(len(known), np.int32) if known.sessions is None else known.sessions
        known = known.with_columns(sessions=known_sessions)
        later = later.with_columns(sessions=later.sessions + known_sessions.max() + 1)

    users, items = known.users.union(later.users), known.items.union(later.items)
    later_users = users.find(later.users.ids).repeat(later.lengths)
    user_indices = np.concatenate([known.histories.compute_row_ids(), later_users])
    later_events = items.find(later.items.ids)[later.events]
    items, events = items.sort_and_reindex(np.concatenate([known.events, later_events]))
    columns = _concatenate_columns(known, later)
    is_timed = known.times is not None and MISSING_TIME not in columns["times"]
    permutation = stable_argsort(columns["times"]) if is_timed else np.arange(len(events))
    permutation = permutation[stable_argsort(user_indices[permutation])]
    merged = replace(
        known,
        users=users,
        items=items,
        offsets=compute_offsets(np.bincount(user_indices)),
        events=events[permutation],
        order="file" if known.ordered and not is_timed else known.order,
        columns=columns.take(permutation),
        rating_data=None,
    )
    return merged, permutation >= len(known)


def merge_for_warm_start(known: Interactions, later: Interactions) -> tuple[Interactions, np.ndarray]:
    """Applies `merge`, with the side tables of `later` and the values of its copies replacing the known ones."""
    is_copy = find_overlap(known, later)[0]
    if is_copy.all():
        raise InputError("The model already knows every event of this data. Pass data with newer events.")
    if later.values is not None and known.times is None and is_copy.any():
        values = np.full(len(known), np.nan, np.float32) if known.values is None else known.values.copy()
        originals = find_originals(known, later)
        is_revision = (originals >= 0) & ~np.isnan(later.values)
        values[originals[is_revision]] = later.values[is_revision]
        known = known.with_columns(values=values)
    merged, is_new = merge(known, later)
    tables = {name: x for name in ("user_features", "friends", "coordinates") if (x := getattr(later, name))}
    source = {"time_format": known.source.get("time_format")} if "times" in known.columns else {}
    source |= {**later.source, "skipped": count_skipped(later, is_new)}
    merged = replace(merged, source=source, **tables)
    if later.item_features is not None:
        merged = merged.with_item_features(later.item_features.inherit_vectors(known.item_features))
    return merged, is_new


def _concatenate_columns(known: Interactions, later: Interactions) -> EventColumns:
    """Returns the columns of the events of `known` and then `later`. Ordered data keeps the times of either."""
    columns = known.columns.concatenate(later.columns, len(known), len(later))
    if known.ordered and ("times" in known.columns) != ("times" in later.columns):
        times = [fill_missing_times(data.columns.get("times"), len(data)) for data in (known, later)]
        return columns.replace(times=np.concatenate(times))
    return columns


def _make_ids_disjoint(users: Vocabulary, existing: Vocabulary) -> Vocabulary:
    """Prefixes `users` until none is in `existing`: line numbers must not match another file's users."""
    while (existing.find(users.ids) >= 0).any():
        users = Vocabulary.from_ids(f"+{raw_id}" for raw_id in users.ids)
    return users
