"""The rating scale, and the baseline predictor: the mean plus a user bias and an item bias (Koren, KDD 2008)."""

from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from jaxrec.data.interactions import Interactions
from jaxrec.data.pairs import get_ragged_rows, with_values
from jaxrec.data.queries import Queries
from jaxrec.data.ragged import Ragged
from jaxrec.data.ratings import POSITIVE_RATING, build_rating_matrix, get_observed_ratings

BIAS_DAMPING = 4  # A bias is the mean of its residuals and of this many zeros.
SWEEP_COUNT = 10


class Baseline(NamedTuple):
    """Models learn standardised ratings, so that their options suit any scale. The biases are standardised too.

    User biases are computed from a history when needed. The field names are keys of the parameter "baseline".

    Attributes:
        low: The lowest training rating.
        high: The highest training rating.
        mean: The mean training rating.
        deviation: The standard deviation of the training ratings, or 1 if it is 0.
        item_biases: [I].
    """

    low: Any
    high: Any
    mean: Any
    deviation: Any
    item_biases: Any

    @classmethod
    def fit(cls, train: Interactions) -> Self:
        """Estimates the scale, and the item biases by alternating between users and items."""
        values, item_count = get_observed_ratings(train), len(train.items)
        scale = values.min(), values.max(), values.mean(dtype=float), values.std(dtype=float) or 1
        baseline = cls._make(np.array(value, np.float32) for value in (*scale, np.zeros(item_count)))
        ratings = baseline.build_training_ratings(train)
        damped_counts = np.bincount(ratings.indices, minlength=item_count) + BIAS_DAMPING
        for _ in range(SWEEP_COUNT):
            residuals = ratings.data - baseline.compute_user_biases(ratings).repeat(np.diff(ratings.indptr))
            item_biases = np.bincount(ratings.indices, residuals, item_count) / damped_counts
            baseline = baseline._replace(item_biases=item_biases.astype(np.float32))
        return baseline

    def standardize(self, ratings: Any) -> Any:
        """Returns `ratings` in standard deviations from the mean."""
        return (ratings - self.mean) / self.deviation

    def unstandardize(self, standardized: Any) -> Any:
        """Inverts `standardize`."""
        return self.mean + self.deviation * standardized

    def build_training_ratings(self, train: Interactions) -> sparse.csr_array:
        """Returns the [U, I] standardised ratings of the training users."""
        return self.build_query_ratings(Queries(np.empty(0), train.histories, train.columns))

    def build_query_ratings(self, queries: Queries) -> sparse.csr_array:
        """Returns the [Q, I] standardised ratings of `queries`. A history without ratings gets the highest."""
        ratings = queries.ratings
        if ratings is None:
            ratings = np.broadcast_to(POSITIVE_RATING, queries.histories.values.shape)
        matrix = build_rating_matrix(queries.histories, ratings, len(self.item_biases))
        return with_values(matrix, self.standardize(np.clip(matrix.data, self.low, self.high)))

    def compute_user_biases(self, ratings: sparse.csr_array) -> np.ndarray:
        """Returns the [Q] user biases for [Q, I] standardised `ratings`."""
        rows, residuals = get_ragged_rows(ratings), ratings.data - self.item_biases[ratings.indices]
        sums = np.bincount(rows.compute_row_ids(), residuals, len(rows))
        return (sums / (rows.lengths + BIAS_DAMPING)).astype(np.float32)

    def predict(self, queries: Queries, items: Ragged) -> np.ndarray:
        """Returns each query's ratings of its row of `items`, flattened. The unknown item, -1, has no bias."""
        user_biases = self.compute_user_biases(self.build_query_ratings(queries))
        item_indices = items.flatten()
        item_biases = np.where(item_indices < 0, 0, self.item_biases[item_indices])
        return self.unstandardize(user_biases.repeat(items.lengths) + item_biases)

    def compute_residuals(self, ratings: sparse.csr_array) -> sparse.csr_array:
        """Returns the [Q, I] standardised `ratings` minus their user and item biases."""
        user_biases = self.compute_user_biases(ratings).repeat(np.diff(ratings.indptr))
        return with_values(ratings, ratings.data - (user_biases + self.item_biases[ratings.indices]))
