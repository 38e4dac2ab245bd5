"""The search spaces of `tune`: the ranges that a model's options declare, and those that the user types."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from jaxrec.errors import InputError, check_choice
from jaxrec.models.base import Model
from jaxrec.models.options import (
    LinearRange,
    LogRange,
    Multiples,
    drop_inapplicable_options,
    get_option_fields,
    validate_option,
)

SearchSpace = dict[str, BaseDistribution]


def build_default_space(model: Model) -> SearchSpace:
    """Returns the declared range of each applicable option of a resolved `model`, around its value."""
    fields, space = get_option_fields(type(model)), {}
    for name, value in drop_inapplicable_options(type(model), model.options).items():
        if (search_range := fields[name].metadata["search"]) and value is not None:
            with suppress(ValueError):  # A value of 0 has no logarithmic range.
                space[name] = _build_distribution(search_range, value)
    return space


def parse_space(model: Model, ranges: Mapping[str, str]) -> SearchSpace:
    """Parses `low..high`, which is logarithmic if it spans a factor of 10, or choices such as `a|b|c`."""
    fields, space = get_option_fields(type(model)), SearchSpace()
    for name, text in ranges.items():
        check_choice(f"option of {model.name}", name, fields)
        values = [validate_option(type(model), fields[name], part) for part in re.split(r"\.\.|[|,]", text)]
        if ".." in text:
            space[name] = _build_interval(name, values)
        else:  # A study cannot store a tuple.
            choices = ["/".join(map(str, value)) if isinstance(value, tuple) else value for value in values]
            space[name] = CategoricalDistribution(choices)
    return space


def _build_distribution(search_range: LogRange | LinearRange | Multiples, default: float) -> BaseDistribution:
    match search_range:
        case LogRange(factor, maximum):
            return FloatDistribution(default / factor, min(default * factor, maximum), log=True)
        case LinearRange(low, high):
            return FloatDistribution(min(low, default), max(high, default))
        case Multiples(factors):
            return CategoricalDistribution(sorted({max(1, int(default * factor)) for factor in factors}))


def _build_interval(name: str, bounds: list[Any]) -> BaseDistribution:
    if len(bounds) != 2 or type(bounds[0]) not in (int, float) or None in bounds or bounds[0] > bounds[1]:
        raise InputError(
            f"The range of {name} must be two numbers, the lower first, as in 0.001..0.1; got {bounds}."
        )
    low, high = bounds
    distribution_class = IntDistribution if isinstance(low, int) else FloatDistribution
    return distribution_class(low, high, log=0 < 10 * low <= high)
