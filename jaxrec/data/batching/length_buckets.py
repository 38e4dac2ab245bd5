"""A sparse matrix as a few dense arrays of rows of similar length, so that kernels need no scatter."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxrec.data.array_utils import compute_offsets, stable_argsort
from jaxrec.data.ragged import Ragged

# Beyond this many padding entries, compiling another bucket is cheaper.
MAX_PADDING_COUNT = 1 << 20


class Bucket(NamedTuple):
    """C chunks of P rows of W entries. A padding row is -1; a padding entry has column 0 and values of 0."""

    rows: Any  # int32 [C, P]
    columns: Any  # int32 [C, P, W]
    values: tuple[Any, ...]  # each [C, P, W]


class Buckets(NamedTuple):
    """All buckets of a matrix. `row_positions` has each row's index among the concatenated rows of `parts`."""

    parts: tuple[Bucket, ...]
    row_positions: Any


class Chunking(NamedTuple):
    """Limits on the chunks of a bucket.

    Attributes:
        max_entries: The maximum number of entries in a chunk, unless a single row has more.
        max_rows: The maximum number of rows in a chunk.
        shard_count: The number of chunks is a multiple of this.
        padding_allowance: The number of padding entries that a bucket may always have.
        max_padding_fraction: The fraction of all entries that a bucket may add as padding. It is large by
            default, because each bucket is compiled separately.
    """

    max_entries: int = 1 << 12
    max_rows: int = 1 << 12
    shard_count: int = 1
    padding_allowance: int = 1 << 12
    max_padding_fraction: float = 0.06


def bucket_by_length(
    matrix: Ragged, values: Sequence[np.ndarray], chunking: Chunking = Chunking()
) -> Buckets:
    """Groups the rows of `matrix` by length. Each array in `values` is aligned with `matrix.values`."""
    order = stable_argsort(-matrix.lengths)
    buckets, row_positions, row_count = [], np.empty(len(matrix), np.int32), 0
    for group in _group_by_length(np.maximum(matrix.lengths[order], 1), chunking):
        rows, width = order[group], max(1, int(matrix.lengths[order[group.start]]))
        rows_per_chunk = max(1, min(chunking.max_entries // width, chunking.max_rows))
        chunk_count = -(-len(rows) // (rows_per_chunk * chunking.shard_count)) * chunking.shard_count
        row_positions[rows] = row_count + np.arange(len(rows))
        rows = np.pad(rows, (0, -len(rows) % chunk_count), constant_values=-1).astype(np.int32)
        selected, row_count = matrix.take(rows), row_count + len(rows)
        columns, *dense_values = (
            replace(selected, values=array).to_padded(width, 0).reshape(chunk_count, -1, width)
            for array in (matrix.values, *values)
        )
        columns = columns.astype(np.int32, copy=False)
        buckets.append(Bucket(rows.reshape(chunk_count, -1), columns, tuple(dense_values)))
    return Buckets(tuple(buckets), row_positions)


def _group_by_length(lengths: np.ndarray, chunking: Chunking) -> Iterator[slice]:
    """Splits descending `lengths` into slices, each as long as the padding budget allows."""
    offsets, start = compute_offsets(lengths), 0
    budget = min(chunking.max_padding_fraction * offsets[-1], MAX_PADDING_COUNT)
    budget = max(budget, chunking.padding_allowance)
    while start < len(lengths):
        padded_sizes = lengths[start] * np.arange(1, len(lengths) - start + 1)
        padding = padded_sizes - (offsets[start + 1 :] - offsets[start])
        stop = start + int(np.searchsorted(padding, budget, side="right"))
        yield slice(start, stop)
        start = stop
