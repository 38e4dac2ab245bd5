"""Tables of item or user features: a column of ids, and a column for each field."""

import difflib
import logging
import os
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrec.data.features import Features, FieldKind, SideTable
from jaxrec.data.fields import encode_field, find_vector_row, parse_column_spec
from jaxrec.data.readers.side_tables.cell_table import CellTable, encode_id_column, open_side_table
from jaxrec.data.readers.side_tables.keys import KeySpec
from jaxrec.data.readers.side_tables.text_columns import embed_text_fields, join_texts, match_text_columns
from jaxrec.data.vocabulary import Vocabulary
from jaxrec.errors import InputError

logger = logging.getLogger(__name__)


class _Column(NamedTuple):
    """A table's column at `position`, from 0. A `kind` of None is inferred from the cells."""

    position: int
    field: str
    kind: FieldKind | None


def read_side_table(
    source: Any,
    role: str,
    known_ids: Vocabulary,
    encoding: str | None,
    *,
    id_name: str = "",
    like: Features | None = None,
    text_columns: Sequence[str | int] = (),
    text_model: str | os.PathLike | None = None,
    skips_vectors: bool = False,
) -> SideTable:
    """Reads the features of items or users.

    Args:
        source: A path, a data frame or a mapping.
        role: "item" or "user".
        known_ids: The ids of that role in the interaction data.
        encoding: The encoding of a text file.
        id_name: The name of the id column in the interaction data.
        like: The features that a model was trained on, if the table is for that model.
        text_columns: The columns to embed. With `like`, they are its text fields.
        text_model: The sentence encoder, or None for the default.
        skips_vectors: Whether to ignore a column of float vectors, which is otherwise an error.

    Returns:
        The table's distinct ids, and one row of features for each.
    """
    fields = [] if like is None else [field for field, kind in like.fields.items() if kind != "vector"]
    spec = KeySpec(role, known_ids, id_name, fields)
    with open_side_table(source, encoding, spec) as table:
        id_index, ids, row_ids = encode_id_column(table, spec, may_be_new=like is not None)
        columns = _select_columns(table, id_index, spec, like)
        if like is None:
            text_fields = match_text_columns(text_columns, {x.field: x.position for x in columns})
        else:
            text_fields = [field for field in fields if like.fields[field] == "text"]
        cells = {column.field: table.columns[column.position] for column in columns}
        texts = join_texts([cells[field] for field in text_fields if field in cells], row_ids)
        parts = [
            _encode_column(table, column, row_ids)
            for column in columns
            if column.field not in text_fields
            and not (skips_vectors and find_vector_row(cells[column.field]) is not None)
        ]
        if like is None:  # A feature of a single id, such as a title, adds nothing to the id.
            parts = [part.drop_rare_features(2) for part in parts]
            _check_has_features(parts, text_fields, texts, role)
    if any(texts):
        parts.append(embed_text_fields(text_fields, texts, text_model))
    return SideTable(ids, Features.stack_columns(parts) if like is None else like.conform(parts, len(ids)))


def _select_columns(table: CellTable, id_index: int, spec: KeySpec, like: Features | None) -> list[_Column]:
    """Returns all columns but the ids, or those that are fields of `like`."""
    columns, indices, ignored_names, role = [], dict[str, int](), [], spec.role
    for index, name in enumerate(table.names):
        if index == id_index:
            continue
        field, kind = parse_column_spec(name)
        if like is not None:
            if (match := spec.match_field(name)) is None:
                ignored_names.append(name)
                continue
            field, kind = match, like.fields[match]
        if field and indices.setdefault(field, index) != index:
            raise InputError(f"Columns {indices[field] + 1} and {index + 1} are both {field!r}. Rename one.")
        columns.append(_Column(index, field, kind))
    if like is not None:
        if not columns:
            raise InputError(f"The table has none of the model's {role} features: {', '.join(spec.fields)}.")
        _report_missing_fields(like, indices, ignored_names, role)
    return columns


def _check_has_features(parts: list[Features], text_fields: list[str], texts: list[str], role: str) -> None:
    if text_fields and not any(texts):
        raise InputError(f"No {role} has text in the columns of `item_text`: {', '.join(text_fields)}.")
    if not (text_fields or any(len(part.names) for part in parts)):
        advice = ", or embed its text with `item_text=`" if role == "item" else ""
        raise InputError(
            f"No two {role}s share a feature. Pass a table with columns such as genre or price{advice}."
        )


def _report_missing_fields(
    like: Features, fields: Collection[str], ignored_names: list[str], role: str
) -> None:
    """Warns about a missing field, or raises if one of `ignored_names` is close to its name."""
    used_indices = set(like.field_indices.tolist())  # A title, for example, yielded no feature.
    used_fields = [
        x for i, (x, kind) in enumerate(like.fields.items()) if i in used_indices or kind == "text"
    ]
    missing = [field for field in used_fields if field not in fields]
    for name in ignored_names:
        if matches := difflib.get_close_matches(parse_column_spec(name)[0], missing, n=1, cutoff=0.8):
            raise InputError(f"The model has no {role} feature {name!r}. Did you mean {matches[0]!r}?")
    if missing:
        note = f" It ignores {', '.join(ignored_names)}." if ignored_names else ""
        logger.warning("The model reads %s, which the table of %ss lacks.%s", ", ".join(missing), role, note)


def _encode_column(table: CellTable, column: _Column, row_ids: np.ndarray) -> Features:
    """Returns one row per id: the union of its categories, or the number on which its rows agree."""
    features = encode_field(column.field, column.kind, table.columns[column.position], table.locate_row)
    ((name, kind),) = features.fields.items()
    if kind == "category":
        return features.union_by_group(row_ids)
    first_rows = features.take(np.unique(row_ids, return_index=True)[1])
    if len(rows := (first_rows.take(row_ids).matrix != features.matrix).nonzero()[0]):
        raise InputError(
            f"{table.locate_row(rows[0])}, column {name!r}: an earlier row gives this id another number."
        )
    return first_rows
