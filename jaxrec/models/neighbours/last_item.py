"""The Item-KNN baseline of Hidasi et al., ICLR 2016.

In the paper, items other than the neighbours score 0. Here they rank below the neighbours, by popularity.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrec.data.interactions import Interactions
from jaxrec.data.pairs import item_counts
from jaxrec.data.queries import Queries
from jaxrec.distributed.devices import Devices
from jaxrec.models.base import Model
from jaxrec.models.neighbours.knn import KNN
from jaxrec.models.options import LinearRange, option, same_option
from jaxrec.models.popularity import compute_tie_breakers
from jaxrec.models.protocols import Stage
from jaxrec.ops.sparse_top_k import find_top_products
from jaxrec.training.learner import Computed, Learner
from jaxrec.types import Params


@dataclass(frozen=True, kw_only=True)
class LastItemKNN(Model):
    """Ranks items by their normalised co-occurrence with the query's last item."""

    name = "last-item-knn"
    needs_order = True

    neighbours: int = same_option(
        KNN, "neighbours", 100, description="Number of nearest neighbours kept for each item."
    )
    shrinkage: float = option(
        20.0,
        "Added to each item's event count before co-occurrences are divided by it.",
        least=0,
        traced=True,
        search=LinearRange(0, 100),
    )
    alpha: float = option(
        0.5,
        "Exponent of the last item's count in the denominator; that of the candidate's count is 1 - alpha.",
        least=0,
        most=1,
        traced=True,
    )

    @property
    def window(self) -> int:
        return 1

    def build_learner(self, train: Interactions, devices: Devices) -> Learner:
        def compute_params() -> Params:
            counts = item_counts(train.histories, len(train.items))
            support = np.maximum(train.item_counts + self.shrinkage, 1).astype(np.float32)
            left, right = counts * support**-self.alpha, counts.sign() * support ** (self.alpha - 1)
            neighbour_count = min(self.neighbours, len(train.items))
            items, similarities = find_top_products(left.T.tocsr(), right.tocsr(), neighbour_count)
            others = compute_tie_breakers(train.item_counts) - 1
            return {"neighbours": items, "similarities": similarities, "others": others}

        return Computed({"neighbours": 0, "similarities": 0, "others": 0}, compute_params, len(train))

    def build_similarity_stages(self, params: Params) -> list[Stage]:
        return [Stage(self, params)]

    def encode(self, params: Params, queries: Queries, devices: Devices) -> np.ndarray:
        return queries.histories.values[queries.histories.stops - 1]

    def score(self, params: Params, encoded: Array) -> Array:
        scores = jnp.tile(params["others"], (len(encoded), 1))
        neighbour_scores = scores.at[jnp.arange(len(encoded))[:, None], params["neighbours"][encoded]]
        return neighbour_scores.set(params["similarities"][encoded], mode="drop", wrap_negative_indices=False)
