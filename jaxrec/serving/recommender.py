"""`Recommender`: a fitted model that takes and returns raw ids."""

import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, get_args

import jax
import numpy as np

from jaxrec.data.array_utils import iter_slices
from jaxrec.data.interactions import Interactions
from jaxrec.data.queries import Queries, Seen, get_default_seen
from jaxrec.data.ragged import Ragged
from jaxrec.data.vocabulary import Id, Vocabulary
from jaxrec.distributed.devices import Devices
from jaxrec.distributed.forking import check_not_forked
from jaxrec.distributed.out_of_memory import translate_out_of_memory_errors
from jaxrec.errors import InputError, check_choice, check_count
from jaxrec.limits import MAX_K
from jaxrec.models.base import Model, require_rating_predictor
from jaxrec.serving import serialization
from jaxrec.serving.batch_scorer import check_finite
from jaxrec.serving.exclusions import Exclusions
from jaxrec.serving.generation import generate_items
from jaxrec.serving.request_times import RequestTimes, Time
from jaxrec.serving.requests import (
    FieldValues,
    History,
    QueryBuilder,
    RatingRequests,
    Request,
    group_requests,
    zip_requests,
)
from jaxrec.serving.results import Recommendations, build_recommendations
from jaxrec.serving.router import Router
from jaxrec.serving.state import RecommenderState
from jaxrec.types import Params

MAX_RESULTS_PER_BATCH = 1 << 18
MAX_QUERIES_PER_BATCH = 1 << 14


