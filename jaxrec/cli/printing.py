"""Terminal output. User-supplied text is never interpreted as markup or as escape sequences."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[format_cell(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def print_metrics(rows: Mapping[str, Mapping[str, float]]) -> None:
    """Prints one row per label. The first row must contain every metric."""
    names = list(next(iter(rows.values())))
    body = ((label, *(row.get(name, "") for name in names)) for label, row in rows.items())
    print_table([("test", *names), *body])


def format_cell(value: object) -> str:
    """Returns `value` as text, with floats rounded and control characters escaped."""
    text = f"{value:.4f}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)
