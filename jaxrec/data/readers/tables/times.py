"""Parsing a column of times to int64 nanoseconds. One format must match the whole column."""

import re
from itertools import product

import numpy as np

from jaxrec.data.array_utils import iter_slices
from jaxrec.data.readers.cells import COMPACT_DATE, GROUPED_NUMBER, SAMPLE_SIZE
from jaxrec.data.readers.columns.time_columns import is_time_of_day_format
from jaxrec.data.readers.options import ReadOptions
from jaxrec.data.readers.tables.database import EventTable, quote_literal
from jaxrec.errors import InputError

UNITS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1, "excel": 86400 * 10**9}
_SERIAL_DAYS = 25_569, 73_051  # A spreadsheet's serial numbers for the years 1970 and 2100.
MAX_NANOSECONDS = 9e18  # An int64 covers the years 1685 to 2255.

_TIME_PATTERNS = ["%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%H:%M:%S%z", "%H:%M:%S %z", "%H:%M:%S.%f %z"]
_TIME_PATTERNS += ["%I:%M:%S %p", "%I:%M %p", "%I:%M:%S%p", "%I:%M%p"]
_SUFFIXES = ["", *map("".join, product((" ", ", ", "T"), _TIME_PATTERNS))]
_SUFFIXES += [" %H", " %H:%M:%S UTC", " %H:%M:%S GMT"]


def _append_times(*date_patterns: str) -> list[str]:
    """Returns each date pattern alone, and followed by each pattern for the time of day."""
    return [date + suffix for suffix, date in product(_SUFFIXES, date_patterns)]


_TIME_OF_DAY, _NUMBERS, _ISO = "time of day", "numbers", "ISO 8601"
# Families of patterns, keyed by the value of `time_format` that selects them.
_DATE_FORMATS = {
    "%d/%m/%Y": _append_times(*(f"%d{sep}%m{sep}%{year}" for sep in "/.-" for year in "yY")),
    "%m/%d/%Y": _append_times(*(f"%m{sep}%d{sep}%{year}" for sep in "/.-" for year in "yY")),
    "%y/%m/%d": _append_times("%y-%m-%d", "%y/%m/%d"),
    "%Y.%m.%d": [*_append_times("%Y.%m.%d", "%Y/%m/%d", "%Y-%m-%d"), "%Y%m%dT%H%M%SZ", "%Y%m%d %H:%M:%S"],
    "%d %b %Y": [
        *_append_times(*(f"%d{sep}%{month}{sep}%{year}" for sep, month, year in product(" -", "bB", "yY"))),
        *_append_times("%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y", "%a, %d %b %Y", "%A, %B %d, %Y"),
        *("%a %b %d %H:%M:%S %z %Y", "%a %b %d %H:%M:%S %Y"),
    ],
}
_YEAR_LAST = "%d%m%Y", "%m%d%Y"


def build_number_sql(cell: str) -> str:
    """Returns SQL for text as a DOUBLE or NULL. A comma is a decimal separator, unless ambiguous."""
    is_decimal = rf"NOT regexp_full_match({cell}, '-?[1-9]\d?\d?,\d\d\d')"
    decimal = f"CASE WHEN {is_decimal} THEN TRY_CAST(translate({cell}, ',\u2212', '.-') AS DOUBLE) END"
    digits = rf"regexp_replace({cell}, '\D', '', 'g')"
    grouped = f"CASE WHEN regexp_full_match({cell}, '{GROUPED_NUMBER}') THEN {digits}::DOUBLE END"
    return f"coalesce(TRY_CAST({cell} AS DOUBLE), {decimal}, {grouped})"


def read_times(events: EventTable, options: ReadOptions) -> tuple[np.ndarray, str]:
    """Returns the times and their format. If several formats match, it is the reference data's, or an error."""
    index, date_index = events.schema.roles["time"], events.schema.roles.get("date")
    time_format, reference_format = options.time_format, options.like.get("time_format")
    if time_format is not None and time_format not in UNITS and "%" not in time_format:
        expected = f"{', '.join(UNITS)} or a pattern such as %d/%m/%Y"
        raise InputError(f"`time_format` must be {expected}; got {time_format!r}.")
    date_format = None
    if date_index is not None and time_format not in UNITS and not is_time_of_day_format(time_format):
        date_format, time_format = time_format, None
    times, format = _read_column(events, index, time_format, reference_format)
    if date_index is None:
        if format == _TIME_OF_DAY:
            events.raise_row_error(0, index, "{cell} has no date. Pass a column with dates as `time=`.")
        return times, format
    if format == "s" and time_format != "s":
        times = _rescale_offsets(times, events.schema.names[index])
    days, format = _read_column(events, date_index, date_format, reference_format)
    days += times
    return days, format


