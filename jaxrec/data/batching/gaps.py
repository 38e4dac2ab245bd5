"""The time gaps around the events of a batch."""

from typing import NamedTuple

import numpy as np

from jaxrec.data.columns import MISSING_TIME, fill_missing_times
from jaxrec.data.interactions import NANOSECONDS_PER_SECOND
from jaxrec.data.queries import Queries

UNKNOWN_GAP = -1


class EventTimes(NamedTuple):
    """The int64 nanoseconds of events and requests. Any of them may be `MISSING_TIME`.

    Attributes:
        events: The time of each event.
        requests: The time of the request that ends each sequence, or None if the model must not read it.
    """

    events: np.ndarray
    requests: np.ndarray | None

    def gather_gaps(
        self, event_indices: np.ndarray, positions: np.ndarray, sequence_ids: np.ndarray, stops: np.ndarray
    ) -> np.ndarray:
        """Returns the float32 [..., G] seconds before each event and, if there are `requests`, after it.

        Args:
            event_indices: [...] indices into `events`; -1 is padding.
            positions: [...] segment positions. The gap before a segment is unknown.
            sequence_ids: [...] the sequence of each event.
            stops: The event index at which each sequence ends.
        """
        times = np.where(event_indices < 0, MISSING_TIME, self.events[event_indices])
        previous_times = np.where(
            positions > 0, self.events[event_indices - (event_indices > 0)], MISSING_TIME
        )
        gaps = [_compute_seconds(previous_times, times)]
        if self.requests is not None:
            is_last = event_indices + 1 == stops[sequence_ids]
            next_times = self.events[np.minimum(event_indices + 1, len(self.events) - 1)]
            gaps.append(_compute_seconds(times, np.where(is_last, self.requests[sequence_ids], next_times)))
        return np.stack(gaps, axis=-1)


def is_request_at_next_event(queries: Queries) -> np.ndarray:
    """Returns [Q - 1] whether each request has the time that the next query's history gives its position."""
    if (event_times := queries.columns.get("times")) is None:
        return np.ones(len(queries) - 1, bool)
    request_times, stops = fill_missing_times(queries.request_times, len(queries)), queries.histories.stops
    next_times = np.where(np.diff(stops) == 0, request_times[1:], event_times.take(stops[:-1], mode="clip"))
    return request_times[:-1] == next_times


def _compute_seconds(start: np.ndarray, stop: np.ndarray) -> np.ndarray:
    is_known = (start != MISSING_TIME) & (stop != MISSING_TIME)
    return np.where(is_known, (stop - start) / NANOSECONDS_PER_SECOND, UNKNOWN_GAP).astype(np.float32)
