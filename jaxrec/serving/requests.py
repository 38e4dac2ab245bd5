"""Conversion of requests, in raw ids, into the `Queries` that models score."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple, Self

import numpy as np

from jaxrec.data.array_utils import compute_offsets, stable_argsort
from jaxrec.data.columns import EventColumns, convert_values
from jaxrec.data.features import Features, SideTable
from jaxrec.data.fields import encode_field
from jaxrec.data.interactions import Interactions
from jaxrec.data.queries import Queries, is_seen_by_context
from jaxrec.data.ragged import Ragged
from jaxrec.data.vocabulary import Id, Vocabulary, convert_ids
from jaxrec.errors import InputError, check_choice
from jaxrec.limits import MAX_HISTORY_LENGTH, check_size
from jaxrec.serving.request_times import RequestTimes, Time

FieldValues = Mapping[str, Any]
"""The values of context fields or user features, by field name."""

FieldValueRows = Sequence[FieldValues | None]
"""One entry per request."""

History = Iterable[Id] | Mapping[Id, float]
"""Item ids, oldest first, or a mapping from item ids to ratings."""


class Request(NamedTuple):
    """The per-query arguments of `Recommender.recommend`."""

    history: History | None = None
    user: Id | None = None
    context: FieldValues | None = None
    user_features: FieldValues | None = None
    time: Time | None = None
    history_times: Iterable[Time | None] | None = None


class RatingRequests(NamedTuple):
    """P (user, item) pairs to predict. The pairs of one user in one context share a request.

    Attributes:
        requests: The R distinct requests.
        pair_indices: R rows with the indices of each request's pairs.
        items: The item id of each pair.
        is_scalar: Whether no argument was a collection.
    """

    requests: list[Request]
    pair_indices: Ragged
    items: list[Id]
    is_scalar: bool

    @classmethod
    def from_arguments(cls, users: Any, items: Any, history: History | None, contexts: Any) -> Self:
        """Broadcasts the arguments of `Recommender.predict`."""
        arguments = {"users": users, "items": items, "contexts": contexts}
        lists = {
            name: list(x) if name == "contexts" else convert_ids(check_ids(name, x))
            for name, x in arguments.items()
            if _is_collection(x) and not isinstance(x, Mapping)
        }
        if len(lengths := set(map(len, lists.values())) or {1}) > 1:
            counts = ", ".join(f"{len(column):,} {name}" for name, column in lists.items())
            raise InputError(f"There are {counts}. Pass one of each for every pair, or one for all pairs.")
        if history is not None and "users" in lists:
            raise InputError("`history` belongs to one user, so users must be a single id or None.")
        (pair_count,) = lengths
        users, items, contexts = (lists.get(name, [x] * pair_count) for name, x in arguments.items())
        if "contexts" in lists:
            request_ids = np.arange(pair_count)
        else:
            request_ids = _factorize_ids(users) if "users" in lists else np.zeros(pair_count, int)
        if history is not None and not isinstance(history, Mapping):
            history = _list_history(history)
        pair_indices = Ragged.from_lengths(stable_argsort(request_ids), np.bincount(request_ids))
        first_pairs = pair_indices.values[pair_indices.starts].tolist()
        requests = [Request(history, users[index], contexts[index]) for index in first_pairs]
        return cls(requests, pair_indices, items, is_scalar=not lists)


@dataclass(frozen=True, eq=False)
class QueryBuilder:
    """Builds queries in a model's indices.

    Attributes:
        users: The users that index the model's parameters.
        items: The items that index the model's parameters.
        side_information: The features that the model uses, as in `RecommenderState.side_information`.
        histories: The stored histories, in which the user of a request is looked up.
        uses_query_context: Whether a request's context describes the query, not the history's events.
        times: Converts the times of requests. Without it, no request may have any.
    """

    users: Vocabulary
    items: Vocabulary
    side_information: Mapping[str, SideTable]
    histories: Interactions
    uses_query_context: bool
    times: RequestTimes | None = None

    def map_holdout(self, data: Interactions, queries: Queries, targets: Ragged) -> tuple[Queries, Ragged]:
        """Maps queries and targets from the indices of `data` to the model's. An unknown target is -1."""
        if self._known_context is not None:
            self._known_context.check_same_fields(data.context)
        item_map, user_map = self.items.find(data.items.ids), self.users.find(data.users.ids)
        user_features = self._get_user_features(data.users.ids[queries.users])
        queries = replace(queries, users=user_map[queries.users], user_features=user_features)
        targets = replace(targets, values=item_map[targets.values])
        return queries.remap_indices(item_map, self._known_context), targets

    def build_queries(self, requests: Sequence[Request]) -> tuple[Queries, list[list[Id]]]:
        """Returns the queries of one group of `group_requests`, and each request's unknown inputs."""
        histories, users, contexts, features, request_times, history_times = zip(*requests, strict=True)
        if histories[0] is None and history_times[0] is not None:
            raise InputError("`history_times` has the times of the items of `history`. Pass `history` too.")
        unknown: list[list[Id]] = [[] for _ in requests]
        if users[0] is None:
            user_indices = np.full(len(users), -1, np.int32)
            histories = tuple(() if history is None else history for history in histories)
        else:
            user_indices = self.users.find_requested(users)[0]
        event_contexts = contexts if any(contexts) and not self.uses_query_context else None
        if histories[0] is not None:
            queries = self._convert_histories(user_indices, histories, event_contexts, history_times, unknown)
        elif event_contexts:
            raise InputError("A stored history has its own context. To override it, pass `history` too.")
        else:
            stored = self._stored_queries.histories.take(self.histories.users.find_requested(users)[0])
            queries = replace(self._stored_queries, users=user_indices, histories=stored)

        if request_times[0] is not None:
            assert self.times is not None
            queries = self.times.add_request_times(queries, request_times, users)
        if any(contexts) and self.uses_query_context:
            queries = self._add_query_context(queries, contexts, unknown, is_stored=histories[0] is None)
        if any(features):
            user_features: Features | None = self._encode_features("user_features", features, unknown)
        else:
            user_features = None if users[0] is None else self._get_user_features(users)
        return replace(queries, user_features=user_features), unknown

    def _add_query_context(
        self, queries: Queries, contexts: FieldValueRows, unknown: list[list[Id]], is_stored: bool
    ) -> Queries:
        query_context = self._encode_features("context", contexts, unknown)
        rows = map(_lowercase_fields, contexts)
        is_omitted = np.array([[row.get(field) is None for field in query_context.fields] for row in rows])
        queries = replace(queries, query_context=query_context, omitted_fields=is_omitted)
        if not is_stored or self._stored_signatures is None:
            return queries
        # A partial context matches several contexts, so the whole history counts as seen.
        is_partial = is_omitted.any(axis=1) | np.array(list(map(bool, unknown)))
        signatures = np.where(is_partial, np.nan, query_context.compute_signatures())
        return replace(queries, signatures=(self._stored_signatures, signatures))

    def _convert_histories(
        self,
        users: np.ndarray,
        histories: Sequence,
        contexts: FieldValueRows | None,
        history_times: Sequence,
        unknown: list[list[Id]],
    ) -> Queries:
        """Returns the queries of explicit `histories`, and moves their unknown items to `unknown`."""
        id_lists = list(map(_list_history, histories))
        indices, unknown_ids = self.items.find_requested(list(chain.from_iterable(id_lists)))
        rows, is_known = Ragged.from_lengths(indices, np.fromiter(map(len, id_lists), np.int64)), indices >= 0
        for row, raw_id in zip(rows.compute_row_ids()[~is_known].tolist(), unknown_ids, strict=True):
            unknown[row].append(raw_id)
        context = ratings = times = None
        if contexts is not None:
            context = self._encode_features("context", contexts, unknown, rows.lengths)
        if isinstance(histories[0], Mapping):
            ratings = np.concatenate([convert_values(history.values()) for history in histories])
        if history_times[0] is not None:
            assert self.times is not None
            times = self.times.convert_history_times(list(map(_list_times, history_times)), rows.lengths)
        columns = EventColumns(context=context, values=ratings, times=times)
        return Queries(users, rows.where(is_known), columns.take(is_known))

    def _encode_features(
        self, name: str, rows: FieldValueRows, unknown: list[list[Id]], event_counts: np.ndarray | None = None
    ) -> Features:
        """Returns one row per request, or per event with `event_counts`. Appends new features to `unknown`."""
        label = name.replace("_", " ")
        if name not in self.side_information:
            raise InputError(f"This model reads no {label}. Omit `{name}`, or train with `{name}=`.")
        known = self.side_information[name].features
        columns: dict[str, list[Any]] = {field: [] for field in known.fields}
        for index, row in enumerate(rows):
            if not isinstance(row or {}, Mapping):
                raise InputError(
                    f"`{name}` must map fields to values, as in {{{next(iter(columns))!r}: ...}}."
                )
            values = _lowercase_fields(row)
            for field in values:
                check_choice(f"field of {label}", field, columns)
            for field, column in columns.items():
                if event_counts is None:
                    column.append(values.get(field))
                else:
                    column += _broadcast_value(field, values.get(field), int(event_counts[index]))
        encoded = [encode_field(field, kind, columns[field]) for field, kind in known.fields.items()]
        features = Features.stack_columns(encoded)

        new = features.reindex(features.names[known.names.find(features.names.ids) < 0])
        row_counts = np.ones(len(rows), int) if event_counts is None else event_counts
        offsets = new.matrix.indptr[compute_offsets(row_counts)]
        new_by_request = Ragged(new.matrix.indices, offsets[:-1], offsets[1:]).distinct()
        for index, unknown_inputs in enumerate(unknown):
            unknown_inputs += new.names.ids[new_by_request.get_row(index)].tolist()
        return features.reindex(known.names)

    def _get_user_features(self, users: Iterable[Id]) -> Features | None:
        table = self.side_information.get("user_features")
        return None if table is None else table.features.take(table.ids.find_requested(users)[0])

    @property
    def _known_context(self) -> Features | None:
        return self.side_information["context"].features if "context" in self.side_information else None

    @cached_property
    def _stored_queries(self) -> Queries:
        """One query per stored history, in the model's indices and without users."""
        data = self.histories
        queries = Queries(np.empty(0), data.histories, data.columns)
        return queries.remap_indices(self.items.find(data.items.ids), self._known_context)

    @cached_property
    def _stored_signatures(self) -> np.ndarray | None:
        context = self._stored_queries.context
        if context is not None and is_seen_by_context(self.histories):
            return context.compute_signatures()
        return None


