"""The dilated causal convolution. Saved parameter paths contain its class name."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxrec.layers.cache import is_caching, read_cache, write_cache
from jaxrec.layers.linear import default_init


def shift_within_segment(x: Array, segment_positions: Array, lag: int) -> Array:
    """Delays `x` by `lag` events without crossing the start of a segment.

    Args:
        x: [B, P + L, D] activations, of which the first P precede the row. P may be 0.
        segment_positions: int32 [B, L] offset of each event from the start of its segment.
        lag: The number of events to shift by.

    Returns:
        [B, L, D] activations of `lag` events earlier, and zeros where the segment has no such event.
    """
    length = segment_positions.shape[1]
    if lag == 0:
        return x[:, -length:]
    shifted = jnp.pad(x, ((0, 0), (min(lag, x.shape[1]), 0), (0, 0)))[:, x.shape[1] - length : x.shape[1]]
    return jnp.where(segment_positions[..., None] >= lag, shifted, 0)


class CausalConv(nn.Module):
    """A dilated causal convolution, as one matrix product over shifted copies: twice as fast as `lax.conv`."""

    features: int
    kernel_size: int = 1
    dilation: int = 1
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array, segment_positions: Array) -> Array:
        """Maps [B, L, D] to [B, L, features]."""
        kernel = self.param("kernel", default_init, (self.kernel_size * x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        x = x.astype(self.dtype)
        if (max_lag := (self.kernel_size - 1) * self.dilation) and is_caching(self):
            cached_inputs = read_cache(self, "inputs", jnp.zeros((len(x), max_lag, x.shape[-1]), x.dtype))
            x = jnp.concatenate([cached_inputs, x], axis=1)
            write_cache(self, "inputs", x[:, -max_lag:])
        # Otherwise XLA fuses the taps' gradient into a norm's reductions, which are then 10 times slower on a GPU.
        x = lax.platform_dependent(x, cpu=lambda x: x, default=lax.optimization_barrier)
        lags = [tap * self.dilation for tap in reversed(range(self.kernel_size))]
        taps = [shift_within_segment(x, segment_positions, lag) for lag in lags]
        return jnp.concatenate(taps, axis=-1) @ kernel.astype(self.dtype) + bias
