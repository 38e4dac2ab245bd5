"""Embeddings of the time between events."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxrec.ops.dropout import compute_threshold
from jaxrec.ops.random_bits import sample_bits

KNOT_COUNT, KNOTS_PER_DOUBLING = 64, 2  # They span 0 seconds to 96 years.
EMBEDDING_SCALE = 10  # The embeddings start at 0, and are added to inputs of unit variance.
HIDDEN_FRACTION = 0.1  # Of the rows, and of the request gaps. It trains the model for requests without times.
_ROW_STREAM, _REQUEST_STREAM = 1 << 16, 2 << 16  # Beyond the dropout streams of any stack.


class GapEmbedding(nn.Module):
    """Interpolates learned embeddings at logarithmically spaced gaps.

    An unknown gap gives zeros, and so does a gap far from all those of the training set.
    """

    features: int

    @nn.compact
    def __call__(self, gaps: Array, seeds: Array | None = None) -> Array:
        """Embeds [B, L, G] `gaps` as [B, L, features].

        Args:
            gaps: The seconds before each event and, if G is 2, after it. Negative or NaN if unknown.
            seeds: uint32 [B] seeds with which training hides some gaps.
        """
        is_known = gaps >= 0
        if seeds is not None:
            threshold = compute_threshold(HIDDEN_FRACTION)
            is_known &= sample_bits(seeds, (1, 1), _ROW_STREAM) >= threshold
            keeps_request = sample_bits(seeds, (gaps.shape[1], 1), _REQUEST_STREAM) >= threshold
            is_known &= keeps_request | (jnp.arange(gaps.shape[2]) == 0)
        knots = jnp.where(is_known, jnp.minimum(KNOTS_PER_DOUBLING * jnp.log2(1 + gaps), KNOT_COUNT - 1), -1)
        weights = nn.relu(1 - jnp.abs(knots[..., None] - jnp.arange(KNOT_COUNT)))
        embeddings = self.param("embeddings", nn.initializers.zeros, (*weights.shape[2:], self.features))
        return jnp.tensordot(weights, EMBEDDING_SCALE * embeddings)