def zip_requests(
    histories: Any, users: Any, contexts: Any, user_features: Any, times: Any, history_times: Any
) -> Iterator[Request]:
    """Returns a lazy iterator over the requests of `Recommender.recommend_many`."""
    if histories is None and users is None:
        raise InputError("Pass histories, users or both.")
    if hasattr(histories, "columns"):  # A data frame iterates over its columns.
        raise InputError("histories must be a list of histories, not a data frame. Pass one column of lists.")
    if history_times is not None and (hasattr(history_times, "columns") or not _is_collection(history_times)):
        raise InputError("`history_times` must have one list of times for each history.")
    shared_time, times = (None, _convert_array(times)) if _is_collection(times) else (times, None)
    arguments = {
        "histories": histories,
        "users": None if users is None else check_ids("users", users),
        "contexts": contexts,
        "user_features": user_features,
        "times": times,
        "history_times": history_times,
    }
    present = {name: x for name, x in arguments.items() if x is not None}
    fields = [field for field, name in zip(Request._fields, arguments, strict=True) if name in present]

    def generate_requests() -> Iterator[Request]:
        for index, row in enumerate(zip_longest(*present.values(), fillvalue=...)):
            if exhausted := [name for name, x in zip(present, row, strict=True) if x is ...]:
                longer = next(name for name in present if name not in exhausted)
                raise InputError(
                    f"`{exhausted[0]}` is shorter than `{longer}`: its length is {index:,}. "
                    "Pass one entry for each query."
                )
            yield Request(**{"time": shared_time, **dict(zip(fields, row, strict=True))})

    return generate_requests()


