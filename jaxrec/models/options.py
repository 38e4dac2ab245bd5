"""Model options: dataclass fields that declare their default, description, bounds and uses."""

import dataclasses
import functools
import math
import numbers
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin, get_type_hints

from jaxrec.errors import InputError

AUTO: Any = None
"""The default of an option whose value is derived from the training set; see `Model.resolve`."""

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}
_BOUNDS = {
    "least": ("at least", operator.ge),
    "above": ("above", operator.gt),
    "most": ("at most", operator.le),
    "below": ("below", operator.lt),
}
_TYPE_DESCRIPTIONS = {
    int: "an integer",
    float: "a number",
    bool: "true or false",
    tuple[int, ...]: "a list of integers",
    tuple[float, ...]: "a list of numbers",
}


@dataclass(frozen=True)
class LogRange:
    """A logarithmic search range from `default / factor` to `min(default * factor, maximum)`."""

    factor: float
    maximum: float = 1e12


@dataclass(frozen=True)
class LinearRange:
    """A linear search range from `low` to `high`, widened to include the default."""

    low: float
    high: float


@dataclass(frozen=True)
class Multiples:
    """A search over the integers `default * factor`. Use few factors for a size: each value is compiled."""

    factors: tuple[float, ...]


class When:
    """A condition for `applies_when`: the option `name` has one of `values`, or `alternative` holds."""

    is_negated = False

    def __init__(self, name: str, *values: Any, alternative: "When | None" = None) -> None:
        self.name, self.values = name, values
        self.terms: list[When] = [self, *(alternative.terms if alternative else ())]

    def is_met(self, value: Any) -> bool:
        """Returns whether `value` of the option `name` meets the condition. An unresolved value may still."""
        return value is AUTO or (value in self.values) != self.is_negated

    def __str__(self) -> str:
        return " or ".join(
            f"{term.name} {'is not' if term.is_negated else 'is'} {' or '.join(map(repr, term.values))}"
            for term in self.terms
        )


class Unless(When):
    """A condition for `applies_when`: the option `name` has none of `values`, or `alternative` holds."""

    is_negated = True


def option(
    default: Any,
    description: str,
    *,
    least: float | None = None,
    most: float | None = None,
    above: float | None = None,
    below: float | None = None,
    traced: bool = False,
    search: LogRange | LinearRange | Multiples | None = None,
    applies_when: When | tuple[When, ...] | None = None,
    affects_memory: bool | Literal["training"] = False,
    enables_input: str | None = None,
    if_missing: Any = None,
) -> Any:
    """Declares a model option. The field's annotation is its type; bounds apply to each element of a tuple.

    Args:
        default: The default value, or `AUTO` if `Model.defaults` derives it from the training set.
        description: The help text that `jaxrec models` prints.
        least: Inclusive lower bound.
        most: Inclusive upper bound.
        above: Exclusive lower bound.
        below: Exclusive upper bound.
        traced: Whether a non-zero value is an argument of compiled code, so that changing it does not
            recompile. It is then a tracer inside a loss and unavailable inside `score`.
        search: The range that `jaxrec tune` searches by default, relative to the resolved value.
        applies_when: A condition on another option, or several that must all be met. Otherwise this option
            has no effect, and a non-default value raises `InputError`.
        affects_memory: Whether an out-of-memory error suggests lowering it; "training" if only in training.
        enables_input: The side information that the model reads if this Boolean option is true: "context",
            "item_features" or "user_features".
        if_missing: The value in a saved model or a checkpoint that predates the option, if not the default.

    Returns:
        A dataclass field whose `metadata` holds the arguments other than `default`.
    """
    metadata = dict(locals())
    return dataclasses.field(default=metadata.pop("default"), metadata=metadata)


def same_option(base: type, name: str, default: Any = dataclasses.MISSING, **overrides: Any) -> Any:
    """Redeclares the option `name` of the class `base` with another `default` or other `option` arguments."""
    field = get_option_fields(base)[name]
    return option(field.default if default is dataclasses.MISSING else default, **field.metadata | overrides)


