"""Converts a sequence model's item and context tables between their training and inference forms.

In training, item tables cover only the items that have events, item features are added in each step, and feature
values are standardised. Dense item vectors are whitened, and their components are the last features. For inference
all of that is folded into the tables.
"""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from jaxrec.data.embeddings.whitening import apply_maps, fit_whitening
from jaxrec.data.features import Features
from jaxrec.data.interactions import Interactions
from jaxrec.models.sequential.inference import ITEM_TABLES
from jaxrec.ops.embedding import lookup
from jaxrec.ops.feature_pooling import FeaturePooling
from jaxrec.types import Params

FEATURE_TABLES = {"embedding": "embedding_features", "table": "table_features"}
"""The name of the feature table that adds to each item table."""
VECTOR_MAPS = {"embedding": "embedding_vector_maps", "table": "table_vector_maps"}
"""The name of the inference parameter with the affine maps from raw vectors to each item table, by kind."""


class TableConverter(NamedTuple):
    """The arrays that relate the two forms of the tables. A field that does not apply is None.

    Attributes:
        training_indices: int32 [I] index of each item in training, or -1 if it has no events.
        training_features: The features of the items that training covers.
        all_features: The features of all items.
        feature_scales: [F] divisors that standardise the values of item features.
        context_scales: [C] divisors that standardise the values of context features.
        whitening: The affine map that whitens each kind of item vector.
    """

    training_indices: Any = None
    training_features: FeaturePooling | None = None
    all_features: FeaturePooling | None = None
    feature_scales: Any = None
    context_scales: Any = None
    whitening: Any = None

    @classmethod
    def from_interactions(cls, train: Interactions, use_item_features: bool, use_context: bool) -> Self:
        """Builds the converter for the training set `train`."""
        context_scales = train.context.scales if use_context and train.context is not None else None
        if not use_item_features or train.item_features is None:
            return cls(context_scales=context_scales)
        features, has_events = train.item_features.lookup_features(train.items), train.item_counts > 0
        # As negatives in every step, items without events would teach the model to avoid their features.
        indices = np.where(has_events, np.cumsum(has_events) - 1, -1).astype(np.int32)
        whitening, start = fit_whitening(features, has_events), len(features.names)
        components = np.hstack([np.empty((len(features), 0), np.float32), *apply_maps(features, whitening)])
        features = replace(features, vectors={})
        return cls(
            None if has_events.all() else indices,
            FeaturePooling.from_features(features, has_events).append_columns(components[has_events], start),
            FeaturePooling.from_features(features).append_columns(components, start),
            np.pad(features.scales, (0, components.shape[1]), constant_values=1),
            context_scales,
            whitening or None,
        )

    def export(self, trained_params: Params) -> Params:
        """Returns inference parameters: features folded into item tables, and scales into feature tables."""
        params = dict(trained_params)
        if (indices := self.training_indices) is not None:
            params |= {name: lookup(params[name], indices) for name in ITEM_TABLES if name in params}
        for name, pooled in pool_item_features(trained_params, self.all_features).items():
            params[name] += pooled
            params |= self._export_feature_table(name, params.pop(FEATURE_TABLES[name]))
        if self.context_scales is not None:
            params["context"] /= self.context_scales[:, None]
        return params

    def restore(self, inference_params: Params) -> Params:
        """Inverts `export`, on the host."""
        params = dict(inference_params)
        if self.training_indices is not None:
            has_events = np.asarray(self.training_indices) >= 0
            params |= {name: params[name][has_events] for name in ITEM_TABLES if name in params}
        for name, source in FEATURE_TABLES.items():
            parts = [params[source]] if source in params else []
            for kind, vector_map in sorted(params.pop(VECTOR_MAPS[name], {}).items()):
                parts.append(np.linalg.lstsq(np.asarray(self.whitening[kind])[:-1], vector_map[:-1])[0])
            if parts:
                params[source] = np.vstack(parts) * np.asarray(self.feature_scales)[:, None]
        for name, pooled in pool_item_features(params, self.training_features).items():
            params[name] = params[name] - np.asarray(pooled)
        if self.context_scales is not None:
            params["context"] = params["context"] * np.asarray(self.context_scales)[:, None]
        return params

    def _export_feature_table(self, name: str, table: Any) -> Params:
        """Splits the features' `table` for the item table `name` into rows for raw values, and vector maps."""
        table, vector_maps = table / self.feature_scales[:, None], {}
        for kind, whitening in sorted((self.whitening or {}).items(), reverse=True):
            table, projection = table[: -whitening.shape[1]], table[-whitening.shape[1] :]
            vector_maps[kind] = jnp.matmul(whitening, projection, precision="highest")
        params = {FEATURE_TABLES[name]: table, VECTOR_MAPS[name]: vector_maps}
        return {key: value for key, value in params.items() if len(value)}


def pool_item_features(params: Params, features: FeaturePooling | None) -> Params:
    """Returns the [I, D] term that the items' `features` add to each item table, by its name."""
    if features is None:
        return {}
    return {name: features(params[source]) for name, source in FEATURE_TABLES.items() if source in params}


def append_new_items(params: Params, features: Features) -> Params:
    """Returns the inference `params` with one item for each row of `features`, represented by those alone."""
    norms = np.maximum(features.rows.lengths, 1, dtype=np.float32)[:, None] ** 0.5
    new_rows = {}
    for name in params.keys() & FEATURE_TABLES.keys():
        terms = apply_maps(features, params.get(VECTOR_MAPS[name], {}))
        if FEATURE_TABLES[name] in params:
            terms.append(features.matrix @ np.asarray(params[FEATURE_TABLES[name]]) / norms)
        new_rows[name] = np.sum(terms, axis=0)
    if "item_bias" in params:
        new_rows["item_bias"] = np.zeros(len(features), np.float32)
    return params | {name: np.concatenate([params[name], rows]) for name, rows in new_rows.items()}
