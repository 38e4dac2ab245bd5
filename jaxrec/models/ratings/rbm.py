"""Salakhutdinov, Mnih and Hinton, *Restricted Boltzmann Machines for Collaborative Filtering*, ICML 2007.

Differences from the paper: Adam instead of momentum, a fixed number of Gibbs steps, and the `smoothness` penalty,
without which it learns little more than biases from a small data set. With implicit feedback, every item is a
binary unit.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse
from scipy.special import logit

from jaxrec.data.interactions import Interactions
from jaxrec.data.pairs import with_values
from jaxrec.data.queries import Queries
from jaxrec.data.ragged import Ragged
from jaxrec.data.ratings import MAX_RATING_LEVELS, get_observed_ratings
from jaxrec.distributed.devices import Devices
from jaxrec.errors import InputError
from jaxrec.models.base import Schedule
from jaxrec.models.factorization.options import penalty_option
from jaxrec.models.options import When, option, same_option
from jaxrec.models.protocols import CosineScorer, Stage
from jaxrec.models.ratings.base import build_training_targets, export_baseline, score_pairs_in_chunks
from jaxrec.models.ratings.reconstruction_objective import ReconstructionModel
from jaxrec.objectives.distributions import bits_to_uniform
from jaxrec.ops.dense_batch import DenseBatch
from jaxrec.ops.mlp import sigmoid
from jaxrec.ops.random_bits import sample_bits, sample_bits_at
from jaxrec.training.learner import Learner
from jaxrec.types import Params

INIT_STDDEV = 0.01
PRIOR_COUNT = 10  # An item's initial biases include this many pseudo-ratings from the global distribution.


@dataclass(frozen=True, kw_only=True)
class RBM(ReconstructionModel):
    """A restricted Boltzmann machine for each user, with a softmax unit for each rated item and shared weights.

    Shapes: B users, U items, L rating levels, F hidden units. "weights" is [U, L, F] and "visible" is [U, L].
    """

    name = "rbm"
    schedule = Schedule(epochs=200, max_epochs=500, validate_every=10, patience=3)
    column_tables = ("weights", "visible")
    derived_params = ReconstructionModel.derived_params | {"levels"}

    dim: int = same_option(ReconstructionModel, "dim", 64)
    gibbs_steps: int = option(
        1, "Number of Gibbs sampling steps in contrastive divergence.", least=1, most=32
    )
    smoothness: float = penalty_option(
        100.0,
        "Penalty on the second differences of an item's weights across rating levels, as a multiple of l2.",
        applies_when=When("feedback", "ratings"),
    )

    @property
    def parameter_tables(self) -> dict[str, tuple[str, ...]]:
        return dict.fromkeys(self.column_tables, ("items",))

    def compute_feedback_defaults(self, train: Interactions) -> dict[str, Any]:
        return {"l2": 2.0 if self.predicts_ratings else 1.0, "learning_rate": 0.003}

    def init_params(self, key: Array, visible_shape: tuple[int, ...]) -> Params:
        weights = INIT_STDDEV * jax.random.normal(key, (*visible_shape, self.dim))
        return {"weights": weights, "hidden": jnp.zeros(self.dim)}

    def compute_hidden_logits(self, params: Params, visible: Array) -> Array:
        """Maps [B, U, L] visible units to [B, F] logits."""
        return visible.reshape(len(visible), -1) @ params["weights"].reshape(-1, self.dim) + params["hidden"]

    def compute_visible_logits(self, params: Params, hidden: Array) -> Array:
        """Maps [B, F] hidden units to [B, U, L] logits."""
        products = hidden @ params["weights"].reshape(-1, self.dim).T
        return products.reshape(len(hidden), *params["visible"].shape) + _compute_visible_biases(params)

    def compute_level_probabilities(self, logits: Any) -> Any:
        """Maps [..., L] visible logits to probabilities, in JAX or NumPy."""
        if not self.predicts_ratings:
            return sigmoid(logits)
        weights = logits.__array_namespace__().exp(logits - logits.max(axis=-1, keepdims=True))
        return weights / weights.sum(axis=-1, keepdims=True)

    def compute_free_energy(self, params: Params, visible: Array) -> Array:
        """Returns the [B] free energies of [B, U, L] visible units."""
        bias_terms = visible.reshape(len(visible), -1) @ _compute_visible_biases(params).ravel()
        return -bias_terms - jax.nn.softplus(self.compute_hidden_logits(params, visible)).sum(axis=1)

    def run_gibbs_step(
        self, params: Params, visible: Array, batch: DenseBatch, seeds: Array, step: int
    ) -> Array:
        """Samples the hidden units given `visible`, and returns [B, U, L] visible units sampled from them."""
        hidden_probabilities = sigmoid(self.compute_hidden_logits(params, visible))
        hidden = bits_to_uniform(sample_bits(seeds, (self.dim,), 2 * step)) < hidden_probabilities
        logits = self.compute_visible_logits(params, hidden.astype(jnp.float32))
        thresholds, level_masks = bits_to_uniform(sample_bits_at(seeds, batch.columns, 2 * step + 1)), []
        for probabilities in jnp.unstack(self.compute_level_probabilities(logits), axis=-1):
            level_masks.append((thresholds >= 0) & (thresholds < probabilities))
            thresholds -= probabilities
        return jnp.stack(level_masks, axis=-1) * (batch.mask[..., None] if self.predicts_ratings else 1.0)

    def compute_row_losses(self, params: Params, batch: DenseBatch, seeds: Array) -> Array:
        """Returns a difference of free energies whose gradient is the contrastive divergence update."""
        levels = 1 + jnp.arange(params["visible"].shape[1])
        sampled = observed = (batch.values[..., None] == levels).astype(jnp.float32)
        for step in range(self.gibbs_steps):
            sampled = self.run_gibbs_step(lax.stop_gradient(params), sampled, batch, seeds, step)
        return self.compute_free_energy(params, observed) - self.compute_free_energy(params, sampled)

    def compute_squared_norms(self, params: Params) -> tuple[Array, float]:
        weights = jnp.concatenate([params["weights"], params["visible"][..., None]], axis=2)
        curvatures = jnp.square(jnp.diff(weights, n=2, axis=1)).sum(axis=(1, 2))
        return jnp.square(weights).sum(axis=(1, 2)) + self.smoothness * curvatures, 0.0

    def build_learner(self, train: Interactions, devices: Devices) -> Learner:
        baseline, levels = self.fit_baseline(train), np.ones(1, np.float32)
        if baseline is not None:
            levels = baseline.standardize(np.unique(get_observed_ratings(train)))
        if len(levels) > MAX_RATING_LEVELS:
            raise InputError(
                f"rbm supports at most {MAX_RATING_LEVELS} distinct ratings; got {len(levels):,}. "
                "Round the ratings, or use `model='autorec'`."
            )
        targets, item_count = build_training_targets(train, baseline), len(train.items)
        unit_indices = _find_visible_units(targets, levels)
        counts = np.bincount(unit_indices, minlength=item_count * len(levels)).reshape(item_count, -1)
        totals = np.full((item_count, 1), len(train.users) + 1)
        if self.predicts_ratings:
            totals = counts.sum(axis=1, keepdims=True)
        base_rates = (counts.sum(axis=0) + 0.5) / (totals.sum() + 1)
        item_rates = (counts + PRIOR_COUNT * base_rates) / (totals + PRIOR_COUNT)
        to_logits = np.log if self.predicts_ratings else logit
        initial_params = {
            "shared": to_logits(base_rates).astype(np.float32),
            "visible": (to_logits(item_rates) - to_logits(base_rates)).astype(np.float32),
        }

        def export_params(trained: Params) -> Params:
            return trained | {"levels": levels} | export_baseline(baseline)

        matrix = with_values(targets, 1 + _find_nearest_levels(levels, targets.data))
        return self.build_row_learner(matrix, counts.shape, devices, initial_params, export_params)

    def encode(self, params: Params, queries: Queries, devices: Devices) -> np.ndarray:
        """Returns the [Q, F] probabilities of the hidden units."""
        params = jax.device_get(params)
        targets = self.build_query_targets(params, queries, len(params["visible"]))
        weights = params["weights"].reshape(-1, self.dim)
        entries = np.ones(targets.nnz, np.float32), _find_visible_units(targets, params["levels"])
        visible = sparse.csr_array((*entries, targets.indptr), (len(queries), len(weights)))
        return sigmoid(visible @ weights + params["hidden"])

    def score(self, params: Params, encoded: Array) -> Array:
        with jax.default_matmul_precision("highest"):
            return self._convert_to_scores(params, self.compute_visible_logits(params, encoded))

    def score_pairs(self, params: Params, queries: Queries, items: Ragged, devices: Devices) -> np.ndarray:
        def score_chunk(hidden: np.ndarray, item_indices: np.ndarray) -> np.ndarray:
            products = np.vecdot(params["weights"][item_indices], hidden[:, None])
            logits = products + params["visible"][item_indices] + params["shared"]
            return self._convert_to_scores(params, logits)

        return score_pairs_in_chunks(score_chunk, self.encode(params, queries, devices), items)

    def build_similarity_stages(self, params: Params) -> list[Stage]:
        """Implements `ItemSimilarity` with the cosine of the items' weights, summed over levels by rating."""
        return CosineScorer.build_stages(jnp.einsum("ulf,l->uf", params["weights"], params["levels"]))

    def _convert_to_scores(self, params: Params, logits: Any) -> Any:
        """Returns the expected rating or, for implicit feedback, the logit."""
        if not self.predicts_ratings:
            return logits[..., 0]
        return self.to_rating_scale(params, self.compute_level_probabilities(logits) @ params["levels"])


def _compute_visible_biases(params: Params) -> Array:
    """Adds the fixed log base rates to the per-item biases, whose penalty thus shrinks rare items to the mean."""
    return params["visible"] + lax.stop_gradient(params["shared"])


def _find_nearest_levels(levels: np.ndarray, ratings: np.ndarray) -> np.ndarray:
    return np.searchsorted((levels[1:] + levels[:-1]) / 2, ratings)


def _find_visible_units(targets: sparse.csr_array, levels: np.ndarray) -> np.ndarray:
    """Returns the index of each entry of `targets` in the flattened [U, L] visible units."""
    return targets.indices * np.int64(len(levels)) + _find_nearest_levels(levels, targets.data)
