"""One DuckDB relation for each kind of source: delimited text, JSON, Parquet, Arrow or a data frame."""

import csv
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import duckdb
import numpy as np
from duckdb import DuckDBPyConnection as Connection, DuckDBPyRelation as Relation

from jaxrec.data.readers.cells import Samples
from jaxrec.data.readers.files import InputFile, create_temporary_path
from jaxrec.data.readers.tables.database import quote_literal, quote_path
from jaxrec.data.readers.text.dialect import Dialect
from jaxrec.data.readers.text.rows import WHITESPACE, pad_rows
from jaxrec.errors import InputError

DERIVED_DATE = "year-month-day"
_SPACES = " \t\u00a0\ufeff"
_QUOTED_NAME = re.compile(r'(^|(?<=[,;\t|]))"[\w .-]*"(?=[,;\t|]|$)')


class SourceTable(ABC):
    """A source's columns, followed by its partition keys and by the date of its year, month and day columns.

    Attributes:
        path: The file, for messages.
        header: The column names, if there are any.
        samples: The first cells of each column, as text.
        expressions: SQL for each column, over the source's columns `c0`, `c1`, ...
        metadata: Entries for `Interactions.source`.
    """

    def __init__(self, file: InputFile | None, header: Sequence[str] | None, samples: Samples):
        self.path, self.header = file.path if file else None, list(header) if header else None
        self.samples, self.expressions = list(samples), [f"c{index}" for index in range(len(samples))]
        self.metadata: dict[str, Any] = {"format": file.kind if file else "frame"}
        if self.header is None:
            return
        for key, value in file.partition.items() if file else ():
            if key.lower() not in map(str.lower, self.header):
                value = "" if value == "__HIVE_DEFAULT_PARTITION__" else value
                self.header.append(key)
                self.samples.append([value] * len(samples[0]))
                self.expressions.append(quote_literal(value))
        names = [name.lower() for name in self.header]
        parts = [names.index(name) for name in DERIVED_DATE.split("-") if name in names]
        dates = list(map("-".join, zip(*(self.samples[index] for index in parts), strict=True)))
        if dates and all(re.fullmatch(r"\d{4}(-0?[1-9]\d?){2}", date) for date in dates):
            self.header.append(DERIVED_DATE)
            self.samples.append(dates)
            self.expressions.append(" || '-' || ".join(f"TRY({self.expressions[i]}::INT)" for i in parts))

    @abstractmethod
    def iterate_relations(self, numeric_types: Mapping[int, str]) -> Iterator[Relation]:
        """Yields equivalent relations, the fastest first. Each but the last may raise on irregular rows."""

    def locate_row(self, row_index: int) -> str:
        return f"Row {row_index + 1}"


class TypedTable(SourceTable):
    """JSON, Parquet, Arrow or a data frame."""

    def __init__(self, connection: Connection, source: Any, sample_size: int):
        names, self.relation = open_relation(connection, source)
        rows = self.relation.limit(sample_size).project("coalesce(COLUMNS(*)::VARCHAR, '')").fetchall()
        samples = list(zip(*rows, strict=True)) or [()] * len(names)
        super().__init__(source if isinstance(source, InputFile) else None, names, samples)

    def iterate_relations(self, numeric_types: Mapping[int, str]) -> Iterator[Relation]:
        yield self.relation


def open_relation(connection: Connection, source: Any) -> tuple[list[str], Relation]:
    """Returns the names of a typed source's columns, such as `user.id`, and its relation of `c0`, `c1`, ..."""
    relation = (_open_file if isinstance(source, InputFile) else _open_frame)(connection, source)
    columns = list(enumerate(zip(relation.columns, relation.types, strict=True)))
    fields = [field for i, (name, data_type) in columns for field in _flatten_field(name, f"f{i}", data_type)]
    relation = relation.project(", ".join(f"#{index + 1} AS f{index}" for index, _ in columns))
    relation = relation.project(", ".join(f"{sql} AS c{index}" for index, (_, sql) in enumerate(fields)))
    return [name for name, _ in fields], relation


