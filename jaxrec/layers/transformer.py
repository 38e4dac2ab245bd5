"""The Transformer's pre-norm residual stack, around any layer that mixes positions."""

import itertools
from abc import abstractmethod
from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxrec.layers.linear import Linear
from jaxrec.layers.normalization import LayerNorm
from jaxrec.ops.dropout import dropout

ApplyDropout = Callable[[Array, float], Array]
"""Applies dropout to a [B, ...] array, at the given multiple of the stack's rate."""


class PreNormStack(nn.Module):
    """Residual blocks of a mixing layer and an MLP, each of which normalises its input."""

    block_count: int
    expansion: int = 3
    dropout: float = 0.0
    dtype: DTypeLike = jnp.float32

    def embed_positions(self, x: Array, segment_positions: Array) -> Array:
        """Returns the [B, L, D] input of the first block: `x` plus any position embeddings."""
        return x

    @abstractmethod
    def mix_positions(self, x: Array, segment_positions: Array, apply_dropout: ApplyDropout) -> Array:
        """Maps [B, L, D] to [B, L, D] causally, within each segment."""

    @nn.compact
    def __call__(self, x: Array, segment_positions: Array, seeds: Array | None = None) -> Array:
        """Maps [B, L, D] to [B, L, D]. The uint32 [B] `seeds` enable dropout."""
        x, width, stream_ids = self.embed_positions(x, segment_positions), x.shape[-1], itertools.count(1)

        def apply_dropout(x: Array, rate_scale: float = 1) -> Array:
            return x if seeds is None else dropout(x, rate_scale * self.dropout, seeds, next(stream_ids))

        for _ in range(self.block_count):
            project = Linear(width, self.dtype)
            x += apply_dropout(project(self.mix_positions(LayerNorm()(x), segment_positions, apply_dropout)))
            hidden = nn.gelu(Linear(self.expansion * width, self.dtype)(LayerNorm()(x)))
            x += apply_dropout(Linear(width, self.dtype)(apply_dropout(hidden)))
        return x
