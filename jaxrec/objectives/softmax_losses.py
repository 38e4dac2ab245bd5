"""Cross-entropy of the next items under a softmax over the catalogue, exact or estimated by sampling."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrec.data.batching.batch import SequenceBatch
from jaxrec.distributed.hardware import Hardware
from jaxrec.distributed.sharded_table import TableLike
from jaxrec.ops.dropout import is_zero
from jaxrec.ops.embedding import compute_column_sums, lookup, pad_to_multiple
from jaxrec.ops.softmax import ExcludedItems, log_partition
from jaxrec.ops.softmax.inputs import MASKED


class Repeats(NamedTuple):
    """Logits that share the softmax with the catalogue, and whose probability goes to their item.

    Attributes:
        items: int32 [..., K] items; -1 is padding.
        logits: [..., K] logits; `MASKED` for padding.
    """

    items: Array
    logits: Array

    def compute_partition(self) -> Array:
        """Returns the log-sum-exp of each query's logits, flattened to [R]."""
        return jax.nn.logsumexp(self.logits, axis=-1).ravel()

    def add_to_targets(self, targets: Array, target_logits: Array) -> Array:
        """Returns the [R, T] `target_logits`, each merged with the logits of its item's repeats."""
        items, logits = (x.reshape(len(targets), 1, -1) for x in self)
        repeat_logits = jax.nn.logsumexp(jnp.where(items == targets[..., None], logits, MASKED), axis=-1)
        return jnp.logaddexp(target_logits, repeat_logits)


def compute_target_weights(batch: SequenceBatch, look_ahead: float, hide_seen: bool) -> Array:
    """Returns [B, L, horizon] weights: 1 for the next item, `look_ahead / k` for k items later, 0 if padded."""
    horizon = batch.targets.shape[-1]
    weights = jnp.array([1.0] + [look_ahead / k for k in range(1, horizon)]) * (batch.targets >= 0)
    if hide_seen:  # A repeated item has zero probability, so it cannot be a target.
        is_earlier = ExcludedItems(batch.items, batch.segment_position).compute_mask()
        is_same_item = batch.targets[..., None] == batch.items[:, None, None, :]
        weights *= ~(is_same_item & is_earlier[:, :, None]).any(axis=-1)
    return weights


def count_prefixes(segment_positions: Array) -> Array:
    """Returns the [B, L] number, at least 1, of prefixes of two or more inputs that contain each position.

    A causal network gives a position the same output in all of them, so a weight replaces the copies.
    """
    length = segment_positions.shape[1]
    indices = jnp.arange(length)
    is_last = jnp.pad(segment_positions[:, 1:] == 0, ((0, 0), (0, 1)), constant_values=True)
    remaining = lax.cummin(jnp.where(is_last, indices, length), axis=1, reverse=True) - indices
    return jnp.maximum(remaining + (segment_positions > 0), 1)


def compute_softmax_cross_entropy(
    hidden: Array,
    table: TableLike,
    bias: TableLike | None,
    targets: Array,
    weights: Array,
    *,
    smoothing: float = 0.0,
    excluded: ExcludedItems | None = None,
    repeats: Repeats | None = None,
    implementation: str = "chunked",
    hardware: Hardware = Hardware(),
) -> Array:
    """Computes the cross-entropy of a softmax over all items.

    Args:
        hidden: [..., D] query vectors.
        table: [I, D] item vectors.
        bias: [I] item biases, or None.
        targets: int32 [..., T] target items of each query; -1 is padding.
        weights: [..., T] weights of the targets.
        smoothing: The fraction of each target's weight that is spread evenly over the items in the softmax.
        excluded: The items to leave out of each query's softmax.
        repeats: Extra logits in each query's softmax.
        implementation: The backend of `log_partition`.
        hardware: The platform, which sets that backend's precision and tile size.

    Returns:
        The scalar weighted sum of -log p(target).
    """
    hidden = hidden.reshape(-1, hidden.shape[-1])
    targets, weights = targets.reshape(len(hidden), -1), weights.reshape(len(hidden), -1)
    row_weights = weights.sum(axis=1)
    partition = log_partition(
        hidden,
        table,
        row_weights,
        bias,
        excluded,
        extra_logits=repeats and repeats.compute_partition(),
        implementation=implementation,
        hardware=hardware,
    )
    if repeats is not None:
        logits = jnp.vecdot(hidden[:, None], lookup(table, targets)) + (
            0 if bias is None else lookup(bias, targets)
        )
        partition -= (1 - smoothing) * (weights * (repeats.add_to_targets(targets, logits) - logits)).sum()

    def sum_label_rows(table: TableLike) -> Array:
        """Returns [R, D] label-weighted sums of `table`'s rows. They suffice, since logits are linear in it."""
        target_sums = (weights[..., None] * lookup(table, targets)).sum(axis=1)
        if is_zero(smoothing):
            return target_sums
        mean_rows = _average_included_rows(table, excluded)
        return (1 - smoothing) * target_sums + smoothing * row_weights[:, None] * mean_rows

    label_biases = 0 if bias is None else sum_label_rows(jax.tree.map(lambda x: x[:, None], bias)).sum()
    return partition - (hidden * sum_label_rows(table)).sum() - label_biases


