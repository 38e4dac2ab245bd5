"""Expanding paths to files, and preparing each as an uncompressed local file of a known kind."""

import bz2
import csv
import glob
import gzip
import io
import json
import lzma
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote
from uuid import uuid4

from jaxrec.data.readers.cells import SAMPLE_SIZE
from jaxrec.data.readers.text.dialect import Dialect
from jaxrec.data.readers.text.rows import MAX_TITLE_LINES, NumberedRows, parse_rows
from jaxrec.errors import InputError
from jaxrec.limits import MAX_LINE_LENGTH, check_size

if sys.version_info >= (3, 14):
    from compression import zstd
else:  # DuckDB reads Zstandard too, but does not notice a truncated file.
    from backports import zstd

Partition = Mapping[str, str]
"""The keys and values of the Hive directories above a file, such as `date=2024-03-05`."""
HeaderPredicate = Callable[[list[str]], bool]

_BACKUP_SUFFIX = re.compile(r"(\.(gz|bz2|xz|zst|zip|bak|orig)|~)+$")
_CODECS: dict[bytes, Any] = {rb"\x1f\x8b": gzip, rb"BZh\d": bz2, rb"\xfd7zXZ": lzma, rb"\(\xb5/\xfd": zstd}
_DECODING_ERRORS = (
    EOFError,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
    zipfile.BadZipFile,
    json.JSONDecodeError,
)
_BINARY_KINDS = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_JSON_START = re.compile(r"""\s*((//|#).*\n\s*)*(\{\s*["'}]|\[\s*[][{"]|\[\s*\d+\s*[],])""")


@dataclass(frozen=True)
class InputFile:
    """A file that is ready to parse.

    Attributes:
        path: The path that the user gave, for messages.
        local_path: The file or a copy of it: seekable, uncompressed and, if it is text, UTF-8.
        kind: "text", "xlsx", "json", "parquet" or "arrow".
        temporary_directory: The directory for further copies.
        partition: The Hive partition of `path`.
    """

    path: Path
    local_path: Path
    kind: str
    temporary_directory: Path
    partition: Partition

    @property
    def is_text(self) -> bool:
        """Whether `local_path` has lines of text. A worksheet has been converted to CSV."""
        return self.kind in ("text", "xlsx")

    def read_sample(self, line_count: int = SAMPLE_SIZE) -> list[str]:
        return list(islice(self.iterate_lines(), line_count))

    def parse_rows(self, dialect: Dialect) -> NumberedRows:
        """Yields the line number and the cells of each row of data."""
        lines, width = self.iterate_lines(dialect.skip_count), len(dialect.header or dialect.samples)
        return parse_rows(lines, dialect.separator, dialect.skip_count, width)

    def iterate_lines(self, skip_count: int = 0) -> Iterator[str]:
        with self.local_path.open(encoding="utf-8") as file:
            for line in islice(iter(partial(file.readline, MAX_LINE_LENGTH + 1), ""), skip_count, None):
                if len(line) > MAX_LINE_LENGTH:
                    _check_line_length(len(line))
                yield line.removeprefix("\ufeff")  # Concatenated files have a byte-order mark each.


def list_files(sources: Sequence[str | os.PathLike]) -> dict[Path, Partition]:
    """Expands directories and glob patterns, each in natural order: `part-2` precedes `part-10`."""
    files: dict[Path, Partition] = {}
    originals: dict[str, Path] = {}
    for source in map(Path, sources):
        paths = [source]
        with translate_file_errors(source):
            if source.is_dir():
                paths = _drop_removed_files(list(_walk_directory(source, set())))
            elif glob.has_magic(str(source)) and not os.path.lexists(source):
                matches = map(Path, glob.glob(str(source), recursive=True))  # noqa: PTH207
                paths = [x for x in matches if not any(map(_is_hidden, {*x.parts} - {*source.parts}))]
                paths = _drop_removed_files([path for path in paths if not path.is_dir()])
        if not paths:
            raise InputError(f"Cannot read {source}: it has no files.")
        for path in sorted(paths, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path))):
            other = originals.setdefault(_BACKUP_SUFFIX.sub("", os.path.realpath(path)), path)
            if other is not path:
                raise InputError(
                    f"{other} and {path} are one file, or look like copies of one. Pass it once."
                )
            parts = path.parent.parts if path != source or len(sources) > 1 else ()
            files[path] = dict(unquote(part).split("=", 1) for part in parts if "=" in part)
    return files


def _walk_directory(directory: Path, visited: set[Path]) -> Iterator[Path]:
    """Yields the files under `directory`, following symlinks. A dangling one is yielded, so that it raises."""
    if directory.resolve() not in visited:
        visited.add(directory.resolve())
        for path in directory.iterdir():
            if not _is_hidden(path.name):
                yield from _walk_directory(path, visited) if path.is_dir() else [path]


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_"))


def _drop_removed_files(paths: list[Path]) -> list[Path]:
    """Omits the files of a Delta table that its transaction log marks as removed."""
    for root in {parent for path in paths for parent in path.absolute().parents}:
        if not (root / "_delta_log").is_dir():
            continue
        commits = sorted((root / "_delta_log").glob("[0-9]" * 20 + ".json"))
        active: dict[Path, Any] = {}
        for action in (json.loads(line) for log in commits for line in log.read_bytes().splitlines() if line):
            if "remove" in action:
                active.pop(root / unquote(action["remove"]["path"]), None)
            if "add" in action:
                active[root / unquote(action["add"]["path"])] = action["add"].get("deletionVector")
        if not commits or int(commits[-1].stem) >= len(commits) or any(active.values()):
            raise InputError(
                "This Delta table has deletion vectors or a truncated log. Export it to Parquet."
            )
        paths = [path for path in paths if path.absolute() in active or root not in path.absolute().parents]
    return paths


