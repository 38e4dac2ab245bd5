"""Held-out events, and the queries and targets that evaluate a model on them."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self, get_args

import numpy as np

from jaxrec.data.array_utils import label_rows, pack_keys, stable_argsort
from jaxrec.data.columns import MISSING_TIME
from jaxrec.data.interactions import Interactions
from jaxrec.data.queries import Queries, Seen, is_seen_by_context
from jaxrec.data.ragged import Ragged
from jaxrec.errors import check_choice

Predict = Literal["next", "last", "set", "rating"]


@dataclass(frozen=True)
class Protocol:
    """An evaluation protocol. Metrics are comparable only under equal protocols.

    Attributes:
        split: The split method, or "given" for a separate file.
        predict: The prediction task; see `split`.
        seen: Whether the items of a query's history stay candidates.
    """

    split: str
    predict: Predict
    seen: Seen

    def __post_init__(self) -> None:
        check_choice("prediction task", self.predict, get_args(Predict))
        check_choice("rule for seen items", self.seen, get_args(Seen))


@dataclass(frozen=True, eq=False)
class Holdout:
    """Interaction data in which some events are targets, to be predicted from the others.

    Attributes:
        interactions: All events: histories and targets.
        is_target: bool [events] mask of the targets.
        protocol: How the targets were chosen and are predicted.
        skipped: The number of events that were held out but are not targets, by cause.
    """

    interactions: Interactions
    is_target: np.ndarray
    protocol: Protocol
    skipped: Mapping[str, int] = field(default_factory=dict)

    def exclude(self, mask: np.ndarray, cause: str) -> Self:
        """Removes the events of the bool [events] `mask` from the targets, and counts them under `cause`."""
        if not (count := int(np.count_nonzero(self.is_target & mask))):
            return self
        skipped = {**self.skipped, cause: self.skipped.get(cause, 0) + count}
        return replace(self, is_target=self.is_target & ~mask, skipped=skipped)

    @property
    def fingerprint(self) -> list[str]:
        """The digests of the data and of the target mask."""
        return [self.interactions.fingerprint, hashlib.sha256(np.packbits(self.is_target).data).hexdigest()]

    def sample_users(self, max_user_count: int) -> Self:
        """Returns a deterministic sample of users with targets if there are over `max_user_count` users."""
        data = self.interactions
        if len(data.users) <= max_user_count:
            return self
        is_sampled = np.zeros(len(data.users), bool)
        users_with_targets = np.flatnonzero(np.logical_or.reduceat(self.is_target, data.offsets[:-1]))
        is_sampled[np.random.default_rng(0).permutation(users_with_targets)[:max_user_count]] = True
        mask = is_sampled.repeat(data.lengths)
        return replace(self, interactions=data.select(mask), is_target=self.is_target[mask])

    def build_item_targets(self) -> tuple[Queries, Ragged]:
        """Returns the queries and the distinct target items of each, as indices into the data's vocabularies."""
        queries, targets = self.build_event_targets()
        return queries, replace(targets, values=self.interactions.events[targets.values]).distinct()

    def build_event_targets(self) -> tuple[Queries, Ragged]:
        """Returns the queries and the event indices of each query's targets.

        A query is made at the time of its first target, if the targets follow the history.
        """
        data, targets = self.interactions, np.flatnonzero(self.is_target)
        users, context = data.find_users(targets).astype(np.int32), data.context
        times = data.columns.get("times")
        if self.protocol.predict in ("next", "last"):
            query_context = None if context is None else context[targets]
            histories = Ragged(data.events, data.offsets[users], targets)
            request_times = None if times is None else times[targets]
            queries = Queries(users, histories, data.columns, query_context, request_times=request_times)
            return queries, Ragged.from_lengths(targets, np.ones(len(targets), int))

        # There is one query per user, or with context one per (user, context) pair.
        signatures = np.zeros(len(data), np.int8) if context is None else context.compute_signatures()
        keys = pack_keys(users, label_rows(signatures[targets]))
        _, first_indices, query_ids = np.unique(keys, return_index=True, return_inverse=True)
        users, first_targets, is_history = users[first_indices], targets[first_indices], ~self.is_target
        histories = data.histories.where(is_history)[users]
        query_context = None if context is None else context[first_targets]
        queries = Queries(users, histories, data.columns.take(is_history), query_context)
        if times is not None and self.protocol.split != "random":
            is_later = times[first_targets] >= queries.last_times
            queries = replace(queries, request_times=np.where(is_later, times[first_targets], MISSING_TIME))
        if is_seen_by_context(data):
            queries = replace(queries, signatures=(signatures[is_history], signatures[first_targets]))
        return queries, Ragged.from_lengths(targets[stable_argsort(query_ids)], np.bincount(query_ids))
