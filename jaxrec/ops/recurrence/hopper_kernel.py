"""The linear recurrence as one Mosaic GPU kernel. Importing it loads Pallas."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrec.ops import mosaic
from jaxrec.ops.embedding import pad_to_multiple

_LANES = 128  # One for each thread of a warpgroup.
_MAX_CHUNK = 40  # Positions whose loads are in flight together. Each takes two registers.


def scan_lanes(decay: Array, x: Array, reverse: bool) -> Array:
    """Returns the states for [B, L, D] inputs. Each thread scans one channel of one row."""
    batch_size, length, width = x.shape
    chunk_count = -(-length // _MAX_CHUNK)
    chunk_size = -(-length // chunk_count)

    def kernel(decay_ref: Any, x_ref: Any, state_ref: Any) -> None:
        row, lanes = lax.axis_index("row"), pl.ds(lax.axis_index("tile") * _LANES, _LANES)

        def run_chunk(index: Array, state: Array) -> Array:
            first = (chunk_count - 1 - index if reverse else index) * chunk_size
            positions = [first + offset for offset in range(chunk_size)[:: -1 if reverse else 1]]
            inputs = [
                (decay_ref[row, position, lanes], x_ref[row, position, lanes]) for position in positions
            ]
            for position, (factor, term) in zip(positions, inputs, strict=True):
                state_ref[row, position, lanes] = state = factor * state + term
            return state

        zeros = plgpu.layout_cast(jnp.zeros(_LANES, x.dtype), plgpu.Layout.WG_STRIDED((_LANES,), vec_size=1))
        lax.fori_loop(0, chunk_count, run_chunk, zeros)

    decay, x = (pad_to_multiple(pad_to_multiple(array, chunk_size, 1), _LANES, 2) for array in (decay, x))
    states = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(x.shape[2] // _LANES, batch_size),
        grid_names=("tile", "row"),
        kernel_name="linear_recurrence",
        compiler_params=mosaic.COMPILER_PARAMS,
    )(decay, x)
    return states[:, :length, :width]
