"""Base class and feature options of the factorisation models."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from jaxrec.data.features import Features
from jaxrec.data.interactions import Interactions
from jaxrec.data.queries import Queries, Seen
from jaxrec.models.base import DotProductModel, Model
from jaxrec.models.factorization import design_matrix
from jaxrec.models.factorization.cold_start import predict_item_vectors
from jaxrec.models.factorization.content_prior import predict_from_content
from jaxrec.models.options import AUTO, Multiples, option
from jaxrec.models.protocols import has_history
from jaxrec.types import Params


@dataclass(frozen=True, kw_only=True)
class FactorModel(DotProductModel):
    """A model with the tables "users", with a vector per row feature, and "items", with a vector per item."""

    uses_query_context = True
    shardable = ("items", "users")
    supports_numpy = True

    dim: int = option(
        64,
        "Number of latent factors.",
        least=1,
        most=1024,
        search=Multiples((0.5, 1, 2)),
        affects_memory=True,
    )

    @property
    def parameter_tables(self) -> dict[str, tuple[str, ...]]:
        return {"users": design_matrix.get_row_blocks(self), "items": ("items",)}

    def defaults(self, train: Interactions, seen: Seen) -> dict[str, Any]:
        return resolve_input_options(self, train)

    def can_score(self, queries: Queries) -> np.ndarray:
        return has_known_inputs(queries)

    def item_table(self, params: Params) -> tuple[Array, None]:
        return params["items"], None


@dataclass(frozen=True, kw_only=True)
class FeatureOptions(Model):
    """Options of a model that reads features and context. List it before the model's base class."""

    use_user_features: bool = option(
        AUTO, "Add the embeddings of the user's features to the user's vector.", enables_input="user_features"
    )
    use_item_features: bool = option(
        AUTO, "Add the embeddings of the item's features to the item's vector.", enables_input="item_features"
    )
    use_context: bool = option(
        AUTO, "Add the embeddings of the event's context to the user's vector.", enables_input="context"
    )
    use_previous: bool = option(False, "Use the user's previous item as a context feature.")

    @property
    def uses_order(self) -> bool:
        return self.use_previous

    def with_new_items(self, params: Params, features: Features, item_count: int) -> Params:
        """Returns `params` with a predicted vector appended to "items" for each row of `features`."""
        scaled = design_matrix.scale_features(features, params["facts"].get("item_scales", ()), len(features))
        new_vectors = predict_item_vectors(scaled, np.asarray(params["item_map"]))
        if "content_map" in params:
            new_vectors += predict_from_content(features, params["content_map"])
        return params | {"items": np.vstack([params["items"], new_vectors])}


def resolve_input_options(model: Model, train: Interactions) -> dict[str, Any]:
    """Returns the model's side-information options. An `AUTO` option is True if `train` has that input."""
    return {
        name: train.has_features(kind) if getattr(model, name) is AUTO else getattr(model, name)
        for kind, name in model.get_input_options().items()
    }


def has_known_inputs(queries: Queries) -> np.ndarray:
    """Returns a [Q] mask of the queries that have a history, a training user, user features or context."""
    masks: list[Any] = [has_history(queries), queries.users >= 0]
    if queries.user_features is not None:
        masks.append(queries.user_features.rows.lengths > 0)
    if queries.query_context is not None:
        masks.append(queries.get_known_field_mask().any(axis=1))
    return np.any(masks, axis=0)


def pad_item_table(item_vectors: np.ndarray, feature_count: int) -> np.ndarray:
    """Returns a table of `feature_count` rows that reproduces `item_vectors`: the ids' rows, then zeros."""
    return np.pad(item_vectors, ((0, feature_count - len(item_vectors)), (0, 0)))