def _average_included_rows(table: TableLike, excluded: ExcludedItems | None) -> Array:
    """Returns the mean row of the items in the softmax. With excluded items too, the loss would be unbounded."""
    if excluded is None:
        return compute_column_sums(table) / len(table)
    is_earlier, items = excluded.compute_mask(), excluded.items
    is_first_occurrence = (is_earlier & (items[:, :, None] == items[:, None])).sum(axis=2) == 1
    excluded_mask = (is_earlier & is_first_occurrence[:, None]).astype(jnp.float32)
    included_sums = compute_column_sums(table) - excluded_mask @ lookup(table, items)
    included_counts = jnp.maximum(len(table) - excluded_mask.sum(axis=2, keepdims=True), 1)
    return (included_sums / included_counts).reshape(-1, included_sums.shape[-1])


def compute_sampled_cross_entropy(
    hidden: Array,
    targets: Array,
    target_logits: Array,
    weights: Array,
    samples: Array,
    sample_rows: Array,
    sample_bias: Array,
    hardware: Hardware = Hardware(),
    repeats: Repeats | None = None,
) -> Array:
    """Estimates `compute_softmax_cross_entropy`, summing over each query's non-target items by importance
    sampling.

    Args:
        hidden: [..., D] query vectors.
        targets: int32 [..., T] target items of each query; -1 is padding.
        target_logits: [..., T] logits of the targets.
        weights: [..., T] weights of the targets.
        samples: int32 [N] sampled items, shared by all queries.
        sample_rows: [N, D] item vectors of the samples.
        sample_bias: [N] bias of each sample, minus the logarithm of its expected count among the N.
        hardware: The platform, which sets the products' dtype and the number of logits held at once.
        repeats: Extra logits in each query's softmax.

    Returns:
        The scalar weighted sum of the estimates of -log p(target).
    """
    hidden = hidden.reshape(-1, hidden.shape[-1])
    targets, target_logits, weights = (x.reshape(len(hidden), -1) for x in (targets, target_logits, weights))

    def compute_sample_partition(chunk: list[Array]) -> Array:
        chunk_hidden, chunk_targets = chunk
        logits = (chunk_hidden.astype(hardware.dtype) @ sample_rows.astype(hardware.dtype).T) + sample_bias
        for target in chunk_targets.T:
            logits = jnp.where(target[:, None] == samples, MASKED, logits)
        return jax.nn.logsumexp(logits, axis=1)

    queries = [hidden, targets]
    if (chunk_count := -(-len(hidden) * len(samples) // hardware.tile_size)) == 1:
        sample_partition = compute_sample_partition(queries)
    else:
        chunks = [pad_to_multiple(x, chunk_count).reshape(chunk_count, -1, x.shape[1]) for x in queries]
        sample_partition = lax.map(jax.checkpoint(compute_sample_partition), chunks).ravel()[: len(hidden)]
    is_distinct = (targets >= 0) & ~jnp.tril(targets[:, :, None] == targets[:, None], -1).any(axis=2)
    target_partition = jax.nn.logsumexp(jnp.where(is_distinct, target_logits, MASKED), axis=1)
    partition = jnp.logaddexp(sample_partition, target_partition)
    if repeats is not None:
        partition = jnp.logaddexp(partition, repeats.compute_partition())
        target_logits = repeats.add_to_targets(targets, target_logits)
    return (weights * (partition[:, None] - target_logits)).sum()
