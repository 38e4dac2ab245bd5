"""Splitting lines into cells. Unlike DuckDB's parser, this accepts short rows and unescaped quotes."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, pairwise, takewhile

from jaxrec.data.readers.cells import has_digit
from jaxrec.errors import InputError

MAX_TITLE_LINES = 30
WHITESPACE, SPACES_AND_COMMAS = " ", " ,"
SEPARATORS = ("::", "\t", ";", "|", ",", WHITESPACE)

# A Markdown code fence, or the row count that psql, SQL Server, MySQL or Oracle prints.
_FENCE_OR_FOOTER = re.compile(
    r"[ \t]*((?P<fence>`{3,} ?\w*)|\(\d+ rows?( affected)?\)|\d+ rows? (in set \(.*\)|selected\.))[\s,;]*$"
)

Rows = list[list[str]]
NumberedRows = Iterable[tuple[int, list[str]]]


def parse_rows(
    lines: Iterable[str], separator: str, skip_count: int = 0, width: int = 0, strict: bool = True
) -> NumberedRows:
    """Yields the line number and the stripped cells of each non-blank row.

    Args:
        lines: The lines of a file, after its first `skip_count` lines.
        separator: One of `SEPARATORS`, or `SPACES_AND_COMMAS`.
        skip_count: The offset of the line numbers.
        width: The table's column count, or 0 if it is unknown.
        strict: Whether invalid quotes, code fences and footers raise an `InputError`.
    """
    numbered_lines = enumerate(pairwise(chain(lines, [""])), skip_count + 1)
    for line_number, (line, next_line) in numbered_lines:
        if strict and ("`" in line or " row" in line):
            _check_data_line(line, line_number)
        if separator in (WHITESPACE, SPACES_AND_COMMAS):
            cells = (line if separator == WHITESPACE else line.replace(",", " ")).split()
        else:
            cells = line.split(separator)
            if '"' in line and separator != "::":
                # Many TSV writers never quote, so a line with all its tabs is a complete row.
                is_complete = separator == "\t" and width in (0, len(cells))
                is_complete &= not next_line or next_line.count("\t") == len(cells) - 1
                later_lines = None if is_complete else (pair[0] for _, pair in numbered_lines)
                try:
                    cells = _parse_quoted_row(line, later_lines, separator)
                except csv.Error as error:
                    if strict:
                        hint = "Quote the whole field, and double the quotes inside it."
                        raise InputError(f"Line {line_number} {error}. {hint}") from None
            cells = list(map(str.strip, cells))
        if any(cells):
            yield line_number, cells


def _parse_quoted_row(line: str, later_lines: Iterator[str] | None, separator: str) -> list[str]:
    """Parses a row whose inner quotes are doubled, backslash-escaped or literal, as in `"Blue" Remix`."""

    def parse_lines(lines: Iterable[str], escape: str | None) -> list[str]:
        lines = (re.sub(rf'" +(?=[{separator}]|$)', '"', text) if '" ' in text else text for text in lines)
        reader = csv.reader(lines, delimiter=separator, escapechar=escape, skipinitialspace=True, strict=True)
        return next(reader)

    escapes = (None, "\\") if '\\"' in line else (None,)
    for escape in escapes:
        with suppress(csv.Error):
            return parse_lines([line], escape)
    for escape in escapes if later_lines else ():
        try:
            parse_lines([line, '"'], escape)
        except csv.Error:
            continue  # The line does not end inside a quoted field.
        try:
            cells = parse_lines(chain([line], later_lines or ()), escape)
        except csv.Error:
            raise csv.Error("opens a quote that does not close, or has a field over 128 kB") from None
        if _has_merged_rows(cells, separator):
            raise csv.Error("has a quoted field that spans lines, and those look like rows")
        return cells
    return [re.sub(r'^\s*"([^"]*)"\s*$', r"\1", cell) for cell in line.split(separator)]


def _has_merged_rows(cells: list[str], separator: str) -> bool:
    """Detects rows between two unbalanced quotes: unlike lines of prose, they all have the same structure."""
    shapes = set()
    for line in filter(None, separator.join(cells).split("\n")):
        first_cell = line.partition(separator)[0]
        shapes.add((line.count(separator), f"{separator} " in line, " " in first_cell, has_digit(first_cell)))
    return len(shapes) == 1 and shapes.pop()[0] == len(cells) - 1 > 0


def check_sample(lines: Iterable[str]) -> None:
    """Rejects a code fence or a footer before the first quote, after which a line may be part of a field."""
    for line_number, line in enumerate(takewhile(lambda line: '"' not in line, lines), 1):
        _check_data_line(line, line_number)


def _check_data_line(line: str, line_number: int) -> None:
    """Rejects a code fence or a footer. If it were skipped, the prose around it would be read as ids."""
    if match := _FENCE_OR_FOOTER.match(line):
        kind = "a Markdown code fence" if match["fence"] else "a database's count of rows"
        hint = "Remove it, and any other text around the data."
        raise InputError(f"Line {line_number}, {match[1][:60]!r}, is {kind}. {hint}")


def parse_sample(lines: Sequence[str], separator: str) -> Rows:
    return [row for _, row in parse_rows(lines, separator, strict=False)]


def split_line(line: str, separator: str) -> list[str]:
    return next(iter(parse_sample([line], separator)), [])


def pad_rows(rows: NumberedRows, width: int) -> Iterator[list[str]]:
    """Yields rows of exactly `width` cells, and rejects a longer row."""
    for line_number, row in rows:
        if len(row) != width and any(row[width:]):
            raise InputError(
                f"Line {line_number} has {len(row)} fields, and the table has {width} columns. "
                "Quote a field that contains the separator, and put | between the values of one field."
            )
        yield row if len(row) == width else row[:width] + [""] * (width - len(row))


def strip_padding(cells: list[str]) -> list[str]:
    """Removes the trailing empty cells with which spreadsheets pad short rows."""
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]


def get_modal_width(rows: Rows) -> int:
    widths = Counter(len(strip_padding(row)) for row in rows)
    return max(widths, key=lambda width: (widths[width], width), default=0)
