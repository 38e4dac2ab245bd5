"""Caser's convolutions over a window of item embeddings (Tang and Wang, WSDM 2018)."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxrec.ops.dropout import dropout
from jaxrec.ops.sliding_window import convolve_by_matmul

MAX_GROUP_COUNT, HEIGHTS_PER_GROUP = 8, 3


def _create_initializer(fan_in: np.ndarray | int) -> Callable[[Array, tuple[int, ...]], Array]:
    """Returns the authors' initialiser, which is uniform within 1 / sqrt(`fan_in`) of zero."""
    return lambda key, shape: fan_in**-0.5 * jax.random.uniform(key, shape, minval=-1)


class HorizontalConv(nn.Module):
    """Applies `filter_count` filters of each height from 1 to L, and max-pools each filter's responses.

    One product per height would be narrow, and there would be L of them to compile. So consecutive heights form
    a group, whose filters are zero-padded to its largest height.
    """

    filter_count: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Maps [B, L, D] to [B, L * filter_count], ordered by height."""
        length = x.shape[1]
        group_count = min(-(-length // HEIGHTS_PER_GROUP), MAX_GROUP_COUNT)
        groups = np.array_split(np.arange(1, length + 1), group_count)
        return jnp.hstack([self._apply_group(x, group.repeat(self.filter_count)) for group in groups])

    def _apply_group(self, x: Array, heights: np.ndarray) -> Array:
        _, length, width = x.shape
        min_height, max_height, initializer = heights[0], heights[-1], _create_initializer(heights * width)
        kernel = self.param(f"kernel_{min_height}", initializer, (max_height, width, len(heights)))
        kernel = jnp.where(np.arange(max_height)[:, None, None] < heights, kernel, 0).astype(self.dtype)
        responses = convolve_by_matmul(x.astype(self.dtype), kernel, int(length - min_height + 1))
        is_valid = np.arange(responses.shape[1])[:, None] + heights <= length
        bias = self.param(f"bias_{min_height}", initializer, heights.shape)
        return jnp.where(is_valid, responses, -jnp.inf).max(axis=1) + bias


class VerticalConv(nn.Module):
    """Computes `filter_count` weighted sums of the window's embeddings, without activation or pooling."""

    filter_count: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Maps [B, L, D] to [B, filter_count * D]."""
        initializer = _create_initializer(x.shape[1])
        kernel = self.param("kernel", initializer, (self.filter_count, x.shape[1]))
        bias = self.param("bias", initializer, (self.filter_count, 1))
        # A batched product avoids transposing the windows.
        return (jnp.broadcast_to(kernel, (x.shape[0], *kernel.shape)) @ x + bias).reshape(x.shape[0], -1)


class CaserEncoder(nn.Module):
    """Both convolutions and a dense layer. `filter_activation` must be non-decreasing: it follows the pooling."""

    horizontal_filters: int
    vertical_filters: int
    filter_activation: Callable[[Array], Array] = nn.relu
    activation: Callable[[Array], Array] = nn.relu
    dropout: float = 0.0
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array, seeds: Array | None = None) -> Array:
        """Maps [B, L, D] to [B, D]. The uint32 [B] `seeds` enable dropout."""
        outputs = [VerticalConv(self.vertical_filters, name="vertical")(x)] if self.vertical_filters else []
        if self.horizontal_filters:
            horizontal = HorizontalConv(self.horizontal_filters, self.dtype, name="horizontal")
            outputs.append(self.filter_activation(horizontal(x)))
        features = dropout(jnp.concatenate(outputs, axis=1), self.dropout, seeds, stream_id=1)
        initializer = _create_initializer(features.shape[1])
        kernel = self.param("kernel", initializer, (features.shape[1], x.shape[2]))
        product = features.astype(self.dtype) @ kernel.astype(self.dtype)
        return self.activation(product + self.param("bias", initializer, x.shape[2:]))
