"""A prior for the items' factors: their regression on dense vectors, such as text embeddings.

It is fitted after training, so it costs a training step nothing. The prediction stands in for the factors of an
item without events, and rotates those of any other item towards it, by less the more events the item has.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from jaxrec.data.array_utils import iter_slices
from jaxrec.data.embeddings.whitening import apply_maps, fit_whitening
from jaxrec.data.features import Features
from jaxrec.data.interactions import Interactions
from jaxrec.models.base import Model
from jaxrec.types import Params

ANCHOR_COUNT = 1024
KERNEL_CONCENTRATION = 10
PRIOR_EVENT_COUNT = 20
MAX_EXAMPLES = 50_000
CHUNK_ROWS = 8192


@dataclass(frozen=True, eq=False)
class ContentPrior:
    """A ridge regression on the whitened vectors and on their similarity to some of the items, the anchors.

    Attributes:
        whitening: The affine map that whitens each kind of vector.
        anchors: [A, K] unit vectors.
        components: [I, K] whitened vectors.
        examples: [N] indices of the items that the regression is fitted to.
        solver: [K + A, N], which maps the examples' factors to the coefficients.
        weights: [I, 1] weight of each item's prediction: 1 without events.
        model: The model. Its similarity vectors are the items' factors without the biases that follow them.
    """

    whitening: dict[str, np.ndarray]
    anchors: np.ndarray
    components: np.ndarray
    examples: np.ndarray
    solver: np.ndarray
    weights: np.ndarray
    model: Any

    @classmethod
    def from_interactions(cls, model: Model, train: Interactions) -> Self | None:
        """Returns the prior of the items of `train`, or None unless `model` reads vectors of theirs."""
        table = train.item_features if "item_features" in model.side_information else None
        if table is None or not table.features.vectors:
            return None
        features, has_events = table.lookup_features(train.items), train.item_counts > 0
        whitening = fit_whitening(features, has_events)
        components = np.hstack(apply_maps(features, whitening))
        shuffled = np.random.default_rng(0).permutation(np.flatnonzero(has_events))
        examples = shuffled[np.argsort(~components[shuffled].any(axis=1), stable=True)][:MAX_EXAMPLES]
        anchors = _normalize_rows(components[examples[:ANCHOR_COUNT]])
        inputs = _compute_inputs(components[examples], anchors)
        solver = np.linalg.inv(inputs.T @ inputs + np.eye(inputs.shape[1])).astype(np.float32) @ inputs.T
        weights = PRIOR_EVENT_COUNT / (PRIOR_EVENT_COUNT + train.item_counts[:, None].astype(np.float32))
        return cls(whitening, anchors, components, examples, solver, weights, model)

    def fit_regression(self, factors: np.ndarray) -> tuple[Params, np.ndarray]:
        """Returns the parameter "content_map", and its prediction of the [I, D] `factors` minus their mean."""
        targets = factors[self.examples]
        coefficients = self.solver @ (targets - targets.mean(axis=0))
        content_map = {"whitening": self.whitening, "anchors": self.anchors, "coefficients": coefficients}
        return content_map, _predict_from_components(self.components, content_map)

    def add_predictions(self, factors: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        """Returns `factors` plus the weighted `predictions`. An item with events keeps its norm and biases."""
        trained = self.model.get_similarity_vectors({"items": factors})
        sums, width = factors + self.weights * predictions, trained.shape[1]
        # The norm encodes popularity, which the prediction of a rare item would overstate.
        rotated = _normalize_rows(sums[:, :width]) * np.linalg.norm(trained, axis=1, keepdims=True)
        return np.where(self.weights < 1, np.hstack([rotated, factors[:, width:]]), sums)


def predict_from_content(features: Features, content_map: Params) -> np.ndarray:
    """Returns the [N, D] deviations from the mean factors that the vectors of `features` predict."""
    return _predict_from_components(np.hstack(apply_maps(features, content_map["whitening"])), content_map)


def _predict_from_components(components: np.ndarray, content_map: Params) -> np.ndarray:
    anchors, coefficients = np.asarray(content_map["anchors"]), np.asarray(content_map["coefficients"])
    predictions = np.empty((len(components), coefficients.shape[1]), np.float32)
    for rows in iter_slices(len(components), CHUNK_ROWS):
        predictions[rows] = _compute_inputs(components[rows], anchors) @ coefficients
    return predictions


def _compute_inputs(components: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Appends normalised von Mises-Fisher kernels: [N, K] -> [N, K + A]. A missing vector stays 0."""
    kernels = np.exp(KERNEL_CONCENTRATION * (_normalize_rows(components) @ anchors.T))
    return np.hstack([components, _normalize_rows(kernels) * components.any(axis=1, keepdims=True)])


def _normalize_rows(vectors: Any) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
