"""Loading the used columns of one or several tables into the table `events`."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

import duckdb

from jaxrec.data.interactions import check_event_count
from jaxrec.data.readers import cells
from jaxrec.data.readers.columns.names import normalize_name
from jaxrec.data.readers.columns.roles import Schema, infer_schema
from jaxrec.data.readers.files import InputFile
from jaxrec.data.readers.options import ReadOptions
from jaxrec.data.readers.tables.database import EventTable, translate_duckdb_errors
from jaxrec.data.readers.tables.sources import Connection, Relation, SourceTable, TextTable, TypedTable
from jaxrec.data.readers.text.dialect import Dialect
from jaxrec.errors import InputError

# Text takes twice the time and memory of numbers, so a column whose sample matches gets the last matching type.
_NUMERIC_TYPES = [
    ("time", rf"(?!{cells.COMPACT_DATE}$)\d{{9,13}}(\.\d+)?", "DOUBLE"),
    ("value", rf"(?!{cells.AMBIGUOUS_NUMBER}$)-?\d+(\.\d+)?", "DOUBLE"),
    *((role, r"0|[1-9]\d{0,17}|[1-8]\d{18}", "BIGINT") for role in ("user", "item", "session", "value")),
]
_HINT = "All files must have the same columns. Select some with a pattern, such as 'logs/*.csv'."


def open_tables(connection: Connection, sources: Sequence[tuple[Any, Dialect | None]]) -> list[SourceTable]:
    """Returns the tables that have rows. A source is a file, with its dialect if it is text, or a data frame."""
    tables: list[SourceTable] = []
    first, first_dialect = sources[0]
    for source, dialect in sources:
        if bool(dialect) != bool(first_dialect):
            raise InputError(f"{source.path} is {source.kind} and {first.path} is not. Do not mix formats.")
        with translate_duckdb_errors(source.path if isinstance(source, InputFile) else None):
            if dialect:
                tables.append(TextTable(connection, source, dialect))
            else:  # Inference uses only the first sample, and thousands of full samples would exhaust memory.
                is_first = not any(table.samples[0] for table in tables)
                tables.append(TypedTable(connection, source, cells.SAMPLE_SIZE if is_first else 10))
    # Parquet files state their row counts, so too many rows are rejected before any is read.
    relations = (x.relation for x in tables if isinstance(x, TypedTable) and x.metadata["format"] != "json")
    check_event_count(sum(map(len, relations)))
    return [table for table in tables if table.samples[0]] or tables[:1]


def load_tables(connection: Connection, tables: Sequence[SourceTable], options: ReadOptions) -> EventTable:
    """Infers the schema from the first table, and matches the columns of the others to it by name."""
    with translate_duckdb_errors(tables[0].path):
        schema = infer_schema(tables[0].header, tables[0].samples, options)
    offsets = [0]
    for table in tables:
        with translate_duckdb_errors(table.path):
            indices = _match_columns(table, tables[0], schema, options)
            selected = ", ".join(f"{table.expressions[i]} AS c{index}" for index, i in indices.items())
            for relation in table.iterate_relations(_infer_numeric_types(table, indices, schema, options)):
                try:
                    _append_relation(connection, relation.project(selected), schema, table is tables[0])
                    break
                except (duckdb.InvalidInputException, duckdb.ConversionException) as error:
                    last_error = error
            else:
                raise last_error
            offsets.append(len(connection.table("events")))

    def locate_row(row_index: int) -> str:
        index = bisect_right(offsets, row_index) - 1
        location = tables[index].locate_row(row_index - offsets[index])
        return f"{tables[index].path}: {location}" if len(tables) > 1 else location

    return EventTable(connection, schema, locate_row)


def _match_columns(
    table: SourceTable, first: SourceTable, schema: Schema, options: ReadOptions
) -> dict[int, int]:
    """Returns the index in `table` of each used column of `first`."""
    if table.header is None:
        separators = {other.metadata["separator"] for other in (table, first)}
        if first.header or len(table.samples) != len(first.samples) or len(separators) > 1:
            raise InputError(f"It has no header, and its columns differ from the first file's. {_HINT}")
    if table.header is None or table.header == first.header:
        return {index: index for index in schema.used_indices}
    names = list(map(normalize_name, table.header))
    for index in schema.used_indices:
        if normalize_name(schema.names[index]) not in names:
            raise InputError(f"There is no column {schema.names[index]!r}, as in the first file. {_HINT}")
    extra_roles = infer_schema(table.header, table.samples, options).roles.keys() - schema.roles.keys()
    if role := min(extra_roles & {"time", "value", "event"}, default=None):
        raise InputError(f"It has {role}s, and the first file has none. Pass `{role}='none'`.")
    return {index: names.index(normalize_name(schema.names[index])) for index in schema.used_indices}


def _infer_numeric_types(
    table: SourceTable, indices: Mapping[int, int], schema: Schema, options: ReadOptions
) -> dict[int, str]:
    types = {}
    for role, pattern, data_type in _NUMERIC_TYPES:
        index = schema.roles.get(role)
        if index is None or index in schema.context or (role == "time" and options.time_format):
            continue
        sample = list(filter(None, table.samples[indices[index]]))
        if sample and all(map(re.compile(pattern).fullmatch, sample)):
            types[indices[index]] = data_type
    return types


def _append_relation(connection: Connection, relation: Relation, schema: Schema, is_first: bool) -> None:
    """Appends `relation` to the table `events`, widening the column types as needed."""
    if is_first:
        relation.create("events")
        return
    types = connection.table("events").types
    for index, old, new in zip(schema.used_indices, types, relation.types, strict=True):
        is_id = index in (schema.roles["user"], schema.roles["item"])
        if is_id and {old.id, new.id} in ({"varchar", "float"}, {"varchar", "double"}):
            name = schema.names[index]
            raise InputError(f"Column {name!r} has floats in one file and text in another. Save ids as text.")
        if old != new:
            common_type = connection.sql(f"SELECT NULL::{old} UNION ALL SELECT NULL::{new}").types[0]
            connection.execute(f"ALTER TABLE events ALTER c{index} TYPE {common_type}")
    relation.insert_into("events")
