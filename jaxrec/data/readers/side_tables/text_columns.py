"""The columns of a feature table that a sentence encoder embeds."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxrec.data.features import Features
from jaxrec.data.fields import parse_column_spec
from jaxrec.data.readers.cells import MISSING_MARKERS
from jaxrec.data.readers.columns.names import normalize_name
from jaxrec.errors import InputError, suggest_choice


def match_text_columns(columns: Sequence[str | int], field_indices: Mapping[str, int]) -> list[str]:
    """Returns the distinct fields that `columns` select, by name or by 1-based number."""
    fields = {str(index + 1): field for field, index in field_indices.items()}
    fields |= {normalize_name(field): field for field in field_indices} | {x: x for x in field_indices}
    selected = []
    for column in columns:
        name = parse_column_spec(str(column))[0]
        if not (field := fields.get(name) or fields.get(normalize_name(name) or name)):
            advice = suggest_choice(name, list(field_indices))
            raise InputError(f"`item_text` names {column!r}, which is not a feature column. {advice}")
        selected.append(field)
    return list(dict.fromkeys(selected))


def join_texts(columns: Sequence[Sequence[Any]], row_ids: np.ndarray) -> list[str]:
    """Returns the text of each id: the distinct cells of its rows, one per line. No `columns` give no texts."""
    lines: list[dict[str, None]] = [{} for _ in range(row_ids.max() + 1 if columns else 0)]
    for column in columns:
        for row_id, cell in zip(row_ids.tolist(), column, strict=True):
            lines[row_id][_format_cell(cell)] = None
    return ["\n".join(filter(None, id_lines)) for id_lines in lines]


def embed_text_fields(
    fields: Sequence[str], texts: list[str], text_model: str | os.PathLike | None
) -> Features:
    """Returns one row for each of `texts`. An empty text has no vector."""
    from jaxrec.data.embeddings.cache import embed_texts  # Other data does not wait for Rich and SQLite.
    from jaxrec.data.embeddings.encoder import resolve_text_model

    name, has_text = resolve_text_model(text_model), np.array(list(map(bool, texts)))
    features = Features.from_vectors(fields, "text", embed_texts(list(filter(None, texts)), name))
    return replace(features, text_model=name).take(np.where(has_text, has_text.cumsum() - 1, -1))


def _format_cell(cell: Any) -> str:
    """Joins a list's elements, and collapses white space. A missing value is empty."""
    if isinstance(cell, Iterable) and not isinstance(cell, str | bytes):
        cell = " ".join(str(element) for element in cell if element is not None)
    text = " ".join(str(cell).split())
    return "" if text.lower() in MISSING_MARKERS else text
