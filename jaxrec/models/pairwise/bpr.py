"""Rendle, Freudenthaler, Gantner and Schmidt-Thieme, *BPR: Bayesian Personalized Ranking from Implicit Feedback*,
UAI 2009; with the samplers of Rendle and Freudenthaler, WSDM 2014.
"""

from dataclasses import dataclass
from typing import Literal

from jaxrec.models.factorization.options import exponent_option
from jaxrec.models.options import When, option
from jaxrec.models.pairwise.base import Pairwise
from jaxrec.objectives.negatives import AdaptiveSampler, PopularitySampler, Sampler, UniformSampler


@dataclass(frozen=True, kw_only=True)
class BPR(Pairwise):
    """Matrix factorisation that ranks each observed item above a sampled negative."""

    name = "bpr"

    sampler: Literal["uniform", "popularity", "adaptive"] = option(
        "uniform", "Negative sampler: uniform, by item popularity, or adaptive to the current factors."
    )
    popularity_exponent: float = exponent_option(
        0.5,
        "Negatives are sampled in proportion to their count to this power.",
        most=4,
        applies_when=When("sampler", "popularity"),
    )
    rho: float = option(
        0.02,
        "Mean rank of a negative on the sampled factor, as a fraction of all items.",
        above=0,
        most=1,
        applies_when=When("sampler", "adaptive"),
    )

    def negatives(self) -> Sampler:
        if self.sampler == "popularity":
            return PopularitySampler(self.popularity_exponent)
        return AdaptiveSampler(self.rho) if self.sampler == "adaptive" else UniformSampler()
