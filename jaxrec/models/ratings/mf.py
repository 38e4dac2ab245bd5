"""Koren, Bell and Volinsky, *Matrix Factorization Techniques for Recommender Systems*, IEEE Computer 2009.

It is solved by alternating least squares, so it has no learning rate. For gradient descent, use `fm`.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jaxrec.data.interactions import Interactions
from jaxrec.data.pairs import WeightedPairs, compute_density
from jaxrec.data.queries import Queries
from jaxrec.data.ratings import build_feedback_matrix
from jaxrec.distributed.devices import Devices
from jaxrec.models.base import Schedule
from jaxrec.models.factorization.base import FactorModel
from jaxrec.models.factorization.cold_start import get_user_vectors
from jaxrec.models.factorization.options import penalty_option, weight_option
from jaxrec.models.options import AUTO, When, round_to_two_digits, same_option
from jaxrec.models.ratings.base import DotProductRatingModel, build_training_targets, export_baseline
from jaxrec.models.whole_data.als import ALSInputs, place_side
from jaxrec.models.whole_data.sweeps import SweepLearner, choose_chunking
from jaxrec.models.whole_data.weighting import compute_default_l2
from jaxrec.ops import whole_data
from jaxrec.ops.whole_data.solvers import fold_in
from jaxrec.training.learner import create_host_rng
from jaxrec.types import Params

INIT_STDDEV = 0.1
MAX_PADDING = 1 << 16  # In entries. A few sweeps over this many cost less than compiling one more bucket.
BIAS_SCALE = 2.0  # Multiplies each bias, so a bias has 1 / BIAS_SCALE² of the penalty of a factor.


@dataclass(frozen=True, kw_only=True)
class MF(DotProductRatingModel, FactorModel):
    """Biased matrix factorisation: the mean, a user bias, an item bias and the product of their factors.

    A user's vector is [factors, bias, BIAS_SCALE], and an item's is [factors, BIAS_SCALE, bias].
    """

    name = "mf"
    schedule = Schedule(epochs=12, max_epochs=30, patience=3)
    divergence_hint = "Raise `l2`."
    derived_params = DotProductRatingModel.derived_params | {"gram"}

    dim: int = same_option(FactorModel, "dim", 32)
    l2: float = penalty_option(AUTO, "L2 penalty on the factors of each user and item.", least=None, above=0)
    l2_per_pair: float = penalty_option(
        AUTO, "Additional L2 penalty on a user or an item for each of its observed pairs."
    )
    zero_weight: float = weight_option(
        AUTO,
        "Weight of an unobserved pair, whose target is 0.",
        above=0,
        applies_when=When("feedback", "implicit"),
    )

    def compute_feedback_defaults(self, train: Interactions) -> dict[str, Any]:
        if self.predicts_ratings:
            return {"l2": 5.0, "l2_per_pair": 0.06}
        counts = build_feedback_matrix(train)
        return {
            "l2": round_to_two_digits(compute_default_l2(counts)),
            "l2_per_pair": 0.0,
            "zero_weight": round_to_two_digits(compute_density(counts)[0] ** 0.5),
        }

    def build_learner(self, train: Interactions, devices: Devices) -> SweepLearner:
        baseline = self.fit_baseline(train)
        pairs = self._weigh_pairs(build_training_targets(train, baseline))
        chunking = choose_chunking(devices, self.dim + 2, "exact")._replace(padding_allowance=MAX_PADDING)
        sides = pairs, pairs.transposed()
        inputs = [place_side(side, self._compute_penalties(side), chunking, devices) for side in sides]

        def init_state(key: Array) -> tuple[np.ndarray, np.ndarray]:
            users = self._make_zero_vectors(len(train.users))
            items = self._make_zero_vectors(len(train.items))
            items[:, : self.dim] = INIT_STDDEV * create_host_rng(key).standard_normal((len(items), self.dim))
            return users, items

        def export_params(state: tuple[Array, Array]) -> Params:
            users, items = np.asarray(state[0]), _swap_bias_columns(np.asarray(state[1]))
            gram = items.T @ (pairs.column_weights[:, None] * items)
            return {"users": users, "items": items, "gram": gram} | export_baseline(baseline)

        def restore_state(params: Params) -> tuple[np.ndarray, np.ndarray]:
            return params["users"], _swap_bias_columns(params["items"])

        pair_count = len(pairs.weights)
        return SweepLearner(self, inputs, pair_count, devices, init_state, export_params, restore_state)

    def sweep(
        self, state: tuple[Array, Array], inputs: ALSInputs, axis_name: str | None
    ) -> tuple[tuple[Array, Array], Array]:
        """Solves for the users and then for the items. In `state`, both tables end with the constant column."""
        (users, items), free_count = state, self.dim + 1
        (user_pairs, user_penalties), (item_pairs, item_penalties) = inputs
        columns = _swap_bias_columns(items)
        loss, users = whole_data.exact(users, columns, user_pairs, user_penalties, axis_name, free_count)
        item_penalty = (item_penalties * jnp.square(items[:, :free_count]).sum(axis=1)).sum()
        loss += item_penalty - user_penalties.sum() * BIAS_SCALE**2  # The constant column is not penalised.
        columns = _swap_bias_columns(users)
        _, items = whole_data.exact(items, columns, item_pairs, item_penalties, axis_name, free_count)
        return (users, items), loss

    def encode(self, params: Params, queries: Queries, devices: Devices) -> np.ndarray:
        """Returns the trained vector of a training user, and the minimiser of the loss for any other history."""

        def fold_in_histories(new_queries: Queries) -> np.ndarray:
            items, gram = np.asarray(params["items"]), np.asarray(params["gram"])
            pairs = self._weigh_pairs(self.build_query_targets(params, new_queries, len(items)))
            vectors, penalties = self._make_zero_vectors(len(new_queries)), self._compute_penalties(pairs)
            vectors[:, :-1] = fold_in(pairs, items, gram, 0, penalties, vectors, self.dim + 1)
            return vectors

        return get_user_vectors(params, queries, fold_in_histories)

    def get_similarity_vectors(self, params: Params) -> Array:
        return params["items"][:, : self.dim]

    def _weigh_pairs(self, targets: sparse.csr_array) -> WeightedPairs:
        return WeightedPairs.from_uniform_weights(targets, 0 if self.predicts_ratings else self.zero_weight)

    def _compute_penalties(self, pairs: WeightedPairs) -> np.ndarray:
        return (self.l2 + self.l2_per_pair * pairs.observed.lengths).astype(np.float32)

    def _make_zero_vectors(self, row_count: int) -> np.ndarray:
        """Returns vectors with zero factors and bias, followed by the constant column."""
        return np.tile(np.array([0] * (self.dim + 1) + [BIAS_SCALE], np.float32), (row_count, 1))


def _swap_bias_columns(table: Any) -> Any:
    return table.__array_namespace__().concatenate([table[:, :-2], table[:, :-3:-1]], axis=1)
