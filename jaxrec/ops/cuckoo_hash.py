"""Set membership in two reads, with a cuckoo hash table for each row (Pagh and Rodler, 2001)."""

from typing import Any, NamedTuple, Self

import numpy as np
from jax import Array

from jaxrec.data.array_utils import compute_offsets
from jaxrec.data.ragged import Ragged
from jaxrec.ops.bucketed_matrix import take
from jaxrec.ops.random_bits import mix_bits

SLOTS_PER_ITEM = 2.5  # A minimum. Insertion usually fails above a load factor of 0.5.
MAX_EVICTIONS = 64


class HashSets(NamedTuple):
    """One table for each row, at offset `starts` of `slots`, of size `masks + 1`. An empty slot is -1."""

    starts: Any  # uint32 [R]
    masks: Any  # uint32 [R]
    slots: Any  # int32

    @classmethod
    def from_ragged(cls, sets: Ragged) -> Self:
        """Builds the tables. The values within each row of `sets` must be distinct."""
        sizes = 1 << np.ceil(np.log2(np.maximum(SLOTS_PER_ITEM * sets.lengths, 1))).astype(np.int64)
        starts, tables = np.zeros(len(sets), np.int64), [np.empty(0, np.int32)]
        pending_rows = np.arange(len(sets))
        while len(pending_rows):
            rows, pending_rows = np.split(pending_rows, [next(sets[pending_rows].iter_chunks()).stop])
            offsets = compute_offsets(sizes[rows])
            row_ids = sets[rows].compute_row_ids()
            items = sets[rows].flatten()
            local_slots = np.stack(_compute_hashes(items)) & (sizes[rows] - 1)[row_ids]
            slot_entries, uninserted = _insert_entries(offsets[row_ids] + local_slots, offsets[-1])
            starts[rows] = sum(map(len, tables)) + offsets[:-1]
            tables.append(np.append(items, np.int32(-1)).astype(np.int32)[slot_entries])
            overflowed_rows = rows[np.unique(row_ids[uninserted])]
            sizes[overflowed_rows] *= 2
            pending_rows = np.append(pending_rows, overflowed_rows)
        return cls(starts.astype(np.uint32), (sizes - 1).astype(np.uint32), np.concatenate(tables))

    def contains(self, rows: Array, items: Array) -> Array:
        """Returns whether each row contains its item. `rows` and `items` broadcast and must not be negative."""
        starts, masks = take(self.starts, rows), take(self.masks, rows)
        first, second = (take(self.slots, starts + (bits & masks)) for bits in _compute_hashes(items))
        return (first == items) | (second == items)


def _compute_hashes(items: Any) -> tuple[Any, Any]:
    bits = mix_bits(items.astype(np.uint32))
    return bits, (bits >> 16) | (bits << 16)


def _insert_entries(candidate_slots: np.ndarray, slot_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Inserts N entries into [2, N] `candidate_slots`. Returns each slot's entry or -1, and uninserted entries."""
    slot_entries, choice = np.full(slot_count, -1, np.int32), np.zeros(candidate_slots.shape[1], np.int8)
    pending = np.arange(candidate_slots.shape[1], dtype=np.int32)
    for _ in range(MAX_EVICTIONS):
        slots = candidate_slots[choice[pending], pending]
        evicted = slot_entries[slots]
        slot_entries[slots] = pending
        is_inserted = slot_entries[slots] == pending
        pending = np.where(is_inserted, evicted, pending)[~is_inserted | (evicted >= 0)]
        choice[pending] ^= 1
    return slot_entries, pending
