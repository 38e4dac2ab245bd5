"""Metric definitions and name parsing. A ranking metric is a function of the targets' ranks."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from jaxrec.data.array_utils import concatenate_ranges, pack_keys
from jaxrec.errors import InputError, check_choice
from jaxrec.evaluation.exposure import EXPOSURE_METRICS

DEFAULT_METRICS = ("recall@10", "ndcg@10", "mrr@10", "recall@20", "ndcg@20", "mrr@20")


@dataclass(frozen=True, eq=False)
class Hits:
    """The H targets that were candidates, sorted by query and then by rank.

    Attributes:
        query_ids: [H] query of each hit.
        ranks: [H] rank among the candidates, from 1 and distinct within a query.
        positions: [H] rank among the hits of the same query, from 1.
        target_counts: [Q] number of targets of each query, including misses.
        candidate_counts: [Q] number of ranked items of each query.
    """

    query_ids: np.ndarray
    ranks: np.ndarray
    positions: np.ndarray
    target_counts: np.ndarray
    candidate_counts: np.ndarray

    @classmethod
    def from_ranks(cls, ranks: np.ndarray, target_counts: np.ndarray, candidate_counts: np.ndarray) -> Self:
        """Takes the concatenated target ranks of all queries: the worst rank of a tie, and 0 for a miss."""
        query_ids = np.arange(len(target_counts)).repeat(target_counts)
        keys = np.sort(pack_keys(query_ids, ranks)[ranks > 0])
        # Targets that tie with each other take the last ranks of their tie.
        tied_after = np.searchsorted(keys, keys, side="right") - 1 - np.arange(len(keys))
        query_ids = keys >> 32
        positions = concatenate_ranges(1, np.bincount(query_ids, minlength=len(target_counts)))
        return cls(query_ids, (keys & 0xFFFFFFFF) - tied_after, positions, target_counts, candidate_counts)

    def sum_top_k(self, values: np.ndarray | float, k: float) -> np.ndarray:
        """Returns the [Q] sums of the [H] `values` over each query's hits in the top k."""
        return np.bincount(self.query_ids, values * (self.ranks <= k), len(self.target_counts))


def _compute_recall(hits: Hits, k: float) -> np.ndarray:
    return hits.sum_top_k(1.0, k) / hits.target_counts


def _compute_hit_rate(hits: Hits, k: float) -> np.ndarray:
    return hits.sum_top_k(hits.positions == 1, k)


def _compute_precision(hits: Hits, k: float) -> np.ndarray:
    return hits.sum_top_k(1.0, k) / k


def _compute_reciprocal_rank(hits: Hits, k: float) -> np.ndarray:
    return hits.sum_top_k((hits.positions == 1) / hits.ranks, k)


def _compute_ndcg(hits: Hits, k: float) -> np.ndarray:
    ideal_dcg = np.cumsum(1 / np.log2(np.arange(hits.target_counts.max()) + 2))
    dcg = hits.sum_top_k(1 / np.log2(hits.ranks + 1), k)
    return dcg / ideal_dcg[np.minimum(hits.target_counts, k).astype(int) - 1]


def _compute_average_precision(hits: Hits, k: float) -> np.ndarray:
    return hits.sum_top_k(hits.positions / hits.ranks, k) / hits.target_counts


def _compute_auc(hits: Hits, k: float) -> np.ndarray:
    negative_counts = np.maximum(hits.candidate_counts - hits.sum_top_k(1.0, k), 1)
    outranked_fractions = 1 - (hits.ranks - hits.positions) / negative_counts[hits.query_ids]
    return hits.sum_top_k(outranked_fractions, k) / hits.target_counts


RANKING_METRICS: dict[str, Callable[[Hits, float], np.ndarray]] = {
    "recall": _compute_recall,
    "hit": _compute_hit_rate,
    "hr": _compute_hit_rate,
    "precision": _compute_precision,
    "mrr": _compute_reciprocal_rank,
    "ndcg": _compute_ndcg,
    "map": _compute_average_precision,
    "auc": _compute_auc,
}
_REPEAT_METRICS = [f"{subset}_{kind}" for subset in ("new", "repeat") for kind in ("recall", "ndcg", "mrr")]
SUBSET_METRICS = ("head_recall", "tail_recall", *_REPEAT_METRICS)
"""Metrics of a subset of the targets: by item popularity, or by whether the history contains the item."""
RATING_METRICS = {"rmse": 2, "mae": 1}
"""For each rating metric, the power of the absolute error that it averages."""
_WITHOUT_CUT_OFF = ("auc", *RATING_METRICS)
_LOWER_IS_BETTER = ("gini", "popularity", *RATING_METRICS)


class Metric(NamedTuple):
    """A metric's `kind`, such as "recall", and its cut-off `k`, which may be infinite."""

    kind: str
    k: float

    def __call__(self, hits: Hits) -> np.ndarray:
        """Returns the [Q] per-query values of a ranking metric."""
        return RANKING_METRICS[self.kind](hits, self.k)

    def transform_mean(self, mean: float) -> float:
        """Returns the metric's value from the mean of its terms. For RMSE that is the square root."""
        return max(mean, 0) ** (1 / RATING_METRICS.get(self.kind, 1))

    @property
    def sign(self) -> int:
        """1 if higher values are better, and -1 otherwise."""
        return -1 if self.kind in _LOWER_IS_BETTER else 1


def parse_metrics(names: str | Iterable[str]) -> dict[str, Metric]:
    """Parses names such as "recall@20" or "map", from a list or a comma-separated string."""
    names = names.split(",") if isinstance(names, str) else names
    metrics = {name: _parse_metric(name) for name in (name.strip().lower() for name in names) if name}
    if not metrics:
        raise InputError("`metrics` must name at least one metric, such as recall@20.")
    return metrics


def _parse_metric(name: str) -> Metric:
    kind, separator, k = name.partition("@")
    kind = kind.replace("-", "_")
    check_choice("metric", kind, [*RANKING_METRICS, *SUBSET_METRICS, *EXPOSURE_METRICS, *RATING_METRICS])
    if not separator and kind.rpartition("_")[2] in ("mrr", "ndcg", "map", *_WITHOUT_CUT_OFF):
        return Metric(kind, math.inf)
    if kind in _WITHOUT_CUT_OFF:
        raise InputError(f"{kind.upper()} has no cut-off: write {kind}, not {name}.")
    if not re.fullmatch(r"[1-9][0-9]{0,9}", k):
        raise InputError(f"The metric {name!r} needs a cut-off of at least 1, as in {kind}@10.")
    return Metric(kind, int(k))
