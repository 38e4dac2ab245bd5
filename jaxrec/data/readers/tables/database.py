"""A temporary DuckDB database, and the table of events in it."""

import glob
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

import duckdb
import numpy as np

from jaxrec.data.array_utils import iter_slices
from jaxrec.data.readers.columns.roles import Schema
from jaxrec.data.readers.files import translate_file_errors
from jaxrec.errors import InputError

FETCH_CHUNK_SIZE = 1 << 23
# DuckDB spills to the temporary directory above this memory limit, which grows with the thread count.
BASE_MEMORY_MIB, THREAD_MEMORY_MIB = 1536, 192


@contextmanager
def connect() -> Iterator[duckdb.DuckDBPyConnection]:
    """Yields a connection to an in-memory database that installs no extensions."""
    with TemporaryDirectory(prefix="jaxrec-") as directory:
        config: Any = {"autoinstall_known_extensions": False, "temp_directory": str(Path(directory, "spill"))}
        with duckdb.connect(config=config) as connection, translate_duckdb_errors(None):
            ((thread_count,),) = connection.execute("SELECT current_setting('threads')").fetchall()
            memory_mib = BASE_MEMORY_MIB + THREAD_MEMORY_MIB * thread_count
            connection.execute(f"SET memory_limit = '{memory_mib}MiB'")
            connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            yield connection


@contextmanager
def translate_duckdb_errors(path: Path | None) -> Iterator[None]:
    with translate_file_errors(path):
        try:
            yield
        except duckdb.Error as error:
            raise InputError(f"The table cannot be read ({str(error).splitlines()[0].strip()}).") from error


def quote_literal(text: str) -> str:
    """Returns `text` as an SQL string."""
    return "'" + text.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


def quote_path(path: Path) -> str:
    """Returns an SQL string that matches only `path`, since DuckDB's readers expand glob patterns."""
    return quote_literal(glob.escape(str(path)))


@dataclass
class EventTable:
    """The table `events`, in the source's row order. Its column `c3` is the source's column with index 3.

    Attributes:
        connection: The database.
        schema: The role of each column.
        locate_row: Maps the index of a source row to its description, such as "Line 7".
        source_row: The SQL expression for that index.
    """

    connection: duckdb.DuckDBPyConnection
    schema: Schema
    locate_row: Callable[[int], str]
    source_row: str = "rowid"

    def fetch_rows(self, query: str) -> list[Any]:
        return self.connection.execute(query).fetchall()

    def fetch_scalar(self, query: str) -> Any:
        return self.fetch_rows(query)[0][0]

    def count_rows(self, condition: str = "true") -> int:
        return self.fetch_scalar(f"SELECT count(*) FROM events WHERE {condition}")

    def get_type(self, index: int) -> str:
        """Returns the column's type. An ENUM counts as VARCHAR."""
        (data_type,) = self.connection.sql(f"SELECT c{index} FROM events").types
        return "VARCHAR" if data_type.id == "enum" else str(data_type)

    def rewrite_rows(self, expressions: Mapping[int, str], condition: str = "true") -> None:
        """Replaces columns by `expressions`, in the rows that meet `condition`."""
        indices = self.schema.used_indices
        selected = ", ".join(f"{expressions.get(i, f'events.c{i}')} AS c{i}" for i in indices)
        query = f"SELECT {self.source_row} AS source_row, {selected} FROM events WHERE {condition}"
        self.connection.execute(f"CREATE OR REPLACE TABLE events AS {query}")
        self.source_row = "source_row"

    def fetch_column(self, expression: str) -> np.ndarray:
        """Returns `expression` for each row, masked where it is NULL."""
        row_count = self.count_rows()
        for chunk, query in _iterate_chunks(row_count):
            result = self.connection.execute(f"SELECT {expression} AS x FROM {query}").fetchnumpy()["x"]
            if not chunk.start:
                values, is_null = np.empty(row_count, result.dtype), np.zeros(row_count, bool)
            values[chunk] = result
            if np.ma.is_masked(result):
                is_null[chunk] = np.ma.getmask(result)
        return np.ma.array(values, mask=is_null) if is_null.any() else values

    def encode_column(self, expression: str, is_sorted: bool = False) -> np.ndarray:
        """Creates the table `ids` of distinct values, and returns each row's index in it, or -1 for NULL."""
        execute, codes = self.connection.execute, np.full(self.count_rows(), -1, np.int32)
        distinct = f"SELECT DISTINCT {expression} AS id FROM events WHERE id IS NOT NULL"
        execute(f"CREATE OR REPLACE TABLE ids AS {distinct} {'ORDER BY id' if is_sorted else ''}")
        for _, query in _iterate_chunks(len(codes)):
            # A join may reorder rows; scattering them is cheaper than sorting them.
            pairs = f"SELECT row_index::INT, ids.rowid::INT FROM {query} JOIN ids ON id = {expression}"
            row_indices, chunk_codes = execute(pairs).fetchnumpy().values()
            codes[row_indices] = chunk_codes
        return codes

    def fetch_distinct_values(self) -> list[Any]:
        return [value for (value,) in self.fetch_rows("FROM ids ORDER BY rowid")]

    def locate_event(self, row: int | np.integer) -> str:
        return self.locate_row(self.fetch_scalar(f"SELECT {self.source_row} FROM events WHERE rowid = {row}"))

    def reject_rows(self, condition: str, index: int, message: str) -> None:
        """Raises for the first row that meets `condition`, if there is one."""
        if (row := self.fetch_scalar(f"SELECT min(rowid) FROM events WHERE {condition}")) is not None:
            self.raise_row_error(row, index, message)

    def raise_row_error(self, row: int | np.integer, index: int, message: str) -> NoReturn:
        """Raises an `InputError` that names the row and column. `{cell}` in `message` becomes the cell."""
        cell = self.fetch_scalar(f"SELECT c{index}::VARCHAR FROM events WHERE rowid = {row}") or ""
        cell = cell.removesuffix(".0") if self.get_type(index) == "DOUBLE" else cell
        message = message.replace("{cell}", repr(cell[:60]))
        raise InputError(f"{self.locate_event(row)}, column {self.schema.names[index]!r}: {message}")


def _iterate_chunks(row_count: int) -> Iterator[tuple[slice, str]]:
    """Yields row ranges and their subqueries. Fetching copies a result twice or more, so chunks bound memory."""
    for chunk in iter_slices(row_count, FETCH_CHUNK_SIZE):
        condition = f"rowid >= {chunk.start} AND rowid < {chunk.stop}"
        yield chunk, f"(SELECT rowid AS row_index, * FROM events WHERE {condition}) AS events"
