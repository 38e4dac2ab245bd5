"""Loading a side table as Python values, from a file, a data frame or a mapping."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from jaxrec.data.fields import split_sequence_cells
from jaxrec.data.readers import cells
from jaxrec.data.readers.files import HeaderPredicate, InputFile, prepare_file, translate_file_errors
from jaxrec.data.readers.side_tables.keys import KeySpec, check_id_format
from jaxrec.data.readers.text.dialect import Dialect
from jaxrec.data.readers.text.rows import (
    MAX_TITLE_LINES,
    SEPARATORS,
    WHITESPACE,
    check_sample,
    get_modal_width,
    pad_rows,
    split_line,
    strip_padding,
)
from jaxrec.data.vocabulary import Vocabulary
from jaxrec.errors import InputError, build_unique_dict

LIST_HEADER = ["id", "feature:category"]
"""The column names of a table in which each id has only a list."""


class CellTable(NamedTuple):
    """A column of cells for each of `names`. `locate_row` describes a row index, as in "Line 7"."""

    names: Sequence[str]
    columns: Sequence[Sequence[Any]]
    locate_row: Callable[[int], str] = lambda row: f"Row {row + 1}"

    @property
    def has_header(self) -> bool:
        """False if the names are column numbers, which start at 1 for text and at 0 for pandas."""
        return all(list(self.names) != [str(start + i) for i in range(len(self.names))] for start in (0, 1))

    def check_not_empty(self) -> None:
        if not len(self.columns[0]):
            raise InputError("The table has no rows.")

    def encode_ids(self, index: int, as_integers: bool = False) -> tuple[Vocabulary, np.ndarray]:
        """Returns a column's ids and each row's index among them: integers if requested and exact, else text."""
        ids = [int(x) if isinstance(x, float) and x.is_integer() else x for x in self.columns[index]]
        for row, raw_id in enumerate(ids):
            if not isinstance(raw_id, int | str | np.integer) or raw_id == "":
                location = f"{self.locate_row(row)}, column {self.names[index]!r}"
                raise InputError(f"{location}: the id is empty or not an integer.")
        as_integers = as_integers and all(re.fullmatch(r"0|-?[1-9][0-9]{0,30}", str(x)) for x in ids)
        return Vocabulary.encode(list(map(int if as_integers else str, ids)))


def encode_id_column(table: CellTable, spec: KeySpec, may_be_new: bool) -> tuple[int, Vocabulary, np.ndarray]:
    """Returns the index of the id column, its ids, and each row's index among them.

    Unless `may_be_new`, at least one id must be known.
    """
    id_index, known_ids = spec.find_id_column(table.names) or 0, spec.known_ids
    if spec.match_field(table.names[id_index]):
        indices = [index for index, name in enumerate(table.names) if not spec.match_field(name)]
        if len(indices) != 1:
            raise InputError(f"Cannot infer the column of {spec.role} ids. Name it {spec.role}_id.")
        (id_index,) = indices
    ids, row_ids = table.encode_ids(id_index, as_integers=isinstance(known_ids.ids[0], int))
    last_id = table.columns[id_index][-1]
    if str(last_id).lower() in cells.TOTAL_LABELS and last_id not in known_ids:
        raise InputError(f"{table.locate_row(len(row_ids) - 1)} is a total row. Remove it.")
    if may_be_new:
        check_id_format(ids.ids, known_ids)
    else:
        spec.check_ids(ids, table.names[id_index])
    return id_index, ids, row_ids


@contextmanager
def open_file(path: Any, encoding: str | None, is_header: HeaderPredicate) -> Iterator[InputFile]:
    """Yields the prepared file, and prefixes `path` to any `InputError` of the `with` block."""
    with TemporaryDirectory(prefix="jaxrec-") as directory, translate_file_errors(Path(path), encoding):
        yield prepare_file(Path(path), encoding, Path(directory), is_header, {})


@contextmanager
def open_side_table(source: Any, encoding: str | None, spec: KeySpec) -> Iterator[CellTable]:
    """Yields a table that has rows. If `source` is a path, it is prefixed to errors of the `with` block."""
    is_path = isinstance(source, str | os.PathLike)
    with open_file(source, encoding, spec.is_header) if is_path else nullcontext() as file:
        if file:
            table = read_side_file(file, spec)
        elif isinstance(source, Mapping):
            table = _convert_mapping(source)
        else:
            table = fetch_typed_table(source, spec.has_vectors)
        table.check_not_empty()
        yield table


def read_side_file(file: InputFile, spec: KeySpec) -> CellTable:
    if file.kind == "json":
        text = file.local_path.read_text(encoding="utf-8-sig")
        try:
            document = json.loads(text, object_pairs_hook=partial(build_unique_dict, location="the JSON"))
        except (json.JSONDecodeError, RecursionError):
            return fetch_typed_table(file, spec.has_vectors)  # JSON Lines.
        if isinstance(document, Mapping):
            return _convert_mapping(document)
        if not all(isinstance(row, Mapping) for row in document):
            raise InputError("JSON must be one object from ids to lists or objects, or one object per row.")
    if not file.is_text:
        return fetch_typed_table(file, spec.has_vectors)
    dialect = _detect_side_dialect(file.read_sample(), spec)
    if not (rows := parse_data_rows(file, dialect)):
        return CellTable(["id"], [()])
    # Detects lines of `id feature feature ...`. In a table, a few rows of another width are errors.
    widths, header = Counter(len(row) for _, row in rows), dialect.header
    if dialect.separator == WHITESPACE:
        is_ragged = len(widths) > 1 and not any(map(spec.match_field, header or ()))
    else:
        is_ragged = not header and max(widths.values()) < 0.9 * len(rows)
    if is_ragged or (not header and spec.fields == ["feature"]):
        return build_cell_table(LIST_HEADER, [(number, [row[0], row[1:]]) for number, row in rows])
    width = get_modal_width([row for _, row in rows])
    return build_cell_table(header or [str(number) for number in range(1, width + 1)], rows)


def fetch_typed_table(source: Any, has_vectors: bool = False) -> CellTable:
    from jaxrec.data.readers.tables.database import connect
    from jaxrec.data.readers.tables.sources import open_relation

    with connect() as connection:
        names, relation = open_relation(connection, source)
        if has_vectors:  # A masked element, which is NULL, becomes None.
            return CellTable(names, [column.tolist() for column in relation.fetchnumpy().values()])
        return CellTable(names, list(zip(*relation.fetchall(), strict=True)) or [()] * len(names))


def parse_data_rows(file: InputFile, dialect: Dialect) -> list[tuple[int, list[str]]]:
    """Returns numbered rows, without repeats of the header or a rule of dashes under it."""
    rows = list(file.parse_rows(dialect))
    if not dialect.header:
        return rows
    if rows and not "".join(rows[0][1]).strip("-=+:"):
        del rows[0]
    return [(number, row) for number, row in rows if strip_padding(row) != dialect.header]


def build_cell_table(names: Sequence[str], rows: Sequence[tuple[int, Any]]) -> CellTable:
    columns = list(zip(*pad_rows(rows, len(names)), strict=True)) or [()] * len(names)
    line_numbers = [number for number, _ in rows]
    return CellTable(
        names, list(map(split_sequence_cells, names, columns)), lambda row: f"Line {line_numbers[row]}"
    )


def _convert_mapping(mapping: Mapping) -> CellTable:
    """Converts a mapping from each id to a list of categories, or to a mapping from fields to cells."""
    rows = [value if isinstance(value, Mapping) else {LIST_HEADER[1]: value} for value in mapping.values()]
    fields = list(dict.fromkeys(field for row in rows for field in row))
    ids, columns = list(mapping), ([row.get(field) for row in rows] for field in fields)
    return CellTable(["id", *map(str, fields)], [ids, *columns], lambda row: f"The id {ids[row]!r}")


def _detect_side_dialect(lines: list[str], spec: KeySpec) -> Dialect:
    """Selects the separator that yields the most known ids and fields, then finds the header or first row."""
    check_sample(lines)
    known_ids = spec.known_ids
    splits = {separator: [split_line(line, separator) for line in lines] for separator in SEPARATORS}

    def score_separator(separator: str) -> tuple[int, ...]:
        rows = [row for row in splits[separator] if len(row) > 1]
        is_regular = separator != WHITESPACE and len(rows) > sum(map(bool, splits[separator])) / 2
        id_count = sum(any(cell in known_ids for cell in row[:3]) for row in rows)
        field_count = sum(bool(spec.match_field(x)) for row in rows[:1] for x in row if not x.isdigit())
        # A table of new items has no known id, and | may separate the values of one field.
        return is_regular, field_count, id_count, separator != "|", len(rows)

    separator = max(splits, key=score_separator)
    rows = splits[separator][:MAX_TITLE_LINES]
    width = get_modal_width(list(filter(None, splits[separator])))
    has_numeric_ids = cells.is_majority(cells.has_digit(str(x)) for x in known_ids.ids[: cells.SAMPLE_SIZE])
    for index, row in enumerate(rows):
        names = strip_padding(row)
        if names and (row[0] in known_ids or (len(names) > 1 and cells.is_number(row[0]))):
            return Dialect("table", separator, index)
        # A title may have as many cells as the header below it.
        below = next(filter(None, rows[index + 1 :]), [""])
        is_data_below = below[0] in known_ids or cells.has_digit(below[0]) or any(map(cells.is_number, below))
        if has_numeric_ids and spec.has_id_name(below) and not is_data_below and not spec.has_id_name(names):
            continue
        has_field = any(spec.match_field(name) for name in names if not name.isdigit())
        if len(names) > 1 and (has_field or spec.find_id_column(names) is not None):
            return Dialect("table", separator, index + 1, names)
        if len(names) >= max(width, 2) and separator != WHITESPACE:
            if not has_numeric_ids:
                raise InputError(
                    f"Line {index + 1} may be a header or a row. Name the first column {spec.role}."
                )
            if cells.has_digit(row[0]):
                return Dialect("table", separator, index)
            return Dialect("table", separator, index + 1, names)
    return Dialect("table", separator)
