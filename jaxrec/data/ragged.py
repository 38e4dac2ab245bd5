"""Variable-length rows, stored as ranges of one array."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from jaxrec.data.array_utils import (
    CHUNK_SIZE,
    compute_offsets,
    concatenate_ranges,
    map_in_threads,
    pack_keys,
    remap_values,
)


@dataclass(frozen=True, eq=False)
class Ragged:
    """Row r is `values[starts[r]:stops[r]]`. Rows may overlap, so prefixes of a history need no copy."""

    values: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def from_lengths(cls, values: np.ndarray, lengths: np.ndarray) -> Self:
        """Splits `values` into consecutive rows of the given `lengths`."""
        offsets = compute_offsets(lengths)
        return cls(values, offsets[:-1], offsets[1:])

    @classmethod
    def from_rows(cls, rows: Iterable[Sequence[int] | np.ndarray]) -> Self:
        """Copies `rows` into one int32 array."""
        arrays = [np.asarray(row, np.int32) for row in rows]
        lengths = np.array([len(row) for row in arrays], np.int64)
        return cls.from_lengths(np.concatenate([np.empty(0, np.int32), *arrays]), lengths)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return type(self)(self.values, self.starts[rows], self.stops[rows])

    @property
    def lengths(self) -> np.ndarray:
        """The length of each row."""
        return self.stops - self.starts

    def take(self, rows: np.ndarray) -> Self:
        """Returns the given `rows`. The index -1 gives an empty row."""
        starts = self.starts[rows]
        return type(self)(self.values, starts, np.where(rows < 0, starts, self.stops[rows]))

    def get_row(self, index: int) -> np.ndarray:
        """Returns a view of one row."""
        return self.values[self.starts[index] : self.stops[index]]

    def flatten(self) -> np.ndarray:
        """Returns the concatenated rows as a new array."""
        lengths = self.lengths
        if len(self) == 1:
            return self.get_row(0).copy()
        if lengths.sum() <= 2 * CHUNK_SIZE:
            return self.values[concatenate_ranges(self.starts, lengths)]
        result, offsets = np.empty(lengths.sum(), self.values.dtype), compute_offsets(lengths)
        for chunk in self.iter_chunks():
            indices = concatenate_ranges(self.starts[chunk], lengths[chunk])
            result[offsets[chunk.start] : offsets[chunk.stop]] = self.values[indices]
        return result

    def compute_row_ids(self) -> np.ndarray:
        """Returns the int32 row index of each element of `flatten()`."""
        return np.repeat(np.arange(len(self), dtype=np.int32), self.lengths)

    def iter_chunks(self, chunk_size: int = CHUNK_SIZE) -> Iterator[slice]:
        """Yields slices of consecutive rows with about `chunk_size` elements each.

        This bounds memory: flattened, the prefixes of a history are quadratic in its length.
        """
        offsets = compute_offsets(self.lengths)[:-1]
        if len(self) and offsets[-1] < chunk_size:
            return iter([slice(0, len(self))])
        first_rows = np.flatnonzero(np.diff(offsets // chunk_size, prepend=-1)).tolist()
        return map(slice, first_rows, [*first_rows[1:], len(self)])

    def take_last(self, length: int) -> Self:
        """Returns the last `length` elements of each row."""
        return type(self)(self.values, np.maximum(self.starts, self.stops - length), self.stops)

    def where(self, mask: np.ndarray) -> Self:
        """Returns the same rows with only the elements selected by `mask`, a Boolean mask over `values`."""
        if mask.all():
            return self
        # Materialise whichever index set is smaller: the kept or the dropped elements.
        if 2 * np.count_nonzero(mask) < len(mask):
            kept = np.flatnonzero(mask)
            starts, stops = kept.searchsorted(self.starts), kept.searchsorted(self.stops)
            return type(self)(self.values[kept], starts, stops)
        dropped = np.flatnonzero(~mask)
        starts, stops = (bounds - dropped.searchsorted(bounds) for bounds in (self.starts, self.stops))
        return type(self)(self.values[mask], starts, stops)

    def remap_indices(self, table: np.ndarray) -> Self:
        """Replaces each value v with `table[v]`, and drops those that become -1."""
        values = remap_values(self.values, table)
        return type(self)(values, self.starts, self.stops).where(values >= 0)

    def distinct(self) -> Self:
        """Sorts each row and removes its duplicates. Values must be non-negative."""

        def deduplicate_chunk(chunk: slice) -> tuple[np.ndarray, np.ndarray]:
            rows = self[chunk]
            keys = np.sort(pack_keys(rows.compute_row_ids(), rows.flatten()))
            keys = keys[np.diff(keys, prepend=-1) != 0]
            return keys.astype(np.int32), np.bincount(keys >> 32, minlength=len(rows))

        results = map_in_threads(deduplicate_chunk, list(self.iter_chunks()) or [slice(0)])
        return self.from_lengths(*map(np.concatenate, zip(*results, strict=True)))

    def to_padded(self, width: int, fill: int = -1) -> np.ndarray:
        """Returns a [rows, width] array, right-padded with `fill`. No row may be longer than `width`."""
        dense = np.full((len(self), width), fill, self.values.dtype)
        dense[np.arange(width) < self.lengths[:, None]] = self.flatten()
        return dense

    def split_rows(self, width: int) -> tuple[Self, np.ndarray]:
        """Splits rows into segments of at most `width` elements. Returns them and the row index of each."""
        counts = -(-self.lengths // width)
        row_ids = np.repeat(np.arange(len(self)), counts)
        starts = self.starts[row_ids] + concatenate_ranges(0, counts) * width
        return type(self)(self.values, starts, np.minimum(starts + width, self.stops[row_ids])), row_ids
