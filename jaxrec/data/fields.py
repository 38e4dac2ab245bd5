"""Conversion of a column's cells to features. `docs/side-information.md` has the rules."""

import logging
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from jaxrec.data.array_utils import compute_offsets
from jaxrec.data.features import Features, FieldKind
from jaxrec.data.vocabulary import Vocabulary
from jaxrec.errors import InputError

_DECLARED_KIND = re.compile(r"(.*):(category|token|number|float)(_seq)?")
_NUMBER = re.compile(
    r"[$€£¥]? ?([-+\N{MINUS SIGN}]?(?:\d+|\d{1,3}(?:[,. ]\d{3})+)?(?:[.,]\d+)?(?<=\d)(?:e[-+]?\d+)?) ?[$€£¥%]?"
)
_COMMA_GROUPS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_LIST_ELEMENT = re.compile(r"""'([^']*)'|"([^"]*)"|([^,\s]+)""")
_VECTOR_ELEMENT = re.compile(r"[^\s,;|()\[\]{}]+")
_MISSING_NUMBERS = ("", "na", "n/a", "nan", "null", "none")
VECTOR_SAMPLE_ROWS = 100

logger = logging.getLogger(__name__)


def parse_column_spec(column: str) -> tuple[str, FieldKind | None]:
    """Parses `price:number`, or RecBole's `price:float`, into a lower-case name and a kind or None."""
    if not (match := _DECLARED_KIND.fullmatch(name := column.strip().lower())):
        return name, None
    return match[1], "number" if match[2] in ("number", "float") else "category"


def split_sequence_cells(column: str, cells: Sequence[Any]) -> Sequence[Any]:
    """Splits the cells of a RecBole sequence column, such as `tags:token_seq`, at spaces."""
    return [str(cell).split() for cell in cells] if column.endswith("_seq") else cells


def encode_field(
    field: str,
    kind: FieldKind | None,
    cells: Sequence[Any],
    locate: Callable[[int], str] = lambda row: "The request",
) -> Features:
    """Converts one column to `Features` with one row per cell.

    Args:
        field: The column's name.
        kind: The column's kind. If None, it is "number" if some cells have fractions or all are 0 or 1.
        cells: The raw values.
        locate: Returns the location of a row, for messages.
    """

    def describe_cell(row: int) -> str:
        return f"{locate(row)}, column {field!r}: {str(cells[row])[:60]!r}"

    # "feature" is the field of lists without a header, which is a category only implicitly.
    if (kind != "category" or field == "feature") and (row := find_vector_row(cells)) is not None:
        raise InputError(
            f"{locate(row)}, column {field!r}: the cells are vectors of {len(parse_floats(cells[row]))} floats, "
            "and a cell holds one number or categories. Pass item vectors as `item_embeddings=`, "
            "or give each dimension its own column."
        )
    rows = [_split_cell(cell) for cell in cells]
    if kind is None:
        distinct = {part for row in rows for part in row}.difference(_MISSING_NUMBERS)
        kind = _infer_kind(distinct, any(len(row) > 1 for row in rows))
        if possible_lists := _find_possible_lists(distinct, kind):
            row_index = next(i for i, row in enumerate(rows) if not possible_lists.isdisjoint(row))
            advice = f"If it is a list, put | between the values; if not, call the column {field}:{kind}."
            logger.warning("%s is read as one %s. %s", describe_cell(row_index), kind, advice)
    if kind == "number":
        values = _parse_numbers(rows, describe_cell)
        is_nonzero = values != 0
        arrays = values[is_nonzero], np.zeros(is_nonzero.sum(), np.int32), compute_offsets(is_nonzero)
        return Features.from_arrays({field: kind}, Vocabulary.from_ids([field]), *arrays)
    codes: dict[str, int] = {}
    indices = np.array([codes.setdefault(part, len(codes)) for row in rows for part in row], np.int32)
    names = Vocabulary.from_ids(f"{field}={part}" for part in codes)
    offsets = compute_offsets(np.fromiter(map(len, rows), np.int64))
    return Features.from_arrays({field: kind}, names, np.ones(len(indices), np.float32), indices, offsets)


def find_vector_row(cells: Sequence[Any]) -> int | None:
    """Returns the first non-empty row if the first cells are float vectors of one length, and otherwise None."""
    nonempty_rows = (row for row, cell in enumerate(cells) if _split_cell(cell))
    vectors = {row: parse_floats(cells[row]) for row in islice(nonempty_rows, VECTOR_SAMPLE_ROWS)}
    lengths = set(map(len, vectors.values()))
    if len(lengths) != 1 or (length := lengths.pop()) < 2:
        return None
    # Integral floats are category codes, as pandas writes them, unless they repeat as in a one-hot vector.
    if any(
        any(value % 1 > 0 for value in vector) or (len(set(vector)) < length and "." in str(cells[row]))
        for row, vector in vectors.items()
    ):
        return min(vectors)
    return None


