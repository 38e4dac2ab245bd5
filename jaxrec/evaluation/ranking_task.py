"""Ranking of the targets of a holdout."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from jaxrec.data.array_utils import iter_slices
from jaxrec.data.columns import MISSING_TIME
from jaxrec.data.holdout import Holdout
from jaxrec.data.ragged import Ragged
from jaxrec.evaluation.accumulator import MetricAccumulator
from jaxrec.evaluation.device_queries import ResidentQueries, upload_queries
from jaxrec.evaluation.exposure import EXPOSURE_METRICS
from jaxrec.evaluation.metrics import RANKING_METRICS, Hits, Metric
from jaxrec.evaluation.rank_pruning import compute_pruned_ranks
from jaxrec.evaluation.replay import compute_replay_ranks
from jaxrec.serving.exclusions import Exclusions
from jaxrec.serving.recommender import Recommender
from jaxrec.serving.router import FALLBACK_MODEL

QUERY_BATCH_SIZE = 1 << 16
MAX_RESIDENT_EVENTS = 1 << 25  # Summed over all histories. Each takes up to 64 bytes of device memory.


class RankingTask:
    """A holdout's queries in the indices of `recommender`, to be ranked under any parameters of its model.

    With `resident`, accelerators hold the queries between calls of `accumulate_metrics`.
    """

    def __init__(
        self, recommender: Recommender, holdout: Holdout, metrics: dict[str, Metric], resident: bool = False
    ) -> None:
        queries, targets = holdout.build_item_targets()
        if not recommender.model.uses_request_time:  # It is the time of a target.
            queries = replace(queries, request_times=None)
        distinct_users, self._users = np.unique(queries.users, return_inverse=True)
        self._user_count, self._metrics = len(distinct_users), metrics
        self._exclusions = Exclusions(holdout.protocol.seen)
        self._max_k = max((x.k for x in metrics.values() if x.kind not in EXPOSURE_METRICS), default=1)
        self._holdout_histories, self._holdout_targets = queries.histories, targets
        query_builder = recommender.query_builder
        self._queries, self._targets = query_builder.map_holdout(holdout.interactions, queries, targets)
        self._keeps_queries = resident and self._queries.histories.lengths.sum() <= MAX_RESIDENT_EVENTS
        self._resident: dict[int, ResidentQueries | None] = {}

    @property
    def has_request_times(self) -> bool:
        """Whether the model reads the time of any target, as the time of its query."""
        times = self._queries.request_times
        return times is not None and bool((times != MISSING_TIME).any())

    def accumulate_metrics(
        self, recommender: Recommender, penalties: np.ndarray | None = None
    ) -> MetricAccumulator:
        """Ranks all queries under the parameters of `recommender` and the [I] popularity `penalties`."""
        item_counts, exclusions, max_k = recommender.contents.item_counts, self._exclusions, self._max_k
        accumulator = MetricAccumulator(self._metrics, item_counts, self._user_count)
        needs_repeats = any(metric.kind.startswith(("new_", "repeat_")) for metric in self._metrics.values())
        for ranker, routed_rows in recommender.router.route(self._queries, penalties):
            if ranker.scorer.model is FALLBACK_MODEL:
                accumulator.counts["fallback_queries"] += len(routed_rows)
            for batch in iter_slices(len(routed_rows), QUERY_BATCH_SIZE):
                rows = routed_rows[batch]
                queries, targets = self._queries[rows], self._targets[rows]
                if self._keeps_queries and rows[0] not in self._resident:
                    self._resident[rows[0]] = upload_queries(ranker.scorer, queries, targets, exclusions)
                if resident := self._resident.get(rows[0]):
                    result = resident.compute_ranks(ranker.scorer)
                else:
                    result = compute_pruned_ranks(max_k, ranker, queries, targets, exclusions, item_counts)
                is_repeat = self._replay_ranks[rows].flatten() > 0 if needs_repeats else None
                accumulator.add_ranks(*result, targets, self._users[rows], is_repeat)
                accumulator.add_exposures(ranker, queries, exclusions)
        return accumulator

    def compute_replay_metrics(self) -> dict[str, float]:
        """Returns the metrics of recommending each history's distinct items, the latest first."""
        ranks, lengths = self._replay_ranks.values, self._replay_ranks.lengths
        hits = Hits.from_ranks(np.where(ranks > self._max_k, 0, ranks), lengths, lengths)
        kinds = RANKING_METRICS.keys() - {"auc"}  # AUC needs a rank for every candidate.
        return {name: float(x(hits).mean()) for name, x in self._metrics.items() if x.kind in kinds}

    @cached_property
    def _replay_ranks(self) -> Ragged:
        ranks = compute_replay_ranks(self._holdout_histories, self._holdout_targets, self._max_k)
        return replace(self._holdout_targets, values=ranks)
