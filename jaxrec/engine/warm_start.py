"""Initial parameters from a fitted model: for data with new events, users and items, or for a deeper stack."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxrec.data.holdout import Holdout
from jaxrec.data.interactions import Interactions
from jaxrec.data.provenance import find_trained_events
from jaxrec.data.vocabulary import Vocabulary
from jaxrec.errors import InputError
from jaxrec.models.base import Model
from jaxrec.models.options import AUTO, get_option_fields
from jaxrec.models.protocols import Deepenable
from jaxrec.serving.recommender import Recommender
from jaxrec.training.learner import Learner
from jaxrec.types import Params

logger = logging.getLogger(__name__)


def inherit_options(model: Model, fitted: Any) -> Model:
    """Returns `model` with the value in `fitted` of each `AUTO` option that declares `if_missing`.

    Those options add parameters, and their defaults may differ on other data or in another version.
    """
    if not isinstance(fitted, Recommender) or fitted.model.name != model.name:
        return model
    fields = get_option_fields(model.__class__)
    names = [name for name, field in fields.items() if field.metadata.get("if_missing") is not None]
    return replace(
        model, **{name: getattr(fitted.model, name) for name in names if getattr(model, name) is AUTO}
    )


def check_start(model: Model, start: Recommender, validation: Holdout | None) -> None:
    """Raises `InputError` unless `model` can be warm-started from `start` and validated on `validation`."""
    _check_same_kind("start", model, start)
    if start.model.predicts_ratings != model.predicts_ratings:
        tasks = "ratings, not rankings" if start.model.predicts_ratings else "rankings, not ratings"
        raise InputError(f"`start` must be fitted for the same task; it predicts {tasks}.")
    if validation is not None and find_trained_events(start.contents.training, validation).any():
        raise InputError(
            "`start` was trained on events that are held out for validation. "
            "Split with known=start.contents.histories, which holds out only newer events."
        )


def warm_start_learner(
    model: Model, learner: Learner, start: Recommender, train: Interactions, key: jax.Array
) -> Learner:
    """Returns `learner` initialised with the parameters of `start`. Rows of new ids are initialised randomly."""
    if learner.with_initial_params({}) is None:
        logger.info("%s cannot be warm-started, and is fitted from scratch on all events.", model.name)
        return learner
    train, contents = model.select_training_data(train), start.contents
    old_vocabularies = {"users": contents.users, "items": contents.items}
    old_vocabularies |= {name: table.features.names for name, table in contents.side_information.items()}
    new_vocabularies = {"users": train.users, "items": train.items}
    new_vocabularies |= {name: features.names for name, features in train.side_information.items()}

    # If ids are replaced and their count stays, equal shapes do not show that no ids index a parameter.
    replaced_counts = [
        len(new)
        for kind, new in new_vocabularies.items()
        if len(old := old_vocabularies.get(kind, new)) == len(new) and not np.array_equal(old.ids, new.ids)
    ]
    is_custom_model = not type(model).__module__.startswith("jaxrec.")  # Built-in models declare every table.

    params, old_params = jax.device_get((learner.params(learner.init(key)), start.params))
    for name in params.keys() - model.derived_params:
        row_kinds = model.parameter_tables.get(name, ())
        new_shapes, old_shapes = (_get_shapes(x.get(name), bool(row_kinds)) for x in (params, old_params))
        is_undeclared = is_custom_model and name not in model.parameter_tables
        hint = f" If ids index its rows, declare it in {type(model).__name__}.parameter_tables."
        if new_shapes != old_shapes or row_kinds != start.model.parameter_tables.get(name, ()):
            raise InputError(
                f"The parameter {name!r} has a different shape in `start`. Keep the sizes and the side "
                f"information of the fitted {model.name}.{hint if is_undeclared else ''}"
            )
        if is_undeclared and any(_could_hold_rows(params[name], count) for count in replaced_counts):
            raise InputError(
                f"The ids of `start` differ from those of the data, so the parameter {name!r} cannot be copied "
                f"unchecked.{hint} Otherwise declare it there as {name!r}: ()."
            )
        vocabularies = [(new_vocabularies[kind], old_vocabularies[kind]) for kind in row_kinds]
        old = old_params[name]
        params[name] = _copy_rows(params[name], old, vocabularies) if row_kinds else old
    return learner.with_initial_params(params) or learner


def deepen_params(model: Model, shallow: Recommender, train: Interactions) -> Params:
    """Returns initial parameters for `model` from `shallow`, which has fewer blocks and was fitted to `train`."""
    _check_same_kind("grow", model, shallow)
    if not isinstance(model, Deepenable):
        raise InputError(f"`grow` is not supported by {model.name}, which has no stack to deepen.")
    params = model.deepen_params(shallow.model, shallow.params)
    # Other training events may include the ones that are held out here.
    if shallow.contents.fingerprint != train.fingerprint:
        raise InputError(
            "The model in `grow` was trained on other events. Use the same data, split and seed."
        )
    return params


def _check_same_kind(parameter: str, model: Model, fitted: Any) -> None:
    actual = fitted.model.name if isinstance(fitted, Recommender) else type(fitted)
    if actual != model.name:
        raise InputError(f"`{parameter}` must be a fitted {model.name!r} model; got {actual!r}.")


def _get_shapes(tree: Any, skip_rows: bool) -> Any:
    return jax.tree.map(lambda leaf: np.shape(leaf)[1:] if skip_rows else np.shape(leaf), tree)


def _could_hold_rows(parameter: Any, row_count: int) -> bool:
    """Returns whether an axis could have a row per id. In a module, other sizes are taken for layer widths."""
    sizes = [size for leaf in jax.tree.leaves(parameter) for size in np.shape(leaf)]
    max_size = row_count + 1 if isinstance(parameter, Mapping) else np.inf  # One row may be padding.
    return any(row_count <= size <= max_size for size in sizes)


def _copy_rows(
    new_table: np.ndarray, old_table: np.ndarray, vocabularies: list[tuple[Vocabulary, Vocabulary]]
) -> np.ndarray:
    """Returns `new_table` with the old row of every known id. Each (new, old) pair indexes one run of rows."""
    table, new_offset, old_offset = new_table.copy(), 0, 0
    for number, (new, old) in enumerate(vocabularies, 1):
        # The last run can be shorter than its vocabulary: a cold-start item has no previous-item row.
        old_row_count = len(old_table) - old_offset if number == len(vocabularies) else len(old)
        old_indices = old.find(new.ids)
        known = np.flatnonzero((old_indices >= 0) & (old_indices < old_row_count))
        table[new_offset + known] = old_table[old_offset + old_indices[known]]
        new_offset, old_offset = new_offset + len(new), old_offset + old_row_count
    return table
