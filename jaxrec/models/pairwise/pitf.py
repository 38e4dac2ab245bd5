"""Rendle and Schmidt-Thieme, *Pairwise Interaction Tensor Factorization for Personalized Tag Recommendation*,
WSDM 2010. The items are the tags, and the tagged resource is the context.
"""

from dataclasses import dataclass
from typing import Any

from jaxrec.data.interactions import Interactions
from jaxrec.models.factorization.base import FeatureOptions
from jaxrec.models.options import same_option
from jaxrec.models.pairwise.base import Pairwise


@dataclass(frozen=True, kw_only=True)
class PITF(Pairwise):
    """Tag recommendation: each tag has one vector for users and another for the tagged resources."""

    name = "pitf"
    item_dim_multiplier = 2
    always_observes_per_row = True

    item_bias: bool = same_option(Pairwise, "item_bias", False)
    use_context: bool = same_option(
        FeatureOptions, "use_context", description="Use the event's context as the tagged resource."
    )

    def is_applicable(self, train: Interactions) -> bool:
        """Returns whether there is context, without which PITF equals BPR."""
        return train.has_features("context")

    def query(self, user_vectors: Any, feature_sums: Any) -> Any:
        return user_vectors.__array_namespace__().concatenate([user_vectors, feature_sums], axis=-1)
