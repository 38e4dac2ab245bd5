"""Pan and Chen, *GBPR: Group Preference Based Bayesian Personalized Ranking for One-Class Collaborative
Filtering*, IJCAI 2013.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxrec.data.interactions import Interactions
from jaxrec.data.pairs import get_ragged_rows
from jaxrec.models.factorization.training_set import PairTrainingSet
from jaxrec.models.options import Unless, option
from jaxrec.models.pairwise.base import Pairwise
from jaxrec.models.pairwise.objective import Comparison
from jaxrec.objectives.distributions import UserItems, sample_distinct
from jaxrec.objectives.negatives import Pairs


@dataclass(frozen=True, kw_only=True)
class GBPR(Pairwise):
    """BPR in which the observed item is scored by a group of its users."""

    name = "gbpr"

    group_size: int = option(
        2, "Number of users who score the observed item, including the pair's user.", least=1, most=32
    )
    group_weight: float = option(
        0.3,
        "Weight of the group's mean score; the user's score has the remainder.",
        least=0,
        most=1,
        applies_when=Unless("group_size", 1),
    )

    def prepare(self, train: Interactions, training_set: PairTrainingSet) -> UserItems:
        """Returns the users of each item."""
        item_users = training_set.row_pairs.T.tocsr()
        return UserItems.from_histories(get_ragged_rows(item_users), item_users.shape[1])

    def compare(self, pairs: Pairs) -> Comparison:
        item_users: UserItems = pairs.tables
        items = pairs.items[:, None]
        peer_counts = item_users.count_items(items) - 1
        positions = sample_distinct(pairs.bits(self.group_size - 1), peer_counts)
        # The item's last user is never sampled, and substitutes for the pair's user.
        peers = item_users.get_items(items, positions)
        peers = jnp.where(peers == pairs.row_ids[:, None], item_users.get_items(items, peer_counts), peers)
        return super().compare(pairs)._replace(peers=jnp.where(positions < 0, -1, peers))

    def terms(self, scores: Array, comparison: Comparison) -> Array:
        assert comparison.peers is not None
        group_scores = scores[:, :, 0].sum(axis=1) / (1 + (comparison.peers >= 0).sum(axis=1))
        scores = scores.at[:, 0, 0].add(self.group_weight * (group_scores - scores[:, 0, 0]))
        return super().terms(scores, comparison)
