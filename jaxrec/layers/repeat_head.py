"""A pointer to the latest events of a history, which shares one softmax with the catalogue."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrec.layers.cache import read_cache, write_cache
from jaxrec.layers.linear import Linear
from jaxrec.ops.softmax.inputs import MASKED


class RepeatQuery(NamedTuple):
    """Query vectors with a logit for each of the latest K events.

    An item's score is the log-sum-exp of its dot product and the logits of its events.

    Attributes:
        vectors: [..., D] query vectors.
        items: int32 [..., K] items of the events, latest first, padded with -1.
        logits: [..., K] logits of the events, padded with `MASKED`.
    """

    vectors: Any
    items: Any
    logits: Any


class RepeatHead(nn.Module):
    """Scores each of the latest `event_count` events by its lag and by its embedding, given the query vector."""

    event_count: int

    @nn.compact
    def __call__(self, vectors: Array, keys: Array, items: Array, segment_positions: Array) -> RepeatQuery:
        """Returns the [B, L, ...] queries of [B, L, D] `vectors`, for events with `keys` and `items`."""
        (_, length, width), lags = keys.shape, np.arange(self.event_count)
        keys, items = self._prepend_cached("keys", keys), self._prepend_cached("items", items)
        queries = Linear(width, kernel_init=nn.initializers.zeros, name="query")(vectors)
        logits = _extract_band(queries @ keys.mT * width**-0.5, self.event_count)
        logits += Linear(self.event_count, kernel_init=nn.initializers.zeros, name="lag")(vectors)
        items = items[:, np.arange(length)[:, None] + lags[::-1]]
        is_visible = lags <= segment_positions[..., None]
        return RepeatQuery(vectors, jnp.where(is_visible, items, -1), jnp.where(is_visible, logits, MASKED))

    def _prepend_cached(self, name: str, x: Array) -> Array:
        """Extends [B, L, ...] `x` by the `event_count - 1` positions before the row."""
        earlier = read_cache(self, name, jnp.zeros((x.shape[0], self.event_count - 1, *x.shape[2:]), x.dtype))
        extended = jnp.concatenate([earlier, x], axis=1)
        write_cache(self, name, extended[:, x.shape[1] :])
        return extended


def _extract_band(x: Array, width: int) -> Array:
    """Returns `x[:, i, i + width - 1 - lag]` as [B, L, width]. Unlike a gather, its gradient is no scatter."""
    batch_size, length, column_count = x.shape
    skewed = jnp.pad(lax.collapse(x, 1), ((0, 0), (0, length))).reshape(batch_size, length, column_count + 1)
    return jnp.flip(skewed[..., :width], axis=-1)
