"""Detecting the format, separator, title and header of a text file from its first lines.

DuckDB's sniffer takes a padded title for the header and knows no line formats, so it is not used.
"""

import logging
import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest
from typing import Any

from jaxrec.data.readers import cells
from jaxrec.data.readers.columns.roles import describe_first_row, infer_schema
from jaxrec.data.readers.options import Format, ReadOptions
from jaxrec.data.readers.text.rows import (
    MAX_TITLE_LINES,
    SEPARATORS,
    SPACES_AND_COMMAS,
    WHITESPACE,
    Rows,
    check_sample,
    get_modal_width,
    parse_sample,
    split_line,
    strip_padding,
)
from jaxrec.errors import InputError

# An id, then a list with another separator: `7<tab>1 2 3`, `7 1,2,3`, `7,1 2 3`.
_ID_AND_LIST = re.compile(r"\s*[^\s,]+(\t\d+([ ,]+\d+)+| \d+(,\d+)+|,\d+( \d+)+)\s*")
_HEADER_RULE = re.compile(r"[\s,;|+:]*[-=]{3}[-=\s,;|+:]*")
_NUMBERED_NAME = re.compile(r"((?:(item|product)s?(?:.?id)?|[vx]|_c|col|column|field)[\W_]*)?(\d{1,6})")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dialect:
    """The syntax of a text file.

    Attributes:
        format: What a line holds.
        separator: The field separator.
        skip_count: The number of lines before the data, including any header.
        header: The column names, if there are any.
        samples: The first cells of each column of a table.
    """

    format: Format
    separator: str
    skip_count: int = 0
    header: list[str] | None = None
    samples: list[tuple[str, ...]] = field(default_factory=list)

    def to_metadata(self) -> dict[str, Any]:
        return {"format": self.format, "separator": self.separator, "lines_before_data": self.skip_count}


def detect_dialect(lines: list[str], format: Format | None, options: ReadOptions) -> Dialect:
    """Returns the dialect of a file that begins with `lines`. A line that could be data is never skipped."""
    if not any(line.strip(" \t\n,;|") for line in lines):
        raise InputError("The file is empty.")
    check_sample(lines)
    format = format or ("table" if options.explicit_columns else None)
    if format in (None, "sequences") and cells.is_majority(map(_ID_AND_LIST.fullmatch, lines)):
        return Dialect("sequences", SPACES_AND_COMMAS, _count_title_lines(lines, SPACES_AND_COMMAS, options))
    is_query_file = options.is_query_file and format != "table"
    dialect = _find_header(lines, options, 2 if is_query_file else 1) if format in (None, "table") else None
    if dialect and format == "table":
        return dialect
    separator = _detect_separator(lines)
    skip_count, line_format = _find_numbered_header(lines, separator, options)
    if line_format and format != "table":
        return Dialect(format or line_format, separator, skip_count)
    if dialect:
        return dialect
    if is_query_file:
        return _detect_query_dialect(lines, format, options)
    title_count = 0 if skip_count else _count_title_lines(lines, separator, options)
    skip_count += title_count
    if not (rows := parse_sample(lines[skip_count:], separator)):
        raise InputError("The table has no rows.")
    title, width = parse_sample(lines[:title_count], separator)[-1:], get_modal_width(rows)
    header = title[0] if title and sum(map(bool, title[0])) >= max(2, width - 1) else None
    if format is None:
        _reject_matrix(title + rows, options)
        is_table = header and separator != WHITESPACE and {width, *map(len, rows)} == {len(header)}
        format = "table" if is_table else _detect_format(rows, separator)
        _warn_if_format_is_ambiguous(format, rows)
    if format != "table":
        has_lists = format == "sequences" and max(map(len, rows)) == 2 and any(" " in x[-1] for x in rows)
        return Dialect(format, SPACES_AND_COMMAS if has_lists else separator, skip_count)
    if block_line := next((line.strip() for line in lines if re.fullmatch(r"\d+:\s*", line)), None):
        samples = _transpose_rows([row for row in rows if len(row) > 1], width)
        first_row = describe_first_row(infer_schema(None, samples, options).roles, samples)
        raise InputError(
            f"The line {block_line!r} is the id of the block of rows below it, as in the Netflix Prize files. "
            f"Put that id in each row. {first_row}"
        )
    return Dialect("table", separator, skip_count, header, _transpose_rows(rows, len(header or ()) or width))


