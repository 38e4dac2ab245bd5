"""The value column, as ratings to predict or as weights of implicit feedback."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from jaxrec.data.interactions import Interactions
from jaxrec.data.pairs import count_pairs, count_row_values
from jaxrec.data.ragged import Ragged
from jaxrec.errors import InputError

MAX_RATING_LEVELS = 21  # From 0 to 10 in steps of 0.5.
POSITIVE_RATING = np.inf  # The rating of an item in a history without ratings: the top of any scale.


def mask_rated_events(data: Interactions, mask: np.ndarray | None = None) -> np.ndarray:
    """Returns a mask of the events with a rating. Raises if no event, or none of those in `mask`, has one."""
    if data.values is None or np.isnan(data.values if mask is None else data.values[mask]).all():
        raise InputError(
            "Predicting ratings needs a column of them in every file, and this data has none. "
            "Name it with `value=`, or omit `predict='rating'` to rank items."
        )
    return ~np.isnan(data.values)


def get_observed_ratings(data: Interactions) -> np.ndarray:
    """Returns the ratings that are not missing."""
    return np.asarray(data.values)[mask_rated_events(data)]


def has_rating_values(data: Interactions) -> bool:
    """Returns whether the values resemble ratings: few levels, of which the lowest is not the most frequent."""
    values = np.empty(0) if data.values is None else data.values[~np.isnan(data.values)]
    counts = np.unique(values, return_counts=True)[1]
    return 1 < len(counts) <= MAX_RATING_LEVELS and counts[0] < counts.max()


def build_rating_matrix(histories: Ragged, ratings: np.ndarray, item_count: int) -> sparse.csr_array:
    """Returns the [Q, I] mean rating of each rated pair. A rating of 0 is a stored entry."""
    matrices = []
    for chunk in histories.iter_chunks():
        rows = histories[chunk]
        values = replace(rows, values=ratings).flatten()
        is_rated = ~np.isnan(values)
        pairs = rows.compute_row_ids()[is_rated], rows.flatten()[is_rated], (len(rows), item_count)
        matrices.append(count_pairs(*pairs, values[is_rated]))
        matrices[-1].data /= count_pairs(*pairs).data
    return sparse.vstack(matrices, format="csr")


def build_feedback_matrix(data: Interactions, row_ids: np.ndarray | None = None) -> sparse.csr_array:
    """Returns the [U, I] event counts or value sums. `row_ids` gives each event's row, by default its user."""
    weights = data.values
    if weights is not None:
        if (weights < 0).any():
            event = np.argmax(weights < 0)
            user = data.users.ids[data.find_users(event)]
            item = data.items.ids[data.events[event]]
            raise InputError(
                f"User {user!r} has the negative value {weights[event]:g} for item {item!r}, "
                "but this model treats every row as a positive. "
                "Raise `min_value`, or pass `value='none'` or `predict='rating'`."
            )
        weights = np.nan_to_num(weights, nan=1)
    if row_ids is None:
        return count_row_values(data.histories, len(data.items), weights)
    return count_pairs(row_ids, data.events, (int(row_ids.max()) + 1, len(data.items)), weights)
