"""The layers around every sequence model's stack: normalisation, dropout, side inputs and the repeat head."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrec.layers.linear import Linear
from jaxrec.layers.normalization import LayerNorm
from jaxrec.layers.repeat_head import RepeatHead, RepeatQuery
from jaxrec.layers.time_gaps import GapEmbedding
from jaxrec.ops.dropout import dropout

Fusion = Literal["add", "multiply", "concat"]
FusionPoint = Literal["input", "output"]


class SequenceEncoder(nn.Module):
    """Applies `stack(x, segment_positions, seeds)` to item embeddings.

    With `outer_norm`, the embeddings and the stack's output are normalised; otherwise `activation` is applied to
    the output. `fusion` follows equation 7.5 of Yuan's thesis. A side embedding of zeros has no effect. If
    `repeat_event_count` is not 0, a `RepeatHead` scores that many events.
    """

    stack: nn.Module
    input_dropout: float = 0.0
    outer_norm: bool = True
    activation: Callable[[Array], Array] = jax.nn.identity
    fusion: Fusion = "add"
    fusion_at: FusionPoint = "input"
    repeat_event_count: int = 0

    @nn.compact
    def __call__(
        self,
        x: Array,
        segment_positions: Array,
        seeds: Array | None = None,
        side_embeddings: Sequence[Array] = (),
        gaps: Array | None = None,
        items: Array | None = None,
    ) -> Array | RepeatQuery:
        """Maps [B, L, D] to [B, L, D] causally, within each segment.

        Each of `side_embeddings` is [B, L, D]. `gaps` are for `GapEmbedding`, and `items` for `RepeatHead`.
        """
        if self.outer_norm:
            x = LayerNorm(name="input_norm")(x)
        if self.fusion_at == "input":
            x = self._fuse(x, side_embeddings)
        inputs = dropout(x, self.input_dropout, seeds, stream_id=0)
        if gaps is not None:
            inputs += GapEmbedding(x.shape[-1], name="gaps")(gaps, seeds)
        x = self.stack(inputs, segment_positions, seeds)
        x = LayerNorm(name="output_norm")(x) if self.outer_norm else self.activation(x)
        if self.fusion_at == "output":
            x = self._fuse(x, side_embeddings)
        if not self.repeat_event_count:
            return x
        assert items is not None
        return RepeatHead(self.repeat_event_count, name="repeat_head")(x, inputs, items, segment_positions)

    def _fuse(self, x: Array, side_embeddings: Sequence[Array]) -> Array:
        if not side_embeddings or self.fusion == "add":
            return sum(side_embeddings, x)
        if self.fusion == "multiply":
            return math.prod((1 + embedding for embedding in side_embeddings), start=x)
        # The projection back to D channels is learned as its difference from [I, 0].
        projection = Linear(x.shape[-1], kernel_init=nn.initializers.zeros, name="projection")
        return x + projection(jnp.concatenate([x, *side_embeddings], axis=-1))
