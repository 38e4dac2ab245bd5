"""Base class of the models that learn from ratings as well as from implicit feedback."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal

import jax
import numpy as np
from jax import Array
from scipy import sparse

from jaxrec.data.array_utils import iter_slices
from jaxrec.data.interactions import Interactions
from jaxrec.data.pairs import item_counts, with_values
from jaxrec.data.queries import Queries, Seen
from jaxrec.data.ragged import Ragged
from jaxrec.data.ratings import build_feedback_matrix, has_rating_values
from jaxrec.distributed.devices import Devices
from jaxrec.models.base import DotProductModel, Model, require_rating_predictor
from jaxrec.models.options import AUTO, option
from jaxrec.models.ratings.baseline import Baseline
from jaxrec.types import Params

PAIR_CHUNK_SIZE = 1 << 12


@dataclass(frozen=True, kw_only=True)
class RatingModel(Model):
    """A model that predicts ratings if `feedback` is "ratings". A subclass implements `score_pairs`.

    Its scores are then on the rating scale, unclipped, and its parameters include a "baseline".

    Attributes:
        prefers_ratings: Whether `feedback` defaults to "ratings" if the data has ratings and no split set a task.
    """

    has_feedback_option = True
    derived_params = frozenset({"baseline"})
    prefers_ratings: ClassVar[bool] = True

    feedback: Literal["ratings", "implicit"] = option(
        AUTO,
        "ratings: predict the value of each event; implicit: treat every event as a positive interaction.",
    )

    @abstractmethod
    def score_pairs(self, params: Params, queries: Queries, items: Ragged, devices: Devices) -> np.ndarray:
        """Scores selected items as `score` does, but on the host, so that no request shape is compiled.

        Args:
            params: The model's parameters, as NumPy arrays.
            queries: Q queries that the model can score.
            items: Q rows of known item indices, P in total.
            devices: The devices to pass to `encode`.

        Returns:
            [P] scores, in the order of `items.flatten()`.
        """

    @property
    def predicts_ratings(self) -> bool:
        return self.feedback == "ratings"

    def defaults(self, train: Interactions, seen: Seen) -> dict[str, Any]:
        is_rating_task = (
            train.task == "rating" if train.task else self.prefers_ratings and has_rating_values(train)
        )
        model = replace(self, feedback=self.feedback or ("ratings" if is_rating_task else "implicit"))
        defaults = super().defaults(train, seen) | {"feedback": model.feedback}
        return defaults | model.compute_feedback_defaults(train)

    def compute_feedback_defaults(self, train: Interactions) -> dict[str, Any]:
        """Returns the defaults of the other `AUTO` options. It is called with `feedback` resolved."""
        return {}

    def fit_baseline(self, train: Interactions) -> Baseline | None:
        """Fits the baseline predictor, or returns None for implicit feedback."""
        return Baseline.fit(train) if self.predicts_ratings else None

    def build_query_targets(self, params: Params, queries: Queries, item_count: int) -> sparse.csr_array:
        """Returns the [Q, item_count] histories of `queries`, encoded as in `build_training_targets`."""
        if self.predicts_ratings:
            return get_baseline(params, on_host=True).build_query_ratings(queries)
        return item_counts(queries.histories, item_count).sign()

    def predict_ratings(
        self, params: Params, queries: Queries, items: Ragged, devices: Devices
    ) -> np.ndarray:
        """Implements `RatingPredictor`, with the baseline for unknown items and for queries it cannot score."""
        require_rating_predictor(self)
        params, item_indices = jax.device_get(params), items.flatten()
        baseline = get_baseline(params)
        is_known = (item_indices >= 0) & self.can_score(queries).repeat(items.lengths)
        ratings = np.empty(len(item_indices), np.float32)
        predict_known = partial(self.score_pairs, params, devices=devices)
        for mask, predict in ((is_known, predict_known), (~is_known, baseline.predict)):
            selected_items = Ragged.from_lengths(item_indices, items.lengths).where(mask)
            if len(rows := np.flatnonzero(selected_items.lengths)):
                ratings[mask] = predict(queries[rows], selected_items[rows])
        return np.where(np.isinf(ratings), np.nan, np.clip(ratings, baseline.low, baseline.high))

    def to_rating_scale(self, params: Params, scores: Any) -> Any:
        """Converts standardised `scores` to the rating scale. With implicit feedback, returns them unchanged."""
        return get_baseline(params).unstandardize(scores) if self.predicts_ratings else scores


@dataclass(frozen=True, kw_only=True)
class DotProductRatingModel(RatingModel, DotProductModel):
    """A rating model that scores `to_rating_scale` of the product of a query vector and a row of "items"."""

    def item_table(self, params: Params) -> tuple[Array, None]:
        return params["items"], None

    def score(self, params: Params, encoded: Array) -> Array:
        return self.to_rating_scale(params, super().score(params, encoded))

    def score_pairs(self, params: Params, queries: Queries, items: Ragged, devices: Devices) -> np.ndarray:
        encoded, table = self.encode(params, queries, devices), params["items"]
        products = score_pairs_in_chunks(lambda vectors, ids: np.vecdot(vectors, table[ids]), encoded, items)
        return self.to_rating_scale(params, products)


def score_pairs_in_chunks(
    score: Callable[[np.ndarray, np.ndarray], np.ndarray], encoded: np.ndarray, items: Ragged
) -> np.ndarray:
    """Applies `score`, which maps [P, ...] encoded queries and [P] items to [P] scores, in bounded memory."""
    query_indices, item_indices = items.compute_row_ids(), items.flatten()
    chunks = iter_slices(len(item_indices), PAIR_CHUNK_SIZE)
    scores = [score(encoded[query_indices[chunk]], item_indices[chunk]) for chunk in chunks]
    return np.concatenate([np.empty(0, np.float32), *scores])


def build_training_targets(train: Interactions, baseline: Baseline | None) -> sparse.csr_array:
    """Returns the [U, I] standardised ratings or, if `baseline` is None, a 1 for each observed pair."""
    if baseline is None:
        return with_values(build_feedback_matrix(train), 1)
    return baseline.build_training_ratings(train)


def get_baseline(params: Params, on_host: bool = False) -> Baseline:
    """Returns the baseline stored in `params`; with `on_host`, as NumPy arrays."""
    return Baseline(**(jax.device_get(params["baseline"]) if on_host else params["baseline"]))


def export_baseline(baseline: Baseline | None) -> Params:
    """Returns the parameter "baseline", or no parameter if `baseline` is None."""
    return {} if baseline is None else {"baseline": baseline._asdict()}