def _detect_query_dialect(lines: list[str], format: Format | None, options: ReadOptions) -> Dialect:
    """Detects histories without a known header. Prose is a title only above 3 or more lists of numbers."""
    start = max((index + 1 for index, line in enumerate(lines) if re.search(r"[^\d\s,;|]", line)), default=0)
    has_lists = sum(len(re.findall(r"\d+", line)) > 1 for line in lines[start:]) >= 3
    title = r"^[\s,;|]*$|^# |^sep=" + (r"|[^\W\d]\S* +[^\W\d]" if has_lists else "")
    skip_count = next((i for i, line in enumerate(lines[:MAX_TITLE_LINES]) if not re.search(title, line)), 0)
    body = lines[skip_count:]
    separator = next((x for x in SEPARATORS if any(x in line.strip() for line in body)), ",")
    rows = parse_sample(body, separator)
    if format is None:
        is_rectangular = len(rows) > 1 and {len(row) for row in rows} == {max(2, len(rows[0]))}
        has_numbers = all(cells.has_digit(cell) for row in rows[1:] for cell in row)
        if is_rectangular and has_numbers and not any(map(cells.has_digit, rows[0])):
            return detect_dialect(lines, "table", options)
        format = _get_line_format(separator)
        _warn_if_format_is_ambiguous(format, rows)
    return Dialect(format, separator, skip_count)


def _detect_separator(lines: list[str]) -> str:
    """Prefers tabs and `::`, which fields never contain, then the most regular separator, and last spaces."""
    lines = [line.strip() for line in lines if line.strip()]
    counts = {separator: [line.count(separator) for line in lines] for separator in SEPARATORS}
    common = [separator for separator in SEPARATORS if cells.is_majority(counts[separator])]
    if not common:
        return max((",", *SEPARATORS), key=lambda separator: sum(map(bool, counts[separator][1:])))
    if common[0] in ("::", "\t", WHITESPACE):
        return common[0]

    def score_separator(separator: str) -> tuple[bool, int]:
        ((modal_count, line_count),) = Counter(counts[separator]).most_common(1)
        return line_count >= 0.9 * len(lines), modal_count

    return max((separator for separator in common if separator != WHITESPACE), key=score_separator)


def _find_header(lines: list[str], options: ReadOptions, min_role_count: int) -> Dialect | None:
    """Returns the dialect whose header names the most roles, or None if none names `min_role_count`."""
    dialect = None
    for index, line in enumerate(lines[:MAX_TITLE_LINES]):
        for separator in (separator for separator in SEPARATORS if separator in line):
            names = strip_padding(split_line(line, separator))
            if len(names) < 2 or (role_count := options.count_roles(names)) < min_role_count:
                continue
            start = index + (2 if any(map(_HEADER_RULE.fullmatch, lines[index + 1 : index + 2])) else 1)
            above, below = (parse_sample(part, separator) for part in (lines[:index], lines[start:]))
            is_regular = sum(len(row) == len(names) for row in below) >= 0.9 * len(below)
            if not is_regular and (separator == WHITESPACE or cells.is_majority(len(x) < 2 for x in below)):
                continue
            # "book" and "account" can be ids too. Then they recur, or follow rows of the same width.
            words = {name for name in names if options.count_roles([name])}
            follows_data = any(sum(map(bool, row)) >= len(names) for row in above)
            if (follows_data or not is_regular) and any(words.intersection(x) for x in below if x != names):
                continue
            if role_count > 1 or not (follows_data or any(map(cells.is_number, names))):
                dialect = Dialect("table", separator, start, names, _transpose_rows(below, len(names)))
                min_role_count = role_count + 1
    return dialect


def _find_numbered_header(
    lines: list[str], separator: str, options: ReadOptions
) -> tuple[int, Format | None]:
    """Returns the line count up to a header such as `0,1,2`, or 0; and the format if it is `Item 1,Item 2`."""
    for index, line in enumerate(lines[:MAX_TITLE_LINES] if separator != WHITESPACE else ()):
        if len(names := strip_padding(split_line(line.lower(), separator))) < 2:
            continue
        has_id = not cells.has_digit(names[0])
        names = names[1:] if has_id else names
        matches = [match for name in names if (match := _NUMBERED_NAME.fullmatch(name))]
        numbers, count = [int(match[3]) for match in matches], len(names)
        if count < 2 or numbers not in (list(range(count)), list(range(1, count + 1))):
            break
        (prefix, noun, _), body = matches[0].groups(), parse_sample(lines[index + 1 :], separator)
        if prefix:
            is_data = any(re.fullmatch(rf"{re.escape(prefix)}\d+", x.lower()) for row in body for x in row)
        else:  # Renumbered ids start from 0 too, but then the next row also has a small id.
            is_data = options.is_query_file or numbers[0] == 1 or {len(row) for row in body} != {count}
            is_data = is_data or bool(re.fullmatch(r"(\d,\d+|\d+,\d)(,\d{1,7})*", ",".join(body[0])))
        if is_data or (has_id and not noun):
            break
        return index + 1, ("sequences" if has_id else "item-lines") if noun else None
    return 0, None


