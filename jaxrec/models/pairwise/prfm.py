"""Qiang, Liang and Yang, *Exploiting Ranking Factorization Machines for Microblog Retrieval*, CIKM 2013.

Terms of the factorisation machine that contain no item feature cancel in every margin, and are omitted.
"""

from dataclasses import dataclass

from jax import Array

from jaxrec.data.interactions import Interactions
from jaxrec.models.factorization.base import FeatureOptions
from jaxrec.models.options import option
from jaxrec.models.pairwise.base import Pairwise
from jaxrec.objectives.pairwise_losses import LOSSES, LossName


@dataclass(frozen=True, kw_only=True)
class PRFM(FeatureOptions, Pairwise):
    """A factorisation machine over ids, features and context, trained against uniform negatives."""

    name = "prfm"

    loss: LossName = option(
        "cross-entropy", "Loss of the score margin: cross-entropy, hinge, exponential or fidelity."
    )

    def is_applicable(self, train: Interactions) -> bool:
        """Returns whether there is side information, without which PRFM equals BPR."""
        return bool(train.side_information)

    def margin_loss(self, margin: Array) -> Array:
        return LOSSES[self.loss](margin)
