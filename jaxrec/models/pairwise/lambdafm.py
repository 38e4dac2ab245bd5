"""Yuan, Guo, Jose, Chen, Yu and Zhang, *LambdaFM: Learning Optimal Ranking with Factorization Machines Using
Lambda Surrogates*, CIKM 2016.

The authors' code samples users uniformly, as `activity_exponent=0` does, and resamples an observed candidate.
"""

from dataclasses import dataclass
from typing import Any, Literal

from jax import Array

from jaxrec.data.interactions import Interactions
from jaxrec.data.pairs import SPARSE_DENSITY, compute_density
from jaxrec.data.queries import Seen
from jaxrec.data.ratings import build_feedback_matrix
from jaxrec.errors import InputError
from jaxrec.models.factorization.base import FeatureOptions
from jaxrec.models.factorization.options import training_size_option
from jaxrec.models.options import (
    AUTO,
    Multiples,
    When,
    option,
    round_to_power_of_two,
    same_option,
)
from jaxrec.models.pairwise.base import Pairwise
from jaxrec.models.pairwise.prfm import PRFM
from jaxrec.objectives import negatives as samplers
from jaxrec.objectives.pairwise_losses import LOSSES, LossName

MIN_PAIRS_PER_PARAMETER = 0.17
MIN_BIAS_DENSITY = 3e-3
MAX_OVERFIT_DENSITY = 7e-3  # Denser data gets few candidates, and so easy negatives.


@dataclass(frozen=True, kw_only=True)
class LambdaFM(FeatureOptions, Pairwise):
    """A factorisation machine trained against high-ranking negatives, to optimise the top of the list."""

    name = "lambdafm"

    item_bias: bool = same_option(Pairwise, "item_bias", AUTO)
    learning_rate: float = same_option(Pairwise, "learning_rate", 0.05)
    loss: LossName = same_option(PRFM, "loss")
    sampler: Literal["dynamic", "static", "weighted", "uniform"] = option(
        "dynamic",
        "Negative sampler. dynamic: a top-scoring candidate; static: a popular item; weighted: the first "
        "candidate within the margin; uniform: any unobserved item.",
    )
    candidates: int = training_size_option(
        AUTO,
        "Number of uniformly sampled items that are scored to select one negative.",
        most=4096,
        search=Multiples((0.5, 1, 2, 4)),
        applies_when=When("sampler", "dynamic", "weighted"),
    )
    rho: float = option(
        AUTO,
        "Mean rank of the negative, as a fraction of the candidates (dynamic) or of all items (static).",
        least=0,
        most=1,
        applies_when=When("sampler", "dynamic", "static"),
    )
    margin: float = option(
        1.0,
        "A candidate is accepted if it scores less than this far below the observed item.",
        least=0,
        applies_when=When("sampler", "weighted"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sampler == "static" and self.rho == 0:
            raise InputError(
                "`sampler='static'` requires `rho` above 0; got rho=0, which samples only the most popular item."
            )

    def defaults(self, train: Interactions, seen: Seen) -> dict[str, Any]:
        defaults = super().defaults(train, seen)
        # Dense item vectors are not training features, and do worse with a bias.
        item_features = train.side_information.get("item_features")
        has_features = (
            defaults["use_item_features"] and item_features is not None and len(item_features.names) > 0
        )
        defaults["item_bias"] = has_features or self.sampler != "dynamic"
        if self.sampler == "dynamic" and not self.rho and not train.side_information:
            return defaults | self._get_small_log_defaults(train, defaults["candidates"])
        return defaults

    def _get_small_log_defaults(self, train: Interactions, candidate_count: int) -> dict[str, Any]:
        """Returns stronger regularisation if the hardest negatives would overfit `train`, or else nothing."""
        pairs = build_feedback_matrix(train)
        density, parameter_count = compute_density(pairs)[0], sum(pairs.shape) * self.dim
        is_small = pairs.nnz < MIN_PAIRS_PER_PARAMETER * parameter_count
        if not (is_small and SPARSE_DENSITY <= density < MAX_OVERFIT_DENSITY):
            return {}
        if density < MIN_BIAS_DENSITY:
            return {"l2": 0.06}
        return {"l2": 0.06, "item_bias": True, "candidates": candidate_count // 2}

    def get_sampler_defaults(self, density: float) -> dict[str, Any]:
        uniform_l2 = super().get_sampler_defaults(density)["l2"]
        return {
            # In dense data, the best of many candidates is often a false negative.
            "candidates": round_to_power_of_two(0.08 / density, 4, 256),
            "rho": 0.3 if self.sampler == "static" else 0,
            # Harder negatives produce larger gradients, which need a larger penalty.
            "l2": {"dynamic": 0.04, "uniform": uniform_l2}.get(self.sampler, 0.02),
        }

    def negatives(self) -> samplers.Sampler:
        if self.sampler == "dynamic":
            return samplers.DynamicSampler(self.candidates, self.rho)
        if self.sampler == "weighted":
            return samplers.RankWeightedSampler(self.candidates, self.margin)
        return samplers.StaticSampler(self.rho) if self.sampler == "static" else samplers.UniformSampler()

    def margin_loss(self, margin: Array) -> Array:
        return LOSSES[self.loss](margin)
