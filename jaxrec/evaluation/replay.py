"""Repeated targets, and the replay baseline, which recommends a history's latest items."""

import numpy as np

from jaxrec.data.array_utils import CHUNK_SIZE, concatenate_ranges, pack_keys, stable_argsort
from jaxrec.data.ragged import Ragged


def compute_replay_ranks(histories: Ragged, targets: Ragged, max_k: float) -> np.ndarray:
    """Returns each target's rank among the distinct items of its query's history, the latest first.

    The result is aligned with `targets.flatten()`. It is 0 where the history lacks the target. A rank above
    `max_k` is only a lower bound.
    """
    events, query_ids, items = histories.values, targets.compute_row_ids(), targets.flatten()
    if not len(events):
        return np.zeros(len(items), np.int64)
    order, starts, stops = stable_argsort(events), histories.starts[query_ids], histories.stops[query_ids]
    keys, stop_keys = pack_keys(events[order], order), pack_keys(items, stops)
    latest_keys = keys[keys.searchsorted(stop_keys) - 1]
    is_repeat = (latest_keys < stop_keys) & (latest_keys >= pack_keys(items, starts))
    next_occurrences = np.empty(len(events), np.int64)
    next_occurrences[order] = np.where(np.diff(events[order], append=-1), len(events), np.roll(order, -1))

    # Count the items after a target's latest occurrence, in windows that double backwards from the end.
    ranks, active = is_repeat.astype(np.int64), np.flatnonzero(is_repeat)
    lower_bounds, cursors, width = (latest_keys & 0xFFFFFFFF) + 1, stops.copy(), 16
    while len(active := active[(cursors[active] > lower_bounds[active]) & (ranks[active] <= max_k)]):
        windows = Ragged(events, np.maximum(cursors[active] - width, lower_bounds[active]), cursors[active])
        for span in windows.iter_chunks(CHUNK_SIZE):
            chunk, rows = windows[span], active[span]
            positions = concatenate_ranges(chunk.starts, chunk.lengths)
            is_last = next_occurrences[positions] >= stops[rows].repeat(chunk.lengths)
            ranks[rows] += np.bincount(chunk.compute_row_ids()[is_last], minlength=len(rows))
        cursors[active], width = windows.starts, 2 * width
    return ranks