def _flatten_field(name: str, sql: str, data_type: Any) -> Iterator[tuple[str, str]]:
    """Yields the name and SQL of each leaf. A list of structs gives parallel lists."""
    if data_type.id == "struct":
        for key, child in data_type.children:
            yield from _flatten_field(f"{name}.{key}", f"struct_extract({sql}, {quote_literal(key)})", child)
    elif data_type.id == "list" and data_type.child.id == "struct":
        for leaf_name, leaf_sql in _flatten_field(name, "element", data_type.child):
            yield leaf_name, f"list_transform({sql}, lambda element: {leaf_sql})"
    else:
        yield name, sql


def _open_file(connection: Connection, file: InputFile) -> Relation:
    arguments = f"{quote_path(file.local_path)}, hive_partitioning = false"
    if file.kind == "parquet":
        return connection.sql(f"FROM read_parquet({arguments})")
    if file.kind == "arrow":
        from arro3.io import read_ipc, read_ipc_stream

        with file.local_path.open("rb") as stream:
            read_arrow = read_ipc if stream.read(6) == b"ARROW1" else read_ipc_stream
        try:
            return connection.from_arrow(read_arrow(str(file.local_path)).read_all())
        except Exception as error:  # arro3 has no exception class.
            raise InputError(f"The Arrow file cannot be read ({error}).") from error
    arguments += ", compression = 'uncompressed'"
    schema = connection.sql(f"FROM read_json({arguments}, sample_size = -1, field_appearance_threshold = 0)")
    if len(schema.columns) > 1000 or schema.types[0].id == "map":
        raise InputError('The JSON has ids as keys. Write one object per row, as in {"user": 1, "item": 2}.')
    types = map(quote_literal, map(str, map(_widen_to_text, schema.types)))
    columns = ", ".join(map("{}: {}".format, map(quote_literal, schema.columns), types))
    return connection.sql(f"FROM read_json({arguments}, columns = {{{columns}}})")


def _widen_to_text(data_type: Any) -> Any:
    """Maps non-numeric leaves to VARCHAR. DuckDB would parse JSON strings as UUIDs or day-first dates."""
    if data_type.id == "struct":
        return duckdb.struct_type({name: _widen_to_text(child) for name, child in data_type.children})
    if data_type.id == "list":
        return duckdb.list_type(_widen_to_text(data_type.child))
    return data_type if data_type.id in ("bigint", "ubigint", "hugeint", "double") else duckdb.string_type()


def _open_frame(connection: Connection, frame: Any) -> Relation:
    if hasattr(frame, "collect_schema"):  # DuckDB's own conversion of a Polars frame needs pyarrow.
        schema = frame.collect_schema()
        types = {name: _replace_null_type(schema[name]) for name in schema if "Null" in str(schema[name])}
        frame = SimpleNamespace(__arrow_c_stream__=frame.lazy().cast(types).collect().__arrow_c_stream__)
    elif hasattr(frame, "reset_index"):
        is_named = any(name is not None and name not in frame for name in frame.index.names)
        if is_named or (frame.index.dtype.kind == "M" and frame.index.name is None):
            frame = frame.reset_index(allow_duplicates=True)
    # From a sample, DuckDB would infer integers for a column of 7s with one "007".
    connection.execute(f"SET GLOBAL pandas_analyze_sample = {1 << 40}")
    if not isinstance(frame, np.ndarray | None):  # DuckDB would read each row of an array as a column.
        with suppress(duckdb.InvalidInputException):
            return connection.register("frame", frame).table("frame")
    raise InputError(
        f"Cannot read a {type(frame).__name__}. Pass a path, or a pandas, Polars or Arrow table; "
        "for lists, see Interactions.from_pairs and from_sequences."
    )


def _replace_null_type(data_type: Any) -> Any:
    """Maps Polars' Null type to String at any depth. DuckDB rejects the Arrow stream of a Null array."""
    import polars

    if isinstance(data_type, polars.Struct):
        return polars.Struct({field.name: _replace_null_type(field.dtype) for field in data_type.fields})
    if isinstance(data_type, polars.List | polars.Array):
        return polars.List(_replace_null_type(data_type.inner))
    return polars.String if data_type == polars.Null else data_type


