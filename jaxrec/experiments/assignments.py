"""Parsing and normalisation of `NAME=VALUE` settings."""

import re
from collections.abc import Iterable
from typing import Any

from jaxrec.errors import InputError, build_unique_dict


def parse_assignments(texts: Iterable[str], example: str) -> dict[str, str]:
    """Parses comma-separated `NAME=VALUE` texts. A value may contain commas; a later text overrides.

    Args:
        texts: The texts to parse.
        example: A valid use for the error message, such as "dim=64".
    """
    assignments: dict[str, str] = {}
    for text in texts:
        pairs = []
        for assignment in re.split(r",\s*(?=[\w.-]+\s*=)", text.strip()):
            name, equals, value = assignment.partition("=")
            if not equals:
                raise InputError(f"Expected NAME=VALUE, as in {example}; got {assignment!r}.")
            pairs.append((name.strip(), value.strip()))
        assignments |= build_unique_dict(pairs, repr(text.strip()[:60]))
    return assignments


def parse_settings(texts: Iterable[str]) -> dict[str, str]:
    """Parses `NAME=VALUE` texts as the settings of a `Config`, with normalised names."""
    settings: dict[str, str] = {}
    for text in texts:
        settings |= normalize_names(parse_assignments([text], "dim=64").items(), repr(text[:60]))
    for name, value in settings.items():
        if "=" in value:
            raise InputError(f"{name} cannot be {value[:60]!r}. Put commas between settings.")
    return {name: value.rstrip(",") for name, value in settings.items()}


def normalize_names(settings: Iterable[tuple[Any, Any]], location: object) -> dict[str, Any]:
    """Converts names such as `Learning rate` and `--learning-rate` to `learning_rate`, and rejects repeats."""
    pairs = ((re.sub(r"[-\s]+", "_", str(name).lower().strip("- ")), value) for name, value in settings)
    return build_unique_dict(pairs, location)


def normalize_flat_settings(settings: Any, path: object) -> dict[str, Any]:
    """Applies `normalize_names` to `settings`, which must map names to scalars or lists of scalars."""
    if not isinstance(settings, dict) or not all(map(_is_flat, settings.values())):
        raise InputError(f"The config {path} must be lines of `name: value`, such as `dim: 64`.")
    return normalize_names(settings.items(), path)


def check_no_decimal_comma(name: str, value: Any) -> None:
    """Raises an `InputError` if `value` is a number with a comma, such as "0,001"."""
    if isinstance(value, str) and re.fullmatch(r"[-+]?\d+,\d+(e[-+]?\d+)?", value):
        raise InputError(f"{name} cannot be {value!r}. Write one number, with a decimal point and no comma.")


def _is_flat(value: Any) -> bool:
    return not any(isinstance(x, list | dict) for x in (value if isinstance(value, list) else [value]))
