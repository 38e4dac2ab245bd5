"""Tables of item vectors: a column of ids, and a column of lists or one column for each dimension."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from jaxrec.data.features import Features, SideTable
from jaxrec.data.fields import VECTOR_SAMPLE_ROWS, find_vector_row, parse_floats
from jaxrec.data.readers.cells import MISSING_MARKERS, is_number
from jaxrec.data.readers.columns.names import normalize_name
from jaxrec.data.readers.side_tables.cell_table import CellTable, encode_id_column, open_side_table
from jaxrec.data.readers.side_tables.keys import ROW_INDEX_NAMES, KeySpec
from jaxrec.errors import InputError

VECTOR_FIELD = "item_embeddings"
_DECIMAL_COMMAS = re.compile(r"\d,\d+[;|\s]+-?\d")


def read_vector_table(source: Any, spec: KeySpec, encoding: str | None, may_be_new: bool) -> SideTable:
    """Reads one vector for each id of `source`. An empty cell gives zeros, which stand for no vector."""
    with open_side_table(source, encoding, spec._replace(has_vectors=True)) as table:
        id_index, ids, row_ids = encode_id_column(table, spec, may_be_new)
        vectors, first_row = None, 0
        for row, cell in enumerate(_select_vector_cells(table, id_index)):
            if _is_missing(cell):
                continue
            location = table.locate_row(row)
            vector = _parse_vector(cell, location)
            if vectors is None:
                vectors, first_row = np.zeros((len(ids), len(vector)), np.float32), row
            if len(vector) != vectors.shape[1]:
                raise InputError(
                    f"{location} has a vector of length {len(vector)}, and all must have one length. "
                    f"{table.locate_row(first_row)} has {vectors.shape[1]}."
                )
            if (earlier := vectors[row_ids[row]]).any() and (earlier != vector).any():
                raise InputError(f"{location}: an earlier row gives this id another vector.")
            vectors[row_ids[row]] = vector
        if vectors is None or not vectors.any():
            raise InputError("All vectors of `item_embeddings` are empty or zero.")
    return SideTable(ids, Features.from_vectors([VECTOR_FIELD], "vector", vectors))


def _select_vector_cells(table: CellTable, id_index: int) -> Sequence[Any]:
    """Returns the only column of lists of numbers, or else the rows of a table of numbers."""
    indices = [i for i, name in enumerate(table.names) if normalize_name(name) not in ROW_INDEX_NAMES]
    samples = {
        index: list(islice((x for x in table.columns[index] if not _is_missing(x)), VECTOR_SAMPLE_ROWS))
        for index in indices
        if index != id_index
    }
    lists = [i for i, sample in samples.items() if any(len(parse_floats(cell)) > 1 for cell in sample)]
    if len(lists) > 1:  # Lists of integers are category codes.
        lists = [index for index in lists if find_vector_row(samples[index]) is not None] or lists
    if len(lists) > 1:
        names = ", ".join(repr(table.names[index]) for index in lists)
        raise InputError(f"Several columns hold lists of numbers: {names}. Keep one in `item_embeddings`.")
    if lists or len(samples) == 1:
        return table.columns[next(iter(lists or samples))]
    if not samples or not all(any(is_number(str(cell)) for cell in sample) for sample in samples.values()):
        raise InputError(
            "`item_embeddings` needs a column of ids, and a column of lists of numbers or only numeric columns."
        )
    return list(zip(*(table.columns[index] for index in samples), strict=True))


def _is_missing(cell: Any) -> bool:
    if isinstance(cell, tuple):  # A row of a table with one column for each dimension.
        return all(element in (None, "") for element in cell)
    if isinstance(cell, list | np.ndarray):
        return not np.size(cell) if isinstance(cell, np.ndarray) else not cell
    return isinstance(cell, str | float | None) and str(cell).strip("[] ").lower() in MISSING_MARKERS


def _parse_vector(cell: Any, location: str) -> np.ndarray:
    if isinstance(cell, str) and "..." in cell:
        raise InputError(f"{location}: the vector was abbreviated with '...'. Save the table as Parquet.")
    if isinstance(cell, str) and _DECIMAL_COMMAS.search(cell):
        raise InputError(f"{location}: {cell[:60]!r} seems to have decimal commas. Write decimal points.")
    try:
        with np.errstate(over="ignore"):
            numbers = np.ma.asarray(parse_floats(cell) if isinstance(cell, str) else cell, np.float32)
    except (TypeError, ValueError, OverflowError):
        numbers = np.ma.zeros(0, np.float32)
    if numbers.ndim != 1 or not len(numbers):
        raise InputError(f"{location}: {str(cell)[:60]!r} is not a list of numbers.")
    if not np.isfinite(vector := numbers.filled(np.nan)).all():
        raise InputError(f"{location}: the vector has a value that is missing, NaN, infinite or above 3e38.")
    return vector
