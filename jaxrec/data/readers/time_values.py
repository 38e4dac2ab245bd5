"""Parsing the times of a request to int64 nanoseconds, in the unit or format of the training log."""

import math
import numbers
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any, NoReturn

import numpy as np

from jaxrec.data.columns import MISSING_TIME
from jaxrec.data.readers.columns.roles import Schema
from jaxrec.data.readers.options import ReadOptions
from jaxrec.data.readers.tables.database import EventTable, connect, translate_duckdb_errors
from jaxrec.data.readers.tables.times import MAX_NANOSECONDS, UNITS, read_times
from jaxrec.errors import InputError, check_choice

_UNIX_UNITS = ("s", "ms", "us", "ns")
_UNIX_SECONDS = 3e8, 4e9  # From 1979 to 2096, where the magnitude of a number identifies its unit.
_END_OF_1970 = 365 * 86400 * UNITS["s"]
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?")


@dataclass(frozen=True)
class TimeParser:
    """Parses times as `read` parsed those of a log. A time without a zone is in UTC.

    Attributes:
        time_format: The unit or the pattern of the log's times. None if they were ISO 8601 text or typed.
        log_time: Any time of the log. If it is after 1970, a Unix time in too coarse a unit is an error.
    """

    time_format: str | None = None
    log_time: int = 0

    def __post_init__(self) -> None:
        if self.time_format is not None and "%" not in self.time_format:
            check_choice("unit for `time_format`", self.time_format, UNITS)

    def parse_rows(self, name: str, rows: Iterable[Iterable[Any]]) -> np.ndarray:
        """Returns the concatenated times of `rows`, with `MISSING_TIME` for None, NaN and NaT.

        Errors refer to the values as the parameter `name`.
        """
        chunks: list[Any] = []
        cells: dict[tuple[int, int], str] = {}
        for row_index, row in enumerate(rows):
            if isinstance(row, np.ndarray) and row.dtype == "datetime64[ns]":
                chunks.append(row.view(np.int64))
                continue
            times = [self._convert_value(name, value) for value in row]
            cells |= {(row_index, index): x for index, x in enumerate(times) if isinstance(x, str)}
            chunks.append(np.array([0 if isinstance(x, str) else x for x in times], np.int64))
        for (row_index, index), time in zip(cells, self._read_cells(name, list(cells.values())), strict=True):
            chunks[row_index][index] = time
        return np.concatenate(chunks)

    def has_coarser_unit(self, times: Any) -> bool:
        """Returns whether any of `times`, parsed from numbers, is in 1970 because it was in a coarser unit."""
        if self.log_time < _END_OF_1970 or self.time_format not in _UNIX_UNITS:
            return False
        is_early = (times >= int(_UNIX_SECONDS[0]) * UNITS[self.time_format]) & (times < _END_OF_1970)
        return is_early if isinstance(is_early, bool) else bool(is_early.any())

    def _convert_value(self, name: str, value: Any) -> int | str:
        """Returns nanoseconds, or a cell for the table reader, which takes milliseconds to start."""
        try:
            time = self._convert_text(value.strip()) if isinstance(value, str) else self._convert_typed(value)
        except (TypeError, ValueError, OverflowError):
            self._raise_invalid(name, value)
        if not isinstance(time, str) and time != MISSING_TIME and abs(time) >= MAX_NANOSECONDS:
            self._raise_invalid(name, value)
        return time

    def _convert_text(self, text: str) -> int | str:
        if _NUMBER.fullmatch(text) and not self._has_digit_dates:
            return self._convert_number(int(text) if text.isdecimal() else float(text))
        if _ISO_DATE.match(text) and not (self.time_format or "").startswith("%Y-%d"):
            try:
                return self._convert_typed(datetime.fromisoformat(text))
            except ValueError:  # The reader accepts more forms, such as the suffix " UTC".
                return text
        return text or MISSING_TIME

    def _convert_typed(self, value: Any) -> int | str:
        if value is None or type(value).__name__ == "NAType" or value != value:
            return MISSING_TIME
        if isinstance(value, np.datetime64):
            seconds = value.astype("datetime64[s]")
            return int(seconds.view(np.int64)) * UNITS["s"] + int((value - seconds) / np.timedelta64(1, "ns"))
        if isinstance(value, date):
            time = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
            microseconds = (time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)
            return microseconds * UNITS["us"] + getattr(value, "nanosecond", 0)  # As in a pandas Timestamp.
        if isinstance(value, bool | np.timedelta64) or not isinstance(value, numbers.Real | Decimal):
            raise TypeError
        return self._convert_number(int(value) if isinstance(value, numbers.Integral) else float(value))

    def _convert_number(self, number: float) -> int | str:
        if self.time_format == "excel" or self._has_digit_dates:
            return str(number).removesuffix(".0")
        if self.time_format in UNITS:
            scale = UNITS[self.time_format]
        else:
            low, high = (seconds * UNITS["s"] for seconds in _UNIX_SECONDS)
            (scale,) = (UNITS[unit] for unit in _UNIX_UNITS if low < number * UNITS[unit] < high)
        whole = math.floor(number)
        time = whole * scale + round((number - whole) * scale)
        if self.has_coarser_unit(time):
            raise ValueError
        return time

    @property
    def _has_digit_dates(self) -> bool:
        """Whether the log's dates are digits without separators, such as 20240131."""
        return bool(re.fullmatch(r"(%\w)+", self.time_format or ""))

    def _read_cells(self, name: str, cells: list[str]) -> Iterable[int]:
        """Parses `cells` as one column of a table."""
        if not cells:
            return ()
        raise_invalid = self._raise_invalid

        class Cells(EventTable):
            def raise_row_error(self, row: int | np.integer, index: int, message: str) -> NoReturn:
                raise_invalid(name, cells[row])

        with connect() as connection, translate_duckdb_errors(None):
            connection.execute("CREATE TABLE events AS SELECT unnest(?::VARCHAR[]) AS c0", [cells])
            table = Cells(connection, Schema([name], {"time": 0}, {}, set()), str)
            times, time_format = read_times(table, ReadOptions(time_format=self.time_format))
        if self.time_format is None and time_format != "ISO 8601":  # Another format would be a guess.
            raise_invalid(name, cells[0])
        return times

    def _raise_invalid(self, name: str, value: Any) -> NoReturn:
        if self.time_format in UNITS:
            log_form = f"a number in {self.time_format}, as in the training log"
        elif self.time_format is not None:
            log_form = f"text of the form {self.time_format}, as in the training log"
        else:
            log_form = "a Unix time"
        shown = repr(value.item() if isinstance(value, np.number | np.str_) else value)[:60]
        raise InputError(
            f"`{name}` has the invalid time {shown}. "
            f"Pass a datetime, ISO 8601 text such as 2024-03-01T12:30, or {log_form}."
        ) from None