class Recommender:
    """A model with its parameters, its user and item ids, and each user's history.

    Args:
        model: The model. Its unresolved options are resolved from `train`, as `Model.learner` resolves them.
        params: The parameters of `model.learner(train)`.
        train: The training set.
        seen: Whether to "keep" or "remove" a history's items as candidates. Default: inferred from `train`.
        devices: The JAX devices to score on. Default: all local devices.
    """

    def __init__(
        self,
        model: Model,
        params: Params,
        train: Interactions,
        *,
        seen: Seen | None = None,
        devices: Sequence[Any] | Devices | None = None,
    ) -> None:
        seen = seen or get_default_seen(train)
        check_choice("rule for seen items", seen, get_args(Seen))
        self.contents = RecommenderState.from_training_set(model.resolve(train), params, train, seen)
        self._devices = Devices.from_devices(devices).local

    @classmethod
    def _from_state(cls, state: RecommenderState, devices: Devices) -> "Recommender":
        recommender = cls.__new__(cls)
        recommender.contents, recommender._devices = state, devices
        return recommender

    def __getstate__(self) -> dict[str, Any]:
        """Omits the devices and the compiled code, which belong to one process."""
        return {"contents": replace(self.contents, params=jax.device_get(self.params))}

    def __copy__(self) -> "Recommender":
        return self._from_state(self.contents, self._devices)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Recommender":
        return self._from_state(copy.deepcopy(self.contents, memo), self._devices)

    @cached_property
    def _devices(self) -> Devices:
        """The default after unpickling. It is lazy, since an error while unpickling would hang a process pool."""
        return Devices.from_devices(None).local

    def __repr__(self) -> str:
        return f"Recommender({self.model.name}, {len(self.items):,} items, {len(self.users):,} users)"

    @property
    def model(self) -> Model:
        """The model, with all options resolved."""
        return self.contents.model

    @property
    def params(self) -> Params:
        """The fitted parameters."""
        return self.contents.params

    @property
    def items(self) -> Vocabulary:
        """The items that can be recommended."""
        return self.contents.items

    @property
    def users(self) -> Vocabulary:
        """The users whose history is stored."""
        return self.contents.histories.users

    @property
    def record(self) -> dict[str, Any]:
        """Metadata of the training run: epochs, learning curve, timings and devices."""
        return self.contents.record

    def with_contents(self, **changes: Any) -> "Recommender":
        """Returns a copy with other fields of `RecommenderState`, such as `histories=`."""
        if "histories" in changes:
            changes.setdefault("in_test", None)
            time_format = self.contents.histories.source.get("time_format")  # Requests keep to this format.
            if time_format not in (None, changes["histories"].source.get("time_format")):
                changes["histories"] = changes["histories"].with_source(time_format=time_format)
        return self._from_state(replace(self.contents, **changes), self._devices)

    def with_features(
        self,
        *,
        items: Any = None,
        item_embeddings: Any = None,
        text_model: str | os.PathLike | None = None,
        users: Any = None,
        encoding: str | None = None,
    ) -> "Recommender":
        """Returns a copy with more items or user features, from tables in the forms that `read` takes.

        Args:
            items: Item features, with any text columns. New items become candidates; known items are unchanged.
            item_embeddings: The vectors of new items.
            text_model: The location of the sentence encoder of training, if it has moved.
            users: User features, which replace any earlier features of the same users.
            encoding: The encoding of text files. Default: UTF-8.
        """
        state = self.contents.add_items(items, encoding, item_embeddings, text_model)
        state = state if users is None else state.add_user_features(users, encoding)
        return self._from_state(state, self._devices)

    def save(self, path: str | os.PathLike) -> None:
        """Saves to the directory `path`, atomically. It replaces a saved model, but no other directory."""
        serialization.save_state(path, self.contents)

    def recommend(
        self,
        history: History | None = None,
        *,
        user: Id | None = None,
        time: Time | None = None,
        history_times: Iterable[Time | None] | None = None,
        context: FieldValues | None = None,
        user_features: FieldValues | None = None,
        k: int = 10,
        allow: Iterable[Id] | None = None,
        deny: Iterable[Id] | None = None,
        seen: Seen | None = None,
        popularity_penalty: float = 0.0,
    ) -> Recommendations:
        """Recommends items for one query.

        Args:
            history: Item ids, oldest first, or a mapping from item ids to ratings. It replaces the stored
                history of `user`.
            user: A user id. A model that has a vector for this user scores with it, whatever the history.
            time: The time of the request, for a model with `use_request_time`: a datetime, a date, ISO 8601
                text, or a number or text in the unit or format of the training log. Default: unknown.
            history_times: The time of each item of `history`, or None where it is unknown, for a model with
                `use_time`. A stored history has its own times.
            context: The current value of each context field. For a sequence model, one value for the whole
                history or one per event.
            user_features: The value of each user feature. It replaces the stored features of `user`.
            k: The maximum number of items.
            allow: If set, only these items are candidates.
            deny: Items to exclude.
            seen: Whether to "keep" or "remove" the history's items as candidates. Default: as in training.
            popularity_penalty: Lowers the scores of popular items. At 1, the most popular item loses the gap
                between the best score and the 100th.

        Returns:
            Up to `k` items, best first.
        """
        request = Request(history, user, context, user_features, time, history_times)
        return next(self._recommend(iter([request]), k, allow, deny, seen, popularity_penalty))

    def recommend_many(
        self,
        histories: Iterable[History] | None = None,
        *,
        users: Iterable[Id] | None = None,
        times: Time | Iterable[Time | None] | None = None,
        history_times: Iterable[Iterable[Time | None] | None] | None = None,
        contexts: Iterable[FieldValues] | None = None,
        user_features: Iterable[FieldValues] | None = None,
        k: int = 10,
        allow: Iterable[Id] | None = None,
        deny: Iterable[Id] | None = None,
        seen: Seen | None = None,
        popularity_penalty: float = 0.0,
    ) -> Iterator[Recommendations]:
        """Recommends items for many queries, in batches and in constant memory.

        `histories`, `users`, `times`, `history_times`, `contexts` and `user_features` have one entry per query,
        and an entry of None omits that argument of `recommend`. `times` may also be one time for all queries.
        The other arguments are those of `recommend`, for all queries.

        Returns:
            An iterator with one result per query, in order.
        """
        requests = zip_requests(histories, users, contexts, user_features, times, history_times)
        return self._recommend(requests, k, allow, deny, seen, popularity_penalty)

    def _recommend(
        self, requests: Iterator[Request], k: int, allow: Any, deny: Any, seen: Seen | None, penalty: float
    ) -> Iterator[Recommendations]:
        """Validates the arguments immediately, and returns an iterator that ranks a batch at a time."""
        check_count("k", k, maximum=MAX_K)
        k, seen = min(int(k), len(self.items)), seen or self.contents.seen
        check_choice("rule for seen items", seen, get_args(Seen))
        exclusions, unknown_allowed = Exclusions.from_ids(self.items, seen, allow, deny)
        penalties = self.router.compute_penalties(penalty)

        def generate_results() -> Iterator[Recommendations]:
            while batch := list(islice(requests, min(MAX_QUERIES_PER_BATCH, MAX_RESULTS_PER_BATCH // k + 1))):
                group_results, group_indices = [], np.empty(len(batch), np.int32)
                for index, (positions, group) in enumerate(group_requests(batch)):
                    queries, unknown = self.query_builder.build_queries(group)
                    with self.translate_memory_errors():
                        top = self.router.find_top_k(queries, k, exclusions, penalties)
                    group_results.append(build_recommendations(self.items, *top, unknown, unknown_allowed))
                    group_indices[positions] = index
                yield from (next(group_results[index]) for index in group_indices.tolist())

        return generate_results()

    def predict(
        self,
        users: Id | Iterable[Id] | None,
        items: Id | Iterable[Id],
        *,
        history: History | None = None,
        contexts: FieldValues | Iterable[FieldValues] | None = None,
    ) -> Any:
        """Predicts the rating of each (user, item) pair, clipped to the training scale.

        If the user or the item is unknown, the prediction is the mean rating plus the bias of the other.

        Args:
            users: One user id per item, or one for all items. None is a new user.
            items: One item id per user, or one for all users.
            history: A mapping from item ids to ratings, which replaces the stored history of a single user.
            contexts: One mapping of context values per pair, or one for all pairs.

        Returns:
            An array with one rating per pair, or a float if no argument is a collection.
        """
        pairs = RatingRequests.from_arguments(users, items, history, contexts)
        item_indices, ratings = self.items.find_requested(pairs.items)[0], np.empty(len(pairs.items))
        for rows in iter_slices(len(pairs.requests), MAX_QUERIES_PER_BATCH):
            for positions, requests in group_requests(pairs.requests[rows]):
                queries, _ = self.query_builder.build_queries(requests)
                group = pairs.pair_indices[rows][np.array(positions)]
                indices = group.flatten()
                group_items = Ragged.from_lengths(item_indices[indices], group.lengths)
                ratings[indices] = self.predict_indices(queries, group_items)
        return float(ratings[0]) if pairs.is_scalar else ratings

    def predict_indices(self, queries: Queries, items: Ragged) -> np.ndarray:
        """Returns the predicted ratings of `items.flatten()`. Both arguments hold the model's indices."""
        check_not_forked()
        predictor = require_rating_predictor(self.model)
        ratings = predictor.predict_ratings(self.params, queries, items, self._devices)
        check_finite(self.model, np.isfinite(ratings).all())
        return ratings

    def generate(
        self,
        history: History | None = None,
        *,
        user: Id | None = None,
        time: Time | None = None,
        history_times: Iterable[Time | None] | None = None,
        context: FieldValues | None = None,
        length: int = 10,
        temperature: float | None = None,
        top_k: int | None = None,
        repeats: bool | None = None,
        allow: Iterable[Id] | None = None,
        deny: Iterable[Id] | None = None,
        seed: int = 0,
    ) -> Recommendations:
        """Extends a history autoregressively: selects an item, appends it, and repeats.

        Args:
            history: Item ids, oldest first. It replaces the stored history of `user`.
            user: A user id.
            time: The time of the first generated item, as in `recommend`. The later items have unknown times.
            history_times: The time of each item of `history`, as in `recommend`.
            context: The value of each context field, for the whole history or per event.
            length: The number of items to generate; fewer if there are too few candidates.
            temperature: The softmax temperature; 0 is greedy. Default: 1 with `top_k`, and otherwise 0.
            top_k: If set, samples only from this many top-scoring items.
            repeats: Whether an item may be repeated. Default: whether the model keeps seen items.
            allow: If set, only these items are candidates.
            deny: Items to exclude.
            seed: The random seed for sampling.

        Returns:
            The generated items in order, each with its score at the step that selected it.
        """
        if not self.model.uses_order:
            raise InputError(f"{self.model.name} ignores the order of events, so it cannot extend a history.")
        seen = self.contents.seen if repeats is None else "keep" if repeats else "remove"
        request = Request(history, user, context, time=time, history_times=history_times)
        query, (unknown,) = self.query_builder.build_queries([request])
        exclusions, unknown_allowed = Exclusions.from_ids(self.items, seen, allow, deny)
        with self.translate_memory_errors():
            ((ranker, _),) = self.router.route(query)
            items, scores = generate_items(ranker.scorer, query, exclusions, length, temperature, top_k, seed)
        item_ids, source = self.items.ids[items].tolist(), ranker.scorer.model.source
        return Recommendations(item_ids, scores.tolist(), source, unknown + unknown_allowed)

    def similar(
        self, item: Id, k: int = 10, *, allow: Iterable[Id] | None = None, deny: Iterable[Id] | None = None
    ) -> Recommendations:
        """Finds the items that are most similar to `item`.

        Args:
            item: An item id of the training set.
            k: The maximum number of items.
            allow: If set, only these items are candidates.
            deny: Items to exclude.

        Returns:
            Up to `k` other items, best first. For a model with item vectors, the scores are cosines.
        """
        check_count("k", k, maximum=MAX_K)
        query, _ = self.query_builder.build_queries([Request([item])])
        exclusions, unknown_allowed = Exclusions.from_ids(self.items, "remove", allow, deny)
        with self.translate_memory_errors():
            if (ranker := self.router.find_similarity_ranker(query)) is None:
                raise InputError(f"The model has no item {item!r}.")
            top = ranker.find_top_k(query, k, exclusions)
        return next(build_recommendations(self.items, *top, [self.model.name], [[]], unknown_allowed))

    def translate_memory_errors(self) -> AbstractContextManager[None]:
        """Returns a context that turns out-of-memory errors into an `InputError` with the options to lower."""
        return translate_out_of_memory_errors(self.model, training=False)

    @cached_property
    def query_builder(self) -> QueryBuilder:
        state, model = self.contents, self.model
        times = RequestTimes(model, state.histories)
        return QueryBuilder(
            state.users, state.items, state.side_information, state.histories, model.uses_query_context, times
        )

    @property
    def router(self) -> Router:
        check_not_forked()
        return self._router

    @cached_property
    def _router(self) -> Router:
        return Router(self.model, self.params, self.contents.item_counts, self._devices)


def load(path: str | os.PathLike, *, devices: Sequence[Any] | Devices | None = None) -> Recommender:
    """Loads a saved model. No code from the directory is executed.

    Args:
        path: A directory written by `Recommender.save` or `jaxrec train`.
        devices: The JAX devices to score on. Default: all local devices.

    Returns:
        The fitted recommender.
    """
    devices = Devices.from_devices(devices).local
    return Recommender._from_state(serialization.load_state(path), devices)
