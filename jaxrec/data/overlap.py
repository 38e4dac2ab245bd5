"""Detection of the events in later data that copy known events, and so must not be test targets."""

from collections import Counter

import numpy as np

from jaxrec.data.array_utils import label_rows, pack_keys
from jaxrec.data.duplicates import MIN_DUPLICATE_LINE_LENGTH, RESEND_FRACTION
from jaxrec.data.filters import is_cut_into_sessions, list_original_users
from jaxrec.data.interactions import Interactions
from jaxrec.data.ragged import Ragged
from jaxrec.data.vocabulary import Vocabulary

MIN_OVERLAP_ITEM_COUNT = 3


def find_overlap(known: Interactions, later: Interactions) -> tuple[np.ndarray, bool]:
    """Returns a mask of the copied events of `later`, and whether equal user ids denote the same user."""
    is_match = find_matching_events(known, later)
    is_timed = known.times is not None and later.times is not None
    # Without times, one matching event may be a real repeat, but nearly all of `known` is a resend.
    if is_timed or is_match.sum() >= RESEND_FRACTION * len(known) > 1:
        return is_match, True
    later_histories = Ragged.from_lengths(known.items.find(later.items.ids)[later.events], later.lengths)
    if not (known.named and later.named):
        return _find_equal_lines(known.histories, later_histories), False
    if not known.ordered:
        return is_match, True
    known_histories = known.histories.take(known.users.find(later.users.ids))
    if is_match.mean() >= RESEND_FRACTION:
        is_excerpt = _find_excerpts(known_histories, later_histories)
        if is_excerpt.mean() >= RESEND_FRACTION:
            return is_excerpt, True
    return _find_overlapping_prefixes(known_histories, later_histories), True


def find_matching_events(
    known: Interactions, later: Interactions, resolution: int | None = None
) -> np.ndarray:
    """Returns a mask of the events of `later` whose user, item and time (if both have times) are in `known`.

    Times are compared at `resolution` nanoseconds: by default the coarser of the two resolutions.
    """
    if known.times is None or later.times is None:
        return find_originals(known, later) >= 0
    resolution = resolution or max(known.time_resolution, later.time_resolution)
    by_original_user = any(map(is_cut_into_sessions, (known, later)))
    known_keys, later_keys = _compute_pair_keys(known, later, by_original_user)
    is_match, is_source = np.isin(later_keys, known_keys), np.isin(known_keys, later_keys)
    keys = np.concatenate([known_keys[is_source], later_keys[is_match]])
    times = np.concatenate([known.times[is_source], later.times[is_match]]) // resolution
    labels = pack_keys(label_rows(keys), label_rows(times))
    known_labels, later_labels = np.split(labels, [np.count_nonzero(is_source)])
    is_match[is_match.copy()] = np.isin(later_labels, known_labels)
    return is_match


def find_originals(known: Interactions, later: Interactions) -> np.ndarray:
    """Maps the n-th event of each (user, item) pair in `later` to the index of the n-th in `known`, or -1.

    In unordered data, the context must be equal too.
    """
    known_keys, later_keys = _compute_pair_keys(known, later, by_original_user=False)
    if not known.ordered and known.context is not None and later.context is not None:
        names = known.context.names.union(later.context.names)
        signatures = [x.reindex(names).compute_signatures() for x in (known.context, later.context)]
        labels = label_rows(np.concatenate([known_keys, later_keys]), np.concatenate(signatures))
        known_keys, later_keys = np.split(labels, [len(known)])
    known_order, later_order = np.argsort(known_keys, kind="stable"), np.argsort(later_keys, kind="stable")
    known_keys, later_keys = known_keys[known_order], later_keys[later_order]
    occurrences = np.arange(len(later)) - np.searchsorted(later_keys, later_keys)
    positions = np.searchsorted(known_keys, later_keys) + occurrences
    is_found = positions < np.searchsorted(known_keys, later_keys, side="right")
    originals = np.empty(len(later), np.int64)
    originals[later_order] = np.where(is_found, known_order.take(positions, mode="clip"), -1)
    return originals


def _compute_pair_keys(known: Interactions, later: Interactions, by_original_user: bool) -> list[np.ndarray]:
    """Returns keys for the events of `known` and of `later`, equal for the same user and item."""
    if by_original_user:  # A session's id depends on where its file begins; its user's id does not.
        codes = Vocabulary.encode(list_original_users(known) + list_original_users(later))[1]
        known_users, later_users = np.split(codes, [len(known.users)])
    else:
        known_users = np.arange(len(known.users), dtype=np.int32)
        later_users = known.users.find(later.users.ids)
    known_keys = pack_keys(known_users.repeat(known.lengths), known.events)
    later_keys = pack_keys(later_users.repeat(later.lengths), known.items.find(later.items.ids)[later.events])
    return [known_keys, later_keys]


def _find_equal_lines(known: Ragged, later: Ragged) -> np.ndarray:
    """Masks the lines of `later` that `known` has at any position, if they are long or nearly all of a file."""
    unmatched_counts = Counter(known.get_row(line).tobytes() for line in range(len(known)))
    is_copy = np.zeros(len(later), bool)
    for line in range(len(later)):
        content = later.get_row(line).tobytes()
        is_copy[line] = unmatched_counts[content] > 0
        unmatched_counts[content] -= 1
    is_resent = is_copy.sum() >= RESEND_FRACTION * min(len(known), len(later))
    return (is_copy & (is_resent | (later.lengths >= MIN_DUPLICATE_LINE_LENGTH))).repeat(later.lengths)


def _find_excerpts(known: Ragged, later: Ragged) -> np.ndarray:
    """Masks the rows of `later` that are a contiguous part of the same row of `known`."""
    is_excerpt = [_contains_run(known.get_row(row), later.get_row(row)) for row in range(len(later))]
    return np.repeat(is_excerpt, later.lengths)


def _contains_run(items: np.ndarray, run: np.ndarray) -> bool:
    text, pattern = items.tobytes(), run.tobytes()
    offset = text.find(pattern)
    while offset > 0 and offset % items.itemsize:  # A match must begin at an element's first byte.
        offset = text.find(pattern, offset + 1)
    return offset >= 0


def _find_overlapping_prefixes(known: Ragged, later: Ragged) -> np.ndarray:
    """Masks the prefix of each row of `later` that is a suffix of the same row of `known`.

    The overlap must be the entire known row, of two events or more, or have `MIN_OVERLAP_ITEM_COUNT` items.
    """
    is_copy = np.zeros(len(later.values), bool)
    for row in np.flatnonzero((known.lengths > 1) & (later.lengths > 1)).tolist():
        history, continuation = known.get_row(row), later.get_row(row)
        tail = history[-len(continuation) :]
        for start in np.flatnonzero(tail == continuation[0]):
            overlap = continuation[: len(tail) - start]
            if np.array_equal(tail[start:], overlap):
                is_long = len(overlap) == len(history) or len(set(overlap)) >= MIN_OVERLAP_ITEM_COUNT
                is_copy[later.starts[row] : later.starts[row] + len(overlap)] = is_long
                break
    return is_copy
