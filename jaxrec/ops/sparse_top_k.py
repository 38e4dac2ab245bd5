"""Top-k of each row of a sparse matrix product, computed in blocks on the host."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from jaxrec.data.array_utils import map_in_threads, pack_keys
from jaxrec.data.ragged import Ragged

BLOCK_ENTRIES = 1 << 20
MAX_BLOCK_ROWS = 1024

Rescale = Callable[[sparse.csr_array, slice], None]
"""Modifies a block of a product in place, given its slice of rows."""


def find_top_products(
    left: sparse.csr_array,
    right: sparse.csr_array,
    k: int,
    excluded_columns: np.ndarray | None = None,
    rescale: Rescale | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Finds the `k` largest positive entries in each row of `left @ right`.

    Args:
        left: [R, U].
        right: [U, C].
        k: Entries to keep in each row.
        excluded_columns: [R] column to exclude from each row. Defaults to the diagonal.
        rescale: Applied to each block of the product before the selection.

    Returns:
        [R, k] column indices, padded with -1, and [R, k] values, padded with 0.
    """
    row_count = left.shape[0]
    excluded_columns = np.arange(row_count) if excluded_columns is None else excluded_columns
    excluded = Ragged.from_lengths(excluded_columns, np.ones(row_count, int))
    columns, values = np.empty((row_count, k), np.int32), np.empty((row_count, k), np.float32)

    def process_block(rows: slice) -> None:
        block = left[rows] @ right
        if rescale is not None:
            rescale(block, rows)
        best, indices = find_top_entries(block, k, excluded[rows])
        columns[rows], values[rows] = np.where(best > 0, indices, -1), np.maximum(best, 0)

    map_in_threads(process_block, split_product_rows(left, right))
    return columns, values


def find_top_entries(matrix: sparse.csr_array, k: int, excluded: Ragged) -> tuple[np.ndarray, np.ndarray]:
    """Returns the [R, k] largest values of each row outside its `excluded` columns, and their columns.

    Ties go to the lower column. Values are padded with -inf.
    """
    # Packing a value and its column into one key allows a SIMD sort, and removes ties.
    bits = matrix.data.astype(np.float32, copy=False).view(np.int32)
    keys = pack_keys(_to_sortable_bits(bits), _INT32_MAX - matrix.indices)
    starts, stops, keep_counts = matrix.indptr[:-1], matrix.indptr[1:], k + excluded.lengths
    long_rows = np.stack([starts, stops, keep_counts], axis=1)[stops - starts > keep_counts]
    for start, stop, keep_count in long_rows.tolist():
        keys[start:stop].partition(-keep_count)
    tails = Ragged(keys, np.maximum(starts, stops - keep_counts), stops)
    kept = tails.flatten()
    excluded_keys = pack_keys(excluded.compute_row_ids(), excluded.flatten())
    kept[np.isin(pack_keys(tails.compute_row_ids(), _decode_columns(kept)), excluded_keys)] = _PADDING_KEY
    best = Ragged.from_lengths(kept, tails.lengths).to_padded(max(k, tails.lengths.max()), _PADDING_KEY)
    best = np.sort(best, axis=1)[:, : -k - 1 : -1]
    values = _to_sortable_bits((best >> 32).astype(np.int32)).view(np.float32)
    return values, _decode_columns(best).astype(np.int32)


def _decode_columns(keys: np.ndarray) -> np.ndarray:
    return _INT32_MAX - (keys & _INT32_MAX)


def _to_sortable_bits(bits: np.ndarray) -> np.ndarray:
    """Maps float32 bits to integers with the same order. It is its own inverse."""
    return bits ^ (bits >> 31 & _INT32_MAX) if bits.min(initial=0) < 0 else bits


_INT32_MAX = np.int32(2**31 - 1)
_PADDING_KEY = int(_to_sortable_bits(np.array([-np.inf], np.float32).view(np.int32))[0]) << 32


def split_product_rows(left: sparse.csr_array, right: sparse.csr_array) -> list[slice]:
    """Splits the rows into blocks whose product has about `BLOCK_ENTRIES` entries."""
    cumulative_entries = np.append(0, np.cumsum(right.indptr[left.indices + 1] - right.indptr[left.indices]))
    sizes = np.minimum(np.diff(cumulative_entries[left.indptr]), right.shape[1])
    return split_rows(sizes, max(BLOCK_ENTRIES, right.shape[1]))


def split_rows(sizes: np.ndarray, block_size: int) -> list[slice]:
    """Splits rows into blocks of at most `MAX_BLOCK_ROWS`, whose `sizes` sum to about `block_size`."""
    padded_sizes = np.maximum(sizes, -(-block_size // MAX_BLOCK_ROWS))
    return list(Ragged.from_lengths(sizes, padded_sizes).iter_chunks(block_size))


def to_csr(columns: np.ndarray, values: np.ndarray, column_count: int) -> sparse.csr_array:
    """Converts the result of `find_top_products` to a sparse matrix."""
    is_entry = columns >= 0
    offsets = np.append(0, np.cumsum(is_entry.sum(axis=1)))
    index_dtype = sparse.get_index_dtype(maxval=max(offsets[-1], column_count))
    return sparse.csr_array(
        (values[is_entry], columns[is_entry], offsets.astype(index_dtype)), (len(columns), column_count)
    )