def _rescale_offsets(times: np.ndarray, name: str) -> np.ndarray:
    """Converts numbers paired with a date, first read as seconds, to the unit that their magnitude implies."""
    second, maximum = UNITS["s"], times.max() / UNITS["s"]
    if maximum < 1:  # A spreadsheet's fraction of the day.
        return (times * 86400 + second // 2) // second * second
    if maximum < 24 and "hour" in name.lower():
        return times * 3600
    if 100 <= maximum < 240_000 and not (times % second).any():
        hours, remainder = np.divmod(times // second * (100 if maximum < 2400 else 1), 10_000)
        minutes, seconds = np.divmod(remainder, 100)
        if max(minutes.max(), seconds.max()) < 60:  # 0930 or 093000.
            return (3600 * hours + 60 * minutes + seconds) * second
    return times // 1000 if maximum >= 86400 else times  # Diginetica's `timeframe` is in milliseconds.


def _read_column(
    events: EventTable, index: int, time_format: str | None, reference_format: str | None
) -> tuple[np.ndarray, str]:
    if events.get_type(index).startswith(("TIMESTAMP", "DATE")):
        times = events.fetch_column(f"TRY(epoch_ns(c{index}))")
        return _check_parsed(events, index, times, "a time"), "timestamps"
    parsers = _build_parsers(events, index)
    if time_format is not None and time_format not in UNITS:
        format = _TIME_OF_DAY if is_time_of_day_format(time_format) else time_format
        has_time = "%M" in time_format or format == _TIME_OF_DAY
        patterns = [time_format] if has_time else _append_times(time_format)
        times = events.fetch_column(parsers.get(time_format) or _build_parser(f"c{index}::VARCHAR", patterns))
        return _check_parsed(events, index, times, f"a time of the form {time_format}"), format
    formats = [_NUMBERS] if time_format else _detect_formats(events, index, parsers)
    if formats[0] == _NUMBERS:
        return _convert_numbers(events, index, parsers[_NUMBERS], time_format)
    results = {format: events.fetch_column(parsers[format]) for format in formats}
    format = min(results, key=lambda name: (np.ma.count_masked(results[name]), name != reference_format))
    expected = f"a time like the others ({format}); see `time_format=`"
    times = _check_parsed(events, index, results[format], expected)
    if format == reference_format:
        return times, format
    for other, other_times in results.items():
        if not np.ma.is_masked(other_times) and (differs := times != other_times).any():
            message = f"{{cell}} may be {format} or {other}. Pass one, such as `time_format={format!r}`."
            events.raise_row_error(differs.argmax(), index, message)
    return times, format


def _build_parsers(events: EventTable, index: int) -> dict[str, str]:
    """Returns SQL for each time format, the preferred first. It gives NULL for a cell of another format."""
    cell, is_text = f"c{index}::VARCHAR", events.get_type(index).startswith(("VARCHAR", "TIME"))
    digits = rf"regexp_replace({cell}, '\.0+$', '')"
    compact = _build_parser(f"rpad({digits}, 17, '0')", ["%Y%m%d%H%M%S%g"])
    parsers = {"%Y%m%d": f"CASE WHEN regexp_full_match({digits}, '{COMPACT_DATE}') THEN {compact} END"}
    for format in _YEAR_LAST:
        parsed = _build_parser(f"lpad({digits}, 8, '0')", [format])
        parsers[format] = rf"CASE WHEN regexp_full_match({digits}, '\d{{3,4}}(19|20)\d\d') THEN {parsed} END"
    parsers[_NUMBERS] = build_number_sql(cell) if is_text else f"TRY_CAST(c{index} AS DOUBLE)"
    if not is_text:
        return parsers
    # The cast without a zone is several times faster, but ignores offsets. The guards exclude 1/2/24.
    is_utc = rf"regexp_full_match({cell}, '\d{{4}}[-/]\d+[-/]\d+([ T]\d+:[\d:.]+(Z| UTC)?)?')"
    # DuckDB needs minutes after an hour, and no space before an offset.
    completed = rf"regexp_replace({cell}, '([ T]\d\d)$', '\1:00')"
    completed = rf"regexp_replace({completed}, '(:[\d.]+) ([-+][\d:]+)( [A-Z]+)?$', '\1\2')"
    parsers[_ISO] = rf"""CASE WHEN {is_utc} THEN TRY(epoch_ns({cell}::TIMESTAMP))
        WHEN regexp_matches({cell}, '^\d{{4}}[-/]')
        THEN TRY(epoch_ns(coalesce(TRY_CAST({cell} AS TIMESTAMPTZ), TRY_CAST({completed} AS TIMESTAMPTZ)))) END"""
    parsers |= {example: _build_parser(cell, patterns) for example, patterns in _DATE_FORMATS.items()}
    return parsers | {_TIME_OF_DAY: _build_parser(cell, _TIME_PATTERNS)}


def _build_parser(cell: str, patterns: list[str]) -> str:
    # If any pattern has a zone, DuckDB parses all with a lenient calendar that maps 31 February to March.
    groups = ([quote_literal(x) for x in patterns if ("%z" in x) == has_zone] for has_zone in (False, True))
    attempts = ", ".join(f"TRY(epoch_ns(try_strptime({cell}, [{', '.join(x)}])))" for x in groups if x)
    origin = "epoch_ns(TIMESTAMP '1900-01-01')" if is_time_of_day_format(patterns[0]) else "0"
    return rf"CASE WHEN regexp_matches({cell}, '\d') THEN coalesce({attempts}) - {origin} END"


def _detect_formats(events: EventTable, index: int, parsers: dict[str, str]) -> list[str]:
    """Returns the format that matches most of the first cells, or several date formats that tie."""
    # Preparing the date formats takes 0.3 s, so they are tried only if nothing else matches every cell.
    for formats in ([format for format in parsers if format not in _DATE_FORMATS], list(parsers)):
        aggregates = ", ".join(f"count({parsers[format]})" for format in formats)
        query = f"SELECT [count(*), {aggregates}] FROM (FROM events LIMIT {SAMPLE_SIZE})"
        row_count, *counts = events.fetch_scalar(query)
        if max(counts) == row_count:
            break
    if not max(counts):
        events.raise_row_error(0, index, "{cell} is not a time. Pass `time_format=`, or `time='none'`.")
    formats = [format for format, count in zip(formats, counts, strict=True) if count == max(counts)]
    date_formats = [format for format in formats if format in (*_DATE_FORMATS, *_YEAR_LAST)]
    return date_formats if formats[0] in date_formats else formats[:1]


def _check_parsed(events: EventTable, index: int, times: np.ndarray, expected: str) -> np.ndarray:
    if np.ma.is_masked(times):
        events.raise_row_error(np.ma.getmaskarray(times).argmax(), index, f"{{cell}} is not {expected}.")
    return np.asarray(times)


def _convert_numbers(events: EventTable, index: int, sql: str, unit: str | None) -> tuple[np.ndarray, str]:
    numbers = events.fetch_column(sql)
    if np.ma.is_masked(numbers) or not np.isfinite(numbers.sum()):
        _check_parsed(events, index, np.ma.masked_invalid(numbers), "a number like the other times")
    unit = unit or _detect_unit(events, index, numbers)
    scale, magnitude = UNITS[unit], max(-numbers.min(), numbers.max())
    if magnitude * scale >= MAX_NANOSECONDS:
        events.raise_row_error(abs(numbers).argmax(), index, f"{{cell}} is too large for a time in {unit}.")
    if magnitude >= 2**53:  # A float would merge adjacent times.
        del numbers
        times = _check_parsed(events, index, events.fetch_column(f"TRY(c{index}::BIGINT)"), "an integer")
        times *= scale
        return times, unit
    times = numbers.view(np.int64)  # Converted in place.
    step, origin = (UNITS["ms"], _SERIAL_DAYS[0]) if unit == "excel" else (1, 0)
    for chunk in iter_slices(len(times), 1 << 16):
        integers = np.floor(numbers[chunk])
        fractions = np.rint((numbers[chunk] - integers) * (scale // step)).astype(np.int64) * step
        times[chunk] = (integers.astype(np.int64) - origin) * scale + fractions
    return times, unit


def _detect_unit(events: EventTable, index: int, numbers: np.ndarray) -> str:
    """Returns "excel", or the coarsest unit in which the latest time precedes the year 2255."""
    minimum, maximum = numbers.min(), numbers.max()
    is_date = re.search("date|day", events.schema.names[index].lower())
    if _SERIAL_DAYS[0] <= minimum <= maximum < _SERIAL_DAYS[1] and (is_date or (numbers % 1).any()):
        return "excel"
    magnitude = max(-minimum, maximum)
    unit = next((unit for unit, scale in UNITS.items() if magnitude * scale < MAX_NANOSECONDS), "ns")
    # Among times in a fine unit, those in a coarser one would all fall in 1970.
    limit = MAX_NANOSECONDS / 1000 / UNITS[unit]
    if unit == "s" or minimum >= limit:
        return unit
    if (is_coarse := (abs(numbers) >= 1e8) & (abs(numbers) < limit)).any():
        is_outlier = is_coarse if is_coarse.mean() <= 0.5 else abs(numbers) >= limit
        events.raise_row_error(is_outlier.argmax(), index, "{cell} is not in the unit of the other times.")
    return unit
