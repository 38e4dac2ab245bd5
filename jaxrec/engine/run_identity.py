"""The values that must be equal for a run to resume another's checkpoint. Checkpoints store their keys."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from jaxrec.data.holdout import Holdout
from jaxrec.data.interactions import Interactions
from jaxrec.data.queries import Seen
from jaxrec.engine.checkpoint_format import load_metadata
from jaxrec.models.base import Model
from jaxrec.models.options import complete_stored_options, drop_inapplicable_options, get_option_fields
from jaxrec.serving.recommender import Recommender

logger = logging.getLogger(__name__)
_OPTION_PREFIX = "option "


def compute_run_identity(
    model: Model,
    train: Interactions,
    validation: Holdout | None,
    metric: str,
    seed: int,
    start: Recommender | None,
) -> dict[str, Any]:
    """Returns the identity of a run of the resolved `model`."""
    options = drop_inapplicable_options(type(model), model.options)
    return {
        "model": model.name,
        "seed": int(seed),
        "training data": train.fingerprint,
        "validation data": validation and validation.fingerprint,
        "starting model's data": start and start.contents.fingerprint,
        "protocol": validation and asdict(validation.protocol),
        "metric": metric,
        **{_OPTION_PREFIX + name: value for name, value in options.items()},
    }


def complete_identity(saved_identity: dict[str, Any], model: Model) -> dict[str, Any]:
    """Returns `saved_identity` with the options of `model` that it predates, at their `if_missing` values."""
    if saved_identity["model"] != model.name:
        return saved_identity
    options = complete_stored_options(type(model), _get_options(saved_identity))
    return {_OPTION_PREFIX + name: value for name, value in options.items()} | saved_identity


def keep_checkpoint_defaults(model: Model, directory: Path, train: Interactions, seen: Seen | None) -> Model:
    """Returns the model of a checkpoint that predates some options, if only changed defaults distinguish it.

    Otherwise returns the resolved `model`, so that a changed argument is still an error.
    """
    identity = (load_metadata(directory, verify=False) or {}).get("identity", {})
    options = _get_options(identity)
    if (
        identity.get("model") != model.name
        or complete_stored_options(type(model), options).keys() <= options.keys()
    ):
        return model
    saved, fields = model.from_stored_options(options), get_option_fields(model.__class__)
    defaults = {
        name: field.default for name, field in fields.items() if getattr(saved, name) != getattr(model, name)
    }
    if not defaults or replace(model, **defaults).resolve(train, seen) != model:
        return model
    logger.info(
        "The checkpoint is from an earlier version, whose defaults are kept: %s.", ", ".join(defaults)
    )
    return saved


def _get_options(identity: dict[str, Any]) -> dict[str, Any]:
    return {
        key.removeprefix(_OPTION_PREFIX): x for key, x in identity.items() if key.startswith(_OPTION_PREFIX)
    }
