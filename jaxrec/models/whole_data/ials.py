"""Hu, Koren and Volinsky, *Collaborative Filtering for Implicit Feedback Datasets*, ICDM 2008; and Rendle,
Krichene, Zhang and Koren, *Revisiting the Performance of iALS on Item Recommendation Benchmarks*, RecSys 2022.

The papers parametrise the loss differently, so each is a `convention`. The default weights negatives as in eALS.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from scipy import sparse

from jaxrec.data.interactions import Interactions
from jaxrec.data.pairs import WeightedPairs, compute_density
from jaxrec.distributed.devices import Devices
from jaxrec.errors import InputError
from jaxrec.models.factorization.options import exponent_option, weight_option
from jaxrec.models.options import AUTO, Unless, When, option, round_to_two_digits, same_option
from jaxrec.models.whole_data.als import ALS_SCHEDULE, ALSSolver, build_als_learner
from jaxrec.models.whole_data.base import PopularityWeightedModel, compute_default_alpha
from jaxrec.models.whole_data.sweeps import SweepLearner
from jaxrec.models.whole_data.weighting import weigh_training_pairs
from jaxrec.types import Params


@dataclass(frozen=True, kw_only=True)
class IALS(PopularityWeightedModel):
    """Matrix factorisation over all pairs by alternating least squares, also known as WRMF."""

    name = "ials"
    schedule = ALS_SCHEDULE

    negative_weight: float = same_option(
        PopularityWeightedModel, "negative_weight", applies_when=When("convention", "popularity")
    )
    popularity_exponent: float = same_option(
        PopularityWeightedModel, "popularity_exponent", applies_when=When("convention", "popularity")
    )
    alpha: float = same_option(
        PopularityWeightedModel,
        "alpha",
        applies_when=(Unless("convention", "rendle"), Unless("confidence", "none")),
    )
    solver: Literal["cg", "exact"] = option(
        "cg", "Solver of each row's linear system. cg: conjugate gradients; exact: Cholesky factorisation."
    )
    cg_steps: int = option(
        2,
        "Number of conjugate-gradient iterations per row and epoch.",
        least=1,
        most=64,
        applies_when=When("solver", "cg"),
    )
    convention: Literal["popularity", "hu", "rendle"] = option(
        "popularity",
        "Weight of an unobserved pair. popularity: the item's fraction of negative_weight; hu: 1; rendle: alpha0.",
    )
    alpha0: float = weight_option(
        AUTO,
        "Weight of the squared score of every pair, observed or not.",
        above=0,
        most=None,
        applies_when=When("convention", "rendle"),
    )
    l2_exponent: float = exponent_option(
        AUTO, "A row's penalty is l2 times the total weight of its pairs to this power.", most=2
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.convention == "rendle" and self.confidence not in (AUTO, "none"):
            raise InputError(f"`convention='rendle'` requires `confidence='none'`; got {self.confidence!r}.")

    def compute_weight_defaults(self, counts: sparse.csr_array) -> dict[str, Any]:
        """Returns defaults that give every convention the same ratio of positives, negatives and penalty."""
        defaults, negative_ratio = super().compute_weight_defaults(counts), compute_density(counts)[0] ** 0.5
        scale, l2_exponent = 1.0, 0.0
        if self.convention == "hu":
            confidence, scale = self.confidence or "linear", 1 / negative_ratio
            defaults |= {"confidence": confidence, "alpha": compute_default_alpha(counts, confidence, scale)}
        elif self.convention == "rendle":
            defaults |= {"confidence": "none", "alpha0": round_to_two_digits(negative_ratio)}
            l2_exponent = 1.0
        l2_exponent = l2_exponent if self.l2_exponent is AUTO else self.l2_exponent
        mean_row_weight = scale * (counts.nnz / counts.shape[0] + defaults["negative_weight"])
        if self.convention != "popularity":
            del defaults["negative_weight"], defaults["popularity_exponent"]
        l2 = round_to_two_digits(scale * defaults["l2"] / mean_row_weight**l2_exponent)
        return defaults | {"l2": l2, "l2_exponent": l2_exponent}

    def compute_statistics(self, counts: sparse.csr_array) -> Params:
        if self.convention == "popularity":
            return super().compute_statistics(counts)
        weight = self.alpha0 if self.convention == "rendle" else 1
        return {"item_weights": np.full(counts.shape[1], weight, np.float32)}

    def weigh_pairs(self, counts: sparse.csr_array, statistics: Params) -> WeightedPairs:
        pairs = super().weigh_pairs(counts, statistics)
        if self.convention != "rendle":
            return pairs
        # (y - 1)² + alpha0 y² = (1 + alpha0) (y - 1 / (1 + alpha0))² + constant.
        return replace(pairs, weights=pairs.weights + self.alpha0, targets=pairs.targets / (1 + self.alpha0))

    def compute_penalties(self, pairs: WeightedPairs) -> np.ndarray:
        penalties = super().compute_penalties(pairs)
        if not self.l2_exponent:
            return penalties
        return (penalties * pairs.compute_row_totals() ** self.l2_exponent).astype(np.float32)

    def build_learner(self, train: Interactions, devices: Devices) -> SweepLearner:
        solver = ALSSolver(self.solver, self.cg_steps)
        return build_als_learner(solver, self, *weigh_training_pairs(self, train), devices)
