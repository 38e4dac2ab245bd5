"""One right-aligned window per row, for models that predict only from a row's last position."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from jaxrec.data.array_utils import concatenate_ranges
from jaxrec.data.batching.batch import EventSequences, SequenceBatch, assign_round_robin, round_up_step_count
from jaxrec.data.ragged import Ragged


@dataclass(frozen=True, eq=False)
class Windows:
    """An epoch of [batch_size, length] batches in which each window is a row exactly once.

    Attributes:
        events: The sequences.
        spans: The input events of each window.
        sequence_ids: The sequence index of each window.
        batch_size: The batch size.
        length: The maximum number of inputs in a window.
        horizon: The number of targets after each window.
        shuffle_by_sequence: Whether sequences are shuffled instead of windows, so that a sequence's windows
            stay adjacent.
    """

    events: EventSequences
    spans: Ragged
    sequence_ids: np.ndarray
    batch_size: int
    length: int
    horizon: int = 1
    shuffle_by_sequence: bool = False

    @classmethod
    def create_sliding(
        cls, events: EventSequences, batch_size: int, length: int, horizon: int, partial: bool
    ) -> Self:
        """Creates a window before every event but a sequence's first.

        Unless `partial`, only windows with `length` inputs and `horizon` targets are kept; a sequence that is
        too short for one still gives its last window.
        """
        sizes, starts = events.sequences.lengths, events.sequences.starts
        last_stops = np.maximum(sizes - (1 if partial else horizon), 1)
        first_stops = np.minimum(last_stops, 1 if partial else length)
        counts = np.where(sizes > 1, last_stops - first_stops + 1, 0)
        sequence_ids = np.arange(len(sizes)).repeat(counts)
        stops = concatenate_ranges(starts + first_stops, counts)
        spans = Ragged(events.sequences.values, starts[sequence_ids], stops).take_last(length)
        return cls(events, spans, sequence_ids, batch_size, length, horizon)

    @classmethod
    def create_consecutive(
        cls, events: EventSequences, batch_size: int, length: int, horizon: int, prefixes: bool
    ) -> Self:
        """Cuts sequences into disjoint windows. `prefixes` adds each window's prefixes of two inputs or more."""
        sequences = events.sequences
        inputs = replace(sequences, stops=np.maximum(sequences.stops - 1, sequences.starts))
        spans, sequence_ids = inputs.split_rows(length)
        if prefixes:
            counts = np.maximum(spans.lengths - 1, 1)
            stops = concatenate_ranges(spans.stops - counts + 1, counts)
            spans = Ragged(spans.values, spans.starts.repeat(counts), stops)
            sequence_ids = sequence_ids.repeat(counts)
        return cls(events, spans, sequence_ids, batch_size, length, horizon)

    @property
    def step_count(self) -> int:
        return round_up_step_count(-(-len(self.spans) // self.batch_size))

    def blocks(
        self, rng: np.random.Generator, group_size: int, row_slice: slice = slice(None)
    ) -> Iterator[SequenceBatch]:
        """Yields the `row_slice` of shuffled batches, stacked in groups of `group_size` steps."""
        for windows in self._shuffle_windows(rng).reshape(-1, group_size, self.batch_size)[..., row_slice]:
            sequence_ids = self.sequence_ids[windows][..., None]
            event_indices, positions = right_align_spans(self.spans.take(windows), self.length)
            targets = self.events.gather_targets(sequence_ids, event_indices[..., -1:], self.horizon)
            yield self.events.gather_batch(sequence_ids, event_indices, positions, targets)

    def _shuffle_windows(self, rng: np.random.Generator) -> np.ndarray:
        if not self.shuffle_by_sequence:
            return assign_round_robin(rng.permutation(len(self.spans)), self.step_count, self.batch_size)
        counts = np.bincount(self.sequence_ids)
        by_sequence = Ragged.from_lengths(np.arange(len(self.spans)), counts)
        order = by_sequence[rng.permutation(len(counts))].flatten()
        return assign_round_robin(order, self.step_count * self.batch_size, 1)


def right_align_spans(spans: Ragged, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the [..., length] indices of each span's last events, left-padded with -1, and their positions."""
    event_indices = spans.stops[..., None] - np.arange(length, 0, -1)
    positions = event_indices - np.maximum(spans.starts, spans.stops - length)[..., None]
    return np.where(positions < 0, -1, event_indices), np.maximum(positions, 0)
