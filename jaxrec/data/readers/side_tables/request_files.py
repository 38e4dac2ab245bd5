"""Files that accompany a request: a list of items, their titles, and pairs to rate."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrec.data.features import Features, FieldKind
from jaxrec.data.fields import encode_field
from jaxrec.data.readers.cells import SAMPLE_SIZE
from jaxrec.data.readers.columns.names import normalize_name
from jaxrec.data.readers.columns.roles import infer_schema
from jaxrec.data.readers.files import InputFile
from jaxrec.data.readers.options import Column, ReadOptions
from jaxrec.data.readers.side_tables import cell_table
from jaxrec.data.readers.side_tables.cell_table import LIST_HEADER, CellTable
from jaxrec.data.readers.side_tables.keys import KeySpec, check_id_format
from jaxrec.data.readers.text.dialect import detect_dialect
from jaxrec.data.readers.text.rows import check_sample
from jaxrec.data.vocabulary import Id, Vocabulary
from jaxrec.errors import InputError

_TITLE_NAMES = ("title", "name", "movietitle", "productname", "itemname", "label", "description")

logger = logging.getLogger(__name__)


def read_item_list(path: Path, items: Vocabulary, encoding: str | None = None) -> list[str]:
    """Reads one id per line, one line of ids, or a table of items. Unknown ids are kept."""
    spec = KeySpec("item", items)
    with cell_table.open_file(path, encoding, spec.is_header) as file:
        if (ids := _read_flat_list(file, items)) is not None:
            check_id_format(ids, items)
            return ids
        table = cell_table.read_side_file(file, spec)
        index = _find_item_column(table, spec)
        # A first row that begins with a word was parsed as a header.
        header_ids = [table.names[index]] if table.has_header and table.names[index] in items else []
        return header_ids + list(_read_ids_by_row(table, index, spec, path).values())


def read_titles(path: Path, items: Vocabulary, encoding: str | None = None) -> dict[str, str]:
    """Returns the title of each item id: the column with a title-like name, or else the one after the ids."""
    spec = KeySpec("item", items, fields=_TITLE_NAMES)
    with cell_table.open_file(path, encoding, spec.is_header) as file:
        table = cell_table.read_side_file(file, spec)
        id_index = spec.find_id_column(table.names) or 0
        ids = _read_ids_by_row(table, id_index, spec, path)
        if not ids or len(table.names) < 2:
            raise InputError("The table needs rows of items and their titles.")
        titles = table.columns[_find_title_column(table, id_index, spec)]
    return {
        item_id: " ".join(map(str, title)) if isinstance(title, list) else str(title)
        for row, item_id in ids.items()
        if (title := titles[row]) is not None
    }


def read_pairs(
    path: Path,
    fields: Mapping[str, FieldKind],
    encoding: str | None = None,
    *,
    user: Column | None = None,
    item: Column | None = None,
    like: Mapping[str, Any] | None = None,
) -> tuple[list[Id], list[Id], Features | None]:
    """Returns each row's user, item and context `fields`, in file order, from a table of interactions."""
    columns = {"user": user, "item": item, "value": "none", "event": "none", "session": "none"}
    options = ReadOptions(columns, order="file", like=like or {})
    with cell_table.open_file(path, encoding, options.is_header) as file:
        if file.is_text:
            dialect = detect_dialect(file.read_sample(), "table", options)
            schema = infer_schema(dialect.header, dialect.samples, options)
            table = cell_table.build_cell_table(schema.names, cell_table.parse_data_rows(file, dialect))
        else:
            table = cell_table.fetch_typed_table(file)
            samples = [list(map(str, column[:SAMPLE_SIZE])) for column in table.columns]
            schema = infer_schema(table.names, samples, options)
        table.check_not_empty()
        indices = schema.roles["user"], schema.roles["item"]
        encoded = [table.encode_ids(i, as_integers=not isinstance(table.columns[i][0], str)) for i in indices]
        spec = KeySpec("item", encoded[1][0], fields=list(fields))
        context = [
            encode_field(field, fields[field], table.columns[index], table.locate_row)
            for index, field in enumerate(map(spec.match_field, table.names))
            if field is not None and index not in indices
        ]
    users, items = (ids.ids[codes].tolist() for ids, codes in encoded)
    return users, items, Features.stack_columns(context) if context else None


