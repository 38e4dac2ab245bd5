"""Sequences concatenated on parallel streams, which a stateful network reads one slice at a time."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from jaxrec.data.array_utils import compute_offsets
from jaxrec.data.batching.batch import EventSequences, SequenceBatch, round_up_step_count
from jaxrec.data.ragged import Ragged


@dataclass(frozen=True, eq=False)
class SequenceStreams:
    """An assignment of sequences to parallel streams.

    Attributes:
        events: The sequences.
        order: Sequence indices, sorted by start position.
        start_positions: The start position of each sequence of `order`, as `stream * step_count + step`.
        batch_size: The number of streams.
        step_count: The length of each stream.
        horizon: If 1, a sequence's last event occupies no position and is only a target.
    """

    events: EventSequences
    order: np.ndarray
    start_positions: np.ndarray
    batch_size: int
    step_count: int
    horizon: int = 0

    @classmethod
    def create_session_parallel(cls, events: EventSequences, order: np.ndarray, batch_size: int) -> Self:
        """Assigns each sequence of `order` to the first stream to be free (Hidasi et al., 2016)."""
        order = order[events.sequences.lengths[order] > 1]
        free_slots = list(range(batch_size))  # A heap of step * batch_size + stream.
        sizes = ((events.sequences.lengths[order] - 1) * batch_size).tolist()
        slots = [heapq.heapreplace(free_slots, free_slots[0] + size) for size in sizes]
        step, stream = np.divmod(slots, batch_size)
        step_count = round_up_step_count(max(free_slots) // batch_size)
        starts, by_stream = stream * step_count + step, np.argsort(stream, kind="stable")
        return cls(events, order[by_stream], starts[by_stream], batch_size, step_count, horizon=1)

    @classmethod
    def create_concatenated(cls, events: EventSequences, batch_size: int, width: int) -> Self:
        """Splits consecutive sequences evenly over the streams, whose length is a multiple of `width`."""
        offsets = compute_offsets(events.sequences.lengths)
        stream = offsets[:-1] * batch_size // offsets[-1]
        step = offsets[:-1] - offsets[np.searchsorted(stream, stream)]
        step_count = -(-int((step + np.diff(offsets)).max()) // width) * width
        return cls(events, np.arange(len(stream)), stream * step_count + step, batch_size, step_count)

    @classmethod
    def create_unsplit(cls, events: EventSequences, batch_size: int, width: int) -> Self:
        """Packs sequences so that each lies within one slice of `width`, for a network without a cache."""
        starts, end = [], 0
        for length in events.sequences.lengths.tolist():
            if length > (remaining := -end % width):
                end += remaining
            starts.append(end)
            end += length
        step_count = -(-end // (batch_size * width)) * width
        return cls(events, np.arange(len(starts)), np.array(starts), batch_size, step_count)

    @classmethod
    def create_one_per_slice(cls, events: EventSequences, batch_size: int, width: int) -> Self:
        """Starts each sequence in a new slice of `width`, for a network that ignores segment positions."""
        order = np.arange(len(events.sequences))
        return cls(events, order, order * width, batch_size, -(-len(order) // batch_size) * width)

    def iter_batches(self, width: int) -> Iterator[SequenceBatch]:
        """Yields consecutive [batch_size, width] batches."""
        for start in range(0, self.step_count, width):
            yield self._gather_batch(np.arange(self.batch_size)[:, None], np.arange(start, start + width))

    def blocks(
        self, rng: np.random.Generator, group_size: int, row_slice: slice = slice(None)
    ) -> Iterator[SequenceBatch]:
        """Yields groups of `group_size` training batches of one event per stream, the same in every epoch."""
        for steps in np.arange(self.step_count).reshape(-1, group_size, 1, 1):
            yield self._gather_batch(np.arange(self.batch_size)[row_slice, None], steps)

    def _gather_batch(self, streams: np.ndarray, steps: np.ndarray) -> SequenceBatch:
        """Gathers the events at `streams` and `steps`, which are broadcast against each other."""
        sequences, flat_positions = self.events.sequences, streams * self.step_count + steps
        segments = np.searchsorted(self.start_positions, flat_positions, side="right") - 1
        sequence_ids, positions = self.order[segments], flat_positions - self.start_positions[segments]
        event_indices = sequences.starts[sequence_ids] + positions
        is_valid = (segments >= 0) & (event_indices < sequences.stops[sequence_ids] - self.horizon)
        event_indices, positions = np.where(is_valid, event_indices, -1), np.where(is_valid, positions, 0)
        targets = self.events.gather_targets(sequence_ids, event_indices, 1) if self.horizon else None
        return self.events.gather_batch(sequence_ids, event_indices, positions, targets)


def merge_shared_spans(
    histories: Ragged, window: int | None, slides: bool, is_mergeable: np.ndarray | bool = True
) -> tuple[Ragged, np.ndarray]:
    """Merges adjacent prefixes of one history, since a causal network's outputs do not depend on later events.

    Args:
        histories: Q histories.
        window: The number of trailing events that the network reads, or None for all.
        slides: Whether the network ignores events before its window. If not, merged windows must share a start.
        is_mergeable: [Q - 1] whether the next history may stand in for each history, apart from their events.

    Returns:
        The spans to encode, and the [Q] index of each history's span.
    """
    tails = histories if window is None else histories.take_last(window)
    is_merged = is_mergeable & (np.diff(histories.starts) == 0) & (np.diff(histories.stops) >= 0)
    is_merged &= tails.starts[1:] <= (tails.stops if slides else tails.starts)[:-1]
    is_first, is_last = np.append(True, ~is_merged), np.append(~is_merged, True)
    return Ragged(tails.values, tails.starts[is_first], tails.stops[is_last]), np.cumsum(is_first) - 1
