"""The margin losses against their formulas."""

import jax
import numpy as np
import pytest
from scipy.special import expit

from jaxrec.objectives.pairwise_losses import LOSSES


@pytest.mark.parametrize(
    ("name", "expected_loss", "expected_derivative"),
    [
        ("cross-entropy", lambda x: np.log1p(np.exp(-x)), lambda x: -expit(-x)),
        ("hinge", lambda x: np.maximum(0, 1 - x), lambda x: np.where(x <= 1, -1.0, 0.0)),
        ("exponential", lambda x: np.exp(-x), lambda x: -np.exp(-x)),
        ("fidelity", lambda x: 1 - expit(x) ** 0.5, lambda x: -(expit(x) ** 0.5) * expit(-x) / 2),
    ],
)
def test_loss_matches_formula_and_has_bounded_gradient(name, expected_loss, expected_derivative):
    margins, value_and_grad = np.linspace(-3.9, 6, 12), jax.vmap(jax.value_and_grad(LOSSES[name]))
    expected = [expected_loss(margins), expected_derivative(margins)]
    np.testing.assert_allclose(value_and_grad(margins), expected, rtol=1e-4, atol=1e-7)
    losses, derivatives = value_and_grad(np.array([-1e4, 1e4]))
    assert losses[0] > losses[1]
    assert -55 < derivatives.min() <= derivatives.max() <= 0
