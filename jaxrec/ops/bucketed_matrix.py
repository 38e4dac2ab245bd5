"""Row-wise maps over a length-bucketed matrix. With `axis_name`, its chunks are sharded over devices."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrec.data.array_utils import map_in_threads
from jaxrec.data.batching.length_buckets import Bucket, Buckets


def map_rows(function: Callable[[Bucket], Any], matrix: Buckets, axis_name: str | None = None) -> Any:
    """Applies `function`, which maps a chunk to [P, ...] arrays, and returns [M, ...] arrays in row order."""
    return join_rows([lax.map(function, bucket) for bucket in matrix.parts], matrix, axis_name)


def map_rows_numpy(function: Callable[[Bucket], tuple], matrix: Buckets) -> tuple[np.ndarray, ...]:
    """Returns `map_rows` of a `function` that returns a tuple of NumPy arrays. It compiles nothing."""

    @np.errstate(all="ignore")  # As in JAX, an overflow yields a non-finite result and no warning.
    def map_chunk(arrays: tuple[np.ndarray, ...]) -> tuple:
        return function(Bucket(arrays[0], arrays[1], arrays[2:]))

    chunks = (x for part in matrix.parts for x in zip(part.rows, part.columns, *part.values, strict=True))
    results = map_in_threads(map_chunk, chunks)
    return tuple(np.concatenate(parts).take(matrix.row_positions, 0) for parts in zip(*results, strict=True))


def join_rows(results: Sequence[Any], matrix: Buckets, axis_name: str | None = None) -> Any:
    """Concatenates each bucket's [C, P, ...] `results` into [M, ...] arrays in row order."""
    if axis_name is not None:
        results = lax.all_gather(results, axis_name, tiled=True)

    def join(*parts: Array) -> Array:
        return take(jnp.concatenate([lax.collapse(part, 0, 2) for part in parts]), matrix.row_positions)

    return jax.tree.map(join, *results)


def multiply_table(matrix: Buckets, table: Array, axis_name: str | None = None, power: int = 1) -> Array:
    """Multiplies an [M, N] `matrix`, raised elementwise to `power`, by an [N, D] `table`."""

    def multiply_chunk(chunk: Bucket) -> Array:
        rows = take(table, chunk.columns)
        return jnp.einsum("pw,pwk->pk", chunk.values[0] ** power, rows, precision="highest")

    return map_rows(multiply_chunk, matrix, axis_name)


def take(table: Array, indices: Array) -> Array:
    """Returns `table[indices]` without bounds checks."""
    rows = jnp.asarray(table).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
    if rows.ndim == indices.ndim:
        return rows
    # The factor is always 1. Without it, XLA on a CPU vectorises across rows, at half the speed.
    factor = jnp.expand_dims(indices >= 0, range(indices.ndim, rows.ndim))
    return lax.platform_dependent(cpu=lambda: rows * factor, default=lambda: rows)
