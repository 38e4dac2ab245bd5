"""`Queries`: the input from which a model scores items, in evaluation and in serving."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np

from jaxrec.data.array_utils import remap_values
from jaxrec.data.columns import MISSING_TIME, Column, EventColumns
from jaxrec.data.features import Features
from jaxrec.data.interactions import Interactions
from jaxrec.data.ragged import Ragged

Seen = Literal["keep", "remove"]


def get_default_seen(train: Interactions) -> Seen:
    """Returns "keep" if the typical user repeats items, so that history items stay candidates; else "remove"."""
    # Without order or context, a repeat is a duplicate of one event and never a target.
    if not train.ordered and train.context is None:
        return "remove"
    repeat_fraction = np.average(train.repeat_counts / train.lengths, weights=train.clipped_lengths)
    return "keep" if repeat_fraction > 0.1 else "remove"


def is_seen_by_context(data: Interactions) -> bool:
    """Returns whether seen items are tracked per context, as in unordered data whose users repeat items."""
    return data.context is not None and not data.ordered and get_default_seen(data) == "keep"


@dataclass(frozen=True, eq=False)
class Queries:
    """A batch of Q ranking requests.

    Attributes:
        users: int32 [Q] user indices; -1 is an unknown or absent user.
        histories: Q rows of item indices, oldest first.
        columns: Per-event columns, with one row for each element of `histories.values`.
        query_context: Q rows: the context in which each query is made.
        user_features: Q rows: the features of each query's user.
        signatures: The context signatures of the elements of `histories.values` and of the queries. If set,
            only events with their query's signature count as seen. A query's NaN matches every event.
        omitted_fields: bool [Q, fields] mask of the `query_context` fields that each query omitted.
        request_times: int64 [Q] nanoseconds at which each query is made, or `MISSING_TIME`.
    """

    users: np.ndarray
    histories: Ragged
    columns: EventColumns = field(default_factory=EventColumns)
    query_context: Features | None = None
    user_features: Features | None = None
    signatures: tuple[np.ndarray, np.ndarray] | None = None
    omitted_fields: np.ndarray | None = None
    request_times: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return replace(
            self,
            users=self.users[rows],
            histories=self.histories[rows],
            query_context=None if self.query_context is None else self.query_context[rows],
            user_features=None if self.user_features is None else self.user_features[rows],
            signatures=self.signatures and (self.signatures[0], self.signatures[1][rows]),
            omitted_fields=None if self.omitted_fields is None else self.omitted_fields[rows],
            request_times=None if self.request_times is None else self.request_times[rows],
        )

    @property
    def context(self) -> Features | None:
        """The context of each element of `histories.values`."""
        return self.columns.get("context")

    @property
    def ratings(self) -> np.ndarray | None:
        """The column "values": a rating, or NaN, for each element of `histories.values`."""
        return self.columns.get("values")

    @property
    def last_times(self) -> np.ndarray:
        """int64 [Q] nanoseconds of each history's last event, or `MISSING_TIME`."""
        last_times, has_events = np.full(len(self), MISSING_TIME), self.histories.lengths > 0
        if "times" in self.columns:
            last_times[has_events] = self.columns["times"][self.histories.stops[has_events] - 1]
        return last_times

    def with_columns(self, **changes: Column | None) -> Self:
        """Returns a copy with per-event columns added or replaced. None removes a column."""
        return replace(self, columns=self.columns.replace(**changes))

    def get_known_field_mask(self) -> np.ndarray:
        """Returns a bool [Q, fields] mask of the `query_context` fields with a number or a known category."""
        context = self.query_context
        assert context is not None
        # The sparse matrix stores no zeros, so a numeric field is known unless it was omitted.
        is_known = np.tile([kind == "number" for kind in context.fields.values()], (len(self), 1))
        is_known[context.rows.compute_row_ids(), context.field_indices[context.matrix.indices]] = True
        return is_known if self.omitted_fields is None else is_known & ~self.omitted_fields

    def get_excluded_items(self, seen: Seen) -> Ragged:
        """Returns the items that the rule `seen` excludes from each query's candidates."""
        if seen == "keep":
            return self.histories.take_last(0)
        if self.signatures is None:
            return self.histories
        (event_signatures, query_signatures), lengths = self.signatures, self.histories.lengths
        required = query_signatures.repeat(lengths)
        actual = replace(self.histories, values=event_signatures).flatten()
        is_match = (actual == required) | np.isnan(required)
        return Ragged.from_lengths(self.histories.flatten(), lengths).where(is_match)

    def remap_indices(self, item_indices: np.ndarray, context_template: Features | None) -> Self:
        """Converts the queries to a model's vocabularies.

        Args:
            item_indices: The new index of each item. Events whose item maps to -1 are dropped.
            context_template: Has the context features that the model knows. None drops all context.
        """
        # Convert only the referenced range, so that one stored history does not cost a pass over all events.
        starts, stops = self.histories.starts, self.histories.stops
        span = slice(starts.min(initial=len(self.histories.values)), stops.max(initial=0))
        items = remap_values(self.histories.values[span], item_indices)
        is_known = items >= 0
        kept = slice(None) if is_known.all() else is_known
        columns, query_context = self.columns.replace(context=None).take(span).take(kept), None
        if context_template is not None and self.context is not None:
            context = self.context[span.start + np.flatnonzero(is_known)]
            columns = columns.replace(context=context.reindex(context_template.names))
        if context_template is not None and self.query_context is not None:
            query_context = self.query_context.reindex(context_template.names)
        return replace(
            self,
            histories=Ragged(items, starts - span.start, stops - span.start).where(is_known),
            columns=columns,
            query_context=query_context,
            signatures=self.signatures and (self.signatures[0][span][kept], self.signatures[1]),
        )
