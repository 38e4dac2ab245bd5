"""Skips the full ranking of a target when enough popular items outscore it to put it beyond the cut-off."""

from typing import Any

import jax
import numpy as np

from jaxrec.data.array_utils import iter_slices, map_in_threads
from jaxrec.data.pairs import item_counts
from jaxrec.data.queries import Queries
from jaxrec.data.ragged import Ragged
from jaxrec.distributed.hardware import limit_blas_threads
from jaxrec.models.protocols import RankPruner, compile_score
from jaxrec.serving.batch_scorer import check_item_count
from jaxrec.serving.exclusions import Exclusions
from jaxrec.serving.ranker import Ranker

ITEMS_PER_REFERENCE = 32  # One in this many items, the most popular ones, is a reference item.
MIN_REFERENCES_PER_RANK = 8  # Pruning needs at least this many reference items per rank of the cut-off.
MAX_TARGETS_PER_QUERY = 3  # With more on average, almost every query has a target that needs a full ranking.
MAX_SCORES_PER_CHUNK, MAX_ROWS_PER_CHUNK = 1 << 20, 1 << 11


def compute_pruned_ranks(
    max_k: float,
    ranker: Ranker,
    queries: Queries,
    targets: Ragged,
    exclusions: Exclusions,
    popularity: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `Ranker.compute_ranks`, exact up to `max_k`. Larger ranks and candidate counts may be bounds."""
    scorer, model, item_count = ranker.scorer, ranker.scorer.model, ranker.scorer.item_count
    reference_count = item_count // ITEMS_PER_REFERENCE
    if not (
        isinstance(model, RankPruner)
        and scorer.devices.hardware.platform == "cpu"
        and ranker.penalties is None
        and not scorer.is_sharded
        and reference_count >= MIN_REFERENCES_PER_RANK * max_k
        and targets.lengths.sum() <= MAX_TARGETS_PER_QUERY * len(queries)
    ):
        return ranker.compute_ranks(queries, targets, exclusions)
    encoded = jax.device_get(model.encode(scorer.params, queries, scorer.devices))

    def take_encoded(rows: slice | np.ndarray) -> Any:
        return jax.tree.map(lambda x: x[rows], encoded)

    score_shape = jax.eval_shape(
        compile_score(scorer.static_model), scorer.params, take_encoded(slice(1))
    ).shape
    check_item_count(score_shape[1], item_count)
    reference_items = np.argpartition(-popularity, reference_count)[:reference_count]
    score_references = model.build_reference_scorer(scorer.params, reference_items)
    seen_items = queries.get_excluded_items(exclusions.seen)
    query_ids = targets.compute_row_ids()
    items = targets.flatten()

    @np.errstate(all="ignore")
    def compute_min_ranks(rows: slice) -> np.ndarray:
        """Returns 1 + the number of reference items that outscore each target, or 0 if it is no candidate."""
        seen_counts, row_items = item_counts(seen_items[query_ids[rows]], item_count), items[rows]
        scores, thresholds = score_references(take_encoded(query_ids[rows]), row_items)
        scores[seen_counts[:, reference_items].nonzero()] = -np.inf
        is_candidate = (row_items >= 0) & (seen_counts[np.arange(len(row_items)), row_items] == 0)
        return np.where(is_candidate, 1 + (scores > thresholds[:, None]).sum(axis=1, dtype=np.int32), 0)

    with limit_blas_threads():
        chunk_size = min(MAX_ROWS_PER_CHUNK, MAX_SCORES_PER_CHUNK // reference_count + 1)
        min_ranks = np.concatenate(map_in_threads(compute_min_ranks, iter_slices(len(items), chunk_size)))
    ranks, needs_rank = np.where(min_ranks > max_k, item_count, 0), (min_ranks > 0) & (min_ranks <= max_k)
    remaining = Ragged.from_lengths(items, targets.lengths).where(needs_rank)
    if len(rows := np.flatnonzero(remaining.lengths)):
        ranks[needs_rank] = ranker.compute_ranks(
            queries[rows], remaining[rows], exclusions, take_encoded(rows)
        )[0]
    return ranks, np.full(len(queries), item_count)
