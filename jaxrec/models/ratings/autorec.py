"""Sedhain, Menon, Sanner and Xie, *AutoRec: Autoencoders Meet Collaborative Filtering*, WWW 2015.

Differences from the paper: mini-batch Adam instead of RProp, input dropout, and no layer-wise pretraining.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse
from scipy.special import logit

from jaxrec.data.interactions import Interactions
from jaxrec.data.pairs import WeightedPairs, compute_density, with_values
from jaxrec.data.queries import Queries
from jaxrec.data.ratings import build_feedback_matrix
from jaxrec.distributed.devices import Devices
from jaxrec.errors import InputError
from jaxrec.models.base import Schedule
from jaxrec.models.factorization.cold_start import get_user_vectors
from jaxrec.models.factorization.options import dropout_option, training_size_option, weight_option
from jaxrec.models.options import AUTO, option, round_to_two_digits
from jaxrec.models.ratings.base import (
    DotProductRatingModel,
    build_training_targets,
    export_baseline,
    get_baseline,
)
from jaxrec.models.ratings.baseline import Baseline
from jaxrec.models.ratings.reconstruction_objective import ReconstructionModel
from jaxrec.ops.dense_batch import DenseBatch
from jaxrec.ops.dropout import dropout, is_zero
from jaxrec.ops.mlp import apply_mlp, get_layers, init_layers, sigmoid
from jaxrec.ops.whole_data.solvers import fold_in
from jaxrec.training.learner import Learner
from jaxrec.types import Params

INIT_STDDEV = 0.01
MAX_INPUT_RATING = 5  # Ratings are rescaled to [1, MAX_INPUT_RATING]; a missing rating is 0.


@dataclass(frozen=True, kw_only=True)
class AutoRec(ReconstructionModel, DotProductRatingModel):
    """An autoencoder of each item's ratings, or of each user's.

    A score is the dot product of a row's code and a column's decoder weights, for either value of `rows`.
    """

    name = "autorec"
    schedule = Schedule(epochs=30, max_epochs=300, validate_every=5, patience=3)
    column_tables = ("encoder", "decoder")
    derived_params = ReconstructionModel.derived_params | {"gram"}

    rows: Literal["item", "user"] = option(AUTO, "Whether to reconstruct each item's or each user's ratings.")
    blocks: int = training_size_option(
        1,
        "Depth of the encoder. Each level halves the width: 2 gives hidden layers of dim, dim/2 and dim.",
        most=4,
    )
    activation: Literal["linear", "sigmoid"] = option(
        "linear", "Activation of the output layer. Hidden layers always use a sigmoid."
    )
    zero_weight: float = weight_option(
        AUTO,
        "Weight of a missing entry, whose target is 0. 0 masks missing entries; 1 treats them as observed.",
        least=0,
    )
    dropout: float = dropout_option(AUTO, "Dropout rate of the input.")

    @property
    def parameter_tables(self) -> dict[str, tuple[str, ...]]:
        columns = "items" if self.rows == "user" else "users"
        return {"users": ("users",), "items": ("items",), "encoder": (columns,)}

    @property
    def masks_missing_entries(self) -> bool:
        return is_zero(self.zero_weight)

    def compute_feedback_defaults(self, train: Interactions) -> dict[str, Any]:
        if self.predicts_ratings:
            return {"rows": "item", "zero_weight": 0.0, "dropout": 0.5, "l2": 50.0, "learning_rate": 0.003}
        zero_weight = round_to_two_digits(compute_density(build_feedback_matrix(train))[0] ** 0.5)
        return {"rows": "user", "zero_weight": zero_weight, "dropout": 0.5, "l2": 3.0, "learning_rate": 0.003}

    def init_params(self, key: Array, visible_shape: tuple[int, ...]) -> Params:
        encoder_key, decoder_key, layers_key = jax.random.split(key, 3)
        encoder_widths = [max(1, self.dim >> depth) for depth in range(self.blocks)]
        shape = (*visible_shape, self.dim)
        return {
            "encoder": INIT_STDDEV * jax.random.normal(encoder_key, shape),
            "decoder": jnp.pad(INIT_STDDEV * jax.random.normal(decoder_key, shape), ((0, 0), (0, 1))),
            "hidden": jnp.zeros(self.dim),
            "offset": jnp.zeros(()),
        } | init_layers(layers_key, encoder_widths + encoder_widths[-2::-1])

    def compute_row_losses(self, params: Params, batch: DenseBatch, seeds: Array) -> Array:
        inputs = dropout(batch.values, self.dropout, seeds, 0, batch.columns)
        codes = self._compute_codes(params, inputs)
        errors = self._apply_output_layer(params, codes @ params["decoder"].T) - batch.values
        return (jnp.maximum(batch.mask, self.zero_weight) * jnp.square(errors)).sum(axis=1)

    def compute_squared_norms(self, params: Params) -> tuple[Any, Any]:
        column_norms = sum(jnp.square(params[name][:, : self.dim]).sum(axis=1) for name in self.column_tables)
        return column_norms, sum(jnp.square(layer["kernel"]).sum() for layer in get_layers(params))

    def build_learner(self, train: Interactions, devices: Devices) -> Learner:
        if self.masks_missing_entries and not self.predicts_ratings:
            raise InputError(
                "`feedback='implicit'` requires `zero_weight` above 0; got zero_weight=0, "
                "for which a constant output minimises the loss."
            )
        baseline = self.fit_baseline(train)
        matrix = _rescale_inputs(build_training_targets(train, baseline), baseline)
        matrix = matrix.T.tocsr() if self.rows == "item" else matrix
        missing_count = math.prod(matrix.shape) - matrix.nnz
        mean = matrix.data.sum(dtype=float) / (matrix.nnz + self.zero_weight * missing_count)
        offset = mean if self.activation == "linear" else logit(np.clip(mean / self._max_input, 0.01, 0.99))

        def export_params(trained: Params) -> Params:
            params = jax.device_get(trained) | export_baseline(baseline)
            decoder = params.pop("decoder")
            if self.rows == "user":
                return params | {"items": decoder}
            codes = self._compute_codes(params, matrix)
            return params | {"users": decoder, "items": codes, "gram": self.zero_weight * codes.T @ codes}

        initial_params = {"offset": np.float32(offset)}
        return self.build_row_learner(matrix, matrix.shape[1:], devices, initial_params, export_params)

    def restore_trained_params(self, params: Params) -> Params:
        params = super().restore_trained_params(params)
        vectors = {name: params.pop(name) for name in ("users", "items") if name in params}
        decoder = vectors.get("items" if self.rows == "user" else "users")
        return params if decoder is None else params | {"decoder": decoder}

    def can_score(self, queries: Queries) -> np.ndarray:
        has_history = super().can_score(queries)
        return has_history | (queries.users >= 0) if self.rows == "item" else has_history

    def encode(self, params: Params, queries: Queries, devices: Devices) -> np.ndarray:
        params = jax.device_get(params)
        if self.rows == "user":
            return self._compute_codes(params, self._build_inputs(params, queries))
        return get_user_vectors(params, queries, partial(self._fold_in_decoders, params))

    def to_rating_scale(self, params: Params, scores: Any) -> Any:
        """Applies the output layer to the dot products `scores`, and inverts `_rescale_inputs`."""
        if not self.predicts_ratings:  # A sigmoid would saturate, and tie the top scores.
            return scores + params["offset"]
        baseline, outputs = get_baseline(params), self._apply_output_layer(params, scores)
        return baseline.low + (outputs - 1) * (baseline.high - baseline.low) / (MAX_INPUT_RATING - 1)

    def get_similarity_vectors(self, params: Params) -> Array:
        vectors = params["items"][:, :-1]
        return vectors - vectors.mean(axis=0)

    @property
    def _max_input(self) -> int:
        return MAX_INPUT_RATING if self.predicts_ratings else 1

    def _build_inputs(self, params: Params, queries: Queries) -> sparse.csr_array:
        targets = self.build_query_targets(params, queries, len(params["items"]))
        return _rescale_inputs(targets, get_baseline(params) if self.predicts_ratings else None)

    def _compute_codes(self, params: Params, inputs: Any) -> Any:
        """Maps dense or sparse [B, U] `inputs` to [B, dim + 1] codes, ending with a 1 for the decoder bias."""
        preactivations = inputs @ params["encoder"] + params["hidden"]
        hidden = sigmoid(apply_mlp(get_layers(params), preactivations, sigmoid))
        xp = hidden.__array_namespace__()
        return xp.concatenate([hidden, xp.ones_like(hidden[:, :1])], axis=1)

    def _apply_output_layer(self, params: Params, products: Any) -> Any:
        preactivations = products + params["offset"]
        return preactivations if self.activation == "linear" else self._max_input * sigmoid(preactivations)

    def _fold_in_decoders(self, params: Params, queries: Queries) -> np.ndarray:
        """Returns the decoder weights that minimise the loss for new users. A sigmoid is linearised at 0."""
        inputs, codes = self._build_inputs(params, queries), params["items"]
        max_input = self._max_input
        slope, intercept = (1, 0) if self.activation == "linear" else (max_input / 4, max_input / 2)
        zero_target = -intercept / slope - params["offset"]
        targets = with_values(inputs, zero_target + inputs.data / slope)
        pairs = WeightedPairs.from_uniform_weights(targets, self.zero_weight, zero_target)
        negative_target_term = zero_target * self.zero_weight * codes.sum(axis=0) if self.zero_weight else 0
        penalties = np.full(len(queries), self.l2 / 2 / slope**2, np.float32)
        return fold_in(pairs, codes, params["gram"], negative_target_term, penalties)


def _rescale_inputs(targets: sparse.csr_array, baseline: Baseline | None) -> sparse.csr_array:
    """Maps standardised ratings to [1, MAX_INPUT_RATING]. Without a `baseline`, returns `targets` unchanged."""
    if baseline is None:
        return targets
    offsets = baseline.unstandardize(targets.data) - baseline.low
    return with_values(targets, 1 + (MAX_INPUT_RATING - 1) * offsets / (baseline.high - baseline.low or 1))
