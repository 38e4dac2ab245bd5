"""Sequence packing: sequences are concatenated and cut into fixed-length rows, so no position is padding.

Each position carries its offset from the start of its sequence or row. A causal layer needs only that offset to
separate the sequences in a row.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxrec.data.array_utils import compute_offsets, concatenate_ranges, iter_slices, map_in_threads
from jaxrec.data.batching.batch import EventSequences, SequenceBatch, assign_round_robin, round_up_step_count

CHUNK_POSITIONS = 1 << 17  # One thread cannot saturate a GPU, and is fastest on data that fits its cache.


@dataclass(frozen=True, eq=False)
class PackedRows:
    """An epoch of [batch_size, length] batches. Every event but a sequence's first is a target exactly once."""

    events: EventSequences
    batch_size: int
    length: int
    horizon: int = 1

    @cached_property
    def step_count(self) -> int:
        target_count = np.maximum(self.events.sequences.lengths - 1, 0).sum()
        return round_up_step_count(-(-target_count // (self.batch_size * self.length)))

    def blocks(
        self, rng: np.random.Generator, group_size: int, row_slice: slice = slice(None)
    ) -> Iterator[SequenceBatch]:
        """Yields the `row_slice` of shuffled batches, in groups of `group_size` (a divisor of `step_count`)."""
        lengths = self.events.sequences.lengths
        order = rng.permutation(np.flatnonzero(lengths > 1))
        offsets = compute_offsets(lengths[order] - 1)
        used_row_count = -(-offsets[-1] // self.length)
        batches = assign_round_robin(rng.permutation(used_row_count), self.step_count, self.batch_size)

        def build_steps(rows: np.ndarray) -> SequenceBatch:
            located = self._locate_events(order, offsets, np.where(rows < 0, used_row_count, rows).ravel())
            sequence_ids, event_indices, positions = (x.reshape(*rows.shape, self.length) for x in located)
            targets = self.events.gather_targets(sequence_ids, event_indices, self.horizon)
            return self.events.gather_batch(sequence_ids, event_indices, positions, targets)

        steps_per_chunk = max(1, CHUNK_POSITIONS // (self.batch_size * self.length))
        for group in batches.reshape(-1, group_size, self.batch_size)[..., row_slice]:
            chunks = [group[steps] for steps in iter_slices(group_size, steps_per_chunk)]
            yield SequenceBatch.concatenate(map_in_threads(build_steps, chunks))

    def _locate_events(
        self, order: np.ndarray, offsets: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Returns the flat sequence index, event index and segment position of each position in `rows`.

        The inputs of sequence `order[s]` occupy `offsets[s]:offsets[s + 1]` of the concatenated stream.
        """
        row_starts, row_stops = rows * self.length, (rows + 1) * self.length
        first_segments = np.searchsorted(offsets, row_starts, side="right") - 1
        counts = np.searchsorted(offsets, row_stops) - first_segments
        segments = concatenate_ranges(first_segments, counts)
        # The segment `len(order)` has no events, and pads the positions past the end of the stream.
        is_valid, sequence_ids = segments < len(order), order.take(segments, mode="clip")
        starts, stops = np.maximum(offsets[segments], row_starts.repeat(counts)), row_stops.repeat(counts)
        sizes = np.where(is_valid, np.minimum(offsets.take(segments + 1, mode="clip"), stops), stops) - starts
        first_events = self.events.sequences.starts[sequence_ids] + starts - offsets[segments]
        first_events = np.where(is_valid, first_events, -self.length)
        positions = concatenate_ranges(0, sizes)
        return sequence_ids.repeat(sizes), np.maximum(first_events.repeat(sizes) + positions, -1), positions