def _read_flat_list(file: InputFile, items: Vocabulary) -> list[str] | None:
    """Returns every cell, or None if the file must be read as a table."""
    if not file.is_text and (file.kind != "json" or "{" in "".join(file.read_sample())):
        return None
    check_sample(lines := list(file.iterate_lines()))
    rows = [row for line in map(str.strip, lines) if line and (row := _split_ids(line, items))]
    ids = [item_id for row in rows for item_id in row]
    if len(rows) < 2:
        return ids
    is_table = len(rows[0]) > 1 or 2 * sum(len(row) > 1 for row in rows) >= len(rows)
    is_wrapped = len({len(row) for row in rows}) > 1 and all(item_id in items for item_id in ids)
    return ids if is_wrapped or (not is_table and any(item_id in items for item_id in ids)) else None


def _split_ids(line: str, items: Vocabulary) -> list[str]:
    """Splits a line into ids, ignoring the brackets and quotes of a printed list. A known id is never split."""
    for text in (line, line.strip(",;\t ").strip('"')):
        if text in items:
            return [text]
    ids = []
    for part in map(str.strip, re.split(r"[,;\t|]|::", line)):
        cell = part.strip('"') if part.strip('"') in items else part.strip("[]'\" ")
        are_ids = cell not in items and all(word in items or word.isdecimal() for word in cell.split())
        ids += cell.split() if are_ids else [cell]
    return ids


def _find_title_column(table: CellTable, id_index: int, spec: KeySpec) -> int:
    if not table.has_header or table.names == LIST_HEADER:
        return id_index + 1
    indices = {normalize_name(name): index for index, name in enumerate(table.names) if index != id_index}
    candidates = (
        [name for name in _TITLE_NAMES if name in indices][:1]
        or [name for name in indices if "title" in name]
        or [name for name in indices if name.endswith("name") and spec.is_header([name])]
    )
    if len(candidates) != 1:
        names = ", ".join(table.names[index] for index in indices.values())[:200]
        raise InputError(f"Cannot infer which column has the titles. Name it title; the columns are {names}.")
    return indices[candidates[0]]


def _find_item_column(table: CellTable, spec: KeySpec) -> int:
    """Returns the column with an item-like name, or else the only one with known ids."""
    items, remainders = spec.known_ids, table.columns[1] if table.names == LIST_HEADER else ()
    if any(cell in items for remainder in remainders if isinstance(remainder, list) for cell in remainder):
        raise InputError("Some lines continue with more items, which is ambiguous. Put one id on each line.")
    index = spec.find_id_column(table.names)
    if index is not None and normalize_name(table.names[index]) != "id":
        return index
    indices = [index for index, column in enumerate(table.columns) if any(cell in items for cell in column)]
    if len(indices) > 1:
        names = " and ".join(repr(table.names[index]) for index in indices[:2])
        hint = "Rename one of them to 'item', or list only the ids."
        raise InputError(f"The columns {names} may both hold the items. {hint}")
    return indices[0] if indices else 0


def _read_ids_by_row(table: CellTable, index: int, spec: KeySpec, path: Path) -> dict[int, str]:
    """Returns the id of each row index. Warns about rows without an id, and raises if no row has one."""
    name, column = table.names[index], table.columns[index]
    is_empty = [cell in ("", None) or cell != cell for cell in column]
    rows = [row for row, flag in enumerate(is_empty) if not flag] or list(range(len(column)))
    if len(rows) < len(column):
        location = table.locate_row(is_empty.index(True))
        logger.warning("%s: %s has no id. Skipped rows without an id: %d.", path, location, sum(is_empty))
    nonempty = CellTable([name], [[column[row] for row in rows]], lambda i: table.locate_row(rows[i]))
    ids, codes = nonempty.encode_ids(0)
    spec.check_ids(ids, name)
    return dict(zip(rows, ids.ids[codes].tolist(), strict=True))
