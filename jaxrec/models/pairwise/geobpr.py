"""Yuan, Jose, Guo, Chen, Yu and Alkhawaldeh, *Joint Geo-Spatial Preference and Pairwise Ranking for
Point-of-Interest Recommendation*, ICTAI 2016.

The paper samples users uniformly, as `activity_exponent=0` does. A path count includes the pair's item.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxrec.data.interactions import Interactions
from jaxrec.data.pairs import get_ragged_rows
from jaxrec.models.factorization.training_set import PairTrainingSet
from jaxrec.models.options import option
from jaxrec.models.pairwise.three_level import PreferenceLevels, ThreeLevelModel
from jaxrec.objectives.distributions import UserItems, bits_to_index
from jaxrec.objectives.negatives import MAX_DRAWS, Pairs


@dataclass(frozen=True, kw_only=True)
class GeoBPR(ThreeLevelModel):
    """BPR that ranks the neighbours of visited locations below those locations and above all others."""

    name = "geobpr"
    required_relation = "coordinates"

    radius: float = option(
        200.0, "Maximum distance between neighbouring places, in metres.", least=0, most=2e7
    )

    def prepare(self, train: Interactions, training_set: PairTrainingSet) -> PreferenceLevels:
        assert train.coordinates is not None
        observed, hint = training_set.row_pairs, f"Lower `radius` (now {self.radius:g})."
        neighbours = train.coordinates.find_neighbours(train.items, self.radius)
        levels = PreferenceLevels.from_paths(observed, observed, neighbours, hint)
        item_neighbours = UserItems.from_histories(get_ragged_rows(neighbours), len(train.items))
        return levels._replace(item_neighbours=item_neighbours)

    def sample_related(self, pairs: Pairs, levels: PreferenceLevels) -> Array:
        neighbours, visited = levels.item_neighbours, pairs.items[:, None]
        assert neighbours is not None
        counts = neighbours.count_items(visited)
        candidates = neighbours.get_items(visited, bits_to_index(pairs.bits(MAX_DRAWS), counts))
        unvisited = pairs.find_first_unobserved(jnp.where(counts > 0, candidates, -1))
        return jnp.where(unvisited < 0, -1, levels.related_items.count_items_below(pairs.row_ids, unvisited))
