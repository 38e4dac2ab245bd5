"""Base class of the whole-data models that weight unobserved items by popularity."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from scipy import sparse

from jaxrec.data.array_utils import count_values
from jaxrec.data.interactions import Interactions
from jaxrec.data.pairs import SPARSE_DENSITY, WeightedPairs, compute_density, get_ragged_rows
from jaxrec.data.queries import Queries, Seen
from jaxrec.data.ratings import build_feedback_matrix
from jaxrec.distributed.devices import Devices
from jaxrec.models.factorization.base import FactorModel
from jaxrec.models.factorization.design_matrix import build_context_rows
from jaxrec.models.factorization.options import exponent_option, penalty_option, scale_option
from jaxrec.models.options import AUTO, LinearRange, LogRange, Unless, option, round_to_two_digits
from jaxrec.models.whole_data.weighting import compute_default_l2, encode_with_fold_in
from jaxrec.objectives.distributions import compute_popularity_distribution
from jaxrec.types import Params


@dataclass(frozen=True, kw_only=True)
class PopularityWeightedModel(FactorModel):
    """A squared loss over all pairs, in which a popular item is a stronger negative (He et al., SIGIR 2016).

    It implements `Weighting`. A subclass chooses the solver in `build_learner`.
    """

    divergence_hint = "Raise `l2`."
    derived_params = frozenset({"facts", "gram", "drift", "item_map", "content_map"})
    dense_popularity_exponent: ClassVar[float] = 0.25  # The default unless the data is sparse.

    l2: float = penalty_option(AUTO, "L2 penalty on the factors.")
    negative_weight: float = scale_option(
        AUTO, "Total weight of all items as one user's negatives (c0 in eALS)."
    )
    popularity_exponent: float = exponent_option(
        AUTO,
        "An item's weight as a negative is proportional to its user count to this power.",
        most=4,
        search=LinearRange(0.01, 1),
    )
    confidence: Literal["none", "linear", "log"] = option(
        AUTO, "Weight of a pair observed n times. none: 1; linear: 1 + alpha n; log: 1 + alpha ln(1 + n)."
    )
    alpha: float = option(
        AUTO,
        "Rate at which an observed pair's weight grows with its count.",
        least=0,
        traced=True,
        search=LogRange(5),
        applies_when=Unless("confidence", "none"),
    )

    def defaults(self, train: Interactions, seen: Seen) -> dict[str, Any]:
        counts = build_feedback_matrix(train, build_context_rows(self, train).event_rows)
        return super().defaults(train, seen) | self.compute_weight_defaults(counts)

    def compute_weight_defaults(self, counts: sparse.csr_array) -> dict[str, Any]:
        """Returns the default weights and penalty for the [rows, items] event `counts`."""
        density = compute_density(counts)[0]
        item_count = np.count_nonzero(count_values(counts.indices, counts.shape[1]))
        confidence = self.confidence or ("none" if self.alpha is AUTO else "linear")
        return {
            "negative_weight": round_to_two_digits(item_count * density**0.5),
            "popularity_exponent": 0.5 if density < SPARSE_DENSITY else self.dense_popularity_exponent,
            "confidence": confidence,
            "alpha": None if confidence == "none" else compute_default_alpha(counts, confidence),
            "l2": round_to_two_digits(compute_default_l2(counts)),
        }

    def compute_statistics(self, counts: sparse.csr_array) -> Params:
        """Returns each item's weight as a negative."""
        user_counts = count_values(counts.indices, counts.shape[1])
        popularity = compute_popularity_distribution(user_counts, self.popularity_exponent)
        return {"item_weights": (self.negative_weight * popularity).astype(np.float32)}

    def weigh_pairs(self, counts: sparse.csr_array, statistics: Params) -> WeightedPairs:
        """Weights observed pairs by `confidence`, and all others by their item."""
        weights = targets = np.ones(counts.nnz, np.float32)
        if self.confidence != "none":
            weights = 1 + self.alpha * _transform_counts(counts, self.confidence)
            targets = (counts.data > 0).astype(np.float32)
        rows, row_weights = get_ragged_rows(counts), np.ones(counts.shape[0], np.float32)
        return WeightedPairs(rows, weights, targets, row_weights, statistics["item_weights"])

    def compute_penalties(self, pairs: WeightedPairs) -> np.ndarray:
        """Returns `l2` for every row."""
        return np.full(len(pairs.row_weights), self.l2, np.float32)

    def encode(self, params: Params, queries: Queries, devices: Devices) -> np.ndarray:
        return encode_with_fold_in(self, params, queries)


def compute_default_alpha(counts: sparse.csr_array, confidence: str, mean_extra_weight: float = 1) -> float:
    """Returns the `alpha` for which observed pairs have a mean weight of 1 + `mean_extra_weight`."""
    mean_count = float(_transform_counts(counts, confidence).mean())
    return round_to_two_digits(mean_extra_weight / (mean_count or 1.0))


def _transform_counts(counts: sparse.csr_array, confidence: str) -> np.ndarray:
    return np.log1p(counts.data) if confidence == "log" else counts.data
