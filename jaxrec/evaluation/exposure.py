"""Exposure metrics: the popularity bias of the recommended items, regardless of the targets."""

from collections.abc import Callable

import numpy as np

HEAD_FRACTION = 0.2  # The fraction of the catalogue that counts as popular.


def compute_head_mask(item_counts: np.ndarray) -> np.ndarray:
    """Returns an [I] mask of the items with the most training events. The lower index wins a tie."""
    return np.argsort(np.argsort(-item_counts, kind="stable")) < HEAD_FRACTION * len(item_counts)


def _compute_coverage(exposures: np.ndarray, item_counts: np.ndarray) -> float:
    return float(np.mean(exposures > 0))


def _compute_gini(exposures: np.ndarray, item_counts: np.ndarray) -> float:
    size = len(exposures)
    return np.sort(exposures) @ (2.0 * np.arange(size) + 1 - size) / (size * max(exposures.sum(), 1))


def _compute_novelty(exposures: np.ndarray, item_counts: np.ndarray) -> float:
    return exposures @ np.log2(item_counts.sum() / np.maximum(item_counts, 1)) / max(exposures.sum(), 1)


def _compute_popularity(exposures: np.ndarray, item_counts: np.ndarray) -> float:
    return exposures @ item_counts.astype(float) / max(exposures.sum(), 1)


EXPOSURE_METRICS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "coverage": _compute_coverage,
    "gini": _compute_gini,
    "novelty": _compute_novelty,
    "popularity": _compute_popularity,
}
"""Functions of each item's [I] number of recommendations and [I] number of training events."""