def group_requests(requests: Sequence[Request]) -> Iterator[tuple[list[int], list[Request]]]:
    """Yields the positions and requests of each group that sets the same arguments, to keep them independent."""
    groups = defaultdict(list)
    for position, (history, user, context, features, time, history_times) in enumerate(requests):
        has_ratings = history is not None and isinstance(history, Mapping)
        omitted = (
            history is None,
            user is None,
            not context,
            not features,
            time is None,
            history_times is None,
        )
        groups[omitted, has_ratings].append(position)
    for positions in groups.values():
        yield positions, [requests[position] for position in positions]


def check_ids(name: str, ids: Any) -> Iterable[Any]:
    """Raises unless the argument `name` is a flat collection. Returns it, as a NumPy array if possible."""
    if type(ids) in (list, tuple):
        return ids
    if not _is_collection(ids):
        raise InputError(f"{name} must be a list of ids, such as [{ids!r}].")
    array = np.asarray(ids) if hasattr(ids, "__array__") else None
    if hasattr(ids, "columns") or (array is not None and array.ndim != 1):
        raise InputError(f"{name} must be a list of ids, not a table. Pass one column of it.")
    return ids if array is None else array


def _factorize_ids(ids: list[Id]) -> np.ndarray:
    """Returns an integer code for each id, numbered by first occurrence."""
    codes: dict[Id, int] = {}
    return np.fromiter((codes.setdefault(raw_id, len(codes)) for raw_id in ids), np.int32)


def _list_history(history: History) -> list[Id]:
    ids = check_ids("history", history)
    if isinstance(ids, np.ndarray):
        items = convert_ids(ids[: MAX_HISTORY_LENGTH + 1])
    else:
        items = list(islice(ids, MAX_HISTORY_LENGTH + 1))
    check_size("items in a history", len(items), MAX_HISTORY_LENGTH, "Pass only the latest ones.")
    return items


def _list_times(times: Any) -> Any:
    if not _is_collection(times) or isinstance(times, Mapping):
        raise InputError("`history_times` must be a list with one time for each item of the history.")
    times = _convert_array(times)
    return times if isinstance(times, np.ndarray) else list(islice(times, MAX_HISTORY_LENGTH + 1))


def _convert_array(values: Any) -> Any:
    """Returns a data frame's column as a NumPy array, and any other collection unchanged."""
    return np.asarray(values) if hasattr(values, "__array__") else values


def _lowercase_fields(values: FieldValues | None) -> dict[str, Any]:
    return {str(field).lower(): value for field, value in (values or {}).items()}


def _broadcast_value(field: str, value: Any, event_count: int) -> list[Any]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [value] * event_count
    if len(values := list(value)) != event_count:
        raise InputError(
            f"The context {field!r} has {len(values)} values for {event_count} events. "
            "Pass one value, or one per event."
        )
    return values


def _is_collection(value: Any) -> bool:
    is_scalar = isinstance(value, str | bytes | bytearray) or getattr(value, "ndim", None) == 0
    return not is_scalar and (isinstance(value, Iterable) or hasattr(value, "__array__"))
