"""Popularity baselines. `Popularity` is also the fallback for queries that a model cannot score."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrec.data.array_utils import round_up_to_bucket_size
from jaxrec.data.interactions import Interactions
from jaxrec.data.pairs import get_ragged_rows, item_counts
from jaxrec.data.queries import Queries, get_default_seen
from jaxrec.data.ragged import Ragged
from jaxrec.distributed.devices import Devices
from jaxrec.models.base import Model
from jaxrec.models.ratings.base import RatingModel, export_baseline, get_baseline
from jaxrec.training.learner import Computed, Learner
from jaxrec.types import Params


@dataclass(frozen=True, kw_only=True)
class Popularity(RatingModel):
    """Ranks items by their number of training events, or predicts ratings from user and item biases."""

    name = "popularity"
    prefers_ratings = False

    def build_learner(self, train: Interactions, devices: Devices) -> Learner:
        params = export_baseline(self.fit_baseline(train)) or build_popularity_params(train.item_counts)
        return Computed(params, lambda: params, len(train))

    def can_score(self, queries: Queries) -> np.ndarray:
        return np.ones(len(queries), bool)

    def encode(self, params: Params, queries: Queries, devices: Devices) -> np.ndarray:
        if not self.predicts_ratings:
            return np.zeros((len(queries), 1), np.float32)
        baseline = get_baseline(params, on_host=True)
        return baseline.compute_user_biases(baseline.build_query_ratings(queries))[:, None]

    def score(self, params: Params, encoded: Array) -> Array:
        item_scores = get_baseline(params).item_biases if self.predicts_ratings else params["counts"]
        return self.to_rating_scale(params, encoded + item_scores)

    def score_pairs(self, params: Params, queries: Queries, items: Ragged, devices: Devices) -> np.ndarray:
        return get_baseline(params).predict(queries, items)


@dataclass(frozen=True, kw_only=True)
class SessionPopularity(Model):
    """Ranks items by their count in the query's history, and then by popularity (S-Pop of Hidasi et al.)."""

    name = "session-popularity"
    needs_seen_items = True

    def is_applicable(self, train: Interactions) -> bool:
        return get_default_seen(train) == "keep"

    def build_learner(self, train: Interactions, devices: Devices) -> Learner:
        params = {"popularity": compute_tie_breakers(train.item_counts)}
        return Computed(params, lambda: params, len(train))

    def encode(self, params: Params, queries: Queries, devices: Devices) -> np.ndarray:
        """Returns [Q, 2, W]: each history's distinct items, padded with -1, and their counts."""
        counts = item_counts(queries.histories, len(params["popularity"]))
        items = get_ragged_rows(counts)
        width = round_up_to_bucket_size(items.lengths.max(), counts.shape[1], minimum=64)
        rows = items, replace(items, values=counts.data.astype(np.int32))
        return np.stack([x.to_padded(width) for x in rows], axis=1, dtype=np.int32)

    def score(self, params: Params, encoded: Array) -> Array:
        scores = jnp.tile(params["popularity"], (len(encoded), 1))
        history_entries = scores.at[jnp.arange(len(encoded))[:, None], encoded[:, 0]]
        return history_entries.add(encoded[:, 1], mode="drop", wrap_negative_indices=False)


def build_popularity_params(counts: np.ndarray) -> Params:
    """Returns the parameters of an implicit-feedback `Popularity` for [I] event counts."""
    return {"counts": jnp.asarray(counts.astype(np.float32))}


def compute_tie_breakers(counts: np.ndarray) -> np.ndarray:
    """Returns [I] values in [0, 1), ordered like `counts`. In float32, n / (n + 1) would tie large counts."""
    distinct_counts, ranks = np.unique(counts, return_inverse=True)
    return (ranks / len(distinct_counts)).astype(np.float32)
