"""The base classes of all models: options, a learner, and a scoring function."""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrec.data.interactions import Interactions
from jaxrec.data.queries import Queries, Seen, get_default_seen
from jaxrec.distributed.devices import Devices
from jaxrec.distributed.sharded_table import get_local_shard
from jaxrec.errors import InputError, suggest_choice
from jaxrec.models.options import (
    AUTO,
    complete_stored_options,
    find_inapplicable_options,
    get_option_fields,
    validate_option,
)
from jaxrec.models.protocols import (
    ROUNDING_MARGIN,
    CosineScorer,
    ItemScorer,
    RatingPredictor,
    ReferenceScorer,
    Stage,
    has_history,
)
from jaxrec.training.learner import Learner
from jaxrec.types import Params


@dataclass(frozen=True)
class Schedule:
    """A model's defaults for the length of training in `fit`.

    Attributes:
        epochs: The number of epochs without a validation set.
        max_epochs: The maximum number of epochs with a validation set.
        validate_every: The number of epochs between validations.
        patience: The number of validations without improvement after which training stops.
    """

    epochs: int = 1
    max_epochs: int = 1
    validate_every: int = 1
    patience: int = 1


@dataclass(frozen=True, kw_only=True)
class Model(ItemScorer):
    """A recommendation model: a frozen dataclass whose fields are its options. It holds no parameters or data.

    A subclass sets `name`, declares its fields with `option`, and implements `build_learner`, `encode` and
    `score`. It gains a capability by implementing one of the protocols in `jaxrec.models.protocols`.

    Attributes:
        schedule: The default length of training.
        needs_order: Whether it requires ordered events, whatever its options.
        required_relation: The relation that the training set must have, "friends" or "coordinates", if any.
        needs_seen_items: Whether it is useful only if seen items may be recommended.
        has_feedback_option: Whether it has the option `feedback`, which selects ratings or implicit feedback.
        uses_query_context: Whether it reads the context of the query, instead of that of each history event.
        derived_params: The parameters that are computed from the training set. A warm start does not copy them.
        training_cost: Its relative share of the time limit of a comparison.
        divergence_hint: The advice in the error that is raised if training diverges.
        training_hooks: The attributes that scoring never reads. A subclass that overrides only these can be
            saved under the name of its parent.
    """

    schedule: ClassVar[Schedule] = Schedule()
    needs_order: ClassVar[bool] = False
    required_relation: ClassVar[str | None] = None
    needs_seen_items: ClassVar[bool] = False
    has_feedback_option: ClassVar[bool] = False
    uses_query_context: ClassVar[bool] = False
    derived_params: ClassVar[frozenset[str]] = frozenset()
    training_cost: ClassVar[int] = 1
    divergence_hint: ClassVar[str] = "Lower `learning_rate`."
    training_hooks: ClassVar[frozenset[str]] = frozenset(
        {"build_learner", "learner", "defaults", "schedule", "divergence_hint", "is_applicable"}
        | {"deepen_params", "training_cost", "parameter_tables"}
    )

    def __new__(cls, **options: Any) -> Self:
        fields = get_option_fields(cls)
        for name in options:
            if name not in fields:
                raise InputError(f"{cls.__name__} has no option {name!r}. {suggest_choice(name, fields)}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        fields = get_option_fields(self.__class__)
        for name, field in fields.items():
            object.__setattr__(self, name, validate_option(type(self), field, getattr(self, name)))
        self._check_inapplicable({name: x.default for name, x in fields.items() if x.default is not AUTO})

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Returns the model with `options`, as a config file or the command line gives them."""
        return cls(**options)

    @classmethod
    def from_stored_options(cls, options: Mapping[str, Any]) -> Self:
        """Returns the model with the `options` of a saved model, resetting those that have no effect."""
        return cls.from_options(complete_stored_options(cls, options))

    @classmethod
    @functools.cache
    def get_input_options(cls) -> dict[str, str]:
        """Returns the name of the option that enables each supported kind of side information."""
        kinds = {name: field.metadata["enables_input"] for name, field in get_option_fields(cls).items()}
        return {kind: name for name, kind in kinds.items() if kind}

    @property
    def options(self) -> dict[str, Any]:
        """The value of every option, by name."""
        return dataclasses.asdict(self)

    @property
    def submodels(self) -> tuple["Model", ...]:
        """The models that are trained separately: an ensemble's members, or else this model."""
        return (self,)

    @property
    def submodel_weights(self) -> list[float]:
        """The weight of each of the `submodels` in its scores. The weights sum to 1."""
        return [1.0]

    @property
    def uses_order(self) -> bool:
        """Whether it learns from the order of events, with its options."""
        return self.needs_order

    @property
    def uses_event_times(self) -> bool:
        """Whether it reads the times of a history's events, with its resolved options."""
        return False

    @property
    def uses_request_time(self) -> bool:
        """Whether it reads the time of the request, with its resolved options."""
        return False

    @property
    def predicts_ratings(self) -> bool:
        """Whether it predicts ratings, with its resolved options."""
        return False

    @property
    def side_information(self) -> set[str]:
        """The keys of `Interactions.side_information` that it reads, with its resolved options."""
        return {kind for kind, name in self.get_input_options().items() if getattr(self, name)}

    @property
    def parameter_tables(self) -> dict[str, tuple[str, ...]]:
        """What indexes the rows of each table among the parameters, so that a warm start can realign them.

        Each value lists the table's consecutive runs of rows: "users", "items" or a kind of side information.
        An empty value marks a parameter that no ids index. The default lists the conventional names.
        """
        item_tables = dict.fromkeys(("items", "embedding", "table", "item_bias"), ("items",))
        return item_tables | {"users": ("users",)}

    def can_use(self, kind: str, /) -> bool:
        """Returns whether some options make it read this kind of side information or relation."""
        return kind in self.get_input_options() or kind == self.required_relation

    def is_applicable(self, train: Interactions) -> bool:
        """Returns whether a comparison on `train` includes it: it can run there, and duplicates no other model."""
        has_relation = self.required_relation is None or getattr(train, self.required_relation) is not None
        return has_relation and (train.ordered or not self.needs_order)

    def defaults(self, train: Interactions, seen: Seen) -> dict[str, Any]:
        """Derives the options whose default is `AUTO` from the data.

        Args:
            train: The training set.
            seen: Whether seen items will be kept in or removed from recommendations.

        Returns:
            A value for each such option, by name. Values that the user has set take precedence.
        """
        return {}

    def resolve(self, train: Interactions, seen: Seen | None = None) -> Self:
        """Fills in the options that are `AUTO`, and checks that the model can be trained on `train`.

        Args:
            train: The training set.
            seen: Whether seen items will be kept or removed. The default depends on `train`.

        Returns:
            A model in which only options that have no effect are still `AUTO`.
        """
        if self.uses_order and not train.ordered:
            qualifier = "" if self.needs_order else " with these options"
            raise InputError(
                f"{self.name} learns from the order of events{qualifier}, and the data has no order. "
                "Pass `time=`, `order='file'` or `model='fbgd'`."
            )
        if self.uses_order and train.lengths.max() < 2:
            raise InputError(
                f"{self.name} learns from consecutive events, and no training history has two. "
                "Check the user column, or pass `model='popularity'`."
            )
        model = self._fill_defaults(train, seen)
        for kind in sorted(model.side_information):
            if not train.has_features(kind):
                raise InputError(
                    f"{self.name} is set to use {kind.replace('_', ' ')}, and the data has none. Pass `{kind}=`."
                )
        if model.uses_event_times and "times" not in train.columns:
            raise InputError(f"{self.name} is set to use times, and the data has none. Pass `time=`.")
        return model

    def select_training_data(self, train: Interactions) -> Interactions:
        """Returns the data that it learns from. Items without events are kept only if it reads their features."""
        return train if "item_features" in self.side_information else train.without_item_features

    def learner(self, train: Interactions, devices: Sequence[Any] | Devices | None = None) -> Learner:
        """Resolves the options and builds a learner, for `fit` or for a custom training loop.

        Args:
            train: The training set.
            devices: The JAX devices to train on, by default all.

        Returns:
            The result of `build_learner`.
        """
        if self.required_relation and getattr(train, self.required_relation) is None:
            raise InputError(f"{self.name} needs {self.required_relation}. Pass `{self.required_relation}=`.")
        model = self.resolve(train)
        return model.build_learner(model.select_training_data(train), Devices.from_devices(devices))

    @abstractmethod
    def build_learner(self, train: Interactions, devices: Devices) -> Learner:
        """Builds the learner. It is called on the resolved model.

        Args:
            train: The training set.
            devices: The devices to train on.

        Returns:
            A learner whose `params` are those that `encode` and `score` take.
        """

    def can_score(self, queries: Queries) -> np.ndarray:
        """Returns a [Q] Boolean mask of the queries that it can score. A fallback scores the others."""
        return has_history(queries)

    def build_stages(self, params: Params) -> list[Stage]:
        """Returns its scorers in fallback order. Each query goes to the first that can score it."""
        return [Stage(self, params, self.can_score)]

    def _fill_defaults(self, train: Interactions, seen: Seen | None) -> Self:
        derived = {name for name, field in get_option_fields(self.__class__).items() if field.default is AUTO}
        unset = {name for name in derived if getattr(self, name) is AUTO}
        unresolved = unset - self._find_inapplicable().keys()
        defaults = self.defaults(train, seen or get_default_seen(train)) if unresolved else {}
        model = dataclasses.replace(self, **{name: defaults.get(name) for name in unresolved})
        inapplicable = derived & model._find_inapplicable().keys()
        resolved = dataclasses.replace(model, **dict.fromkeys(inapplicable, AUTO))
        if explicit := inapplicable - unset:
            # A config file that lists every resolved option may hold the derived default.
            defaults = resolved.defaults(train, seen or get_default_seen(train))
            model._check_inapplicable({name: defaults.get(name) for name in explicit})
        return resolved

    def _find_inapplicable(self) -> dict[str, Any]:
        return find_inapplicable_options(type(self), vars(self))

    def _check_inapplicable(self, defaults: Mapping[str, Any]) -> None:
        """Raises `InputError` if an option that has no effect differs from its value in `defaults`."""
        for name, condition in self._find_inapplicable().items():
            if name in defaults and getattr(self, name) != defaults[name]:
                raise InputError(
                    f"{type(self).__name__}'s option {name!r} applies only when {condition}; got "
                    f"{name}={getattr(self, name)!r} with {condition.name}={getattr(self, condition.name)!r}."
                )


@dataclass(frozen=True, kw_only=True)
class DotProductModel(Model):
    """A model whose score is the dot product of a query vector and an item vector, plus an optional item bias.

    A subclass implements `build_learner`, `item_table`, and an `encode` that returns [Q, D] query vectors.
    """

    @abstractmethod
    def item_table(self, params: Params) -> tuple[Array, Array | None]:
        """Selects the item side of the dot product.

        Args:
            params: The model's parameters.

        Returns:
            The [I, D] item vectors, and the [I] item biases or None.
        """

    def score(self, params: Params, encoded: Array) -> Array:
        """Returns the [B, I] scores of [B, D] query vectors."""
        table, bias = map(get_local_shard, self.item_table(params))
        with jax.default_matmul_precision("highest"):
            scores = encoded @ table.T
        return scores if bias is None else scores + bias

    def compute_finiteness_probe(self, scores: Array) -> Array:
        """Sums only the first row and column: a non-finite vector makes its whole row or column non-finite."""
        return jnp.abs(scores[0]).sum() + jnp.abs(scores[:, 0]).sum()

    def build_reference_scorer(self, params: Params, reference_items: np.ndarray, /) -> ReferenceScorer:
        """Implements `RankPruner` with dot products on the host."""
        table, bias = jax.device_get(self.item_table(params))
        bias = np.zeros(len(table), np.float32) if bias is None else bias
        reference_vectors, reference_biases = table[reference_items], bias[reference_items]
        max_norm, max_bias = np.sqrt(np.vecdot(table, table).max()), np.abs(bias).max()

        def score_references(encoded: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            scores = encoded @ reference_vectors.T
            scores += reference_biases
            target_scores = np.vecdot(encoded, table[targets]) + bias[targets]
            max_scores = np.linalg.norm(encoded, axis=1) * max_norm + max_bias
            return scores, target_scores + ROUNDING_MARGIN * max_scores

        return score_references

    def encode_padded(self, params: Params, items: Array, users: Array, gaps: Array | None = None) -> Any:
        """Computes `encode` as a pure function, for export.

        Args:
            params: The model's parameters.
            items: [B, L] histories, left-padded with -1.
            users: [B] user indices.
            gaps: [B, L] seconds from each event to the next, or from the last to the request; NaN if unknown.

        Returns:
            The result of `encode`, or None if the model has no encoder network.
        """
        return None

    def get_similarity_vectors(self, params: Params) -> Array:
        """Returns the [I, D] vectors for item similarity: the item table without any popularity columns."""
        return self.item_table(params)[0]

    def build_similarity_stages(self, params: Params) -> list[Stage]:
        """Implements `ItemSimilarity` as the cosine similarity of `get_similarity_vectors`."""
        return CosineScorer.build_stages(self.get_similarity_vectors(params))


def require_rating_predictor(model: Model) -> RatingPredictor:
    """Returns `model` if it predicts ratings with its resolved options, and raises `InputError` otherwise."""
    if model.predicts_ratings and isinstance(model, RatingPredictor):
        return model
    for submodel in model.submodels:
        if submodel is not model:
            require_rating_predictor(submodel)
    if model.has_feedback_option:
        raise InputError(
            f"This {model.name} was trained on implicit feedback and predicts no ratings. "
            "Train it with `predict='rating'` or `feedback='ratings'`."
        )
    raise InputError(f"{model.name} ranks items and predicts no ratings. Pass `model='mf'`, for example.")
