"""Losses of one positive score against N sampled negatives.

Each takes `positive` [...], `negatives` [..., N] and `counts` [..., N], the number of times that each negative
was sampled or a Boolean mask. Each returns [...] losses.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrec.ops.softmax.inputs import MASKED


def compute_cross_entropy_loss(positive: Array, negatives: Array, counts: Array) -> Array:
    """Returns the cross-entropy of a softmax over the positive and its negatives."""
    return jax.nn.softplus(_compute_softmax(negatives, counts)[1] - positive)


def compute_logistic_loss(positive: Array, negatives: Array, counts: Array) -> Array:
    """Returns the pointwise logistic loss. The negatives together have the weight of the positive."""
    return jax.nn.softplus(-positive) + _compute_weighted_mean(jax.nn.softplus(negatives), counts)


def compute_bpr_loss(positive: Array, negatives: Array, counts: Array) -> Array:
    """Returns the BPR loss of Rendle et al. (2009), averaged over the negatives."""
    return _compute_weighted_mean(jax.nn.softplus(negatives - positive[..., None]), counts)


def compute_top1_loss(positive: Array, negatives: Array, counts: Array) -> Array:
    """Returns the TOP1 loss of Hidasi et al. (2016): a smoothed rank, plus a penalty on the negatives' scores."""
    return _compute_weighted_mean(_compute_top1_terms(positive, negatives), counts)


def compute_bpr_max_loss(positive: Array, negatives: Array, counts: Array, penalty: float = 0.0) -> Array:
    """Returns the BPR-max loss of Hidasi and Karatzoglou (2018): BPR weighted by a softmax over the negatives.

    `penalty` weights the negatives' squared scores. The epsilon in the logarithm keeps the loss finite, so a
    positive that is more than 55 below the negatives gets almost no gradient.
    """
    weights = _compute_softmax(negatives, counts)[0]
    probability = (weights * jax.nn.sigmoid(positive[..., None] - negatives)).sum(axis=-1)
    return penalty * (weights * negatives**2).sum(axis=-1) - jnp.log(probability + 1e-24)


def compute_top1_max_loss(positive: Array, negatives: Array, counts: Array) -> Array:
    """Returns TOP1-max (Hidasi and Karatzoglou, 2018): TOP1 weighted by a softmax over the negatives."""
    return (_compute_softmax(negatives, counts)[0] * _compute_top1_terms(positive, negatives)).sum(axis=-1)


SAMPLED_LOSSES: dict[str, Callable[..., Array]] = {
    "cross-entropy": compute_cross_entropy_loss,
    "bpr-max": compute_bpr_max_loss,
    "top1-max": compute_top1_max_loss,
    "bpr": compute_bpr_loss,
    "top1": compute_top1_loss,
    "logistic": compute_logistic_loss,
}


def _compute_top1_terms(positive: Array, negatives: Array) -> Array:
    return jax.nn.sigmoid(negatives - positive[..., None]) + jax.nn.sigmoid(negatives**2)


def _compute_softmax(negatives: Array, counts: Array) -> tuple[Array, Array]:
    """Returns the [..., N] softmax of the negatives, weighted by `counts`, and its [...] log-sum-exp."""
    maximum = lax.stop_gradient(jnp.where(counts > 0, negatives, MASKED).max(axis=-1))
    # Avoids exp(MASKED), whose underflow is slow on a CPU.
    weights = counts * jnp.exp(jnp.where(counts > 0, negatives - maximum[..., None], 0))
    total = weights.sum(axis=-1)
    total += total == 0  # Avoids 0 / 0 in a row without negatives.
    return weights / total[..., None], maximum + jnp.log(total)


def _compute_weighted_mean(terms: Array, counts: Array) -> Array:
    return jnp.where(counts > 0, counts * terms, 0).sum(axis=-1) / jnp.maximum(counts.sum(axis=-1), 1)
