"""Detection of duplicate events within one data set."""

import numpy as np

from jaxrec.data.array_utils import concatenate_ranges, label_rows, map_in_threads, pack_keys, stable_argsort
from jaxrec.data.features import Features
from jaxrec.data.interactions import Interactions
from jaxrec.data.ratings import has_rating_values
from jaxrec.data.ties import mask_ties
from jaxrec.data.vocabulary import Categorical

# Without times, a repeated row may be a real repeat. Data in which this fraction of rows repeats was resent.
RESEND_FRACTION = 0.9
MIN_DUPLICATE_LINE_LENGTH = 8  # Two users do not share this many consecutive events by chance.
MAX_RESEND_COUNT, MIN_DISTINCT_ROWS = 10, 10


def find_copies(data: Interactions, *, by_time: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the index of each event that copies an earlier one, and the index of its original.

    Copies have the same user and item, and the same time if `by_time`, or else the same context.
    """
    signatures = None if by_time or data.context is None else data.context.compute_signatures()

    def search_chunk(users: slice) -> tuple[np.ndarray, np.ndarray]:
        indices = np.arange(data.offsets[users.start], data.offsets[users.stop])
        if by_time:
            is_tied = mask_ties(data, users)
            is_in_tie = is_tied | np.roll(is_tied, -1)
            indices, groups = indices[is_in_tie], np.cumsum(~is_tied[is_in_tie])
        else:
            groups = data.histories[users].compute_row_ids()
        keys = pack_keys(groups, data.events[indices])
        order = np.argsort(keys, kind="stable")  # Fast, since the keys are nearly sorted.
        is_repeat = np.diff(keys[order], prepend=-1) == 0
        candidates = order[is_repeat | np.roll(is_repeat, -1)]
        indices, keys = indices[candidates], keys[candidates]
        labels = label_rows(keys) if signatures is None else label_rows(keys, signatures[indices])
        originals = indices[np.unique(labels, return_index=True)[1][labels]]
        return indices[originals != indices], originals[originals != indices]

    copies, originals = zip(*map_in_threads(search_chunk, data.histories.iter_chunks()), strict=True)
    return np.concatenate(copies), np.concatenate(originals)


def find_duplicates(data: Interactions) -> tuple[np.ndarray, np.ndarray]:
    """Returns masks of the rows that are identical to another, and of others with its user, item and time."""
    is_duplicate, is_simultaneous = np.zeros((2, len(data)), bool)
    if data.times is None:
        return _find_untimed_duplicates(data), is_simultaneous
    copies, originals = find_copies(data, by_time=True)
    if len(copies):
        distinct = np.unique(originals)
        indices, groups = np.concatenate([distinct, copies]), np.concatenate([distinct, originals])
        is_duplicate[indices] = _count_earlier(label_rows(groups, *_get_other_columns(data, indices))) > 0
        ranking = np.lexsort(_get_priority_keys(data, indices))
        indices, groups = indices[ranking], label_rows(groups[ranking])
        is_simultaneous[indices] = _count_earlier(groups) > 0
        # One event type in several contexts counts as several events, like tags.
        if data.context is not None:
            types = np.zeros(len(indices)) if data.event_types is None else data.event_types.codes[indices]
            has_kept_type = types == types[np.unique(groups, return_index=True)[1]][groups]
            labels = label_rows(groups, types, data.context.compute_signatures()[indices])
            is_simultaneous[indices] = ~has_kept_type | (_count_earlier(labels) > 0)
    return is_duplicate, is_simultaneous & ~is_duplicate


def _get_other_columns(data: Interactions, indices: np.ndarray | slice) -> list[np.ndarray]:
    """Returns one-dimensional keys for the columns other than user, item and time, at `indices`."""
    keys = []
    for column in data.columns.replace(times=None).values():
        if isinstance(column, Features):
            keys.append(column.compute_signatures()[indices])
        else:
            rows = (column.codes if isinstance(column, Categorical) else column)[indices]
            keys += list(rows.reshape(len(rows), -1).T)
    return keys


def _get_priority_keys(data: Interactions, indices: np.ndarray) -> list[np.ndarray]:
    """Returns `lexsort` keys that order by highest value, then rarest event type, then first row."""
    keys = [indices]
    if data.event_types is not None:
        keys.append(np.bincount(data.event_types.codes)[data.event_types.codes[indices]])
    if data.values is not None:  # A missing value ranks as the lowest positive.
        keys.append(-np.nan_to_num(data.values[indices], nan=1e-30))
    return keys


def _find_untimed_duplicates(data: Interactions) -> np.ndarray:
    """Masks identical ratings, identical long lines, and the repeated transmissions of resent data."""
    counts, is_duplicate = data.item_counts[data.item_counts > 0], np.zeros(len(data), bool)
    factors = [n for n in range(MAX_RESEND_COUNT, 1, -1) if np.mean(counts % n == 0) >= RESEND_FRACTION]
    has_repeated_ratings = data.values is not None and data.repeat_fraction > 0 and has_rating_values(data)
    is_long_line = (data.lengths >= MIN_DUPLICATE_LINE_LENGTH) & (not data.named)
    if not (factors or has_repeated_ratings or is_long_line.any()):
        return is_duplicate
    if data.named:
        pairs = pack_keys(data.histories.compute_row_ids(), data.events)
        labels = label_rows(pairs, *_get_other_columns(data, slice(None)))
    else:  # Users are line numbers, so entire lines are compared.
        line_labels: dict[bytes, int] = {}
        lines = map(data.histories.get_row, range(len(data.users)))
        labels = np.array([line_labels.setdefault(line.tobytes(), len(line_labels)) for line in lines])
    multiplicities, earlier_counts = np.bincount(labels), _count_earlier(labels)
    resend_count = next((n for n in factors if np.mean(multiplicities % n == 0) >= RESEND_FRACTION), None)
    if has_repeated_ratings:
        is_duplicate = earlier_counts > 0
    elif resend_count and len(multiplicities) >= MIN_DISTINCT_ROWS:
        is_duplicate = earlier_counts * resend_count >= multiplicities[labels]
    elif data.named:
        return is_duplicate
    else:
        is_duplicate = (earlier_counts > 0) & is_long_line
    return is_duplicate if data.named else is_duplicate.repeat(data.lengths)


def _count_earlier(labels: np.ndarray) -> np.ndarray:
    """Returns how many equal labels precede each one: [0, 1, 0, 0] -> [0, 0, 1, 2]."""
    counts = np.empty(len(labels), np.int64)
    counts[stable_argsort(labels)] = concatenate_ranges(0, np.bincount(labels))
    return counts
