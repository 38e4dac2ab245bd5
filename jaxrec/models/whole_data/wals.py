"""Pan et al., *One-Class Collaborative Filtering*, ICDM 2008.

Each scheme's weights are scaled to a maximum of `delta`. The ensemble's negatives are sampled once, and do not
depend on the seed.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from jax import Array
from scipy import sparse

from jaxrec.data.interactions import Interactions
from jaxrec.data.pairs import WeightedPairs, compute_density, count_pairs, get_ragged_rows, with_values
from jaxrec.data.queries import Queries, Seen
from jaxrec.data.ratings import build_feedback_matrix
from jaxrec.distributed.devices import Devices
from jaxrec.models.factorization.base import FactorModel
from jaxrec.models.factorization.options import weight_option
from jaxrec.models.options import AUTO, Unless, When, option, round_to_two_digits, same_option
from jaxrec.models.whole_data.als import ALS_SCHEDULE, ALSSolver, build_als_learner
from jaxrec.models.whole_data.ials import IALS
from jaxrec.models.whole_data.sweeps import SweepLearner
from jaxrec.models.whole_data.weighting import compute_default_l2, encode_with_fold_in, weigh_training_pairs
from jaxrec.types import Params

_FIXED_DELTAS = {"aman": 1.0, "amau": 0.0}  # "All missing as negative" and "all missing as unknown".


@dataclass(frozen=True, kw_only=True)
class WALS(FactorModel):
    """Alternating least squares that weights the unobserved pairs by a scheme, or samples them for an ensemble."""

    name = "wals"
    schedule = ALS_SCHEDULE
    divergence_hint = IALS.divergence_hint
    derived_params = IALS.derived_params

    l2: float = same_option(
        IALS, "l2", description="L2 penalty on a row's factors, per unit of its total weight."
    )
    solver: Literal["cg", "exact"] = same_option(IALS, "solver")
    cg_steps: int = same_option(IALS, "cg_steps")
    scheme: Literal["uniform", "user", "item", "aman", "amau"] = option(
        "uniform",
        "Weight of an unobserved pair. uniform: delta; user: larger for active users; item: larger for rare "
        "items; aman: 1; amau: 0.",
    )
    delta: float = weight_option(
        AUTO,
        "Maximum weight of an unobserved pair.",
        least=0,
        applies_when=(Unless("scheme", *_FIXED_DELTAS), When("members", 0)),
    )
    members: int = option(
        0,
        "Number of averaged models, each trained on sampled negatives. 0 trains one model on all pairs.",
        least=0,
        most=64,
        applies_when=Unless("scheme", *_FIXED_DELTAS),
    )
    negatives: float = option(
        AUTO,
        "Number of negatives that each member samples per observed pair.",
        above=0,
        most=1000,
        applies_when=Unless("members", 0),
        affects_memory="training",
    )

    def defaults(self, train: Interactions, seen: Seen) -> dict[str, Any]:
        counts = build_feedback_matrix(train)
        lengths, negatives = np.diff(counts.indptr), self.negatives or 4
        if self.members:
            defaults, negative_weight = {"negatives": negatives}, negatives * lengths.mean()
        else:
            mean_delta = _FIXED_DELTAS.get(self.scheme, compute_density(counts)[0] ** 0.5)
            delta = mean_delta * (lengths.max() / lengths.mean()) if self.scheme == "user" else mean_delta
            defaults = {"delta": round_to_two_digits(min(delta, 1))}
            negative_weight = mean_delta * counts.shape[1]
        l2 = compute_default_l2(counts) / (lengths.mean() + negative_weight)
        return defaults | {"l2": round_to_two_digits(l2)}

    def compute_statistics(self, counts: sparse.csr_array) -> Params:
        """Returns the maximum row length and the item weights: with `members`, expected draw counts."""
        user_counts, lengths = np.bincount(counts.indices, minlength=counts.shape[1]), np.diff(counts.indptr)
        weights = (user_counts > 0).astype(np.float64)
        if self.scheme == "item":
            weights *= 1 / np.maximum(user_counts, 1) if self.members else counts.shape[0] - user_counts
        if self.members:
            total_row_weight = (lengths / lengths.max()).sum() if self.scheme == "user" else len(lengths)
            weights *= self.negatives * counts.nnz / (total_row_weight * weights.sum())
        else:
            weights *= _FIXED_DELTAS.get(self.scheme, self.delta) / max(weights.max(), 1)
        return {"item_weights": weights.astype(np.float32), "longest": np.array(lengths.max(), np.float32)}

    def weigh_pairs(self, counts: sparse.csr_array, statistics: Params) -> WeightedPairs:
        """Weights observed pairs by 1, and all others by `scheme`."""
        rows, ones = get_ragged_rows(counts), np.ones(counts.nnz, np.float32)
        row_weights = np.ones(len(rows), np.float32)
        if self.scheme == "user":
            row_weights[:] = np.minimum(rows.lengths / np.maximum(statistics["longest"], 1), 1)
        return WeightedPairs(rows, ones, ones, row_weights, statistics["item_weights"])

    def compute_penalties(self, pairs: WeightedPairs) -> np.ndarray:
        """Returns `l2` times each row's total weight."""
        return (self.l2 * pairs.compute_row_totals()).astype(np.float32)

    def build_training_pairs(self, train: Interactions) -> tuple[WeightedPairs, Params]:
        """Returns `weigh_training_pairs`. With `members`, one matrix has a diagonal block for each."""
        pairs, statistics = weigh_training_pairs(self, train)
        if not self.members:
            return pairs, statistics
        rng, observed = np.random.default_rng(0), with_values(build_feedback_matrix(train), 1)
        sample_count = round(self.negatives * len(pairs.weights))

        def sample_member() -> sparse.csr_array:
            """Returns labels that are positive for observed pairs, and negative for the other sampled pairs."""
            side_weights = pairs.row_weights.astype(float), pairs.column_weights.astype(float)
            users, items = (rng.choice(len(x), sample_count, p=x / x.sum()) for x in side_weights)
            return 2 * observed - count_pairs(users, items, observed.shape).sign()

        labels = sparse.csr_array(sparse.block_diag([sample_member() for _ in range(self.members)], "csr"))
        weights, targets = np.ones(labels.nnz, np.float32), (labels.data > 0).astype(np.float32)
        row_zeros, column_zeros = (np.zeros(size, np.float32) for size in labels.shape)
        return WeightedPairs(get_ragged_rows(labels), weights, targets, row_zeros, column_zeros), statistics

    def build_learner(self, train: Interactions, devices: Devices) -> SweepLearner:
        solver, member_count = ALSSolver(self.solver, self.cg_steps), max(self.members, 1)
        learner = build_als_learner(solver, self, *self.build_training_pairs(train), devices)

        def merge_members(table: Array) -> Array:
            """Concatenates the members' factors into one model that scores as their mean."""
            factors = table.reshape(member_count, -1, self.dim).swapaxes(0, 1)
            return factors.reshape(-1, member_count * self.dim) / member_count**0.5

        def split_members(table: np.ndarray) -> np.ndarray:
            return np.vstack(np.hsplit(table, member_count)) * member_count**0.5

        return replace(
            learner,
            export_params=lambda state: learner.export_params(tuple(map(merge_members, state))),
            restore_state=lambda params: tuple(map(split_members, learner.restore_state(params))),
        )

    def encode(self, params: Params, queries: Queries, devices: Devices) -> np.ndarray:
        return encode_with_fold_in(self, params, queries)
