"""Full-catalogue scoring on the devices, in batches of bounded size."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import itemgetter
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrec.data.array_utils import iter_slices, round_up_to_bucket_size
from jaxrec.data.queries import Queries
from jaxrec.data.ragged import Ragged
from jaxrec.distributed.devices import AXIS, Devices, concatenate_over_devices, get_global_row_indices
from jaxrec.distributed.sharded_table import ShardedTable, get_local_shard, is_sharded, slice_local_rows
from jaxrec.errors import InputError
from jaxrec.models.protocols import CandidateGenerator, ItemScorer, compile_score
from jaxrec.ops import top_k
from jaxrec.serving.exclusions import Exclusions
from jaxrec.training.hyperparameters import strip_hyperparameters
from jaxrec.types import Params

MAX_PENDING_BATCHES = 16
MAX_SCORES_PER_DEVICE = 1 << 28
MIN_EXCLUSIONS_PER_ROW = 64  # The padded length is this times a power of 8.

OutputKind = int | Literal["ranks", "scores"]
"""An integer k selects the top k scores and items; a string selects the ranks or scores of target items."""


@dataclass(frozen=True, eq=False)
class BatchScorer:
    """Scores queries against all items. The model must be able to score every query.

    Attributes:
        model: The model, or the stage of one, that computes the scores.
        params: The result of `model.place_params`.
        item_count: The catalogue size, I.
        devices: The devices that hold `params`.
    """

    model: ItemScorer
    params: Params
    item_count: int
    devices: Devices

    @functools.cached_property
    def is_sharded(self) -> bool:
        return any(map(is_sharded, self.params.values()))

    @functools.cached_property
    def candidate_generator(self) -> CandidateGenerator | None:
        """The model, if it has this capability. A protocol check is too slow to repeat per request."""
        return self.model if isinstance(self.model, CandidateGenerator) else None

    @functools.cached_property
    def static_model(self) -> ItemScorer:
        """The model without its traced hyperparameters, as a key for compiled code."""
        return strip_hyperparameters(self.model)

    @functools.cached_property
    def _host_scoring(self) -> tuple[Params, Callable[[Params, Any], Any]]:
        """Parameters and a function that returns NumPy scores. Pure NumPy avoids waking XLA's threads."""
        if self.model.supports_numpy and self.devices.hardware.platform == "cpu":
            return jax.device_get(self.params), self.model.score
        score = compile_score(self.static_model)
        return self.params, lambda params, encoded: np.array(score(params, encoded))

    @np.errstate(all="ignore")
    def compute_host_scores(self, queries: Queries) -> np.ndarray:
        """Returns the unmasked [Q, I] scores as a new NumPy array. The tables must not be sharded."""
        params, score = self._host_scoring
        scores = score(params, self.model.encode(params, queries, self.devices))
        check_item_count(scores.shape[1], self.item_count)
        check_finite(self.model, np.isfinite(np.einsum("qi->", scores)))  # Twice as fast as `sum`.
        return scores

    def score_items(self, queries: Queries, items: np.ndarray) -> np.ndarray:
        """Returns the [Q, C] scores of each query's row of the [Q, C] `items`."""
        return self.score_queries("scores", queries, Exclusions(), targets=items)[0]

    def score_queries(
        self,
        output_kind: OutputKind,
        queries: Queries,
        exclusions: Exclusions,
        *,
        targets: np.ndarray | None = None,
        penalties: np.ndarray | None = None,
        encoded: Any = None,
    ) -> list[np.ndarray]:
        """Scores all items for each query and reduces the scores on the devices.

        Args:
            output_kind: The reduction.
            queries: Q queries.
            exclusions: The items whose score becomes -inf.
            targets: [Q, T] items, for "ranks" and "scores".
            penalties: [I] popularity penalties.
            encoded: The result of `model.encode` for `queries`, if it is already computed.

        Returns:
            The [Q, k] scores and items, or the [Q, T] ranks or scores; then the [Q] counts of unseen items.
        """
        devices, item_count = self.devices, self.item_count
        run_batch = _compile_scoring(self.static_model, item_count, devices, output_kind, self.is_sharded)
        shared_inputs = self.params, *self._place_item_arrays(exclusions.denied, penalties)
        local_size = self.choose_batch_size(len(queries))
        batch_size, pending, results = local_size * len(devices), deque[tuple](), []
        max_pending = 2 if self.model.scores_on_host else MAX_PENDING_BATCHES
        shard_shape = batch_size, devices.get_shard_size(item_count)
        score_buffer = devices.allocate_scratch(*shard_shape if self.is_sharded else (local_size, item_count))

        def collect_oldest() -> None:
            (is_finite, outputs), unseen_counts = pending.popleft()
            check_finite(self.model, np.asarray(is_finite).all())
            outputs = [np.asarray(x).reshape(batch_size, -1)[: len(unseen_counts)] for x in outputs]
            results.append([*outputs, unseen_counts])

        for chunk, vectors in self._encode_chunks(queries, batch_size * max_pending, encoded):
            seen_items = exclusions.list_seen_items(queries[chunk], item_count)
            inputs = [vectors, None if targets is None else targets[chunk]]
            for rows in iter_slices(len(seen_items), batch_size):
                batch = jax.tree.map(itemgetter(rows), inputs)
                batch = devices.shard(jax.tree.map(lambda x: _pad_rows(x, batch_size), batch))
                seen_pairs = pad_excluded_pairs(seen_items[rows], len(devices), local_size)
                score_buffer, result = run_batch([seen_pairs, *batch], score_buffer, *shared_inputs)
                pending.append((jax.copy_to_host_async(result), item_count - seen_items[rows].lengths))
                if len(pending) > max_pending:
                    collect_oldest()
        while pending:
            collect_oldest()
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    def choose_batch_size(self, query_count: int) -> int:
        """Returns the per-device batch size. A multiple of `top_k.GROUP_SIZE` avoids a copy in `top_k`."""
        group_count = min(2 * self.devices.hardware.tile_size // self.item_count, 1024) // top_k.GROUP_SIZE
        max_size = min(max(group_count, 1) * top_k.GROUP_SIZE, MAX_SCORES_PER_DEVICE // self.item_count or 1)
        return round_up_to_bucket_size(self.devices.get_shard_size(query_count), max_size)

    def _place_item_arrays(self, denied: np.ndarray | None, penalties: np.ndarray | None) -> list[Any]:
        """Puts the mask of allowed items and the `penalties` on the devices. Shard padding is not allowed."""
        if denied is None and self.is_sharded:
            denied = np.zeros(self.item_count, bool)
        allowed = None if denied is None else ~denied
        split = self.devices.split_table if self.is_sharded else np.asarray
        return [None if x is None else self.devices.replicate(split(x)) for x in (allowed, penalties)]

    def _encode_chunks(self, queries: Queries, chunk_size: int, encoded: Any) -> Iterator[tuple[slice, Any]]:
        """Yields slices of `chunk_size` queries with their encodings."""
        if encoded is None and self.model.encodes_prefixes_together:
            encoded = self.model.encode(self.params, queries, self.devices)
        for chunk in iter_slices(len(queries), chunk_size):
            if encoded is None:
                yield chunk, self.model.encode(self.params, queries[chunk], self.devices)
            else:
                yield chunk, jax.tree.map(itemgetter(chunk), encoded)


def check_finite(model: ItemScorer, is_finite: bool | np.bool_) -> None:
    if not is_finite:
        raise InputError(f"The scores of {model.source} are NaN or infinite. Train the model again.")


def check_item_count(score_count: int, item_count: int) -> None:
    if score_count != item_count:
        raise InputError(
            f"The parameters are for {score_count:,} items and the data has {item_count:,}. "
            "Pass Recommender the training set that the learner was built from."
        )


@functools.lru_cache(maxsize=32)
def _compile_scoring(
    model: ItemScorer, item_count: int, devices: Devices, output_kind: OutputKind, shard_items: bool
) -> Callable:
    """Each device scores all items for its queries or, with `shard_items`, its items for all queries.

    The compiled function writes the scores into its donated `buffer`, which it returns for the next batch.
    """
    axis_name = AXIS if shard_items else None
    local_item_count = devices.get_shard_size(item_count) if shard_items else item_count

    def run_batch(batch: list, buffer: ShardedTable, params: Params, allowed: Any, penalties: Any) -> tuple:
        batch = jax.lax.optimization_barrier((batch, buffer))[0]  # JAX donates only arguments that are used.
        if shard_items:
            (seen_rows, seen_items), *inputs = batch
            first_row = get_global_row_indices(len(jax.tree.leaves(inputs)[0]))[0]
            batch = concatenate_over_devices([(first_row + seen_rows, seen_items), *inputs])
        scores, (is_finite, outputs) = score_batch(
            model, local_item_count, output_kind, params, batch, allowed, penalties, axis_name
        )
        outputs = [slice_local_rows(x, AXIS) for x in outputs] if shard_items else outputs
        return replace(buffer, rows=scores), (is_finite, outputs)

    return devices.map(run_batch, donate=True)


def score_batch(
    model: ItemScorer,
    item_count: int,
    output_kind: OutputKind,
    params: Params,
    batch: list[Any],
    allowed: Any = None,
    penalties: Any = None,
    axis_name: str | None = None,
) -> tuple[Array, tuple[Array, list[Array]]]:
    """Returns the [B, item_count] masked scores, whether they are finite, and the outputs of `output_kind`.

    `batch` holds the result of `pad_excluded_pairs`, the encoded queries, and the [B, T] targets or None.
    """
    (seen_rows, seen_items), encoded, targets = batch
    scores = model.score(params, encoded)
    check_item_count(scores.shape[1], item_count)
    is_finite = model.compute_finiteness_probe(scores) < jnp.inf
    if allowed is not None:
        scores = jnp.where(get_local_shard(allowed), scores, -jnp.inf)
    # The scatter also makes XLA materialise the scores: recomputed per use with different rounding, a target
    # could rank below itself. Depending on `is_finite` orders it after the check, so it can write in place.
    seen_items = jnp.where(is_finite, seen_items, -1)
    mask_seen = functools.partial(top_k.mask_items, rows=seen_rows, items=seen_items, axis_name=axis_name)
    scores = mask_seen(scores)
    if penalties is not None:
        scores = mask_seen(top_k.apply_popularity_penalty(scores, get_local_shard(penalties), axis_name))
    if isinstance(output_kind, int):
        return scores, (is_finite, list(top_k.top_k(scores, output_kind, axis_name)))
    reduce_scores = top_k.compute_ranks if output_kind == "ranks" else top_k.gather_scores
    return scores, (is_finite, [reduce_scores(scores, targets, axis_name)])


def pad_excluded_pairs(
    excluded: Ragged, group_count: int, group_size: int, length: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the [group_count, length] rows and items that `top_k.mask_items` takes, per `group_size` rows.

    By default `length` is rounded up to a bucket size, so that few shapes are compiled.
    """
    row_ids, items = excluded.compute_row_ids(), excluded.flatten()
    offsets = np.searchsorted(row_ids, group_size * np.arange(group_count + 1))
    min_length = MIN_EXCLUSIONS_PER_ROW * group_size
    length = length or round_up_to_bucket_size(int(np.diff(offsets).max()), 1 << 40, min_length)
    pairs = np.full((2, group_count, length), -1, np.int32)
    for group, (start, stop) in enumerate(pairwise(offsets)):
        pairs[:, group, : stop - start] = row_ids[start:stop] - group * group_size, items[start:stop]
    return pairs[0], pairs[1]


def _pad_rows(x: np.ndarray, row_count: int) -> np.ndarray:
    return x if len(x) == row_count else np.resize(x, (row_count, *x.shape[1:]))
