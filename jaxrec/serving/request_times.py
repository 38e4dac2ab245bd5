"""The times of requests and of their histories' events: parsed, checked, and passed to models that read them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrec.data.columns import MISSING_TIME
from jaxrec.data.interactions import Interactions
from jaxrec.data.queries import Queries
from jaxrec.data.ragged import Ragged
from jaxrec.errors import InputError
from jaxrec.models.base import Model

if TYPE_CHECKING:
    from jaxrec.data.readers.time_values import TimeParser

Time = date | np.datetime64 | str | float
"""A datetime or a date, ISO 8601 text, or a number or text in the unit or format of the training log."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class RequestTimes:
    """Converts the times of requests for one model. Times that it cannot use are ignored, with one warning.

    Attributes:
        model: The model, with all options resolved.
        histories: The stored histories, whose `source` has the time format of the training log.
    """

    model: Model
    histories: Interactions
    _warnings: set[str] = field(default_factory=set)

    @property
    def time_format(self) -> str | None:
        """The unit or the pattern of the training log's times, if it has one."""
        time_format = self.histories.source.get("time_format")
        return None if time_format in ("timestamps", "ISO 8601") else time_format

    @cached_property
    def parser(self) -> "TimeParser":
        """The parser for times in the form of the training log's."""
        from jaxrec.data.readers.time_values import TimeParser  # Requests without times do not import DuckDB.

        return TimeParser(self.time_format, int(self.histories.columns.get("times", [0])[0]))

    @property
    def reads_times(self) -> bool:
        """Whether the model reads the times of a history's events."""
        return self.model.uses_event_times or self.model.uses_request_time

    def convert_history_times(self, rows: Sequence[Any], lengths: np.ndarray) -> np.ndarray | None:
        """Returns the concatenated times of histories with [Q] `lengths`, or None if they cannot be parsed."""
        for row, length in zip(rows, lengths.tolist(), strict=True):
            if len(row) != length:
                raise InputError(
                    f"`history_times` has {len(row):,} times for a history of {length:,} items. "
                    "Pass one time for each item."
                )
        if not self.reads_times:
            self._warn_once(f"This {self.model.name} reads no times, so `history_times` has no effect.")
        if not self._can_parse:
            return None
        times = self.parser.parse_rows("history_times", rows)
        known = Ragged.from_lengths(times, lengths).where(times != MISSING_TIME)
        is_earlier = (known.values[1:] < known.values[:-1]) & (np.diff(known.compute_row_ids()) == 0)
        if is_earlier.any():
            first, second = map(_format_time, known.values[is_earlier.argmax() :][:2])
            raise InputError(
                f"`history_times` has {first} before {second}. Sort the history by time, oldest first."
            )
        return times

    def add_request_times(self, queries: Queries, values: Sequence[Time], users: Sequence[Any]) -> Queries:
        """Returns `queries` with the request times `values`. Errors name a query by its entry of `users`."""
        if not self.model.uses_request_time:
            self._warn_once(
                f"This {self.model.name} does not read the request time, so `time` has no effect. "
                "A sequence model reads it if it is trained with `use_request_time=True`."
            )
        if not self._can_parse:
            return queries
        times, latest = self.parser.parse_rows("time", [values]), queries.last_times
        if (is_early := (times != MISSING_TIME) & (times < latest)).any():
            row = int(is_early.argmax())
            history = "the history" if users[row] is None else f"the history of user {str(users[row])!r}"
            raise InputError(
                f"`time` is {_format_time(times[row])}, before the last event of {history} at "
                f"{_format_time(latest[row])}. Pass a later time, or a history that ends earlier."
            )
        if not self.model.uses_request_time:
            return queries
        if ((latest == MISSING_TIME) & (times != MISSING_TIME) & (queries.histories.lengths > 0)).any():
            self._warn_once("`time` has no effect on a history without times. Pass `history_times` too.")
        return replace(queries, request_times=times)

    @property
    def _can_parse(self) -> bool:
        """False for a model that neither reads times nor knows their format."""
        return self.reads_times or self.histories.source.get("time_format") is not None

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning("%s", message)


def _format_time(time: np.integer) -> str:
    return f"{np.datetime_as_string(np.datetime64(int(time), 'ns'), 'auto')} UTC"