@contextmanager
def translate_file_errors(path: Path | None, encoding: str | None = None) -> Iterator[None]:
    """Raises an `InputError` that names `path`, if there is one, for any failure to read it."""
    try:
        yield
    except InputError as error:
        if path is None:
            raise
        raise InputError(f"{path}: {error}") from error
    except UnicodeError as error:
        hint = "Pass its encoding, such as `encoding='latin-1'` or `encoding='utf-16'`."
        raise InputError(f"{path} is not {encoding or 'UTF-8'} text. {hint}") from error
    except (OSError, *_DECODING_ERRORS) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def prepare_file(
    path: Path, encoding: str | None, directory: Path, is_header: HeaderPredicate, partition: Partition
) -> InputFile:
    """Detects the file's kind from its content. Copies go to `directory`; `is_header` selects a worksheet."""
    local_path = path.absolute()
    # A pipe can be read only once, and DuckDB splits a path at backslashes.
    if not path.is_file() or "\\" in local_path.as_posix():
        local_path = _copy_stream(path.open("rb"), directory)
    local_path = _decompress(local_path, directory)
    head = _read_head(local_path)
    kind = next((kind for magic, kind in _BINARY_KINDS.items() if head.startswith(magic)), "text")
    if head.startswith(b"PK\x03\x04"):
        local_path, kind = _convert_workbook(local_path, directory, is_header), "xlsx"
    elif head[257:263] in (b"ustar\0", b"ustar ") or head.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError("Unpack a tar archive first, and save an .xls or encrypted workbook as plain .xlsx.")
    elif kind == "text":
        if encoding is not None:
            try:
                local_path = _copy_stream(local_path.open(encoding=encoding), directory)
            except LookupError:
                raise InputError(f"Unknown encoding {encoding!r}. Try utf-16, latin-1 or cp1252.") from None
        kind = "json" if _JSON_START.match(_read_head(local_path).decode("utf-8-sig", "replace")) else "text"
    return InputFile(path, local_path, kind, directory, partition)


def create_temporary_path(directory: Path) -> Path:
    return directory / uuid4().hex


def _read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1024)


def _check_line_length(length: int) -> None:
    check_size("characters in a line", length, MAX_LINE_LENGTH, "Check the file's line endings.")


def _copy_stream(stream: IO[Any], directory: Path) -> Path:
    """Copies bytes, or text as UTF-8. An overlong line raises before it fills the disk."""
    path, line_size = create_temporary_path(directory), 0
    with stream, path.open("wb") as copy:
        while block := stream.read(1 << 20):
            block = block.encode() if isinstance(stream, io.TextIOBase) else block
            line_size = 0 if b"\n" in block or b"\r" in block else line_size + len(block)
            _check_line_length(line_size // 4)  # A character has up to 4 bytes.
            copy.write(block)
    return path


def _decompress(path: Path, directory: Path) -> Path:
    head = _read_head(path)
    for magic, codec in _CODECS.items():
        if re.match(magic, head):
            return _copy_stream(codec.open(path), directory)
    if not head.startswith(b"PK\x03\x04"):
        return path
    with zipfile.ZipFile(path) as archive:
        if "[Content_Types].xml" in archive.namelist():
            return path
        names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)(\.|__MACOSX)", name)]
        if len(names) != 1:
            raise InputError(f"The archive has {len(names)} files ({', '.join(names[:5])}). Unpack one.")
        try:
            return _copy_stream(archive.open(names[0]), directory)
        except RuntimeError as error:  # A password, or an unsupported compression method.
            raise zipfile.BadZipFile(error) from error


def _convert_workbook(path: Path, directory: Path, is_header: HeaderPredicate) -> Path:
    """Writes as CSV the sheet that has a header, or else the only one with cells. Rows keep their numbers."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with path.open("rb") as file:
            workbook = CalamineWorkbook.from_filelike(file)
        sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in workbook.sheet_names]
    except CalamineError as error:
        raise InputError(f"The workbook cannot be read ({error}).") from error
    heads = {sheet: sheet.to_python(nrows=MAX_TITLE_LINES) for sheet in sheets if sheet.start}
    sheets = [x for x in heads if any(is_header(list(map(str, row))) for row in heads[x])] or list(heads)
    if len(sheets) > 1:
        names = " and ".join(repr(sheet.name) for sheet in sheets[:2])
        raise InputError(f"The sheets {names} may both hold the table. Save each sheet as a separate file.")
    with (csv_path := create_temporary_path(directory)).open("w", encoding="utf-8", newline="") as copy:
        for sheet in sheets:
            copy.write("\r\n" * (sheet.start or (0, 0))[0])
            csv.writer(copy).writerows(map(_format_cell, row) for row in sheet.to_python())
    return csv_path


def _format_cell(cell: Any) -> Any:
    """Formats integers. A spreadsheet keeps 15 digits, so a longer one gets the notation of an inexact id."""
    if isinstance(cell, float) and cell.is_integer():
        return int(cell) if abs(cell) < 1e15 else f"{cell:.16E}"
    return cell
