"""The rule that chooses the model for unordered data."""

import numpy as np
import pytest
from helpers import make_context_data

from jaxrec import Ensemble, Interactions
from jaxrec.models import selection
from jaxrec.models.selection import get_default_model_name


def make_pairs(item_count, users_per_item):
    pair_indices = np.arange(item_count * users_per_item)
    return Interactions.from_pairs(pair_indices // 5, pair_indices % item_count)


@pytest.mark.parametrize(
    ("item_count", "users_per_item", "expected"),
    [(100, 29, "spectral-filter"), (100, 30, "ease"), (15_001, 30, "spectral-filter")],
)
def test_default_follows_from_size_and_density(item_count, users_per_item, expected):
    assert get_default_model_name(make_pairs(item_count, users_per_item)) == expected


@pytest.mark.parametrize("limit", ["MAX_FILTER_PAIRS", "MAX_FILTER_PAIR_READS"])
def test_log_above_filter_limit_gets_model_that_fits(monkeypatch, limit):
    monkeypatch.setattr(selection, limit, 199)
    assert get_default_model_name(make_pairs(100, 2)) == "ease"
    assert get_default_model_name(make_pairs(15_001, 2)) == "fbgd"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"dim": 32}, "fbgd"),
        ({"l2": 0}, "fbgd"),
        ({"epochs": 3}, "fbgd"),
        ({"patience": 3}, "fbgd"),
        ({"epochs": None, "seed": 1, "rank": 8}, "spectral-filter"),
    ],
)
def test_setting_of_factor_model_selects_fbgd(settings, expected):
    assert get_default_model_name(make_pairs(100, 2), settings) == expected


def test_default_ensemble_contains_default_model_that_fits(monkeypatch):
    def list_members():
        return [member.name for member in Ensemble().resolve(make_pairs(100, 2)).members]

    assert list_members() == ["spectral-filter", "lambdafm"]
    monkeypatch.setattr(selection, "MAX_FILTER_PAIRS", 0)
    monkeypatch.setattr(selection, "MAX_EASE_ITEMS", 0)
    assert list_members() == ["ials", "item-knn"]


def test_side_information_selects_fbgd():
    assert get_default_model_name(make_context_data()) == "fbgd"
