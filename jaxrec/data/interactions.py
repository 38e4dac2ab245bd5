"""`Interactions`: the immutable value that holds all interaction data."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from jaxrec.data.array_utils import compute_offsets, count_values, remap_values, stable_argsort
from jaxrec.data.columns import Column, EventColumns, convert_values
from jaxrec.data.features import Features, SideTable
from jaxrec.data.ragged import Ragged
from jaxrec.data.relations import Coordinates, Friends
from jaxrec.data.vocabulary import Categorical, Id, Vocabulary
from jaxrec.errors import InputError
from jaxrec.limits import MAX_EVENTS, MAX_ITEMS, check_size

Order = Literal["time", "file", "none"]
NANOSECONDS_PER_SECOND = 10**9


@dataclass(frozen=True, eq=False, repr=False)
class Interactions:
    """Events grouped by user or session. User u has `events[offsets[u]:offsets[u + 1]]`, oldest first.

    Attributes:
        users: User ids, in order of first appearance if `order` is "file", and otherwise sorted.
        items: Sorted ids of the items that have events or features.
        offsets: int64 [users + 1].
        events: int32 [events] indices into `items`.
        order: What orders a user's events. With "none" they are sorted by item index.
        columns: The per-event columns, such as `times`, `values` and `context`.
        named: False if the user ids are line numbers, which do not identify a user in another file.
        source: Metadata on how the data was read.
        item_features: A feature table indexed by item id.
        user_features: A feature table indexed by user id.
        friends: Links between users.
        coordinates: The location of each item.
        rating_data: If `read` skipped non-positive events, the data that includes them, for rating prediction.
        task: The task for which `split` prepared the data. Models that support both derive defaults from it.
    """

    users: Vocabulary
    items: Vocabulary
    offsets: np.ndarray
    events: np.ndarray
    order: Order
    columns: EventColumns = field(default_factory=EventColumns)
    named: bool = True
    source: Mapping[str, Any] = field(default_factory=dict)
    item_features: SideTable | None = None
    user_features: SideTable | None = None
    friends: Friends | None = None
    coordinates: Coordinates | None = None
    rating_data: Self | None = None
    task: Literal["ranking", "rating"] | None = None

    def __post_init__(self) -> None:
        for array in (self.offsets, self.events, *self.columns.values()):
            if isinstance(array, np.ndarray):
                array.flags.writeable = False

    @classmethod
    def from_indices(
        cls,
        users: Vocabulary,
        items: Vocabulary,
        user_indices: np.ndarray,
        events: np.ndarray,
        order: Order,
        **columns: Any,
    ) -> Self:
        """Groups N events by user and sorts each history. The input order breaks ties in time.

        Args:
            users: The user vocabulary.
            items: The item vocabulary.
            user_indices: int32 [N] indices into `users`.
            events: int32 [N] indices into `items`.
            order: What orders a user's events. `times` is kept only with "time".
            **columns: Per-event columns of N rows.
        """
        if not len(events):
            raise InputError("The data has no events.")
        check_event_count(len(events))
        check_size("items", len(items), MAX_ITEMS, "Check the item column, or drop rare items.")
        times = columns.get("times") if order == "time" else None
        if order == "time" and times is None:
            raise InputError("`order='time'` needs times. Name their column with `time=`.")
        groups = Ragged.from_lengths(stable_argsort(user_indices), count_values(user_indices, len(users)))
        if order == "file":
            first_rows = groups.values.take(groups.starts, mode="clip")
            by_appearance = np.argsort(np.where(groups.lengths > 0, first_rows, len(events)))
            users, groups = users[by_appearance], groups[by_appearance]
        table = EventColumns(**columns).replace(events=events, times=times)
        table = table.sort_within_groups(groups, events if order == "none" else times)
        offsets = compute_offsets(groups.lengths)
        return cls(users, items, offsets, table["events"], order, table.replace(events=None))

    @classmethod
    def from_pairs(
        cls,
        users: Sequence[Id] | np.ndarray,
        items: Sequence[Id] | np.ndarray,
        order: Order = "none",
        *,
        values: Sequence[float] | np.ndarray | None = None,
    ) -> Self:
        """Creates one event for each position of `users` and `items`.

        Args:
            users: [N] user ids.
            items: [N] item ids.
            order: "file" if each user's events are given oldest first, and otherwise "none".
            values: [N] ratings or counts.
        """
        numbers = None if values is None else convert_values(values)
        for name, column in (("users", users), ("values", numbers)):
            if column is not None and len(column) != len(items):
                raise InputError(
                    f"There are {len(column)} {name} for {len(items)} items; the lengths must match."
                )
        (user_ids, user_indices), (item_ids, events) = Vocabulary.encode(users), Vocabulary.encode(items)
        return cls.from_indices(user_ids, item_ids, user_indices, events, order, values=numbers)

    @classmethod
    def from_sequences(cls, sequences: Mapping[Id, Sequence[Id]] | Iterable[Sequence[Id]]) -> Self:
        """Creates ordered data from histories.

        Args:
            sequences: Item ids, oldest first: a mapping from user ids, or a list whose users are 1, 2, 3...
        """
        histories = sequences.items() if isinstance(sequences, Mapping) else enumerate(sequences, 1)
        users, items = [], []
        for user, history in histories:
            users += [user] * len(history)
            items += list(history)
        return replace(cls.from_pairs(users, items, "file"), named=isinstance(sequences, Mapping))

    def __len__(self) -> int:
        return len(self.events)

    def __repr__(self) -> str:
        sizes = f"{len(self.users):,} users, {len(self.items):,} items, {len(self):,} events"
        return f"Interactions({sizes}, order={self.order!r})"

    @property
    def times(self) -> np.ndarray | None:
        """int64 [events] nanoseconds since 1970, if `order` is "time".

        After a merge with untimed events the order is "file", and only `columns["times"]` has the known times.
        """
        return self.columns.get("times") if self.order == "time" else None

    @property
    def values(self) -> np.ndarray | None:
        """float32 [events] ratings or counts. NaN is a missing value."""
        return self.columns.get("values")

    @property
    def context(self) -> Features | None:
        """The features of each event, such as its location or device."""
        return self.columns.get("context")

    @property
    def event_types(self) -> Categorical | None:
        """The type of each event, such as a view or a purchase."""
        return self.columns.get("event_types")

    @property
    def sessions(self) -> np.ndarray | None:
        """int32 [events]. One user's events with the same number form a session."""
        return self.columns.get("sessions")

    @property
    def ordered(self) -> bool:
        """Whether the order of each user's events is meaningful."""
        return self.order != "none"

    @property
    def histories(self) -> Ragged:
        """The item indices of each user's events."""
        return Ragged(self.events, self.offsets[:-1], self.offsets[1:])

    @property
    def lengths(self) -> np.ndarray:
        """int64 [users] event counts."""
        return np.diff(self.offsets)

    @cached_property
    def item_counts(self) -> np.ndarray:
        """int64 [items] event counts."""
        return count_values(self.events, len(self.items))

    @cached_property
    def repeat_counts(self) -> np.ndarray:
        """int64 [users] counts of the events whose item occurs earlier in the same history."""
        return self.lengths - self.histories.distinct().lengths

    @cached_property
    def repeat_fraction(self) -> float:
        """The fraction of events whose item occurs earlier in the same history."""
        return float(self.repeat_counts.sum() / len(self))

    @cached_property
    def clipped_lengths(self) -> np.ndarray:
        """`lengths` clipped at their 99th percentile, for statistics that no single user may dominate."""
        return np.minimum(self.lengths, np.quantile(self.lengths, 0.99, method="lower"))

    @cached_property
    def time_resolution(self) -> int:
        """The coarsest time unit, from a day to a nanosecond, that divides all times; in nanoseconds."""
        divisor = 1 if self.times is None else int(np.gcd.reduce(self.times))
        units = *(seconds * NANOSECONDS_PER_SECOND for seconds in (86400, 3600, 60, 1)), 10**6, 10**3, 1
        return next(unit for unit in units if divisor % unit == 0)

    @property
    def has_short_histories(self) -> bool:
        """Whether the median history is too short to hold out some of its events."""
        return bool(np.median(self.lengths) < 5)

    @cached_property
    def fingerprint(self) -> str:
        """A SHA-256 digest of the content, independent of the file format. Checkpoints store it."""
        # Context is hashed below with the other features. Stored digests cover no event types or sessions.
        stored = self.columns.replace(context=None, event_types=None, sessions=None).to_arrays()
        digest = hashlib.sha256(self.order.encode() + self.users.digest + self.items.digest)
        for array in (self.offsets, self.events, *(stored.arrays[name] for name in sorted(stored.arrays))):
            digest.update(np.ascontiguousarray(array).data)
        vocabularies = [stored.vocabularies[name] for name in sorted(stored.vocabularies)]
        tables = self.item_features, self.user_features, self.friends, self.coordinates
        vocabularies += [table.ids for table in tables if table is not None]
        digest.update(b"".join(vocabulary.digest for vocabulary in vocabularies))
        for features in self.side_information.values():
            digest.update(json.dumps(features.names.ids.tolist()).encode())
            for array in features.to_arrays().values():
                digest.update(np.ascontiguousarray(array).data)
        for relation in (self.friends, self.coordinates):
            digest.update(b"" if relation is None else relation.rows.tobytes())
        return digest.hexdigest()

    @property
    def side_information(self) -> dict[str, Features]:
        """Those of `context`, `item_features` and `user_features` that are present, by name."""
        tables = {"item_features": self.item_features, "user_features": self.user_features}
        features = {name: table.features for name, table in tables.items() if table is not None}
        return features if self.context is None else {"context": self.context} | features

    def has_features(self, name: str) -> bool:
        """Returns whether the `side_information` entry `name` exists and has any feature."""
        features = self.side_information.get(name)
        return features is not None and bool(len(features.names) or features.vectors)

    @cached_property
    def without_item_features(self) -> Self:
        """This data without `item_features`, and without the items that have no events."""
        if self.item_features is None:
            return self
        return replace(self, item_features=None).select(np.ones(len(self), bool))

    def with_item_features(self, table: SideTable) -> Self:
        """Returns a copy with `table` as `item_features`. Items with features but no events join `items`."""
        described_items = table.ids[table.has_features(table.ids)]
        items, events = self.items.union(described_items).sort_and_reindex(self.events)
        return replace(self, items=items, events=events, item_features=table)

    def with_columns(self, **changes: Column | None) -> Self:
        """Returns a copy with per-event columns added or replaced. None removes a column."""
        for name, column in changes.items():
            if column is not None and len(column) != len(self):
                raise InputError(f"The column {name!r} has {len(column):,} rows for {len(self):,} events.")
        return replace(self, columns=self.columns.replace(**changes))

    def with_source(self, **entries: Any) -> Self:
        """Returns a copy with `entries` added to `source`."""
        return replace(self, source={**self.source, **entries})

    def find_users(self, event_indices: np.ndarray | np.integer) -> np.ndarray:
        """Returns the user index of each of `event_indices`."""
        return np.searchsorted(self.offsets, event_indices, side="right") - 1

    def select(self, mask: np.ndarray) -> Self:
        """Returns the events of a Boolean [events] `mask`.

        Users, context features and items without a selected event are dropped, except items with features.
        """
        histories = self.histories.where(mask)
        is_user_kept = histories.lengths > 0
        is_item_kept = count_values(histories.values, len(self.items)) > 0
        if self.item_features is not None:
            is_item_kept |= self.item_features.has_features(self.items)
        return replace(
            self,
            users=self.users if is_user_kept.all() else self.users[is_user_kept],
            items=self.items if is_item_kept.all() else self.items[is_item_kept],
            offsets=compute_offsets(histories.lengths[is_user_kept]),
            events=remap_values(histories.values, np.cumsum(is_item_kept, dtype=np.int32) - 1),
            columns=(self.columns if mask.all() else self.columns.take(mask)).drop_unused_features(),
            rating_data=None,
        )

    def reorder(self, permutation: np.ndarray) -> Self:
        """Returns a copy with permuted events. `permutation` must keep each event within its user's range."""
        return replace(self, events=self.events[permutation], columns=self.columns.take(permutation))

    def with_all_ratings(self) -> Self:
        """Returns the data including the events that `read` skipped as non-positive."""
        return self if self.rating_data is None else self.rating_data

    def get_events(self, *, for_ratings: bool) -> Self:
        """Returns `with_all_ratings()` if `for_ratings`, and otherwise this data, which must have a positive."""
        if not for_ratings and self.rating_data is not None and not len(self):
            raise InputError(
                "No row is a positive, or `min_user_events` and `min_item_events` leave none. "
                "Lower `min_value`, or pass `value='none'` or `predict='rating'`."
            )
        return self.with_all_ratings() if for_ratings else self

    def describe(self) -> dict[str, Any]:
        """Returns JSON-serialisable summary statistics."""
        lengths = self.lengths
        summary: dict[str, Any] = {
            "users": len(self.users),
            "items": len(self.items),
            "events": len(self),
            "order": self.order,
            "history_length": {
                "min": int(lengths.min()),
                "median": float(np.median(lengths)),
                "mean": float(lengths.mean()),
                "max": int(lengths.max()),
            },
            "repeat_share": self.repeat_fraction,
            "skipped": dict(self.source.get("skipped", {})),
        }
        summary |= {x: self.source[x] for x in ("tie_share", "tie_order", "columns") if x in self.source}
        if self.sessions is not None:
            summary["sessions"] = len(replace(self.histories, values=self.sessions).distinct().values)
        if self.event_types is not None:
            summary["event_types"] = self.event_types.count_labels()
        if self.times is not None:
            seconds = np.array([self.times.min(), self.times.max()]) // NANOSECONDS_PER_SECOND
            first, last = seconds.astype("datetime64[s]")
            summary["period"] = {"first": str(first), "last": str(last)}
        for name, features in self.side_information.items():
            summary[name] = {"fields": dict(features.fields), "features": len(features.names)}
            if features.vectors:
                summary[name]["dimensions"] = {kind: x.shape[1] for kind, x in features.vectors.items()}
        if self.item_features is not None:
            summary["items_without_events"] = int((self.item_counts == 0).sum())
        if self.friends is not None:
            summary["friendships"] = self.friends.build_adjacency(self.users).nnz // 2
        if self.coordinates is not None:
            summary["items_with_coordinates"] = int((self.coordinates.ids.find(self.items.ids) >= 0).sum())
        return summary


def check_event_count(count: int) -> None:
    """Raises an `InputError` if `count` exceeds the limit on events."""
    check_size("events", count, MAX_EVENTS, "Keep only the latest events.")
