"""Alternating least squares: solve for all users, and then for all items."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from jax import Array

from jaxrec.data.batching.length_buckets import Chunking
from jaxrec.data.pairs import WeightedPairs
from jaxrec.distributed.devices import Devices
from jaxrec.models.base import Schedule
from jaxrec.models.whole_data.sweeps import (
    SolverMethod,
    SweepLearner,
    choose_backend,
    init_factors,
    place_buckets,
)
from jaxrec.models.whole_data.weighting import Weighting, build_fold_in_params
from jaxrec.ops import whole_data
from jaxrec.types import Params

ALS_SCHEDULE = Schedule(epochs=15, max_epochs=100, patience=5)

ALSInputs = Sequence[tuple[whole_data.Side, Array]]
"""The pairs and the per-row penalties of the users, and those of the items."""


@dataclass(frozen=True)
class ALSSolver:
    """Updates each side with the row solver `method`. The state is the user table and the item table."""

    method: SolverMethod
    cg_steps: int = 0

    def sweep(
        self, state: tuple[Array, Array], inputs: ALSInputs, axis_name: str | None
    ) -> tuple[tuple[Array, Array], Array]:
        """Returns the updated tables and the loss before the update."""
        solvers: dict[str, Callable[..., tuple[Array, Array]]] = {
            "cg": partial(whole_data.conjugate_gradient, steps=self.cg_steps),
            "exact": whole_data.exact,
            "coordinate": whole_data.coordinate_descent,
        }
        solve, (users, items) = solvers[self.method], state
        (user_pairs, user_penalties), (item_pairs, item_penalties) = inputs
        loss, users = solve(users, items, user_pairs, user_penalties, axis_name)
        loss += (item_penalties[:, None] * items**2).sum()
        _, items = solve(items, users, item_pairs, item_penalties, axis_name)
        return (users, items), loss


def place_side(pairs: WeightedPairs, penalties: np.ndarray, chunking: Chunking, devices: Devices) -> Any:
    """Buckets one side's pairs, and transfers them to `devices` with the `penalties` of its rows."""
    return place_buckets((whole_data.Side.of(pairs, chunking), penalties), devices)


def build_als_learner(
    solver: ALSSolver, weighting: Weighting, pairs: WeightedPairs, statistics: Params, devices: Devices
) -> SweepLearner:
    """Builds a learner of the user and item tables from the results of `weigh_training_pairs`."""
    sides, dim = (pairs, pairs.transposed()), weighting.dim
    chunking, place_inputs, learner_class = choose_backend(devices, len(pairs.weights), dim, solver.method)
    return learner_class(
        solver,
        [place_inputs((whole_data.Side.of(x, chunking), weighting.compute_penalties(x))) for x in sides],
        len(pairs.weights),
        devices,
        init_state=partial(init_factors, pair_counts=[side.observed.lengths for side in sides], dim=dim),
        export_params=lambda state: {"users": state[0]} | build_fold_in_params(state[1], statistics),
        restore_state=lambda params: (params["users"], params["items"]),
    )
