"""Device-resident queries, so that ranking them under new parameters is one compiled call."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxrec.data.queries import Queries
from jaxrec.data.ragged import Ragged
from jaxrec.distributed.devices import Devices
from jaxrec.models.protocols import DeviceEncoder
from jaxrec.ops.embedding import lookup
from jaxrec.serving.batch_scorer import BatchScorer, check_finite, pad_excluded_pairs, score_batch
from jaxrec.serving.exclusions import Exclusions
from jaxrec.serving.ranker import TargetRows
from jaxrec.types import Params

MIN_PAIR_BUDGET, MAX_PAIRS_PER_EVENT = 1 << 23, 6  # Limits on the padded (row, excluded item) pairs.


def supports_resident_queries(scorer: BatchScorer) -> bool:
    """Returns False on a CPU, where rank pruning is faster, and for host-scored or sharded models."""
    is_accelerator = scorer.devices.hardware.platform != "cpu"
    return is_accelerator and not (scorer.model.scores_on_host or scorer.is_sharded)


class ResidentQueries(NamedTuple):
    """Queries with their targets and excluded items on the devices, valid for any parameters of one model."""

    queries: Queries
    rows: TargetRows
    candidate_counts: np.ndarray
    prepared: Any
    batches: Any

    def compute_ranks(self, scorer: BatchScorer) -> tuple[np.ndarray, np.ndarray]:
        """Returns the result of `Ranker.compute_ranks` for these queries."""
        model, params, devices = scorer.model, scorer.params, scorer.devices
        encoded = model.encode(params, self.queries, devices) if self.prepared is None else None
        rank_queries = _compile_ranking(scorer.static_model, scorer.item_count, devices)
        is_finite, (ranks,) = jax.device_get(rank_queries((self.prepared, self.batches), params, encoded))
        check_finite(model, is_finite.all())
        return self.rows.select_targets(ranks), self.candidate_counts


def upload_queries(
    scorer: BatchScorer, queries: Queries, targets: Ragged, exclusions: Exclusions
) -> ResidentQueries | None:
    """Returns None if `scorer` does not support it, or if a few long histories would pad every batch."""
    if not supports_resident_queries(scorer):
        return None
    model, devices, rows = scorer.model, scorer.devices, TargetRows.from_targets(targets)
    seen_items = exclusions.list_seen_items(queries, scorer.item_count)
    row_count, batch_size = len(rows.query_ids), scorer.choose_batch_size(len(rows.query_ids))
    shape = len(devices), -(-row_count // (len(devices) * batch_size)), batch_size
    batch_starts = np.arange(0, row_count, batch_size)
    pair_counts = np.add.reduceat(seen_items.lengths[rows.query_ids], batch_starts, dtype=np.int64)
    batch_count, length = shape[0] * shape[1], max(1, int(pair_counts.max()))
    if batch_count * length > max(MIN_PAIR_BUDGET, MAX_PAIRS_PER_EVENT * seen_items.lengths.sum()):
        return None
    seen_pairs = pad_excluded_pairs(seen_items[rows.query_ids], batch_count, batch_size, length)
    batches = (
        tuple(x.reshape(*shape[:2], -1) for x in seen_pairs),
        *(np.resize(x, shape + x.shape[1:]) for x in (rows.query_ids, rows.items)),
    )
    prepared = model.prepare_encoding(queries, devices) if isinstance(model, DeviceEncoder) else None
    inputs = devices.put_shards((prepared, batches))
    return ResidentQueries(queries, rows, scorer.item_count - seen_items.lengths, *inputs)


@functools.lru_cache(maxsize=16)
def _compile_ranking(model: Any, item_count: int, devices: Devices) -> Callable:
    def rank_queries(inputs: tuple[Any, Any], params: Params, encoded: Any) -> Any:
        prepared, batches = inputs
        vectors = encoded if prepared is None else model.encode_prepared(params, prepared)

        def rank_batch(batch: tuple) -> Any:
            seen_pairs, query_ids, targets = batch
            rows = jax.tree.map(lambda x: lookup(x, query_ids), vectors)
            return score_batch(model, item_count, "ranks", params, [seen_pairs, rows, targets])[1]

        return lax.map(rank_batch, batches)

    return devices.map(rank_queries)
