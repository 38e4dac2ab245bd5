"""Chooses the model to train when the user names none, from statistics of the training set."""

from collections.abc import Mapping
from typing import Any

from jaxrec.data.interactions import Interactions
from jaxrec.data.ratings import build_feedback_matrix
from jaxrec.models import MODELS
from jaxrec.models.options import get_option_fields

MAX_EASE_ITEMS = 15_000  # It needs 2.5 GiB.
MIN_EASE_PAIRS_PER_ITEM = 30
MAX_FILTER_PAIRS = 5_000_000  # A query takes a pass over the pairs.
MAX_FILTER_PAIR_READS = 3e11  # Those of one query for each user.


def get_default_model_name(data: Interactions, settings: Mapping[str, Any] | None = None) -> str:
    """Returns the name of the model that is trained on `data` if none is chosen.

    Args:
        data: The training set.
        settings: The user's model options and run settings, such as "epochs", by name. None means unset.
    """
    if data.task == "rating":
        return "mf"
    return "nextitnet" if data.ordered else _choose_unordered_model(data, settings or {})


def _choose_unordered_model(data: Interactions, settings: Mapping[str, Any]) -> str:
    setting_names = (name for name, value in settings.items() if value is not None)
    if data.side_information or any(map(_is_factor_model_setting, setting_names)):
        return "fbgd"
    pair_count, item_count = build_feedback_matrix(data).nnz, len(data.items)
    ease_fits = item_count <= MAX_EASE_ITEMS
    filter_fits = pair_count <= MAX_FILTER_PAIRS and pair_count * len(data.users) <= MAX_FILTER_PAIR_READS
    if ease_fits and (pair_count >= MIN_EASE_PAIRS_PER_ITEM * item_count or not filter_fits):
        return "ease"
    return "spectral-filter" if filter_fits else "fbgd"


def _is_factor_model_setting(name: str) -> bool:
    return name in ("epochs", "patience") or name in get_option_fields(MODELS["fbgd"])
