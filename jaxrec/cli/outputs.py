"""Streaming output files. Ids are exact in every format, and are text in workbooks and on terminals."""

import csv
import io
import json
import logging
import sys
import traceback
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, TextIO

from typer import Option

from jaxrec import filesystem
from jaxrec.cli.printing import format_cell, print_json
from jaxrec.errors import InputError

SUFFIXES = (".csv", ".tsv", ".json", ".parquet", ".xlsx")
MAX_SHEET_ROWS = 1 << 20
_SQL_TYPES = {str: "VARCHAR", int: "BIGINT", float: "FLOAT"}

OutputFile = Annotated[
    Path | None, Option(help="Output file: .csv, .tsv, .json, .parquet or .xlsx. Default: standard output.")
]
Columns = Mapping[str, type]
"""The type of each column by name: str, int or float."""
Rows = Iterable[Iterable[Any]]

logger = logging.getLogger(__name__)


def check_output_path(out: Path | None, *input_paths: str | Path | None) -> None:
    """Raises unless `out` is None, or has a supported suffix and is outside all `input_paths`."""
    if out is None:
        return
    filesystem.check_local_path(out)
    if out.suffix.lower() not in SUFFIXES:
        raise InputError(f"--out must end in {', '.join(SUFFIXES)}; got {out.name!r}.")
    if any(out.resolve().is_relative_to(Path(path).resolve()) for path in input_paths if path):
        raise InputError("--out must not be an input file or be inside the saved model.")


def is_json_output(out: Path | None, as_json: bool) -> bool:
    return as_json if out is None else out.suffix.lower() == ".json"


def report_output_file(out: Path | None, as_json: bool, **counts: int) -> None:
    if out is not None:
        logger.info("Wrote %s.", out)
        if as_json:
            print_json({"out": str(out), **counts})


def infer_id_type(ids: Iterable[Any]) -> type:
    return int if all(isinstance(raw_id, int) and abs(raw_id) < 2**63 for raw_id in ids) else str


def write_json(entries: Iterable[Any], out: Path | None) -> None:
    with _open_output(out) as file:
        file.write("[")
        for index, entry in enumerate(entries):
            file.write((",\n" if index else "\n") + json.dumps(entry))
        file.write("\n]\n")


def write_rows(columns: Columns, rows: Rows, out: Path | None) -> None:
    """Writes `rows` in the format of the suffix of `out`, or as CSV to standard output if `out` is None."""
    suffix = ".csv" if out is None else out.suffix.lower()
    if out is not None and suffix in _BINARY_WRITERS:
        with filesystem.replace_file(out) as path:
            _BINARY_WRITERS[suffix](columns, rows, path)
        return
    with _open_output(out) as file:
        writer = csv.writer(file, delimiter="\t" if suffix == ".tsv" else ",", lineterminator="\n")
        writer.writerow(columns)
        writer.writerows((map(format_cell, row) for row in rows) if file.isatty() else rows)


def _open_output(out: Path | None) -> AbstractContextManager[TextIO]:
    return nullcontext(sys.stdout) if out is None else filesystem.replace_text_file(out)


def _write_parquet(columns: Columns, rows: Rows, path: Path) -> None:
    import duckdb

    sql_types = {name: _SQL_TYPES[dtype] for name, dtype in columns.items()}
    with TemporaryDirectory(prefix="jaxrec-") as directory:
        csv_path = Path(directory, "rows")
        with csv_path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(rows)
        statement = f"""
            COPY (FROM read_csv(
                $source, auto_detect = false, header = false, columns = {sql_types},
                delim = ',', quote = '"', escape = '"', new_line = '\\r\\n'
            )) TO $target (FORMAT parquet, USE_TMP_FILE false)
        """
        try:
            with duckdb.connect(config={"temp_directory": directory}) as connection:
                connection.execute("SET enable_progress_bar = false")
                connection.execute(statement, {"source": str(csv_path), "target": str(path)})
        except duckdb.IOException as error:  # The message ends with the OS error, sometimes inside JSON.
            raise OSError(str(error).rpartition(": ")[2].partition('"')[0]) from error


def _write_workbook(columns: Columns, rows: Rows, path: Path) -> None:
    """Writes ids as text cells, since numeric cells lose digits."""
    import xlsxwriter

    archive = io.BytesIO()  # After a failed write, an on-disk archive raises again when garbage-collected.
    with TemporaryDirectory(prefix="jaxrec-") as directory:
        try:
            with xlsxwriter.Workbook(archive, {"constant_memory": True, "tmpdir": directory}) as workbook:
                _fill_sheet(workbook.add_worksheet(), columns, rows)
        except xlsxwriter.exceptions.FileCreateError as error:
            traceback.clear_frames(error.args[0].__traceback__)  # Closes its ZipFile while `archive` is open.
            raise error.args[0] from None
    path.write_bytes(archive.getbuffer())


def _fill_sheet(sheet: Any, columns: Columns, rows: Rows) -> None:
    sheet.write_row(0, 0, list(columns))
    for row_index, row in enumerate(rows, 1):
        if row_index == MAX_SHEET_ROWS:
            raise InputError(
                f"A spreadsheet holds {MAX_SHEET_ROWS:,} rows. Request fewer, or use .csv or .parquet."
            )
        for column_index, (name, cell) in enumerate(zip(columns, row, strict=True)):
            if columns[name] is float or name == "rank":
                sheet.write_number(row_index, column_index, float(cell))
            elif cell is not None:
                sheet.write_string(row_index, column_index, str(cell))


_BINARY_WRITERS = {".parquet": _write_parquet, ".xlsx": _write_workbook}
