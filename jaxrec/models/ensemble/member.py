"""Adapts a member of an ensemble, which may know only some of its users and items, to the ensemble's indices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrec.data.queries import Queries
from jaxrec.data.vocabulary import Vocabulary
from jaxrec.distributed.devices import Devices
from jaxrec.models.protocols import CandidateGenerator, CandidateScorer, ItemScorer, Stage
from jaxrec.types import Params

MODEL_PARAMS = "own"
"""The key of the wrapped scorer's parameters in a member's parameters. It is part of the saved format."""


@dataclass(frozen=True)
class Member(ItemScorer):
    """Wraps `scorer`, which reads the inputs in `side_information`, so that it takes the ensemble's indices.

    The parameters are those of `scorer` under `MODEL_PARAMS` and, if the vocabularies differ, the index maps
    "users" and "items" from the ensemble's indices to the member's, with -1 for an unknown id.
    """

    name = "member"

    scorer: ItemScorer
    side_information: frozenset[str]

    @property
    def source(self) -> str:
        return self.scorer.source

    @property
    def scores_on_host(self) -> bool:
        return self.scorer.scores_on_host

    @property
    def encodes_prefixes_together(self) -> bool:
        return self.scorer.encodes_prefixes_together

    @property
    def window(self) -> int | None:
        return self.scorer.window

    def place_params(self, params: Params, devices: Devices) -> Params:
        """Places the tables unsharded, because scores are reordered and standardised over all items."""
        placed = self.scorer.place_params(params[MODEL_PARAMS], replace(devices, shard_tables=False))
        return params | {MODEL_PARAMS: placed}

    def convert_queries(self, params: Params, queries: Queries) -> Queries:
        """Returns `queries` in the member's indices, without the side information that it does not read."""
        if "context" not in self.side_information:
            queries = replace(queries, query_context=None).with_columns(context=None)
        if "user_features" not in self.side_information:
            queries = replace(queries, user_features=None)
        if "items" in params:
            queries = queries.remap_indices(params["items"], queries.context or queries.query_context)
        return replace(queries, users=to_member_indices(params, "users", queries.users))

    def wrap_stages(self, params: Params, stages: Sequence[Stage]) -> list[Stage]:
        """Returns stages of the member's model as stages of the ensemble."""

        def wrap_stage(stage: Stage) -> Stage:
            return Stage(
                replace(self, scorer=stage.scorer),
                params | {MODEL_PARAMS: stage.params},
                lambda queries: stage.can_score(self.convert_queries(params, queries)),
            )

        return [wrap_stage(stage) for stage in stages]

    def encode(self, params: Params, queries: Queries, devices: Devices) -> Any:
        return self.scorer.encode(params[MODEL_PARAMS], self.convert_queries(params, queries), devices)

    def score(self, params: Params, encoded: Any) -> Array:
        """Returns [B, I] scores in which the items that the member does not know rank last."""
        scores = self.scorer.score(params[MODEL_PARAMS], encoded)
        if "items" not in params:
            return scores
        minimum = scores.min(axis=1, keepdims=True)
        unknown_score = minimum - 1e-6 * (1 + jnp.abs(minimum))
        return jnp.where(params["items"] < 0, unknown_score, scores[:, params["items"]])

    def build_candidate_scorer(
        self, params: Params, denied: np.ndarray | None, devices: Devices
    ) -> CandidateScorer | None:
        if "items" in params or not isinstance(self.scorer, CandidateGenerator):
            return None
        score_candidates = self.scorer.build_candidate_scorer(params[MODEL_PARAMS], denied, devices)
        return score_candidates and (lambda queries: score_candidates(self.convert_queries(params, queries)))


@dataclass(frozen=True)
class StandardizedMember(Member):
    """A member whose scores are z-scores over the catalogue, so that different models' scores can be added."""

    def score(self, params: Params, encoded: Any) -> Array:
        scores = super().score(params, encoded)
        return (scores - scores.mean(axis=1, keepdims=True)) / (scores.std(axis=1, keepdims=True) + 1e-30)

    def build_candidate_scorer(self, params: Params, denied: np.ndarray | None, devices: Devices) -> None:
        return None


def join_member_params(member_params: Sequence[Params]) -> Params:
    """Returns an ensemble's parameters: those of each `Member`, keyed by its index."""
    return {str(index): params for index, params in enumerate(member_params)}


def to_member_indices(params: Params, entity: str, indices: np.ndarray) -> np.ndarray:
    """Maps the ensemble's `indices` of "users" or "items" to the member's. An unknown id is -1 in both."""
    return np.where(indices < 0, -1, params[entity][indices]) if entity in params else indices


def build_index_maps(member: Any, users: Vocabulary, items: Vocabulary) -> Params:
    """Returns the maps from the ensemble's `users` and `items` to those of `member`. An identity is omitted."""
    index_maps = {}
    for entity, member_ids, ensemble_ids in (("users", member.users, users), ("items", member.items, items)):
        indices = member_ids.find(ensemble_ids.ids)
        if not np.array_equal(indices, np.arange(len(member_ids))):
            index_maps[entity] = indices
    return index_maps
