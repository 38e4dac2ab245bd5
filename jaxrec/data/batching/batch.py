"""The batch type of sequence models, and the assignment of examples to steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from jaxrec.data.batching.gaps import EventTimes
from jaxrec.data.columns import EventColumns
from jaxrec.data.ragged import Ragged

MAX_STEP_COUNT_MULTIPLE = 64


class SequenceBatch(NamedTuple):
    """B rows of L events, after any leading axes. The index -1 is padding.

    Attributes:
        items: int32 [B, L] item indices.
        segment_position: int32 [B, L] offset of each event from the start of its sequence, or from where the
            row cuts it.
        targets: int32 [B, P, horizon] items that follow each of the last P positions.
        users: int32 [B, L] user indices.
        columns: [B, L, ...] per-event columns, from `EventColumns.gather_padded`.
        gaps: float32 [B, L, G] seconds around each event, from `EventTimes.gather_gaps`.
    """

    items: Any
    segment_position: Any
    targets: Any = None
    users: Any = None
    columns: dict[str, Any] = {}  # noqa: RUF012
    gaps: Any = None

    @property
    def context(self) -> Any:
        """int32 [B, L, F] context feature indices and their float32 [B, L, F] values, or None."""
        return self.columns.get("context")

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Concatenates host batches along their first axis."""

        def concatenate_trees(trees: Sequence[Any]) -> Any:
            if isinstance(trees[0], tuple):
                return tuple(map(concatenate_trees, zip(*trees, strict=True)))
            if isinstance(trees[0], dict):
                return {name: concatenate_trees([tree[name] for tree in trees]) for name in trees[0]}
            return None if trees[0] is None else np.concatenate(trees)

        return cls(*concatenate_trees(batches))


@dataclass(frozen=True, eq=False)
class EventSequences:
    """The inputs from which batches are gathered.

    Attributes:
        sequences: Rows of item indices.
        users: The user index of each sequence, if the model reads it.
        columns: The per-event columns that the model reads, aligned with `sequences.values`. All are batched.
        times: The times from which gaps are computed, if the model reads them.
    """

    sequences: Ragged
    users: np.ndarray | None = None
    columns: EventColumns = field(default_factory=EventColumns)
    times: EventTimes | None = None

    def gather_batch(
        self,
        sequence_ids: np.ndarray,
        event_indices: np.ndarray,
        positions: np.ndarray,
        targets: np.ndarray | None,
    ) -> SequenceBatch:
        """Gathers the events at `event_indices` (-1 is padding), which are in the sequences `sequence_ids`."""
        return SequenceBatch(
            np.where(event_indices < 0, -1, self.sequences.values[event_indices]),
            positions.astype(np.int32, copy=False),
            targets,
            None if self.users is None else np.where(event_indices < 0, -1, self.users[sequence_ids]),
            self.columns.gather_padded(event_indices),
            self.times
            and self.times.gather_gaps(event_indices, positions, sequence_ids, self.sequences.stops),
        )

    def gather_targets(self, sequence_ids: np.ndarray, event_indices: np.ndarray, horizon: int) -> np.ndarray:
        """Returns the [..., horizon] items after `event_indices`, and -1 past the end of a sequence."""
        remaining = np.where(event_indices < 0, 0, self.sequences.stops[sequence_ids] - event_indices)
        targets = [
            np.where(remaining > offset, self.sequences.values.take(event_indices + offset, mode="clip"), -1)
            for offset in range(1, 1 + horizon)
        ]
        return np.stack(targets, axis=-1)


@dataclass(frozen=True, eq=False)
class StratifiedBatches:
    """Batches of example indices.

    `order` is cut into `batch_size` strata, and each step draws one example from each.
    """

    order: np.ndarray
    batch_size: int

    @property
    def step_count(self) -> int:
        return round_up_step_count(-(-len(self.order) // self.batch_size))

    def blocks(
        self, rng: np.random.Generator, group_size: int, row_slice: slice = slice(None)
    ) -> Iterator[np.ndarray]:
        """Yields the `row_slice` of shuffled batches, stacked in groups of `group_size` steps."""
        strata = assign_round_robin(self.order.astype(np.int32), self.step_count, self.batch_size)
        return iter(rng.permuted(strata, axis=0).reshape(-1, group_size, self.batch_size)[..., row_slice])


def round_up_step_count(step_count: int) -> int:
    """Rounds `step_count` up, by under 2%, to a multiple of a power of two, so that step groups are equal."""
    multiple = min(MAX_STEP_COUNT_MULTIPLE, 1 << max(0, int(step_count).bit_length() - 7))
    return int(-(-step_count // multiple) * multiple)


def assign_round_robin(examples: np.ndarray, step_count: int, row_count: int) -> np.ndarray:
    """Returns [step_count, row_count] `examples`. The -1 padding is spread, so no step is nearly empty."""
    padded = np.pad(examples, (0, step_count * row_count - len(examples)), constant_values=-1)
    return padded.reshape(row_count, step_count).T