def parse_floats(cell: Any) -> list[float]:
    """Returns the numbers of a list, or of a list printed as text; an empty list for any other cell."""
    if isinstance(cell, str) and not _NUMBER.fullmatch(cell.strip()):
        cell = _VECTOR_ELEMENT.findall(cell.replace("...", ""))
    try:
        return [] if isinstance(cell, str | bytes) else list(map(float, cell))
    except (TypeError, ValueError):
        return []


def _split_cell(cell: Any) -> list[str]:
    """Returns a cell's distinct values, stripped and case-folded. A list, or text with `|`, has several."""
    if isinstance(cell, str) and cell[:1] + cell[-1:] == "[]":  # A list that pandas has saved as text.
        cell = ["".join(match) for match in _LIST_ELEMENT.findall(cell[1:-1])]
    values = cell if isinstance(cell, Iterable) and not isinstance(cell, str | bytes) else [cell]
    parts = (part.strip().casefold() for value in values for part in _normalize_text(value).split("|"))
    return [part for part in dict.fromkeys(parts) if part]


def _normalize_text(value: Any) -> str:
    """Returns "" for NaN and "7" for 7.0, since pandas converts an integer column with gaps to floats."""
    if value is None or (isinstance(value, float | np.floating) and np.isnan(value)):
        return ""
    return re.sub(r"^(-?\d+)\.00?$", r"\1", unicodedata.normalize("NFKC", str(value)).strip())


def _infer_kind(values: set[str], has_lists: bool) -> FieldKind:
    numbers = [value for value in values if _NUMBER.fullmatch(value)]
    is_measure = len(numbers) > len(values) / 2 and any(re.search(r"[.,$€£¥%]|e-", x) for x in numbers)
    return "number" if is_measure or (values <= {"0", "1"} and not has_lists) else "category"


def _find_possible_lists(values: set[str], kind: FieldKind) -> set[str]:
    """Returns values such as `3,8` or `drama, comedy`, unless others such as `3,05` or `$3,8` rule out lists."""
    parts_by_value = {text: re.split(r"\s*[,;]\s*", text) for text in values if "," in text or ";" in text}
    if kind == "number":
        are_integers = all(re.fullmatch(r"(0|[1-9]\d*)(,[1-9]\d*)?", value) for value in values)
        return set(parts_by_value) if are_integers else set()
    lists = {value for value, parts in parts_by_value.items() if not values.isdisjoint(parts)}
    return lists if 2 * len(lists) >= len(parts_by_value) else set()


def _parse_numbers(rows: list[list[str]], describe: Callable[[int], str]) -> np.ndarray:
    """Parses one number per row, with one decimal separator for the entire column. A missing number is 0."""
    texts = []
    for row, parts in enumerate(rows):
        match = _NUMBER.fullmatch("0" if not parts or parts[0] in _MISSING_NUMBERS else "|".join(parts))
        if match is None:
            raise InputError(f"{describe(row)} is not a number.")
        texts.append(match[1].replace(" ", "").replace("\N{MINUS SIGN}", "-"))
    is_decimal_comma = not all(_COMMA_GROUPS.fullmatch(text) for text in texts if "," in text)
    separator_rows = [row for row, text in enumerate(texts) if "," in text or "." in text]
    # A point before three digits is a decimal point, except in euro amounts.
    has_euros = any("€" in part for row in rows for part in row)
    ambiguous_pattern = rf"[-+]?[1-9]\d{{0,2}}[{',.' if has_euros else ','}]\d{{3}}"
    if separator_rows and all(re.fullmatch(ambiguous_pattern, texts[row]) for row in separator_rows):
        raise InputError(
            f"{describe(separator_rows[0])} may have thousands or decimals. "
            "Write it without a thousands separator."
        )
    thousands_separator = "." if is_decimal_comma or any(text.count(".") > 1 for text in texts) else ","
    values = np.empty(len(texts))
    for row, text in enumerate(texts):
        normalized = text.replace(thousands_separator, "").replace(",", ".")
        is_misplaced = re.search(rf"[{thousands_separator}](?!\d{{3}}(\D|$))", text)
        values[row] = np.inf if is_misplaced or normalized.count(".") > 1 else float(normalized)
    if (is_invalid := ~(np.abs(values) < 1e18)).any():
        raise InputError(
            f"{describe(int(np.argmax(is_invalid)))} is too large, or is not written as the other numbers "
            "are. For a list, put | between the values."
        )
    return values.astype(np.float32)
