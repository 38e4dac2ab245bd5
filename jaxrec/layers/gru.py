"""Gated recurrent units whose state is reset at the start of each segment."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxrec.layers.cache import read_cache, write_cache
from jaxrec.layers.linear import Linear
from jaxrec.ops.dropout import dropout


def init_gate_kernels(key: Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> Array:
    """Returns a [D, 3H] kernel whose three [D, H] gate matrices each have Glorot's uniform distribution."""
    limit = (6 / (shape[0] + shape[1] / 3)) ** 0.5
    return jax.random.uniform(key, shape, dtype, -limit, limit)


class GRU(nn.Module):
    """One GRU layer. As in cuDNN, the reset gate applies after the recurrent product, so a step is one product."""

    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, projected_inputs: Array, segment_positions: Array, initial_state: Array) -> Array:
        """Returns the [B, L, H] states for [B, L, 3H] `projected_inputs`, after the [B, H] `initial_state`."""
        width = initial_state.shape[-1]
        kernel = self.param("kernel", init_gate_kernels, (width, 3 * width)).astype(self.dtype)
        projected_inputs += self.param("bias", nn.initializers.zeros, (3 * width,))

        def run_step(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            projected_input, positions = inputs
            state = jnp.where(positions[:, None] > 0, state, 0)
            state_terms = jnp.split(state.astype(self.dtype) @ kernel, 3, axis=1)
            input_terms = jnp.split(projected_input, 3, axis=1)
            reset, update = (nn.sigmoid(input_terms[gate] + state_terms[gate]) for gate in (0, 1))
            state += update * (jnp.tanh(input_terms[2] + reset * state_terms[2]) - state)
            return state, state

        _, states = lax.scan(run_step, initial_state, (projected_inputs.swapaxes(0, 1), segment_positions.T))
        return states.swapaxes(0, 1)


class GRUStack(nn.Module):
    """One GRU layer for each of `widths`. Dropout applies to each layer's output, and so to its cached state.

    If `is_input_projected`, the input is already the first layer's [B, L, 3H] projection, as when one-hot inputs
    are implemented as a lookup.
    """

    widths: tuple[int, ...]
    dropout: float = 0.0
    is_input_projected: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array, segment_positions: Array, seeds: Array | None = None) -> Array:
        """Maps [B, L, D] to [B, L, widths[-1]]. The uint32 [B] `seeds` enable dropout."""
        for index, width in enumerate(self.widths):
            if index > 0 or not self.is_input_projected:
                x = Linear(3 * width, self.dtype, init_gate_kernels, name=f"input_{index}")(x)
            state = read_cache(self, f"state_{index}", jnp.zeros((x.shape[0], width)))
            x = GRU(self.dtype, name=f"gru_{index}")(x, segment_positions, state)
            x = dropout(x, self.dropout, seeds, stream_id=1 + index)
            write_cache(self, f"state_{index}", x[:, -1])
        return x
