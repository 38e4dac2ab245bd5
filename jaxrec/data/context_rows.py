"""The rows of a context-aware model: each is a user in one context, described by a feature vector."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from jaxrec.data.array_utils import label_rows, pack_keys
from jaxrec.data.interactions import Interactions


@dataclass(frozen=True, eq=False)
class UserContextRows:
    """An assignment of events to M rows.

    Attributes:
        event_rows: int32 [events] row of each event, or None if the rows are the users.
        users: [M] user of each row.
        previous_items: [M] previous item of each row, or -1.
        events: [M] index of one event of each row.
    """

    event_rows: np.ndarray | None
    users: np.ndarray
    previous_items: np.ndarray
    events: np.ndarray

    @classmethod
    def from_interactions(cls, data: Interactions, by_context: bool, by_previous: bool) -> Self:
        """Groups the events of `data` by user, and optionally by context and by previous item."""
        context, first_events = data.context if by_context else None, data.offsets[:-1]
        if not by_previous and context is None:
            users = np.arange(len(data.users), dtype=np.int32)
            return cls(None, users, np.full_like(users, -1), first_events)
        row_ids = user_indices = data.histories.compute_row_ids()
        previous_items = np.roll(data.events, 1)
        previous_items[first_events] = -1
        keys = [previous_items + 1] if by_previous else []
        if context is not None:
            keys.append(label_rows(context.compute_signatures()))
        for key in keys:
            packed = pack_keys(row_ids, key)
            _, first_events, row_ids = np.unique(packed, return_index=True, return_inverse=True)
        users = user_indices[first_events]
        return cls(row_ids.astype(np.int32), users, previous_items[first_events], first_events)


def group_disjoint_columns(matrix: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Partitions the columns of an [M, F] matrix into G groups, so that no row has two entries in one group.

    Returns:
        The [G, M] column of each row in each group, or -1, and the [G, M] values. A one-hot field is one group.
    """
    matrix = matrix.sorted_indices()
    cursors = matrix.indptr[:-1].copy()
    column_sizes = np.bincount(matrix.indices, minlength=matrix.shape[1])
    groups = []
    while len(rows := np.flatnonzero(cursors < matrix.indptr[1:])):
        # A column joins the group if it is the first remaining column in each of its rows.
        first_columns = matrix.indices[cursors[rows]]
        rows = rows[(np.bincount(first_columns, minlength=len(column_sizes)) == column_sizes)[first_columns]]
        columns, values = np.full(len(cursors), -1, np.int32), np.zeros(len(cursors), matrix.dtype)
        columns[rows], values[rows] = matrix.indices[cursors[rows]], matrix.data[cursors[rows]]
        groups.append((columns, values))
        cursors[rows] += 1
    return np.stack([columns for columns, _ in groups]), np.stack([values for _, values in groups])
