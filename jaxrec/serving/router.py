"""Routing of each query to the first stage of a model that can score it, or else to the fallback."""

import numbers
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxrec.data.queries import Queries
from jaxrec.distributed.devices import Devices
from jaxrec.errors import InputError
from jaxrec.models.base import Model
from jaxrec.models.popularity import Popularity, build_popularity_params
from jaxrec.models.protocols import ItemScorer, ItemSimilarity, Stage
from jaxrec.serving.batch_scorer import BatchScorer
from jaxrec.serving.exclusions import Exclusions
from jaxrec.serving.ranker import Ranker
from jaxrec.types import Params

FALLBACK_MODEL = Popularity(feedback="implicit")
MAX_PENALTY = 1000


@dataclass(frozen=True, eq=False)
class Router:
    """The rankers of a fitted model. Each moves its parameters to the devices on first use."""

    model: Model
    params: Params
    item_counts: np.ndarray
    devices: Devices

    def route(
        self, queries: Queries, penalties: np.ndarray | None = None
    ) -> Iterator[tuple[Ranker, np.ndarray]]:
        """Yields each ranker, with the [I] popularity `penalties`, and the indices of its queries."""
        rows = np.arange(len(queries))
        for stage, scorer in self._stages:
            can_score = stage.can_score(_select_rows(queries, rows))
            if can_score.any():
                yield Ranker(scorer, penalties), rows[can_score]
            if not len(rows := rows[~can_score]):
                return
        yield Ranker(self._fallback, penalties), rows

    def find_top_k(
        self, queries: Queries, k: int, exclusions: Exclusions, penalties: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the [Q, k] best scores and items, for k <= I, and the [Q] names of the scoring models."""
        scores, items = np.empty((len(queries), k)), np.empty((len(queries), k), np.int32)
        sources = np.empty(len(queries), object)
        for ranker, rows in self.route(queries, penalties):
            scores[rows], items[rows] = ranker.find_top_k(_select_rows(queries, rows), k, exclusions)
            sources[rows] = ranker.scorer.model.source
        return scores, items, sources

    def find_similarity_ranker(self, query: Queries) -> Ranker | None:
        """Returns the ranker by similarity to the single item of `query`, or None if that item is unknown."""
        return next((Ranker(x) for stage, x in self._similarity_stages if stage.can_score(query).all()), None)

    def compute_penalties(self, penalty: float) -> np.ndarray | None:
        """Returns [I] penalties, logarithmic in popularity and at most `penalty`, or None if it is 0."""
        if not (isinstance(penalty, numbers.Real) and 0 <= penalty <= MAX_PENALTY):
            raise InputError(
                f"`popularity_penalty` must be a number from 0 to {MAX_PENALTY}; got {penalty!r}."
            )
        if not penalty:
            return None
        popularity = np.log1p(self.item_counts)
        return (penalty * popularity / popularity.max()).astype(np.float32)

    @cached_property
    def _fallback(self) -> BatchScorer:
        params = build_popularity_params(self.item_counts)
        return self._build_scorer(FALLBACK_MODEL, self.devices.replicate(params))

    @cached_property
    def _stages(self) -> list[tuple[Stage, BatchScorer]]:
        stages = self.model.build_stages(self.model.place_params(self.params, self.devices))
        return [(stage, self._build_scorer(stage.scorer, stage.params)) for stage in stages]

    @cached_property
    def _similarity_stages(self) -> list[tuple[Stage, BatchScorer]]:
        model, devices = self.model, self.devices
        if not (isinstance(model, ItemSimilarity) and (stages := model.build_similarity_stages(self.params))):
            raise InputError(f"{model.name} has no item similarity. Train a model with item vectors.")
        return [(x, self._build_scorer(x.scorer, x.scorer.place_params(x.params, devices))) for x in stages]

    def _build_scorer(self, model: ItemScorer, device_params: Params) -> BatchScorer:
        return BatchScorer(model, device_params, len(self.item_counts), self.devices)


def _select_rows(queries: Queries, rows: np.ndarray) -> Queries:
    return queries if len(rows) == len(queries) else queries[rows]