class TextTable(SourceTable):
    """Delimited text. Ids are kept as written, so `007` and `7` are distinct."""

    def __init__(self, connection: Connection, file: InputFile, dialect: Dialect):
        super().__init__(file, dialect.header, dialect.samples)
        self.connection, self.file, self.dialect, self.width = connection, file, dialect, len(dialect.samples)
        self.metadata = dialect.to_metadata() | ({"format": "xlsx"} if file.kind == "xlsx" else {})

    def iterate_relations(self, numeric_types: Mapping[int, str]) -> Iterator[Relation]:
        skip_count, path = self.dialect.skip_count, self.file.local_path
        type_options = [numeric_types, {}] if numeric_types else [{}]
        if self.dialect.separator != WHITESPACE:
            # DuckDB miscounts skipped lines that have an open quote, or other line endings than the data.
            if skip_count > 1 or '"' in _QUOTED_NAME.sub("", "".join(self.file.read_sample(skip_count))):
                copy_path = create_temporary_path(self.file.temporary_directory)
                with path.open(encoding="utf-8") as text, copy_path.open("w", encoding="utf-8") as copy:
                    copy.writelines("\n" for _ in islice(text, skip_count))
                    shutil.copyfileobj(text, copy)
                path = copy_path
            yield from (self._read_csv(path, types, is_raw=True) for types in type_options)
        # DuckDB's parser is strict, so short rows, mixed line endings and literal quotes are normalized for it.
        path = create_temporary_path(self.file.temporary_directory)
        with path.open("w", encoding="utf-8", newline="") as copy:
            rows = pad_rows(self.file.parse_rows(self.dialect), self.width)
            csv.writer(copy, lineterminator="\n").writerows(rows)
        yield from (self._read_csv(path, types, is_raw=False) for types in type_options)

    def _read_csv(self, path: Path, types: Mapping[int, str], is_raw: bool) -> Relation:
        """Returns a relation that raises for a cell that does not match `types`, or has irregular quotes."""
        separator, skip_count = (self.dialect.separator, self.dialect.skip_count) if is_raw else (",", 0)
        columns = {f"c{i}": "DOUBLE" if types.get(i) == "DOUBLE" else "VARCHAR" for i in range(self.width)}
        integers, selected, is_filled, is_irregular = ["*"], [], [], ["false"]
        for index, cell in enumerate(columns):
            sql = cell
            if types.get(index) == "BIGINT":
                integers.append(f"{cell}::BIGINT AS n{index}")
                sql = f"CASE WHEN n{index}::VARCHAR <> {cell} THEN error('not canonical') ELSE n{index} END"
            elif is_raw and index not in types:
                # Trimming every cell would take longer than parsing the file.
                is_indented = f"{cell} < '!' OR prefix({cell}, '\u00a0') OR prefix({cell}, '\ufeff')"
                is_padded = " OR ".join(f"suffix({cell}, '{space}')" for space in _SPACES[:3])
                sql = f"if({is_indented} OR {is_padded}, trim({cell}, '{_SPACES}'), {cell})"
                is_irregular.append(_build_quote_check(cell, is_indented, separator, self.width))
            selected.append(f"{sql} AS {cell}")
            is_filled.append(f"{cell} IS NOT NULL" if index in types else f"{sql} <> ''")
        quote = quote_literal('"' if len(separator) == 1 else "")
        return self.connection.sql(f"""
            SELECT {", ".join(selected)} FROM (
                SELECT {", ".join(integers)} FROM read_csv(
                    {quote_path(path)}, columns = {columns}, skip = {skip_count}, auto_detect = false,
                    delim = {quote_literal(separator)}, quote = {quote}, escape = {quote}, header = false,
                    strict_mode = true, compression = 'none', hive_partitioning = false
                )
                WHERE CASE WHEN {" OR ".join(is_irregular)} THEN error('quotes')
                    {" ".join(map("WHEN {} THEN true".format, is_filled))} END
            )
        """)

    def locate_row(self, row_index: int) -> str:
        return f"Line {next(islice(self.file.parse_rows(self.dialect), row_index, None))[0]}"


def _build_quote_check(cell: str, is_indented: str, separator: str, width: int) -> str:
    """Returns SQL for a cell that kept its quotes because spaces precede them, or that may contain rows."""
    separator_count = f"len(string_split({cell}, {quote_literal(separator)})) - 1"
    line_count = rf"len(regexp_extract_all({cell}, '[\r\n][^\r\n]'))"
    return f"""CASE
        WHEN contains({cell}, chr(10)) OR contains({cell}, chr(13))
        THEN {separator_count} = {width - 1} * {line_count}
        WHEN {is_indented} THEN prefix(ltrim({cell}, '{_SPACES}'), '"')
    END"""
