"""`InputError`, and the argument validators that raise it."""

import difflib
import numbers
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class InputError(ValueError):
    """Invalid data, options or paths. The message states the cause and how to correct it."""


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Converts a failed import of an optional dependency to an `InputError` that names the `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f'{feature} needs {error.name}. In jaxrec\'s source directory, run: pip install ".[{extra}]"'
        ) from error


def check_choice(description: str, value: object, choices: Collection[str]) -> None:
    """Raises an `InputError` with the closest choice if `value` is not one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"Unknown {description} {value!r}. {suggest_choice(str(value), choices)}")


def check_count(name: str, value: object, minimum: int = 1, maximum: int | None = None) -> None:
    """Raises an `InputError` unless `value` is an integer within the inclusive bounds."""
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or value < minimum or (maximum is not None and value > maximum):  # type: ignore[operator]
        bounds = f"at least {minimum}" if maximum is None else f"from {minimum} to {maximum:,}"
        raise InputError(f"{name} must be an integer, {bounds}; got {value!r}.")


def suggest_choice(value: str, choices: Collection[str]) -> str:
    """Returns a sentence that names the choice closest to `value`, or else lists all `choices`."""
    if matches := difflib.get_close_matches(value.lower(), choices, n=1):
        return f"Did you mean {matches[0]!r}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none."


def build_unique_dict(pairs: Iterable[tuple[str, Any]], location: object) -> dict[str, Any]:
    """Returns `dict(pairs)`, but raises an `InputError` that names `location` if a key repeats."""
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise InputError(f"In {location}, {key!r} is given twice. Keep one.")
        result[key] = value
    return result
