"""Products with the Gram matrix `M M.T` of a sparse [I, U] matrix M, which never form that [I, I] matrix."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from jaxrec.data.array_utils import iter_slices, map_in_threads
from jaxrec.data.batching.length_buckets import Buckets, Chunking, bucket_by_length
from jaxrec.data.pairs import get_ragged_rows
from jaxrec.distributed.devices import Devices
from jaxrec.ops.bucketed_matrix import multiply_table

# Vectors are multiplied in blocks: few enough for a CPU's cache, or enough to saturate an accelerator.
HOST_BLOCK_WIDTH = 32
DEVICE_BLOCK_WIDTH = 256
MAX_BLOCK_ELEMENTS = 1 << 26
DEVICE_CHUNKING = Chunking(max_entries=1 << 18, max_rows=1 << 18)


def uses_host(devices: Devices) -> bool:
    """Returns whether to compute with SciPy. On a CPU it is faster than XLA, and needs no compilation."""
    return devices.hardware.platform == "cpu"


def multiply_on_host(matrix: sparse.csr_array, vectors: Any) -> np.ndarray:
    """Returns `matrix @ matrix.T @ vectors` for dense [I, N] `vectors`."""
    vectors, product = np.asarray(vectors), np.empty(vectors.shape, np.float32)

    def multiply_block(columns: slice) -> None:
        product[:, columns] = matrix @ (matrix.T @ vectors[:, columns])

    map_in_threads(
        multiply_block, iter_slices(vectors.shape[1], _limit_width(HOST_BLOCK_WIDTH, matrix.shape))
    )
    return product


def add_row_products(matrix: sparse.csr_array, rows: sparse.csr_array, output: np.ndarray) -> None:
    """Adds `rows @ matrix @ matrix.T` to the [Q, I] `output`. The first product is sparse."""

    def add_block(block: slice) -> None:
        output[block] += (matrix @ (rows[block] @ matrix).T.toarray(order="C")).T

    map_in_threads(add_block, iter_slices(len(output), _limit_width(HOST_BLOCK_WIDTH, matrix.shape)))


class DeviceGram(NamedTuple):
    """The matrix and its transpose in the dense layout that an accelerator multiplies without scatters."""

    matrix: Buckets
    transpose: Buckets

    @classmethod
    def from_matrix(cls, matrix: sparse.csr_array) -> Self:
        sides = matrix, matrix.T.tocsr()
        return cls(*(bucket_by_length(get_ragged_rows(side), [side.data], DEVICE_CHUNKING) for side in sides))

    @jax.jit
    def multiply(self, vectors: Array) -> Array:
        """Returns `matrix @ matrix.T @ vectors` for [I, N] `vectors`."""
        item_count, vector_count = vectors.shape
        shape = item_count, len(self.transpose.row_positions)
        width = min(_limit_width(DEVICE_BLOCK_WIDTH, shape), vector_count)
        blocks = jnp.pad(vectors, ((0, 0), (0, -vector_count % width))).reshape(item_count, -1, width)
        products = lax.map(
            lambda block: multiply_table(self.matrix, multiply_table(self.transpose, block)),
            blocks.swapaxes(0, 1),
        )
        return products.swapaxes(0, 1).reshape(item_count, -1)[:, :vector_count]


def build_gram_product(matrix: sparse.csr_array, devices: Devices) -> Callable[[Any], Any]:
    """Returns a function that multiplies the Gram matrix by [I, N] vectors, on the host or the default device."""
    if uses_host(devices):
        return partial(multiply_on_host, matrix)
    return jax.device_put(DeviceGram.from_matrix(matrix)).multiply


def _limit_width(width: int, shape: tuple[int, int]) -> int:
    return max(1, min(width, MAX_BLOCK_ELEMENTS // max(shape)))
