"""The ensemble as a model. `jaxrec.engine.ensembling` builds one from fitted models and fits its weights."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import jax
import numpy as np
from jax import Array

from jaxrec.data.features import Features
from jaxrec.data.interactions import Interactions
from jaxrec.data.queries import Queries, Seen
from jaxrec.data.ragged import Ragged
from jaxrec.distributed.devices import Devices
from jaxrec.errors import InputError
from jaxrec.models.base import Model, require_rating_predictor
from jaxrec.models.ensemble.member import (
    MODEL_PARAMS,
    Member,
    StandardizedMember,
    build_index_maps,
    join_member_params,
    to_member_indices,
)
from jaxrec.models.options import AUTO, get_option_fields, merge_options, option, validate_option
from jaxrec.models.protocols import ColdStartItems, ItemSimilarity, Stage
from jaxrec.models.selection import get_default_model_name
from jaxrec.training.learner import EpochStats, Learner, ProgressCallback
from jaxrec.types import Params

MAX_MEMBERS = 16


@dataclass(frozen=True, kw_only=True)
class Ensemble(Model):
    """A weighted blend of other models, or a fallback chain in which the first that can score a query does.

    A blend scores the queries that all members with a non-zero weight can score, and acts as a chain for the rest.
    """

    name = "ensemble"

    members: tuple[Model, ...] = option(
        AUTO, "Names of the member models, as in mf/item-knn. Set a member's option as in mf.dim=16."
    )
    mode: Literal["blend", "chain"] = option(
        "blend", "Whether to add the members' scores, or to use the first member that can score a query."
    )
    weights: tuple[float, ...] = option(
        AUTO, "Weight of each member in a blend. Fitted on the validation set, or equal without one.", least=0
    )

    def __post_init__(self) -> None:
        for name, field in get_option_fields(type(self)).items():
            value = getattr(self, name)
            value = _parse_members(value) if name == "members" else validate_option(type(self), field, value)
            object.__setattr__(self, name, value)
        if self.weights is not AUTO and (
            self.mode == "chain" or len(self.weights) != len(self.submodels) or not any(self.weights)
        ):
            raise InputError(
                f"`weights` requires `mode='blend'` and `members`, with one for each member and not all 0; got "
                f"weights={self.weights}, mode={self.mode!r} and {len(self.submodels)} members."
            )

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Returns an ensemble. An option with a prefix, such as "mf.dim", is set on the members of that name."""
        model = cls(**{name: value for name, value in options.items() if "." not in name})
        overrides: dict[str, dict[str, Any]] = {member.name: {} for member in model.submodels}
        for name in (name for name in options if "." in name):
            prefix, _, option_name = name.partition(".")
            if (member_overrides := overrides.get(prefix.replace("_", "-").lower())) is None:
                raise InputError(
                    f"The prefix of the option {name!r} names no member. List it, as in `members='mf/item-knn'`."
                )
            member_overrides[option_name] = options[name]
        members = [
            x.from_options(merge_options(type(x), x.options, overrides[x.name])) for x in model.submodels
        ]
        return replace(model, members=tuple(members) or AUTO)

    @classmethod
    def from_stored_options(cls, options: Mapping[str, Any]) -> Self:
        from jaxrec.models import restore_model

        return cls(**{**options, "members": [_create_member(x, restore_model) for x in options["members"]]})

    @property
    def options(self) -> dict[str, Any]:
        members = self.members and [{"model": member.name, **member.options} for member in self.members]
        return {"members": members, "mode": self.mode, "weights": self.weights}

    def resolve(self, train: Interactions, seen: Seen | None = None) -> Self:
        """Returns the ensemble with resolved members. `weights` may stay `AUTO`, for `fit` to find."""
        members = self.members or _parse_members(_get_default_members(train))
        model = replace(self, members=tuple(member.resolve(train, seen) for member in members))
        model.check_members_compatible()
        return model

    def check_members_compatible(self) -> None:
        """Raises `InputError` if the resolved members cannot be combined."""
        if self.mode == "blend" and len({member.predicts_ratings for member in self.members}) > 1:
            details = (f"{x.name} {'does' if x.predicts_ratings else 'does not'}" for x in self.members)
            raise InputError(
                f"In a blend, either all or none of the members must predict ratings: {', '.join(details)}."
            )
        if len({member.uses_query_context for member in self._context_members}) > 1:
            raise InputError(
                "Some members read the context of each history event, and others the context of the query. "
                "Set use_context=False on the members of one kind."
            )

    @property
    def submodels(self) -> tuple[Model, ...]:
        return self.members or ()

    @property
    def submodel_weights(self) -> list[float]:
        if self.mode == "chain":
            return [1.0] + [0.0] * (len(self.members) - 1)
        weights = self.weights or [1.0] * len(self.members)
        return [weight / sum(weights) for weight in weights]

    @property
    def predicts_ratings(self) -> bool:
        return all(member.predicts_ratings for member in self.members)

    @property
    def uses_order(self) -> bool:
        return any(member.uses_order for member in self.members)

    @property
    def uses_event_times(self) -> bool:
        return any(member.uses_event_times for member in self.members)

    @property
    def uses_request_time(self) -> bool:
        return any(member.uses_request_time for member in self.members)

    @property
    def side_information(self) -> set[str]:
        return {name for member in self.members for name in member.side_information}

    @property
    def uses_query_context(self) -> bool:  # type: ignore[override]
        return all(member.uses_query_context for member in self._context_members)

    @property
    def scores_on_host(self) -> bool:
        return any(member.scores_on_host for member in self.members)

    @property
    def encodes_prefixes_together(self) -> bool:
        return not self.scores_on_host and any(member.encodes_prefixes_together for member in self.members)

    @property
    def window(self) -> int | None:
        windows = [member.window or 0 for member in self.members]
        return max(windows) if all(windows) else None

    @property
    def _context_members(self) -> list[Model]:
        return [member for member in self.members if "context" in member.side_information]

    @property
    def _fallback_order(self) -> list[int]:
        """The members' indices by descending weight."""
        return np.argsort(np.negative(self.submodel_weights), kind="stable").tolist()

    def can_use(self, kind: str, /) -> bool:
        return any(member.can_use(kind) for member in self.submodels)

    def build_learner(self, train: Interactions, devices: Devices) -> Learner:
        member_data = (member.select_training_data(train) for member in self.members)
        index_maps = [build_index_maps(data, train.users, train.items) for data in member_data]
        return _EnsembleLearner([member.learner(train, devices) for member in self.members], index_maps)

    def get_members(self, params: Params) -> list[tuple[Model, Member, Params]]:
        """Returns each member's model, its `Member` adapter and the adapter's parameters."""
        return [
            (model, Member(model, frozenset(model.side_information)), params[str(index)])
            for index, model in enumerate(self.members)
        ]

    def get_blend_terms(self, params: Params) -> list[tuple[float, Member, Params]]:
        """Returns the weight, scorer and parameters of each summand. Ratings share a scale, so they stay raw."""
        member_class = Member if self.predicts_ratings else StandardizedMember
        return [
            (weight, member_class(model, frozenset(model.side_information)), params[str(index)])
            for index, (model, weight) in enumerate(zip(self.members, self.submodel_weights, strict=True))
            if weight
        ]

    def place_params(self, params: Params, devices: Devices) -> Params:
        placed = [member.place_params(x, devices) for _, member, x in self.get_members(params)]
        return join_member_params(placed)

    def build_stages(self, params: Params) -> list[Stage]:
        member_stages = [
            member.wrap_stages(member_params, model.build_stages(member_params[MODEL_PARAMS]))
            for model, member, member_params in self.get_members(params)
        ]
        fallbacks = [stage for index in self._fallback_order for stage in member_stages[index]]
        blended = [member_stages[index][0] for index in np.flatnonzero(self.submodel_weights)]
        if len(blended) == 1:
            return fallbacks
        blend = Stage(self, params, lambda queries: np.all([x.can_score(queries) for x in blended], axis=0))
        return [blend, *fallbacks]

    def encode(self, params: Params, queries: Queries, devices: Devices) -> list[Any]:
        return [member.encode(x, queries, devices) for _, member, x in self.get_blend_terms(params)]

    def score(self, params: Params, encoded: list[Any]) -> Any:
        terms = zip(self.get_blend_terms(params), encoded, strict=True)
        return sum(weight * member.score(member_params, x) for (weight, member, member_params), x in terms)

    def predict_ratings(
        self, params: Params, queries: Queries, items: Ragged, devices: Devices
    ) -> np.ndarray:
        """Returns [P] blended ratings. If a weighted member does not know a pair, the first that does rates it."""
        items, ratings, is_known = Ragged.from_lengths(items.flatten(), items.lengths), [], []
        for model, member, member_params in self.get_members(params):
            model_params = member_params[MODEL_PARAMS]
            model_queries = member.convert_queries(member_params, queries)
            model_items = replace(items, values=to_member_indices(member_params, "items", items.values))
            predictor = require_rating_predictor(model)
            ratings.append(predictor.predict_ratings(model_params, model_queries, model_items, devices))
            can_score = np.any([x.can_score(model_queries) for x in model.build_stages(model_params)], axis=0)
            is_known.append((model_items.values >= 0) & can_score.repeat(items.lengths))
        weights, order = self.submodel_weights, self._fallback_order
        is_blended = np.all(np.array(is_known)[np.flatnonzero(weights)], axis=0)
        blend = np.clip(np.dot(weights, ratings), np.min(ratings, axis=0), np.max(ratings, axis=0))
        conditions = [is_blended, *(is_known[index] for index in order)]
        return np.select(conditions, [blend, *(ratings[index] for index in order)], blend)

    def build_similarity_stages(self, params: Params) -> list[Stage]:
        """Returns the similarity stages of the members that have any, by descending weight."""
        stages, members = [], self.get_members(params)
        for model, member, member_params in (members[index] for index in self._fallback_order):
            if isinstance(model, ItemSimilarity):
                model_stages = model.build_similarity_stages(member_params[MODEL_PARAMS])
                stages += member.wrap_stages(member_params, model_stages)
        return stages

    def with_new_items(self, params: Params, features: Features, item_count: int) -> Params:
        """Adds the items to the members that read item features. They are unknown to the other members."""
        updated = []
        for model, _, member_params in self.get_members(params):
            model_params = member_params[MODEL_PARAMS]
            index_map = member_params.get("items", np.arange(item_count))
            new_indices = np.full(len(features), -1)
            if isinstance(model, ColdStartItems) and "item_features" in model.side_information:
                member_item_count = int(index_map.max()) + 1
                model_params = model.with_new_items(model_params, features, member_item_count)
                new_indices = member_item_count + np.arange(len(features))
            index_map = np.append(index_map, new_indices).astype(np.int32)
            updated.append(member_params | {MODEL_PARAMS: model_params, "items": index_map})
        return join_member_params(updated)


