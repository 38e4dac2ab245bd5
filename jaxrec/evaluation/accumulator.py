"""Running sums of ranking and exposure metrics."""

import functools
from collections import Counter

import numpy as np

from jaxrec.data.array_utils import iter_slices
from jaxrec.data.queries import Queries
from jaxrec.data.ragged import Ragged
from jaxrec.evaluation.exposure import EXPOSURE_METRICS, compute_head_mask
from jaxrec.evaluation.metrics import RANKING_METRICS, Hits, Metric
from jaxrec.evaluation.statistics import UserSums
from jaxrec.serving.exclusions import Exclusions
from jaxrec.serving.ranker import Ranker

MAX_RESULTS_PER_BATCH = 1 << 22


class MetricAccumulator:
    """Accumulates `metrics` over batches of the queries of `user_count` users.

    Attributes:
        by_user: The per-user sums of each ranking metric.
        counts: The numbers of queries and targets, for the report's protocol.
    """

    def __init__(self, metrics: dict[str, Metric], item_counts: np.ndarray, user_count: int) -> None:
        self._metrics, self._item_counts = metrics, item_counts
        self._exposures = {
            x.k: np.zeros(len(item_counts), np.int64) for x in metrics.values() if x.kind in EXPOSURE_METRICS
        }
        zeros = UserSums(np.zeros(user_count), np.zeros(user_count, int))
        self.by_user = {name: zeros for name, x in metrics.items() if x.kind not in EXPOSURE_METRICS}
        self.counts = Counter(queries=0, targets=0, unknown_targets=0, seen_targets=0, fallback_queries=0)

    def add_ranks(
        self,
        ranks: np.ndarray,
        candidate_counts: np.ndarray,
        targets: Ragged,
        users: np.ndarray,
        is_repeat: np.ndarray | None = None,
    ) -> None:
        """Adds the result of `Ranker.compute_ranks` for queries with these `targets` and [Q] `users`.

        `is_repeat` masks the targets that occur in their history. Only `new_` and `repeat_` metrics need it.
        """
        items, hits = targets.flatten(), Hits.from_ranks(ranks, targets.lengths, candidate_counts)

        @functools.cache
        def select_hits(subset: str) -> tuple[np.ndarray, Hits]:
            """Returns the users of the queries with a target in `subset`, and the hits of those targets."""
            if not subset:
                return users, hits
            if subset in ("new", "repeat"):
                mask = is_repeat
            else:  # An unknown item, -1, is in the tail.
                mask = np.append(compute_head_mask(self._item_counts), False)[items]
            assert mask is not None
            mask = mask if subset in ("head", "repeat") else ~mask
            selected = Ragged.from_lengths(ranks, targets.lengths).where(mask)
            rows = selected.lengths > 0
            subset_hits = Hits.from_ranks(selected.values, selected.lengths[rows], candidate_counts[rows])
            return users[rows], subset_hits

        for name, (sums, counts) in self.by_user.items():
            subset, _, kind = self._metrics[name].kind.rpartition("_")
            subset_users, subset_hits = select_hits(subset)
            if len(subset_users):
                terms = RANKING_METRICS[kind](subset_hits, self._metrics[name].k)
                batch = UserSums.from_terms(subset_users, terms, len(sums))
                self.by_user[name] = UserSums(sums + batch.sums, counts + batch.counts)
        if is_repeat is not None:
            self.counts["repeated_targets"] += int(is_repeat.sum())
        unknown_count = int((items < 0).sum())
        self.counts.update(queries=len(users), targets=len(ranks), unknown_targets=unknown_count)
        self.counts["seen_targets"] += len(ranks) - len(hits.ranks) - unknown_count

    def add_exposures(self, ranker: Ranker, queries: Queries, exclusions: Exclusions) -> None:
        """Counts how often each item is recommended, if there is an exposure metric."""
        if not self._exposures:
            return
        max_k = int(min(max(self._exposures), ranker.scorer.item_count))
        for rows in iter_slices(len(queries), MAX_RESULTS_PER_BATCH // max_k + 1):
            scores, items = ranker.find_top_k(queries[rows], max_k, exclusions)
            for k, counts in self._exposures.items():
                is_listed = (scores > -np.inf) & (np.arange(max_k) < k)
                counts += np.bincount(items[is_listed], minlength=len(counts))

    def get_value(self, name: str) -> float:
        metric = self._metrics[name]
        if name in self.by_user:
            return metric.transform_mean(self.by_user[name].mean)
        return float(EXPOSURE_METRICS[metric.kind](self._exposures[metric.k], self._item_counts))
