"""Kang and McAuley, *Self-Attentive Sequential Recommendation*, ICDM 2018, with the full softmax of Klenitskiy and
Vasilev, RecSys 2023.

The blocks are the Transformer's pre-norm ones with a GELU, where the authors' code adds each branch to the
normalised input. By default order is encoded by a learned bias on distance, not by position embeddings.
"""

from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxrec.errors import InputError
from jaxrec.layers.attention import AttentionStack
from jaxrec.models.options import option
from jaxrec.models.sequential.base import SequenceModel


@dataclass(frozen=True, kw_only=True)
class SASRec(SequenceModel):
    """Blocks of causal self-attention that predict each next event."""

    name = "sasrec"
    default_block_counts = (2, 3)
    masks_segments = True

    heads: int = option(2, "Number of attention heads in each block.", least=1, most=256)
    positions: Literal["distance", "learned"] = option(
        "distance", "Position encoding: an attention bias on distance, or learned position embeddings."
    )
    expansion: int = option(3, "Hidden width of each block's MLP, as a multiple of dim.", least=1, most=16)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dim % self.heads:
            raise InputError(f"dim must be a multiple of heads; got dim={self.dim} and heads={self.heads}.")

    def stack(self, dtype: DTypeLike = jnp.float32) -> AttentionStack:
        position_count = self.length if self.positions == "learned" else 0
        return AttentionStack(self.blocks, self.expansion, self.dropout, dtype, self.heads, position_count)
