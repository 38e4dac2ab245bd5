"""Guo, Tang, Ye, Li and He, *DeepFM: A Factorization-Machine based Neural Network for CTR Prediction*, IJCAI 2017.

A field with several values, such as a film's genres, is the sum of their embeddings.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from jax import Array, lax
from scipy import sparse

from jaxrec.data.queries import Queries
from jaxrec.data.ragged import Ragged
from jaxrec.distributed.devices import Devices
from jaxrec.distributed.hardware import Hardware
from jaxrec.models import protocols
from jaxrec.models.factorization.options import dropout_option, penalty_option
from jaxrec.models.options import option, same_option
from jaxrec.models.ratings.base import score_pairs_in_chunks
from jaxrec.models.ratings.fm import FactorizationMachine
from jaxrec.ops.feature_pooling import SparseProduct
from jaxrec.ops.mlp import apply_mlp, get_layers, init_layers, relu
from jaxrec.training.hyperparameters import strip_hyperparameters
from jaxrec.types import Params

MAX_CANDIDATE_FRACTION = 1 / 8  # If at most this fraction of the items is allowed, only those are scored.


@dataclass(frozen=True, kw_only=True)
class DeepFM(FactorizationMachine):
    """A factorisation machine plus a multilayer perceptron (MLP) over the same embeddings.

    The first layer is linear, so each side's vector includes its term. Only the later layers run for every pair.
    """

    name = "deepfm"

    dim: int = same_option(FactorizationMachine, "dim", 16)
    hidden: tuple[int, ...] = option((64, 32), "Widths of the MLP's hidden layers.", least=1, most=2048)
    dropout: float = dropout_option(0.5, "Dropout rate after each hidden layer.")
    dense_rate: float = option(1e-3, "AdamW learning rate of the MLP.", above=0, traced=True)
    weight_decay: float = penalty_option(5.0, "AdamW weight decay of the MLP.")

    def build_dense_optimizer(self) -> optax.GradientTransformation:
        return optax.adamw(self.dense_rate, weight_decay=self.weight_decay)

    def init_dense_params(self, key: Array, field_counts: tuple[int, ...]) -> Params:
        """Returns the MLP, with its first kernel split by side into "entry_0" and "entry_1"."""
        layers = init_layers(key, (sum(field_counts) * self.dim, *self.hidden, 1))
        kernel = layers["layer_0"].pop("kernel").reshape(-1, self.dim, self.hidden[0])
        return layers | {"entry_0": kernel[: field_counts[0]], "entry_1": kernel[field_counts[0] :]}

    def compute_side_vectors(
        self, params: Params, side: int, table: Any, fields: Any, pool: SparseProduct
    ) -> Any:
        """Returns the machine's vectors, followed by this side's term of the first layer."""
        kernel, xp = params[f"entry_{side}"], table.__array_namespace__()
        field_sums = [pool(table[..., :-1] * (fields == field)[..., None], 1) for field in range(len(kernel))]
        preactivations = xp.concatenate(field_sums, axis=-1) @ kernel.reshape(-1, self.hidden[0])
        fm_vectors = super().compute_side_vectors(params, side, table, fields, pool)
        return xp.concatenate([fm_vectors, preactivations], axis=-1)

    def compute_pair_scores(
        self, params: Params, queries: Any, items: Any, seeds: Array | None = None
    ) -> Any:
        fm_width = self.dim + 2
        fm_scores = super().compute_pair_scores(params, queries[..., :fm_width], items[..., :fm_width])
        return fm_scores + self._apply_mlp(params, queries[..., fm_width:] + items[..., fm_width:], seeds)

    def score(self, params: Params, encoded: Array) -> Array:
        """Scores the catalogue in chunks of items, so that the hidden units of all pairs are never stored."""
        items, fm_width = params["items"], self.dim + 2
        tile_size = Hardware(jax.default_backend()).tile_size
        chunk_size = max(1, tile_size // (8 * len(encoded) * max(self.hidden)))
        with jax.default_matmul_precision("highest"):
            mlp_scores = lax.map(
                lambda item: self._apply_mlp(params, encoded[:, fm_width:] + item),
                items[:, fm_width:],
                batch_size=chunk_size,
            )
            return self.to_rating_scale(params, encoded[:, :fm_width] @ items[:, :fm_width].T + mlp_scores.T)

    def score_pairs(self, params: Params, queries: Queries, items: Ragged, devices: Devices) -> np.ndarray:
        encoded = self.encode(params, queries, devices)
        return score_pairs_in_chunks(partial(self._score_encoded_pairs, params), encoded, items)

    def build_similarity_stages(self, params: Params) -> list[protocols.Stage]:
        """Implements `ItemSimilarity` with the cosine of the item factors."""
        return protocols.CosineScorer.build_stages(self.get_similarity_vectors(params))

    def build_reference_scorer(
        self, params: Params, reference_items: np.ndarray
    ) -> protocols.ReferenceScorer:
        """Implements `RankPruner`."""
        params, score = jax.device_get(params), protocols.compile_score(strip_hyperparameters(self))
        reference_params = params | {"items": params["items"][reference_items]}
        max_magnitude = np.abs(params["items"]).max()

        def compare_targets(encoded: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            scores = np.array(score(reference_params, encoded))
            target_scores = self._score_encoded_pairs(params, encoded, targets)
            margins = protocols.ROUNDING_MARGIN * (np.abs(scores).max(axis=1) + max_magnitude)
            return scores, target_scores + margins

        return compare_targets

    def build_candidate_scorer(
        self, params: Params, denied: np.ndarray | None, devices: Devices
    ) -> protocols.CandidateScorer | None:
        """Implements `CandidateGenerator`: scores only the allowed items, if there are few."""
        if denied is None or len(allowed := np.flatnonzero(~denied)) > MAX_CANDIDATE_FRACTION * len(denied):
            return None

        def score_allowed_items(queries: Queries) -> sparse.csr_array:
            items = Ragged.from_lengths(np.tile(allowed, len(queries)), np.full(len(queries), len(allowed)))
            scores = self.score_pairs(jax.device_get(params), queries, items, devices)
            shape = len(queries), len(denied)
            return sparse.csr_array((scores, items.values, np.append(0, items.stops)), shape)

        return score_allowed_items

    def _apply_mlp(self, params: Params, preactivations: Any, seeds: Array | None = None) -> Any:
        first_layer, *later_layers = get_layers(params)
        outputs = apply_mlp(later_layers, preactivations + first_layer["bias"], relu, self.dropout, seeds)
        return outputs[..., 0]

    def _score_encoded_pairs(self, params: Params, encoded: np.ndarray, items: np.ndarray) -> np.ndarray:
        scores = self.compute_pair_scores(params, encoded[:, None], params["items"][items, None])
        return self.to_rating_scale(params, scores[:, 0])
