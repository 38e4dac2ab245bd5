"""Elementwise losses of a margin: the score of an observed item minus the score of another item."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

LossName = Literal["cross-entropy", "hinge", "exponential", "fidelity"]
MAX_EXPONENT = 4


def compute_cross_entropy_loss(margins: Array) -> Array:
    """Returns log(1 + exp(-margins)), the loss of BPR and RankNet."""
    return jax.nn.softplus(-margins)


def compute_hinge_loss(margins: Array) -> Array:
    """Returns max(0, 1 - margins)."""
    return jax.nn.relu(1 - margins)


def compute_exponential_loss(margins: Array) -> Array:
    """Returns exp(-margins), the loss of RankBoost. It is linear below -`MAX_EXPONENT`, to bound the gradient."""
    exponents = jnp.minimum(-margins, MAX_EXPONENT)
    return jnp.exp(exponents) * (1 - margins - exponents)


def compute_fidelity_loss(margins: Array) -> Array:
    """Returns 1 - sqrt(sigmoid(margins)), the loss of FRank."""
    return -jnp.expm1(jax.nn.log_sigmoid(margins) / 2)


LOSSES: dict[LossName, Callable[[Array], Array]] = {
    "cross-entropy": compute_cross_entropy_loss,
    "hinge": compute_hinge_loss,
    "exponential": compute_exponential_loss,
    "fidelity": compute_fidelity_loss,
}