@functools.cache
def get_option_fields(model_class: Any) -> dict[str, dataclasses.Field]:
    """Returns the options of `model_class` by name."""
    return {field.name: field for field in dataclasses.fields(model_class)}


def get_conditions(field: dataclasses.Field) -> tuple[When, ...]:
    """Returns the conditions that must all be met for an option to have an effect."""
    conditions = field.metadata.get("applies_when") or ()
    return conditions if isinstance(conditions, tuple) else (conditions,)


def find_inapplicable_options(model_class: Any, values: Mapping[str, Any]) -> dict[str, When]:
    """Returns the first unmet condition of each option that has one. Options not in `values` are at default."""
    fields = get_option_fields(model_class)

    def is_met(term: When) -> bool:
        field = fields[term.name]
        return term.is_met(validate_option(model_class, field, values.get(term.name, field.default)))

    unmet: dict[str, When] = {}
    for name, field in fields.items():
        for condition in get_conditions(field):
            if not any(map(is_met, condition.terms)):
                unmet.setdefault(name, condition)
    return unmet


def drop_inapplicable_options(model_class: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `values` without the options that have no effect given the others."""
    inapplicable = find_inapplicable_options(model_class, values)
    return {name: value for name, value in values.items() if name not in inapplicable}


def complete_stored_options(model_class: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the effective options of a saved model or a checkpoint, with those that it predates."""
    completed = dict(values)
    for name, field in get_option_fields(model_class).items():
        if_missing = field.metadata.get("if_missing")
        completed.setdefault(name, field.default if if_missing is None else if_missing)
    return drop_inapplicable_options(model_class, completed)


def merge_options(
    model_class: Any, inherited: Mapping[str, Any], explicit: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns `explicit` over `inherited`, without the inherited options that then have no effect."""
    return drop_inapplicable_options(model_class, {**inherited, **explicit}) | dict(explicit)


def round_to_two_digits(number: float) -> float:
    """Rounds to two significant digits, so that a derived option is easy to read and to type."""
    return float(f"{number:.2g}")


def round_to_power_of_two(number: float, minimum: int, maximum: int) -> int:
    """Returns the nearest power of two within the bounds, so that similar data sets share compiled code."""
    return min(max(2 ** round(math.log2(number)), minimum), maximum)


def validate_option(model_class: Any, field: dataclasses.Field, value: Any) -> Any:
    """Converts `value` to the option's type and checks its bounds. Parses text from a command line or YAML."""
    if field.default is AUTO and (value is AUTO or str(value) == "auto"):
        return AUTO
    option_type = _get_type_hints(model_class)[field.name]
    bounds = [(*_BOUNDS[key], limit) for key in _BOUNDS if (limit := field.metadata.get(key)) is not None]
    try:
        return _convert_value(option_type, value, bounds)
    except (TypeError, ValueError, KeyError, OverflowError):
        kind = _TYPE_DESCRIPTIONS.get(option_type) or "one of " + ", ".join(get_args(option_type))
        expected = ", ".join([kind, *(f"{label} {limit:,}" for label, _, limit in bounds)])
        raise InputError(
            f"{model_class.__name__}'s option {field.name!r} must be {expected}; got {value!r}."
        ) from None


_get_type_hints = functools.cache(get_type_hints)


def _convert_value(option_type: Any, value: Any, bounds: list[tuple]) -> Any:
    if option_type is bool:
        return _BOOLEANS[str(value).strip().lower()]
    if get_origin(option_type) is Literal:
        return {choice: choice for choice in get_args(option_type)}[str(value).strip().lower()]
    if get_origin(option_type) is tuple:
        if isinstance(value, str | numbers.Real):
            value = str(value).strip("[](), ").replace(",", " ").replace("/", " ").split()
        if not len(value):
            raise ValueError
        return tuple(_convert_value(get_args(option_type)[0], element, bounds) for element in value)
    number = float(value)
    is_in_bounds = math.isfinite(number) and all(compare(number, limit) for _, compare, limit in bounds)
    if isinstance(value, bool) or not is_in_bounds or option_type(number) != number:
        raise ValueError
    return option_type(number)
