"""Functions from a log to a cleaner log."""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Concatenate, ParamSpec

import numpy as np

from jaxrec.data.interactions import NANOSECONDS_PER_SECOND, Interactions
from jaxrec.data.ragged import ranges
from jaxrec.data.vocabulary import Vocabulary
from jaxrec.errors import InputError, check_count

P = ParamSpec("P")
_SESSION_START = re.compile(r"@\d{4}-\d\d-\d\d[T\d:.]*$")
_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def _including_rating_log(
    function: Callable[Concatenate[Interactions, P], Interactions],
) -> Callable[Concatenate[Interactions, P], Interactions]:
    """Makes a filter apply to `data.rating_log` too."""

    @functools.wraps(function)
    def apply(data: Interactions, *args: P.args, **kwargs: P.kwargs) -> Interactions:
        if data.rating_log is None:
            return function(data, *args, **kwargs)
        rating_log = function(data.rating_log, *args, **kwargs)
        try:
            result = function(data, *args, **kwargs)
        except InputError:  # No positive is left, which is an error only for ranking.
            result = data.select(np.zeros(len(data), bool))
        return replace(result, rating_log=rating_log)

    return apply


@_including_rating_log
def drop_rare(data: Interactions, *, min_user_events: int = 1, min_item_events: int = 1) -> Interactions:
    """Drops users and items with too few events, again and again, until all that are left have enough."""
    while True:
        if data.item_features is not None and min_item_events > 1:  # Features would keep a dropped item.
            common = data.items[data.item_counts >= min_item_events]
            data = replace(data, item_features=data.item_features.only(common)).select(
                np.ones(len(data), bool)
            )
        keep = (data.lengths >= min_user_events).repeat(data.lengths)
        keep &= (data.item_counts >= min_item_events)[data.events]
        if keep.all():
            return data
        if not keep.any():
            raise InputError(
                f"No events are left with --min-user-events {min_user_events} and "
                f"--min-item-events {min_item_events}. Lower them."
            )
        data = data.select(keep)


@_including_rating_log
def cut_sessions(data: Interactions, gap: float | str | timedelta) -> Interactions:
    """Starts a new session after each pause longer than `gap`: seconds, or text such as "30m", "2h", "1d".

    The sessions become the users. Each is named by its user and its start, as in "ann@2024-01-31T09:30",
    and so has the same name in every file that holds it.
    """
    longest = _seconds(gap) * NANOSECONDS_PER_SECOND
    if data.times is None:
        raise InputError(
            "Cutting sessions needs times, and this data has none. Name them with --time-column."
        )
    begins = np.diff(data.times, prepend=0) > longest
    begins[data.offsets[:-1]] = True
    counts = data.histories.where(begins).lengths
    starts = np.datetime_as_string(data.times[begins].astype("datetime64[ns]"), "auto").tolist()
    sessions = Vocabulary.of(map("{}@{}".format, data.users.ids.repeat(counts), starts))
    return replace(data, users=sessions, offsets=np.append(np.flatnonzero(begins), len(data))).with_columns(
        sessions=None
    )


def is_cut_into_sessions(data: Interactions) -> bool:
    """Whether `cut_sessions` named the users."""
    return len(data.users) > 0 and all(_SESSION_START.search(str(raw)) for raw in data.users.ids[[0, -1]])


def list_original_users(data: Interactions) -> list[str]:
    """Returns the id that each of `data.users` had before any `cut_sessions`, as text."""
    ids = map(str, data.users.ids)
    return [_SESSION_START.sub("", raw) for raw in ids] if is_cut_into_sessions(data) else list(ids)


def cut_windows(
    data: Interactions, length: int, last_gap: float | str | timedelta | None = None
) -> Interactions:
    """Cuts each history into windows of exactly `length` events, which become the users. What is left over goes.

    With `last_gap`, so does a window whose last event comes more than so long after the one before.
    Windows have no user features and no friends.
    """
    check_count("A window's length", length, least=2)
    if not data.ordered or (last_gap is not None and data.times is None):
        raise InputError("Cutting windows needs ordered events, and times for a gap.")
    counts = data.lengths // length
    starts = data.offsets[:-1].repeat(counts) + ranges(0, counts) * length
    if last_gap is not None and data.times is not None:
        gaps = data.times[starts + length - 1] - data.times[starts + length - 2]
        starts = starts[gaps <= _seconds(last_gap) * NANOSECONDS_PER_SECOND]
    if not len(starts):
        raise InputError(f"No history has a window of {length} events.")
    keep = np.zeros(len(data), bool)
    keep[ranges(starts, np.full(len(starts), length))] = True
    return replace(
        data.select(keep),
        users=Vocabulary.of(range(1, len(starts) + 1)),
        offsets=length * np.arange(len(starts) + 1),
        named=False,
        user_features=None,  # Window 7 is not user 7.
        friends=None,
    )


def sample_items(data: Interactions, count: int, seed: int = 0) -> Interactions:
    """Only the events of so many items, drawn alike."""
    check_count("The number of items", count)
    return data.select((np.random.default_rng(seed).permutation(len(data.items)) < count)[data.events])


def _seconds(gap: float | str | timedelta) -> float:
    if isinstance(gap, timedelta):
        gap = gap.total_seconds()
    match = re.fullmatch(r"(\d+\.?\d*) ?([a-z]*)", str(gap).strip().lower())
    if not match or match[2] not in _SECONDS:
        raise InputError(f"The session gap {gap!r} is not a duration. Give seconds, or write 30m, 2h or 1d.")
    return float(match[1]) * _SECONDS[match[2]]
