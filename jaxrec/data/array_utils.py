"""NumPy utilities with bounded temporary memory, for arrays with one element per event."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

# Large arrays are processed in chunks of this many elements, so that temporaries stay small.
CHUNK_SIZE = 1 << 20
MAX_THREADS = 16


def compute_offsets(lengths: np.ndarray) -> np.ndarray:
    """Returns the int64 offsets of consecutive rows: [2, 3] -> [0, 2, 5]."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def concatenate_ranges(starts: np.ndarray | int, lengths: np.ndarray) -> np.ndarray:
    """Concatenates one `arange` per row: starts [5, 0], lengths [2, 3] -> [5, 6, 0, 1, 2]."""
    offsets = compute_offsets(lengths)
    indices = np.repeat(starts - offsets[:-1], lengths)
    indices += np.arange(offsets[-1])
    return indices


def iter_slices(count: int, size: int) -> Iterator[slice]:
    """Yields consecutive slices of `size` elements that cover `count` elements."""
    return (slice(start, start + size) for start in range(0, count, size))


def map_in_threads(function: Callable[[Any], Any], chunks: Iterable[Any]) -> list[Any]:
    """Maps `function` over `chunks` in a thread pool. NumPy and SciPy release the GIL."""
    if len(chunks := list(chunks)) < 2:
        return list(map(function, chunks))
    with ThreadPoolExecutor(min(len(chunks), os.cpu_count() or 1, MAX_THREADS)) as pool:
        return list(pool.map(function, chunks))


def count_values(values: np.ndarray, size: int) -> np.ndarray:
    """Returns `np.bincount(values, minlength=size)` without copying all of `values` to int64."""
    counts = np.zeros(size, np.int64)
    for chunk in iter_slices(len(values), max(CHUNK_SIZE, size)):
        counts += np.bincount(values[chunk], minlength=size)
    return counts


def remap_values(values: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Returns `table[values]` without an int64 copy of `values`. An identity `table` may return `values`."""
    if len(values) <= CHUNK_SIZE:
        return table[values]
    if table.dtype == values.dtype and np.array_equal(table, np.arange(len(table))) and values.min() >= 0:
        return values
    result = np.empty(len(values), table.dtype)
    chunks = iter_slices(len(values), CHUNK_SIZE)
    map_in_threads(lambda chunk: table.take(values[chunk], out=result[chunk], mode="wrap"), chunks)
    return result


def pack_keys(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    """Packs two 32-bit columns into int64 keys that sort by `high`, then by `low`."""
    return high.astype(np.int64) << 32 | low


def label_rows(*columns: np.ndarray) -> np.ndarray:
    """Numbers the distinct rows of `columns` from 0, in sorted order: [5, 3, 5], [1, 1, 1] -> [1, 0, 1]."""
    labels = np.unique(columns[0], return_inverse=True)[1]
    for column in columns[1:]:
        labels = label_rows(pack_keys(labels, label_rows(column)))
    return labels


def stable_argsort(keys: np.ndarray) -> np.ndarray:
    """Returns a stable `argsort` of integers. Sorting packed (key, index) pairs is several times faster."""
    if keys.itemsize > 4 and len(keys):  # Timestamps are large, but often fit 32 bits as relative seconds.
        keys = keys // max(np.gcd.reduce(keys), 1)
        if int(keys.max()) - int(keys.min()) >= 2**31:
            return np.argsort(keys, kind="stable")
        keys -= keys.min()
    packed = np.arange(len(keys))
    for chunk in iter_slices(len(keys), CHUNK_SIZE):
        packed[chunk] = pack_keys(keys[chunk], packed[chunk])
    packed.sort()
    packed &= 0xFFFFFFFF
    return packed


def round_up_to_bucket_size(size: int, maximum: int, minimum: int = 1) -> int:
    """Rounds `size` up to `minimum` times a power of 8, capped at `maximum`, to limit recompilation."""
    bucket_size = minimum
    while bucket_size < min(size, maximum):
        bucket_size *= 8
    return min(bucket_size, maximum)
