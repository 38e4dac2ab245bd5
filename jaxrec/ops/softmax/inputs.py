"""The inputs and outputs of every implementation of the log-partition."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrec.distributed.hardware import Hardware

MASKED = -1e30  # A logit with zero probability. It is finite, so that a fully masked row gives no NaN.


class ExcludedItems(NamedTuple):
    """Items excluded from the softmax: at each position of a packed row, those of its segment so far."""

    items: Array  # int32 [B, L], where B * L = R
    segment_positions: Array  # int32 [B, L]

    def compute_mask(self) -> Array:
        """Returns a [B, L, L] mask that is true where position i excludes the item at position j."""
        position = jnp.arange(self.items.shape[1])
        lag = position[:, None] - position
        return (lag >= 0) & (lag <= self.segment_positions[..., None])


class LogPartitionTerms(NamedTuple):
    """The log-partition of each row, and the gradients of their weighted sum."""

    lse: Array  # [R], over all shards and the extra logits
    hidden: Array  # [R, D], from this shard
    table: Array  # [I, D]
    bias: Array | None  # [I]


@dataclass(frozen=True, eq=False)
class LogPartitionInputs:
    """The logits `hidden @ table.T + bias`, and the weight of each row.

    Each row may have one more logit, in [R] `extra_logits`. It acts like another shard of the table.
    """

    hidden: Array
    table: Array
    bias: Array | None
    weights: Array
    excluded: ExcludedItems | None
    hardware: Hardware
    axis_name: str | None
    extra_logits: Array | None = None

    def merge_shards(self, lse: Array) -> Array:
        """Combines each row's log-sum-exp over the local shard of the table with those of the other shards."""
        if self.axis_name is not None:
            lse = jax.nn.logsumexp(lax.all_gather(lse, self.axis_name), axis=0)
        return lse if self.extra_logits is None else jnp.logaddexp(lse, self.extra_logits)

    def compute_shard_weights(self, weights: Array, lse: Array, global_lse: Array) -> Array:
        """Scales `weights` by the probability mass of the local shard."""
        is_whole = self.axis_name is None and self.extra_logits is None
        return weights if is_whole else weights * jnp.exp(lse - global_lse)


Implementation = Callable[[LogPartitionInputs], LogPartitionTerms]