@dataclass(frozen=True, eq=False)
class _EnsembleLearner(Learner[list]):
    """Runs one epoch of every member per epoch. `fit` does not use it, so that each member can stop early."""

    learners: Sequence[Learner]
    index_maps: Sequence[Params]

    def init(self, key: Array) -> list:
        return [learner.init(jax.random.fold_in(key, index)) for index, learner in enumerate(self.learners)]

    def epoch(
        self, state: list, key: Array, progress: ProgressCallback | None = None
    ) -> tuple[list, EpochStats]:
        results = [learner.epoch(x, key) for learner, x in zip(self.learners, state, strict=True)]
        target_count = sum(int(stats.targets) for _, stats in results)
        return [member_state for member_state, _ in results], EpochStats(None, target_count)

    def params(self, state: list) -> Params:
        members = zip(self.learners, state, self.index_maps, strict=True)
        return join_member_params([maps | {MODEL_PARAMS: learner.params(x)} for learner, x, maps in members])


def _parse_members(value: Any) -> tuple[Model, ...]:
    """Parses the option `members`: text such as "mf/item-knn", or a list of models, names or option mappings."""
    from jaxrec.models import create_model

    if value is AUTO or str(value) == "auto":
        return AUTO
    members = re.findall(r"[\w-]+", value) if isinstance(value, str) else value
    if not isinstance(members, Sequence) or not 2 <= len(members) <= MAX_MEMBERS:
        raise InputError(
            f"An ensemble needs from 2 to {MAX_MEMBERS} members, as in `members='mf/item-knn'`; got {value!r:.80}."
        )
    return tuple(_create_member(member, create_model) for member in members)


def _create_member(member: Any, create_model: Callable[[str, dict[str, Any]], Model]) -> Model:
    if isinstance(member, Model):
        return member
    options = dict(member) if isinstance(member, Mapping) else {"model": member}
    return create_model(str(options.pop("model", None)), options)


def _get_default_members(train: Interactions) -> list[str]:
    if train.task == "rating":
        return ["autorec", "mf", "item-knn"]
    if train.ordered:
        return ["nextitnet", "ials", "item-knn"]
    name = get_default_model_name(train)
    return ["ials", "item-knn"] if name == "fbgd" else [name, "lambdafm"]
