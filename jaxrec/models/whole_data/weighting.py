"""The weights of the whole-data loss, applied to the training set and, for fold-in, to new histories."""

from typing import Any, Protocol

import numpy as np
from scipy import sparse

from jaxrec.data.interactions import Interactions
from jaxrec.data.pairs import WeightedPairs, compute_density, item_counts
from jaxrec.data.queries import Queries
from jaxrec.data.ragged import Ragged
from jaxrec.data.ratings import build_feedback_matrix
from jaxrec.models.factorization.cold_start import get_user_vectors
from jaxrec.ops import whole_data
from jaxrec.ops.whole_data.solvers import fold_in
from jaxrec.types import Params


class Weighting(Protocol):
    """A model's choice of weights, targets and penalties. `counts` is [rows, items], the events of each pair."""

    @property
    def dim(self) -> int:
        """The number of factors."""

    def compute_statistics(self, counts: sparse.csr_array) -> Params:
        """Returns the training statistics that `weigh_pairs` needs, including the [items] "item_weights"."""

    def weigh_pairs(self, counts: sparse.csr_array, statistics: Params) -> WeightedPairs:
        """Returns the weights and targets of all pairs of these rows."""

    def compute_penalties(self, pairs: WeightedPairs) -> np.ndarray:
        """Returns the [rows] coefficients of the L2 penalty."""


def weigh_training_pairs(
    weighting: Weighting, train: Interactions, event_rows: np.ndarray | None = None
) -> tuple[WeightedPairs, Params]:
    """Returns the weighted pairs of the users, or of `event_rows`, and the statistics to save in "facts"."""
    counts = build_feedback_matrix(train, event_rows)
    median_value = 1 if train.values is None else np.median(np.nan_to_num(train.values, nan=1)) or 1
    statistics = weighting.compute_statistics(counts) | {"typical_value": np.array(median_value, np.float32)}
    return weighting.weigh_pairs(counts, statistics), statistics


def weigh_histories(weighting: Weighting, params: Params, histories: Ragged) -> WeightedPairs:
    """Returns the weighted pairs of new histories. Each event gets the median value of the training events."""
    statistics = {name: np.asarray(value) for name, value in params["facts"].items()}
    counts = item_counts(histories, len(statistics["item_weights"]))
    counts.data *= statistics["typical_value"]
    return weighting.weigh_pairs(counts, statistics)


def build_fold_in_params(item_vectors: Any, statistics: Params, negative_target: float = 0.0) -> Params:
    """Returns the item vectors with their weighted Gram matrix and the linear term of the unobserved pairs."""
    weights = statistics["item_weights"]
    negative_target_term = negative_target * (weights[:, None] * item_vectors).sum(axis=0)
    gram = whole_data.compute_gram(item_vectors, weights)
    return {"items": item_vectors, "gram": gram, "drift": negative_target_term, "facts": statistics}


def solve_fold_in(
    weighting: Weighting,
    params: Params,
    pairs: WeightedPairs,
    initial_vectors: np.ndarray | None = None,
    free_count: int | None = None,
) -> np.ndarray:
    """Returns the optimal update of the first `free_count` coordinates of `initial_vectors` (default: 0)."""
    items, gram, negative_target_term = (np.asarray(params[name]) for name in ("items", "gram", "drift"))
    penalties = weighting.compute_penalties(pairs)
    return fold_in(pairs, items, gram, negative_target_term, penalties, initial_vectors, free_count)


def encode_with_fold_in(weighting: Weighting, params: Params, queries: Queries) -> np.ndarray:
    """Returns [Q, D] vectors: the trained one for a training user, and the minimiser of the loss for any other."""

    def fold_in_histories(new_queries: Queries) -> np.ndarray:
        return solve_fold_in(weighting, params, weigh_histories(weighting, params, new_queries.histories))

    return get_user_vectors(params, queries, fold_in_histories)


def compute_default_l2(counts: sparse.csr_array) -> float:
    """Returns a penalty below the largest singular value, which is at least density * sqrt(rows * items).

    The penalty removes all singular values below it.
    """
    density, pair_count = compute_density(counts)
    return density * min(200, 0.15 * pair_count**0.5)
