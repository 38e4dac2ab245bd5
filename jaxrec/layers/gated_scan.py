"""A gated linear recurrence, which trains in parallel over time and decodes from a state of fixed size."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxrec.layers.cache import is_caching, read_cache, write_cache
from jaxrec.layers.linear import Linear
from jaxrec.layers.transformer import ApplyDropout, PreNormStack
from jaxrec.ops.recurrence import linear_recurrence


class GatedRecurrence(nn.Module):
    """Computes h[t] = g h[t - 1] + (1 - g) v, where g and v depend only on x[t], then normalises and gates h."""

    dtype: DTypeLike = jnp.float32
    recurrence: str = "xla"

    @nn.compact
    def __call__(self, x: Array, segment_positions: Array) -> Array:
        """Maps [B, L, D] to [B, L, D]."""
        width = x.shape[-1]
        forget_gate, value, output_gate = (Linear(width, self.dtype)(x) for _ in range(3))
        # The offsets give the channels initial time constants of 2 to 55 events.
        decay = nn.sigmoid(forget_gate + jnp.linspace(0, 4, width)) * (segment_positions > 0)[..., None]
        gated_input = (1 - decay) * value
        if is_caching(self):
            previous_state = read_cache(self, "state", jnp.zeros_like(x[:, 0]))
            gated_input = gated_input.at[:, 0].add(decay[:, 0] * previous_state)
        states = linear_recurrence(decay, gated_input, self.recurrence)
        write_cache(self, "state", states[:, -1])
        return nn.standardize(states) * nn.silu(output_gate)


class GatedScanStack(PreNormStack):
    """Blocks of gated recurrences. `recurrence` names the implementation of `linear_recurrence`."""

    recurrence: str = "xla"

    def mix_positions(self, x: Array, segment_positions: Array, apply_dropout: ApplyDropout) -> Array:
        return GatedRecurrence(self.dtype, self.recurrence)(x, segment_positions)
