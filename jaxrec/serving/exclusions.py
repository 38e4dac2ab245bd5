"""The items that a query must not return: its seen items, and those that `allow` and `deny` rule out."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from jaxrec.data.pairs import get_ragged_rows, item_counts
from jaxrec.data.queries import Queries, Seen
from jaxrec.data.ragged import Ragged
from jaxrec.data.vocabulary import Id, Vocabulary
from jaxrec.serving.requests import check_ids


class Exclusions(NamedTuple):
    """The exclusion rules of a batch of queries.

    Attributes:
        seen: "remove" excludes the items of each query's history, and "keep" does not.
        denied: [I] Boolean mask of the items that are excluded for all queries, or None.
    """

    seen: Seen = "keep"
    denied: np.ndarray | None = None

    @classmethod
    def from_ids(
        cls, items: Vocabulary, seen: Seen, allow: Iterable[Id] | None, deny: Iterable[Id] | None
    ) -> tuple[Self, list[Id]]:
        """Returns the exclusions of a request, and the distinct ids of `allow` that are not in `items`."""
        if allow is None and deny is None:
            return cls(seen), []
        denied = np.full(len(items) + 1, allow is not None)  # Unknown ids are -1 and index the extra entry.
        unknown_ids: list[Id] = []
        if allow is not None:
            indices, unknown_ids = items.find_requested(check_ids("allow", allow))
            denied[indices] = False
        if deny is not None:
            denied[items.find_requested(check_ids("deny", deny))[0]] = True
        return cls(seen, denied[:-1]), list(dict.fromkeys(unknown_ids))

    def list_seen_items(self, queries: Queries, item_count: int) -> Ragged:
        """Returns the distinct items that `seen` excludes for each query."""
        return get_ragged_rows(item_counts(queries.get_excluded_items(self.seen), item_count))

    def fill_excluded(self, values: np.ndarray, query: Queries, fill_value: Any) -> np.ndarray:
        """Sets the [I] `values` to `fill_value` at all excluded items of a single query, in place."""
        if self.denied is not None:
            values[self.denied] = fill_value
        values[query.get_excluded_items(self.seen).get_row(0)] = fill_value
        return values