def _count_title_lines(lines: list[str], separator: str, options: ReadOptions) -> int:
    """Returns how many lines precede the data of a file without a known header."""
    max_count = min(MAX_TITLE_LINES, (len(lines) + 1) // 2)
    if not (body := parse_sample(lines[max_count:], separator)):
        return 0
    has_digits = all(any(map(cells.has_digit, row)) for row in body)

    def is_title(line: str) -> bool:
        row = [cell for cell in split_line(line, separator) if cell]
        if not row or line.startswith(("# ", "sep=")):
            return True
        word_count = sum(not cells.has_digit(cell) for cell in row)
        if separator in (WHITESPACE, SPACES_AND_COMMAS):
            if has_digits and word_count == len(row) and options.count_roles(row):
                return True
            is_prose = not cells.has_digit(row[0]) and word_count >= min(2, len(row))
            return is_prose and all(cells.is_number(cell) for other in body for cell in other)
        if has_digits and word_count == len(row):
            return True
        is_prose = " " in row[0] and sum(map(cells.is_number, row)) <= 1
        return is_prose and len(row) != get_modal_width(body) and " " not in "".join(map("".join, body))

    return next((index for index in range(max_count) if not is_title(lines[index])), max_count)


def _reject_matrix(rows: Rows, options: ReadOptions) -> None:
    """Rejects a user-item matrix, whose cells would be read as item ids."""
    (corner, *names), body = rows[0], rows[1:]
    if not body or any(len(row) != len(rows[0]) for row in body):
        return
    has_item_header = len(names) > 1 and all(map(cells.has_digit, names))
    has_item_header &= corner.lower() in ("", "id") or options.count_roles([corner]) > 0
    if has_item_header or (len(names) > 3 and {x for row in body for x in row[1:]} <= {"", "0", "1"}):
        raise InputError(
            f"The table begins with {','.join(rows[0][:5])} and looks like a user-item matrix, with a column "
            "per item. Save one event per row under the header user,item, as pandas' melt does."
        )


def _detect_format(rows: Rows, separator: str) -> Format:
    widths = Counter(len(strip_padding(row)) for row in rows)
    if max(widths) == 1:
        raise InputError("Each line has one field. Expected users and items, separated by commas or tabs.")
    width = get_modal_width(rows)
    columns = _transpose_rows(rows, width)
    is_regular = widths[width] >= 0.9 * len(rows)
    if separator == "::" or (widths[width] > len(rows) / 2 and _have_mixed_types(columns, is_regular)):
        return "table"
    if max(widths) == 2 and (is_regular or min(map(len, rows)) > 1):
        return "table"
    has_repeated_users = len(set(columns[0])) < len(rows)
    if separator in (WHITESPACE, "\t") and has_repeated_users and is_regular:
        return "table"
    if len(widths) > 1 or width > 4 or separator == WHITESPACE:
        return _get_line_format(separator)
    if not cells.match_column(cells.NUMBER, columns[2]) and set(columns[0]) & set(columns[1]):
        return _get_line_format(separator)
    are_ratings = [all(cells.estimate_number(cell) <= 10 for cell in column) for column in columns[1:3]]
    if has_repeated_users and are_ratings == [False, True]:
        return "table"
    raise InputError(
        f"Lines of {width} fields, without a header, could be events (user, item, ...) or histories. "
        "Pass `format='table'`, `format='item-lines'` or `format='sequences'`."
    )


def _have_mixed_types(columns: list[tuple[str, ...]], is_regular: bool) -> bool:
    """Detects a table by columns of times, ratings or words. Every position of a history holds an item."""
    has_dates = any(cells.match_column(cells.DATE, column) for column in columns)
    if has_dates or any(cells.match_column(rf"(?!\d+$)({cells.NUMBER})", column) for column in columns[2:]):
        return True
    are_numbers = {cells.match_column(cells.NUMBER, column) for column in columns[1:]}
    has_words_and_numbers = is_regular and len(columns[0]) > 2 and len(are_numbers) > 1
    return has_words_and_numbers or len(set(map(cells.are_times, columns[1:]))) > 1


def _warn_if_format_is_ambiguous(format: Format, rows: Rows) -> None:
    """Warns if the cells contradict the line format, which is inferred from the separator alone."""
    if format == "table" or len(rows) < 4:
        return
    ids, items = [row[0] for row in rows], {cell for row in rows for cell in row[1:]}
    if format == "item-lines":
        if items and all(b - a == 1 for a, b in pairwise(map(cells.estimate_number, ids))):
            logger.warning("Field 1 increments, but is read as items. For users, pass `format='sequences'`.")
    elif not items.isdisjoint(ids) and ids not in (sorted(ids), sorted(ids, key=lambda x: (len(x), x))):
        logger.warning("Field 1 has item ids, but is read as users. For items, pass `format='item-lines'`.")


def _get_line_format(separator: str) -> Format:
    return "sequences" if separator in (WHITESPACE, "\t") else "item-lines"


def _transpose_rows(rows: Rows, width: int) -> list[tuple[str, ...]]:
    columns = list(zip_longest(*(row[:width] for row in rows), fillvalue=""))
    return columns + [("",) * len(rows)] * (width - len(columns))
