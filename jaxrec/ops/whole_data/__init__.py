"""One weighted squared loss over every pair of two tables, at the cost of the observed pairs alone.

    loss = sum over observed w (y - r)² + sum over all others of a_row c_column (y - r0)²,    y = <row, column>

The second sum is the sum over all pairs, computed from Gram matrices, minus the sum over the observed pairs.
"""

from jaxrec.data.pairs import WeightedPairs
from jaxrec.ops.whole_data.loss import Side, compute_gram, loss_and_gradient
from jaxrec.ops.whole_data.solvers import conjugate_gradient, coordinate_descent, exact

__all__ = [
    "Side",
    "WeightedPairs",
    "compute_gram",
    "conjugate_gradient",
    "coordinate_descent",
    "exact",
    "loss_and_gradient",
]
