"""Top-k items for recommendation, and target ranks for evaluation, from the same scores."""

from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxrec.data.array_utils import concatenate_ranges, iter_slices, map_in_threads
from jaxrec.data.pairs import get_ragged_rows
from jaxrec.data.queries import Queries
from jaxrec.data.ragged import Ragged
from jaxrec.distributed.hardware import limit_blas_threads
from jaxrec.models.protocols import CandidateScorer
from jaxrec.ops import top_k
from jaxrec.ops.sparse_top_k import MAX_BLOCK_ROWS, find_top_entries, split_rows
from jaxrec.serving.batch_scorer import BatchScorer, check_finite, check_item_count
from jaxrec.serving.exclusions import Exclusions

TARGETS_PER_ROW = 8
EVENTS_PER_SPARSE_CHUNK = 1 << 14
MAX_HOST_ITEMS = 1 << 20  # Up to this catalogue size, the host selects the top k of a single query.
MAX_NUMPY_ITEMS = 1 << 17  # With more items, too few queries fit a cache for an efficient matrix product.


class TargetRows(NamedTuple):
    """Targets in rows of equal width. A query with many targets has several rows.

    Attributes:
        items: [R, T] target items, padded with -1.
        lengths: [R] number of targets in each row.
        query_ids: [R] query of each row, ascending.
    """

    items: np.ndarray
    lengths: np.ndarray
    query_ids: np.ndarray

    @classmethod
    def from_targets(cls, targets: Ragged) -> Self:
        width = 1 if targets.lengths.max() == 1 else TARGETS_PER_ROW
        rows, query_ids = targets.split_rows(width)
        return cls(rows.to_padded(width), rows.lengths, query_ids)

    def select_targets(self, values: np.ndarray) -> np.ndarray:
        """Returns the elements of [at least R, T] `values` that belong to targets, in order."""
        row_starts = np.arange(len(self.items)) * self.items.shape[1]
        return values.ravel()[concatenate_ranges(row_starts, self.lengths)]


@dataclass(frozen=True, eq=False)
class Ranker:
    """Ranks items by the cheapest path: sparse candidates, selection on the host, or device batches.

    Attributes:
        scorer: The source of the scores.
        penalties: [I] popularity penalties, or None.
    """

    scorer: BatchScorer
    penalties: np.ndarray | None = None

    def find_top_k(self, queries: Queries, k: int, exclusions: Exclusions) -> tuple[np.ndarray, np.ndarray]:
        """Returns the [Q, min(k, I)] best scores and their items. Scores past the last candidate are -inf."""
        k, score_candidates = min(k, self.scorer.item_count), None
        if self.penalties is None and (generator := self.scorer.candidate_generator):
            params, devices = self.scorer.params, self.scorer.devices
            score_candidates = generator.build_candidate_scorer(params, exclusions.denied, devices)
        if score_candidates is None:
            return self._find_dense_top_k(queries, k, exclusions)
        chunks = map_in_threads(
            lambda rows: self._find_sparse_top_k(score_candidates, queries[rows], k, exclusions),
            split_rows(queries.histories.lengths, EVENTS_PER_SPARSE_CHUNK),
        )
        scores, items, is_short = map(np.concatenate, zip(*chunks, strict=True))
        if is_short.any():
            scores[is_short], items[is_short] = self._find_dense_top_k(queries[is_short], k, exclusions)
        return scores, items

    def compute_ranks(
        self, queries: Queries, targets: Ragged, exclusions: Exclusions, encoded: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rank of each of `targets.flatten()`, 0 if it is excluded, and the [Q] candidate counts."""
        rows = TargetRows.from_targets(targets)
        row_queries, encoded = queries[rows.query_ids], jax.tree.map(lambda x: x[rows.query_ids], encoded)
        ranks, candidate_counts = self.scorer.score_queries(
            "ranks", row_queries, exclusions, targets=rows.items, penalties=self.penalties, encoded=encoded
        )
        first_rows = np.searchsorted(rows.query_ids, np.arange(len(queries)))
        return rows.select_targets(ranks), candidate_counts[first_rows]

    def _find_dense_top_k(
        self, queries: Queries, k: int, exclusions: Exclusions
    ) -> tuple[np.ndarray, np.ndarray]:
        scorer = self.scorer
        fits_host = scorer.item_count <= MAX_HOST_ITEMS and not scorer.is_sharded
        if len(queries) == 1 and fits_host and self.penalties is None:
            # Selecting on the host avoids a compilation for each new k or history length.
            scores = exclusions.fill_excluded(scorer.compute_host_scores(queries)[0], queries, -np.inf)
            scores, items = top_k.top_k_numpy(scores, k)
            return scores[None], items[None]
        uses_numpy = scorer.model.supports_numpy and scorer.devices.is_single_cpu
        if uses_numpy and scorer.item_count <= MAX_NUMPY_ITEMS and self.penalties is None:
            return self._find_numpy_top_k(queries, k, exclusions)
        padded_k = min(scorer.item_count, _round_up_k(k))
        scores, items, _ = scorer.score_queries(padded_k, queries, exclusions, penalties=self.penalties)
        return scores[:, :k], items[:, :k]

    def _find_numpy_top_k(
        self, queries: Queries, k: int, exclusions: Exclusions
    ) -> tuple[np.ndarray, np.ndarray]:
        """Scores and ranks batches in threads, which is as fast as XLA and compiles nothing."""
        scorer, excluded = self.scorer, queries.get_excluded_items(exclusions.seen)

        def rank_batch(rows: slice) -> tuple[np.ndarray, np.ndarray]:
            scores, seen_items = scorer.compute_host_scores(queries[rows]), excluded[rows]
            if exclusions.denied is not None:
                np.copyto(scores, -np.inf, where=exclusions.denied)
            scores[seen_items.compute_row_ids(), seen_items.flatten()] = -np.inf
            return top_k.top_k_numpy_batch(scores, k)

        batch_size = min(scorer.devices.hardware.tile_size // scorer.item_count, MAX_BLOCK_ROWS)
        with limit_blas_threads():
            batches = map_in_threads(rank_batch, iter_slices(len(queries), batch_size))
        scores, items = map(np.concatenate, zip(*batches, strict=True))
        return scores, items

    def _find_sparse_top_k(
        self, score_candidates: CandidateScorer, queries: Queries, k: int, exclusions: Exclusions
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the top k, and a [Q] mask of the queries that need items outside their candidates."""
        candidates, allowed_count = score_candidates(queries), self.scorer.item_count
        check_item_count(candidates.shape[1], self.scorer.item_count)
        check_finite(self.scorer.model, np.isfinite(candidates.data.sum()))
        candidate_counts = np.diff(candidates.indptr)
        if exclusions.denied is not None:
            is_denied = exclusions.denied[candidates.indices]
            candidates.data[is_denied] = -np.inf
            candidate_counts = get_ragged_rows(candidates).where(~is_denied).lengths
            allowed_count -= int(exclusions.denied.sum())
        scores, items = find_top_entries(candidates, k, queries.get_excluded_items(exclusions.seen))
        return scores, items, (scores[:, -1] == -np.inf) & (candidate_counts < allowed_count)


def _round_up_k(k: int) -> int:
    """Rounds up to 10, 20, 50, 100 and so on, so that few values are compiled."""
    return next(size for power in count(1) for digit in (1, 2, 5) if (size := digit * 10**power) >= k)
