"""Conversion of a file's rows to the events that a model learns from. `docs/cleaning.md` has the rules."""

import logging
import math
import numbers
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import compress
from typing import Any

import numpy as np

from jaxrec.data.duplicates import find_duplicates
from jaxrec.data.filters import cut_sessions, drop_rare
from jaxrec.data.interactions import Interactions
from jaxrec.data.ties import shuffle_sorted_ties
from jaxrec.errors import InputError, suggest_choice

# Matched at the start of any word of an event type, in lower case with spaces between words.
_NEGATIVE_EVENT = re.compile(
    r"\b(refund|return(s|ed)?\b|charge ?back|cancel|remov|delet|dislik|reject|dismiss|hide\b|hidden\b|skip"
    r"|un ?(like|fav|follow|subscri|save|bookmark|star|pin|wish|cart)|thumbs? ?down|down ?vot|not ?interest"
    r"|(no|not|non|un) ?click|hate\b|swipe ?left)"
)
_IMPRESSION = re.compile(r"\b(impression|exposure)")
_SKIP_CAUSES = {
    "missing_user": "without a user",
    "missing_item": "without an item",
    "missing_time": "without a time",
    "missing_session": "without a session",
    "ignored_event": "of an ignored event type ({ignored_events})",
    "duplicate": "identical to another row",
    "simultaneous": "with the user, item and time of another row",
    "non_positive": "with a value {value_rule} (rating prediction keeps these)",
}

logger = logging.getLogger(__name__)


def clean_interactions(
    rows: Interactions,
    min_value: float | None,
    ignore_events: str | Sequence[str],
    session_gap: float | str | timedelta | None,
    min_user_events: int,
    min_item_events: int,
    like: Mapping[str, Any],
) -> Interactions:
    """Applies the options of `read` that select events, and logs the skipped rows.

    `like` is the `source` of an earlier file, or empty. An option inherited from it may name absent columns.
    """
    event_names = ignore_events.split(",") if isinstance(ignore_events, str) else ignore_events
    requested = {_normalize_event_type(name): name for name in map(str, event_names) if name.strip()}
    uses_defaults = requested.pop("none", None) is None
    if min_value is not None and (not isinstance(min_value, numbers.Real) or math.isnan(min_value)):
        raise InputError(f"`min_value` must be a number; got {min_value!r}.")
    options: dict[str, Any] = {} if min_value is None else {"min_value": float(min_value)}
    if requested:
        options["ignore_events"] = sorted(requested)
    inherited = like.get("cleaning_options", {})
    if min_value is not None and rows.values is None and options["min_value"] != inherited.get("min_value"):
        raise InputError("`min_value` needs a column of values. Name it with `value=`.")
    if requested and options["ignore_events"] != inherited.get("ignore_events"):
        _check_event_types(rows, requested)
    if options:
        rows = rows.with_source(cleaning_options=options)
    data = _drop_event_types(rows, requested, uses_defaults)
    is_duplicate, is_simultaneous = find_duplicates(data)
    data = _drop_rows(data, duplicate=is_duplicate, simultaneous=is_simultaneous)
    data = _drop_non_positives(shuffle_sorted_ties(data), min_value)
    if summary := _describe_cleaning(data.source):
        logger.warning("%s", summary)
    if session_gap is not None:
        data = cut_sessions(data, session_gap)
    return drop_rare(data, min_user_events=min_user_events, min_item_events=min_item_events)


def _describe_cleaning(source: Mapping[str, Any]) -> str:
    """Returns one line on the skipped rows and shuffled ties in `source`, or an empty string."""
    sentences = []
    if skipped := source.get("skipped"):
        details = {
            "ignored_events": ", ".join(map(repr, source.get("ignored_events", ()))),
            "value_rule": f"below {source['min_value']:g}" if "min_value" in source else "of 0 or less",
        }
        causes = (f"{count:,} {_SKIP_CAUSES[cause].format(**details)}" for cause, count in skipped.items())
        sentences.append(f"Skipped {sum(skipped.values()):,} of the rows: {'; '.join(causes)}.")
    if source.get("tie_order") == "random":
        sentences.append(
            f"{source['tie_share']:.1%} of the events tie in time with the one before. "
            "The file sorts ties by item id, so they get a seeded random order."
        )
    return " ".join(sentences)


def _drop_rows(data: Interactions, **masks: np.ndarray) -> Interactions:
    """Drops the events of the Boolean `masks`, and counts them in `source["skipped"]` by keyword."""
    counts = {cause: count for cause, mask in masks.items() if (count := int(np.count_nonzero(mask)))}
    if counts:
        data = data.select(~np.logical_or.reduce(list(masks.values())))
    return data.with_source(skipped=data.source.get("skipped", {}) | counts)


def _check_event_types(data: Interactions, requested: Mapping[str, str]) -> None:
    """Validates `ignore_events`, given as a mapping from normalised names to their original spelling."""
    if data.event_types is None:
        raise InputError("`ignore_events` needs a column of event types. Name it with `event=`.")
    names = [_normalize_event_type(str(label)) for label in data.event_types.names.ids]
    for name in requested.keys() - set(names):
        # The data may lack a rare type, so only a likely misspelling is an error.
        hint = suggest_choice(name, names)
        if hint.startswith("Did you mean") and not _NEGATIVE_EVENT.search(name):
            raise InputError(f"`ignore_events` has {requested[name]!r}, which no row has. {hint}")


def _drop_event_types(data: Interactions, requested: Collection[str], uses_defaults: bool) -> Interactions:
    if data.event_types is None:
        return data
    labels = list(map(str, data.event_types.names.ids))
    names = list(map(_normalize_event_type, labels))
    is_ignored = np.array([name in requested for name in names])
    if uses_defaults:
        is_ignored |= [bool(_NEGATIVE_EVENT.search(name)) for name in names]
        is_impression = np.array([bool(_IMPRESSION.search(name)) for name in names])
        # If all rows are impressions, the values indicate which were clicked.
        is_ignored |= is_impression & (data.values is None or not is_impression.all())
    if not (ignored := list(compress(labels, is_ignored))):
        return data
    if (mask := is_ignored[data.event_types.codes]).all():
        raise InputError(
            f"Every row is of an ignored event type ({', '.join(map(repr, ignored))}). "
            "To learn from these, pass `ignore_events='none'`."
        )
    return _drop_rows(data.with_source(ignored_events=ignored), ignored_event=mask)


def _normalize_event_type(event_type: str) -> str:
    """Converts both `RemoveFromCart` and `remove_from_cart` to `remove from cart`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", event_type))
    return " ".join(re.findall(r"-?\d+|[^\W_]+", spaced.casefold())) or event_type.strip()


def _drop_non_positives(data: Interactions, min_value: float | None) -> Interactions:
    """Moves non-positive events to `rating_data`, which keeps all events. A missing value counts as positive."""
    if data.values is None:
        return data
    mask = data.values <= 0 if min_value is None else data.values < np.float32(min_value)
    if not mask.any():
        return data
    annotated = data if min_value is None else data.with_source(min_value=float(min_value))
    return replace(_drop_rows(annotated, non_positive=mask), rating_data=data)
