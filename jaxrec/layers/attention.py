"""Causal self-attention within each segment of a packed row."""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxrec.layers.linear import Linear, default_init
from jaxrec.layers.transformer import ApplyDropout, PreNormStack
from jaxrec.ops.embedding import lookup
from jaxrec.ops.softmax.inputs import MASKED


class SelfAttention(nn.Module):
    """Multi-head attention. With `use_distance_bias`, a head discounts events by a learned power of their lag."""

    head_count: int
    use_distance_bias: bool = True
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array, segment_positions: Array, apply_dropout: Callable[[Array], Array]) -> Array:
        """Maps [B, L, D] to [B, L, D]. `apply_dropout` receives the [B, H, L, L] attention weights."""
        batch_size, length, width = x.shape

        def project_heads() -> Array:
            """Returns [H, B, L, D / H]. With heads first, the gradient of a power is one contiguous reduction."""
            projection = Linear(width, self.dtype)(x).astype(self.dtype)
            return jnp.moveaxis(projection.reshape(batch_size, length, self.head_count, -1), 2, 0)

        query, key, value = project_heads(), project_heads(), project_heads()
        logits = (query * query.shape[-1] ** -0.5 @ key.mT).astype(jnp.float32)
        lag = jnp.arange(length)[:, None] - jnp.arange(length)
        is_visible = (lag >= 0) & (lag <= segment_positions[..., None])
        if self.use_distance_bias:
            power = jnp.exp(self.param("log_power", lambda _: jnp.linspace(-1, 0, self.head_count)))
            # Masking makes the distances per-row, which that contiguous reduction also needs.
            logits -= power[:, None, None, None] * jnp.where(is_visible, jnp.log1p(jnp.abs(lag)), 0)
        weights = nn.softmax(jnp.where(is_visible, logits, MASKED))
        weights = apply_dropout(weights.swapaxes(0, 1)).swapaxes(0, 1)
        return jnp.moveaxis(weights.astype(self.dtype) @ value, 0, 2).reshape(x.shape)


class AttentionStack(PreNormStack):
    """Self-attention blocks with `position_count` learned position embeddings, or a distance bias if it is 0."""

    head_count: int = 2
    position_count: int = 0

    def embed_positions(self, x: Array, segment_positions: Array) -> Array:
        if not self.position_count:
            return x
        embeddings = self.param("position", default_init, (self.position_count, x.shape[-1]))
        return x + lookup(embeddings, segment_positions)

    def mix_positions(self, x: Array, segment_positions: Array, apply_dropout: ApplyDropout) -> Array:
        attention = SelfAttention(self.head_count, not self.position_count, self.dtype)
        return attention(x, segment_positions, lambda weights: apply_dropout(weights, 0.5))
