"""Confidence intervals and significance tests. Users are the units, since a user's queries are correlated."""

from typing import NamedTuple, Self

import numpy as np
import scipy

CONFIDENCE_LEVEL = 0.95


class UserSums(NamedTuple):
    """The [U] sums and [U] counts of a metric's terms for each user. The terms of RMSE are squared errors."""

    sums: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_terms(cls, users: np.ndarray, terms: np.ndarray, user_count: int) -> Self:
        sums = np.bincount(users, terms, user_count).astype(float)
        return cls(sums, np.bincount(users, minlength=user_count))

    @property
    def mean(self) -> float:
        """The mean of all terms, or 0 if there are none."""
        return float(self.sums.sum() / max(self.counts.sum(), 1))

    def compute_interval(self) -> tuple[float, float] | None:
        """Returns Student's t interval with the standard error of a ratio, or None for fewer than two users."""
        if (user_count := np.count_nonzero(self.counts)) < 2:
            return None
        quantile = float(scipy.special.stdtrit(user_count - 1, (1 + CONFIDENCE_LEVEL) / 2))
        half_width = quantile * self._compute_standard_error(user_count)
        return self.mean - half_width, self.mean + half_width

    def compute_p_value(self, other: Self) -> float:
        """Returns the p-value of a two-sided paired t-test of equal means."""
        differences, user_count = self._replace(sums=self.sums - other.sums), np.count_nonzero(self.counts)
        if user_count < 2 or not differences.mean:
            return 1.0
        t_statistic = abs(differences.mean) / (differences._compute_standard_error(user_count) + 1e-300)
        return float(2 * scipy.special.stdtr(user_count - 1, -t_statistic))

    def _compute_standard_error(self, user_count: int | np.integer) -> float:
        sum_of_squares = np.square(self.sums - self.mean * self.counts).sum()
        return float(np.sqrt(sum_of_squares * user_count / (user_count - 1)) / self.counts.sum())


def apply_holm_correction(p_values: list[float]) -> list[float]:
    """Returns `p_values` with Holm's correction for multiple comparisons."""
    order, test_count = np.argsort(p_values), len(p_values)
    corrected = np.maximum.accumulate(np.array(p_values)[order] * np.arange(test_count, 0, -1))
    return np.minimum(corrected, 1)[np.argsort(order)].tolist()
