"""Top-k and ranks of dense scores. An item with a score of -inf is excluded.

With `axis_name`, each device holds the scores of one shard of the items, and all devices get the same result.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from jaxrec.data.ragged import Ragged
from jaxrec.distributed.sharded_table import to_local_indices
from jaxrec.ops.embedding import pad_to_multiple
from jaxrec.ops.sparse_top_k import find_top_entries

GROUP_SIZE = 32
SEARCH_THREAD_COUNT = 2  # On a CPU, each `lax.top_k` uses one thread.
PENALTY_SCALE_DEPTH = 100


def mask_items(scores: Array, rows: Array, items: Array, axis_name: str | None = None) -> Array:
    """Sets [B, I] `scores` to -inf at the [N] pairs of `rows` and `items`. An item of -1 is padding."""
    items = items if axis_name is None else to_local_indices(items, scores.shape[1], axis_name)
    return scores.at[rows, items].set(-jnp.inf, mode="drop", wrap_negative_indices=False)


def apply_popularity_penalty(scores: Array, penalties: Array, axis_name: str | None = None) -> Array:
    """Subtracts [I] `penalties` from [B, I] `scores`, in units of the range of each row's top scores."""
    item_count = scores.shape[1] * (1 if axis_name is None else lax.axis_size(axis_name))
    best = top_k(scores, min(PENALTY_SCALE_DEPTH, item_count), axis_name)[0]
    score_range = jnp.where(best > -jnp.inf, best[:, :1] - best, 0).max(axis=1, keepdims=True)
    return scores - score_range * penalties


def top_k(scores: Array, k: int, axis_name: str | None = None) -> tuple[Array, Array]:
    """Returns the k best of [B, I] `scores` and their items, best first. Ties go to the lower item."""
    if axis_name is not None:
        best, items = top_k(scores, min(k, scores.shape[1]))
        items += lax.axis_index(axis_name) * scores.shape[1]
        best, items = (lax.all_gather(x, axis_name, axis=1, tiled=True) for x in (best, items))
        best, indices = _run_top_k(best, k)
        return best, jnp.take_along_axis(items, indices, axis=1)
    batch_size, item_count = scores.shape
    if item_count < 4 * (k + 3) * GROUP_SIZE:
        return _run_top_k(scores, k)
    # The k best items lie in the k groups with the best maxima, and maxima are cheap. Padding each row would
    # copy all scores, so groups span rows, and the two or three at a row's boundaries are always selected.
    groups = pad_to_multiple(scores.ravel(), GROUP_SIZE).reshape(-1, GROUP_SIZE)
    starts = item_count * jnp.arange(batch_size)[:, None]
    row_groups = starts // GROUP_SIZE + jnp.arange(item_count // GROUP_SIZE + 2)
    is_inside = (row_groups * GROUP_SIZE >= starts) & ((row_groups + 1) * GROUP_SIZE <= starts + item_count)
    maxima = jnp.where(is_inside, groups.max(axis=1).take(row_groups, mode="clip"), jnp.inf)
    parts = jnp.array_split(maxima, min(SEARCH_THREAD_COUNT, batch_size))
    best, best_groups = map(jnp.concatenate, zip(*(_run_top_k(part, k + 3) for part in parts), strict=True))
    best_groups = starts // GROUP_SIZE + jnp.sort(best_groups)
    items = ((best_groups * GROUP_SIZE - starts)[..., None] + jnp.arange(GROUP_SIZE)).reshape(batch_size, -1)
    candidates = groups.take(best_groups, axis=0, mode="clip").reshape(batch_size, -1)
    # At least k groups reach the last maximum. Masking lower scores spares heap insertions.
    is_candidate = (items >= 0) & (items < item_count) & (candidates >= best[:, -1:])
    best, indices = _run_top_k(jnp.where(is_candidate, candidates, -jnp.inf), k)
    return best, jnp.take_along_axis(items, indices, axis=1)


def top_k_numpy(scores: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns `top_k` of [I] `scores` in NumPy, which needs no compilation for a new `k`."""
    threshold = np.partition(scores, len(scores) - k)[len(scores) - k]
    items = np.flatnonzero(scores >= threshold)
    if len(items) > k:
        items = np.append(items[scores[items] > threshold], items[scores[items] == threshold])[:k]
    items = items[np.argsort(-scores[items], kind="stable")]
    return scores[items], items


def top_k_numpy_batch(scores: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns `top_k` of [B, I] `scores` in NumPy. The item of a score of -inf is arbitrary."""
    (batch_size, item_count), group_count = scores.shape, min(GROUP_SIZE * k, scores.shape[1])
    # The k-th best maximum of disjoint groups is a lower bound on the k-th best score, and few scores reach it.
    groups = scores[:, : item_count - item_count % group_count].reshape(batch_size, -1, group_count)
    thresholds = np.partition(groups.max(axis=1), -k)[:, -k, None]
    indices = np.flatnonzero(scores >= np.maximum(thresholds, np.finfo(scores.dtype).min))
    offsets = np.searchsorted(indices, item_count * np.arange(batch_size + 1))
    candidates = sparse.csr_array((scores.take(indices), indices % item_count, offsets), scores.shape)
    return find_top_entries(candidates, k, Ragged.from_lengths(indices[:0], np.zeros(batch_size, int)))


def _run_top_k(scores: Array, k: int) -> tuple[Array, Array]:
    # Without barriers, XLA on a CPU may fuse what follows and sort everything. One barrier over both crashes it.
    best, items = lax.top_k(scores, k)
    return lax.optimization_barrier(best), lax.optimization_barrier(items)


def gather_scores(scores: Array, items: Array, axis_name: str | None = None) -> Array:
    """Gathers [B, I] `scores` at int32 [B, T] `items`, with 0 for -1."""
    items = items if axis_name is None else to_local_indices(items, scores.shape[1], axis_name)
    selected = jnp.where(items < 0, 0, jnp.take_along_axis(scores, jnp.maximum(items, 0), axis=1))
    return selected if axis_name is None else lax.psum(selected, axis_name)


def compute_ranks(scores: Array, targets: Array, axis_name: str | None = None) -> Array:
    """Returns the 1-based ranks of [B, T] `targets`, last among ties. An excluded target or -1 gets 0."""
    target_scores = gather_scores(scores, targets, axis_name)
    # One reduction with several results reads the scores once and stores no comparisons.
    # On a CPU, a reduction with one result does store them.
    comparisons = [jnp.greater_equal] if targets.shape[1] > 1 else [jnp.greater, jnp.equal]
    is_ahead = [
        compare(scores, score[:, None]).astype(jnp.int32)
        for score in target_scores.T
        for compare in comparisons
    ]
    counts = lax.reduce(is_ahead, [jnp.int32(0)] * len(is_ahead), lambda a, b: list(map(jnp.add, a, b)), [1])
    ranks = jnp.stack(counts, axis=1).reshape(*targets.shape, -1).sum(axis=2)
    ranks = jnp.where((targets >= 0) & (target_scores > -jnp.inf), ranks, 0)
    return ranks if axis_name is None else lax.psum(ranks, axis_name)
