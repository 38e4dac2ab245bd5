"""He, Zhang, Kan and Chua, *Fast Matrix Factorization for Online Recommendation with Implicit Feedback*,
SIGIR 2016.
"""

from dataclasses import dataclass

from jaxrec.data.interactions import Interactions
from jaxrec.distributed.devices import Devices
from jaxrec.models.base import Schedule
from jaxrec.models.whole_data.als import ALSSolver, build_als_learner
from jaxrec.models.whole_data.base import PopularityWeightedModel
from jaxrec.models.whole_data.sweeps import SweepLearner
from jaxrec.models.whole_data.weighting import weigh_training_pairs


@dataclass(frozen=True, kw_only=True)
class EALS(PopularityWeightedModel):
    """Matrix factorisation over all pairs, solved exactly for one factor at a time."""

    name = "eals"
    schedule = Schedule(epochs=30, max_epochs=200, validate_every=2, patience=5)

    def build_learner(self, train: Interactions, devices: Devices) -> SweepLearner:
        return build_als_learner(ALSSolver("coordinate"), self, *weigh_training_pairs(self, train), devices)
