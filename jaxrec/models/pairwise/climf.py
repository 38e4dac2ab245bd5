"""Shi, Karatzoglou, Baltrunas, Larson, Oliver and Hanjalic, *CLiMF: Learning to Maximize Reciprocal Rank with
Collaborative Less-is-More Filtering*, RecSys 2012.

The paper sums over all pairs of a user's items. Here the second item is sampled, which gives an unbiased gradient
at linear cost. Averaging the loss over both orders of the two items removes most of the variance.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxrec.models.options import same_option
from jaxrec.models.pairwise.base import Pairwise
from jaxrec.models.pairwise.objective import Comparison
from jaxrec.objectives.negatives import Pairs


@dataclass(frozen=True, kw_only=True)
class CLiMF(Pairwise):
    """Maximises a lower bound on the reciprocal rank, using only observed items."""

    name = "climf"

    item_bias: bool = same_option(Pairwise, "item_bias", False)
    l2: float = same_option(Pairwise, "l2", 0.003)
    learning_rate: float = same_option(Pairwise, "learning_rate", 0.01)

    def compare(self, pairs: Pairs) -> Comparison:
        items = jnp.stack([pairs.items, pairs.sample_observed()], axis=1)
        return Comparison(items, pairs.observed.lists.count_items(pairs.row_ids))

    def terms(self, scores: Array, comparison: Comparison) -> Array:
        first, second = scores[:, 0, 0], scores[:, 0, 1]
        symmetric_losses = (self.margin_loss(first - second) + self.margin_loss(second - first)) / 2
        return self.margin_loss(first) + comparison.weights * symmetric_losses
