"""Shi et al., *TFMAP: Optimizing MAP for Top-N Context-aware Recommendation*, SIGIR 2012.

The sum over all pairs of a row's items is sampled, as in `climf`. Each step updates all tables, whereas the
authors alternate between them.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid

from jaxrec.models.factorization.base import FeatureOptions
from jaxrec.models.factorization.options import training_size_option
from jaxrec.models.options import same_option
from jaxrec.models.pairwise.base import Pairwise
from jaxrec.models.pairwise.objective import Comparison
from jaxrec.objectives.negatives import DynamicSampler, Pairs


@dataclass(frozen=True, kw_only=True)
class TFMAP(Pairwise):
    """Maximises a smoothed average precision. The context scales each of the user's factors."""

    name = "tfmap"
    always_observes_per_row = True

    item_bias: bool = same_option(Pairwise, "item_bias", False)
    l2: float = same_option(Pairwise, "l2", 0.03)
    learning_rate: float = same_option(Pairwise, "learning_rate", 0.02)
    use_context: bool = same_option(
        FeatureOptions,
        "use_context",
        description="Scale the user's factors by 1 plus the context's embeddings.",
    )
    candidates: int = training_size_option(
        16,
        "Number of items sampled per pair. The best unobserved one is penalised if it outscores an observed one.",
        most=4096,
    )

    def query(self, user_vectors: Any, feature_sums: Any) -> Any:
        return user_vectors * (1 + feature_sums)

    def compare(self, pairs: Pairs) -> Comparison:
        """Returns two observed items and a negative. `terms` ignores the negative, so only `l2` updates it."""
        negatives = DynamicSampler(self.candidates)(pairs)[0]
        items = jnp.stack([pairs.items, pairs.sample_observed(), negatives], axis=1)
        scores = pairs.score(items)
        violators = jnp.where(scores[:, 2] > scores[:, :2].min(axis=1), negatives, -1)
        return Comparison(items.at[:, 2].set(violators), jnp.ones(len(items)))

    def terms(self, scores: Array, comparison: Comparison) -> Array:
        first, second = scores[:, 0, 0], scores[:, 0, 1]
        return 1 - (sigmoid(first) * sigmoid(second - first) + sigmoid(second) * sigmoid(first - second)) / 2
