"""Zhao, McAuley and King, *Leveraging Social Connections to Improve Personalized Ranking for Collaborative
Filtering*, CIKM 2014.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxrec.data.interactions import Interactions
from jaxrec.models.factorization.training_set import PairTrainingSet
from jaxrec.models.options import option
from jaxrec.models.pairwise.three_level import PreferenceLevels, ThreeLevelModel
from jaxrec.objectives.distributions import bits_to_index
from jaxrec.objectives.negatives import Pairs


@dataclass(frozen=True, kw_only=True)
class SocialBPR(ThreeLevelModel):
    """BPR that ranks friends' items below the user's items and above all others."""

    name = "social-bpr"
    required_relation = "friends"

    mutual: bool = option(True, "Treat every friendship link as undirected.")

    def prepare(self, train: Interactions, training_set: PairTrainingSet) -> PreferenceLevels:
        assert train.friends is not None
        observed, friends = training_set.row_pairs, train.friends.build_adjacency(train.users, self.mutual)
        hint = "Pass fewer links per user in `friends`."
        return PreferenceLevels.from_paths(observed, friends, observed, hint)

    def sample_related(self, pairs: Pairs, levels: PreferenceLevels) -> Array:
        counts = levels.related_items.count_items(pairs.row_ids)
        return jnp.where(counts > 0, bits_to_index(pairs.bits(1)[:, 0], counts), -1)
