"""A warp-specialised Mosaic GPU kernel for sums of exponentials. Importing it loads Pallas."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrec.ops import mosaic
from jaxrec.ops.embedding import pad_to_multiple
from jaxrec.ops.mosaic import TILE
from jaxrec.ops.softmax.inputs import MASKED

MAX_SPLITS = 32
_MULTIPROCESSORS = 132
_BLOCK_OVERHEAD = 1536  # Starting a thread block and adding up its results take as long as this many columns.
_REGISTERS = {2: (24, 240), 3: (32, 160)}  # Of the producer and of each consumer, by the number of consumers.


class _Inputs(NamedTuple):
    rows: Any
    columns: Any
    row_shift: Any
    column_shift: Any
    finds_maxima: Any


class _Scratch(NamedTuple):
    rows: Any
    columns: Any
    column_shift: Any
    rows_loaded: Any
    stage_loaded: Any
    stage_free: Any
    turn: Any


class Tiling(NamedTuple):
    """How the rows and columns are divided among thread blocks.

    Attributes:
        row_count: Without padding.
        consumer_count: Warpgroups in a thread block, each with `TILE` rows, that share the tiles of columns.
        tile_columns: Columns in a step.
        stage_count: Tiles of columns in shared memory.
        split_count: Thread blocks that share a tile of rows, each with an equal part of the columns.
        step_count: Tiles of columns in one such part.
    """

    row_count: int
    consumer_count: int
    tile_columns: int
    stage_count: int
    split_count: int
    step_count: int

    @property
    def padded_rows(self) -> int:
        return self.row_count + -self.row_count % (TILE * self.consumer_count)

    @property
    def padded_columns(self) -> int:
        return self.tile_columns * self.split_count * self.step_count


def choose_tiling(row_count: int, column_count: int, width: int) -> Tiling:
    """Returns the tiling whose waves of thread blocks finish soonest."""
    consumer_count, tile_columns, stage_count = 3 if width <= 64 else 2, 128 if width <= 128 else 64, 4
    row_tiles, column_tiles = pl.cdiv(row_count, TILE * consumer_count), pl.cdiv(column_count, tile_columns)

    def count_columns(split_count: int) -> int:
        waves = pl.cdiv(row_tiles * split_count, _MULTIPROCESSORS)
        return waves * (pl.cdiv(column_tiles, split_count) * tile_columns + _BLOCK_OVERHEAD)

    splits = min(range(1, MAX_SPLITS + 1), key=count_columns)
    return Tiling(row_count, consumer_count, tile_columns, stage_count, splits, pl.cdiv(column_tiles, splits))


def sum_exponentials(
    tiling: Tiling,
    rows: Array,
    columns: Array,
    column_shift: Array,
    row_shift: Array | None = None,
    finds_maxima: Array | None = None,
) -> list[Array]:
    """Sums p = exp2(rows @ columns.T + column_shift + row shifts) over each of S splits of the columns.

    Args:
        tiling: For R rows and C columns.
        rows: bfloat16 [at least `tiling.padded_rows`, D], where D is a multiple of `TILE`.
        columns: bfloat16 [at least `tiling.padded_columns`, D].
        column_shift: float32 [C].
        row_shift: float32 [R], or None for zeros.
        finds_maxima: A Boolean scalar. If it is true, each row is shifted so that its largest p in a split is 1.

    Returns:
        p @ columns [S, R, D], the row sums of p [S, R], and the row shifts [S, R].
    """
    width, vector_shape = rows.shape[1], (tiling.split_count, tiling.padded_rows)
    inputs = _Inputs(
        rows,
        columns,
        None if row_shift is None else pad_to_multiple(row_shift, tiling.padded_rows, fill=MASKED),
        pad_to_multiple(column_shift, tiling.padded_columns, fill=MASKED),
        None if finds_maxima is None else finds_maxima.astype(jnp.int32)[None],
    )
    scratch = _Scratch(
        rows=mosaic.allocate_tiles(tiling.consumer_count, TILE, width),
        columns=mosaic.allocate_tiles(tiling.stage_count, tiling.tile_columns, width),
        column_shift=plgpu.SMEM((tiling.stage_count, tiling.tile_columns), jnp.float32),
        rows_loaded=plgpu.Barrier(num_barriers=tiling.consumer_count),
        stage_loaded=plgpu.Barrier(num_arrivals=2, num_barriers=tiling.stage_count),
        stage_free=plgpu.Barrier(num_arrivals=tiling.consumer_count, num_barriers=tiling.stage_count),
        turn=plgpu.Barrier(num_barriers=tiling.consumer_count),
    )

    def kernel(inputs: _Inputs, weighted: Any, totals: Any, shifts: Any, *buffers: Any) -> None:
        search_steps = 0 if inputs.finds_maxima is None else inputs.finds_maxima[0] * tiling.step_count
        arguments, group = (tiling, inputs, _Scratch(*buffers), search_steps), lax.axis_index("group")
        pl.when(group == tiling.consumer_count)(lambda: _run_producer(*arguments))
        pl.when(group < tiling.consumer_count)(lambda: _run_consumer(*arguments, (weighted, totals, shifts)))

    results = plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct(vector_shape + tail, jnp.float32) for tail in ((width,), (), ())],
        scratch_types=list(scratch),
        grid=(tiling.split_count, tiling.padded_rows // (TILE * tiling.consumer_count)),
        grid_names=("split", "tile"),
        num_threads=tiling.consumer_count + 1,
        thread_name="group",
        kernel_name="sum_exponentials",
        compiler_params=mosaic.COMPILER_PARAMS,
    )(inputs)
    return [x[:, : tiling.row_count] for x in results]


def _run_producer(tiling: Tiling, inputs: _Inputs, scratch: _Scratch, search_steps: Array | int) -> None:
    """Streams the split's columns through the stages: twice if the consumers search for maxima."""
    plgpu.set_max_registers(_REGISTERS[tiling.consumer_count][0], action="decrease")

    @pl.loop(0, search_steps + tiling.step_count)
    def load_stage(step: Array) -> None:
        stage = lax.rem(step, tiling.stage_count)
        tile = lax.axis_index("split") * tiling.step_count + lax.rem(step, tiling.step_count)
        source = pl.ds(tile * tiling.tile_columns, tiling.tile_columns)
        loaded = scratch.stage_loaded.at[stage]
        plgpu.barrier_wait(scratch.stage_free.at[stage])
        plgpu.commit_smem()  # Orders the consumers' reads before the copies.
        plgpu.copy_gmem_to_smem(inputs.columns.at[source], scratch.columns.at[stage], loaded)
        plgpu.copy_gmem_to_smem(inputs.column_shift.at[source], scratch.column_shift.at[stage], loaded)

    for stage in range(tiling.stage_count):
        plgpu.barrier_wait(scratch.stage_free.at[stage])


def _run_consumer(
    tiling: Tiling, inputs: _Inputs, scratch: _Scratch, search_steps: Array | int, outputs: tuple
) -> None:
    """Consumers take turns at the tensor cores, so that one's exponentials overlap another's products."""
    plgpu.set_max_registers(_REGISTERS[tiling.consumer_count][1], action="increase")
    group, split = lax.axis_index("group"), lax.axis_index("split")
    rows = pl.ds((lax.axis_index("tile") * tiling.consumer_count + group) * TILE, TILE)
    zeros, end = mosaic.fill_row_vector(0), search_steps + tiling.step_count

    def get_stage(ref: Any, step: Array | int) -> Any:
        return ref.at[lax.rem(step, tiling.stage_count)]

    def release_stage(step: Array | int) -> None:
        plgpu.barrier_arrive(get_stage(scratch.stage_free, step))

    def wait_for_turn() -> None:
        plgpu.barrier_wait(scratch.turn.at[group])

    def pass_turn() -> None:
        plgpu.barrier_arrive(scratch.turn.at[lax.rem(group + 1, tiling.consumer_count)])

    def multiply_rows(step: Array | int, accumulator: Any) -> None:
        plgpu.wgmma(accumulator, scratch.rows.at[group], get_stage(scratch.columns, step).transpose((1, 0)))

    def compute_logits(step: Array | int, shift: Array, multiply: Callable = multiply_rows) -> Array:
        plgpu.barrier_wait(get_stage(scratch.stage_loaded, step))
        start = mosaic.load_columns(get_stage(scratch.column_shift, step))
        start += mosaic.broadcast_rows(shift, tiling.tile_columns)
        return pl.run_state(functools.partial(multiply, step))(plgpu.ACC.init(start))

    def update_maximum(step: Array, maximum: Array) -> Array:
        maximum = jnp.maximum(maximum, compute_logits(step, zeros).max(axis=1))
        release_stage(step)
        return maximum

    def exponentiate(logits: Array, total: Array) -> tuple[Array, Array]:
        p = jnp.exp2(logits)
        return p.astype(jnp.bfloat16), total + p.sum(axis=1)

    def accumulate(weighted: Any) -> None:
        def run_step(step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            def take_turn(step: Array, accumulator: Any) -> None:
                wait_for_turn()
                multiply_rows(step, accumulator)
                plgpu.wgmma(weighted, carry[0], get_stage(scratch.columns, step - 1))
                pass_turn()

            logits = compute_logits(step, shift, take_turn)  # It waits for both products.
            release_stage(step - 1)
            return exponentiate(logits, carry[1])

        first = exponentiate(compute_logits(search_steps, shift), zeros)
        p, total = lax.fori_loop(search_steps + 1, end, run_step, first)
        plgpu.wgmma(weighted, p, get_stage(scratch.columns, end - 1))
        for output, value in zip(outputs, (weighted[...], total, shift), strict=True):
            output[split, rows] = value
        release_stage(end - 1)

    for stage in range(tiling.stage_count):
        release_stage(stage)
    pl.when(group == tiling.consumer_count - 1)(pass_turn)
    plgpu.copy_gmem_to_smem(inputs.rows.at[rows], scratch.rows.at[group], scratch.rows_loaded.at[group])
    shift = zeros if inputs.row_shift is None else mosaic.load_row_vector(inputs.row_shift.at[rows])
    plgpu.barrier_wait(scratch.rows_loaded.at[group])
    if inputs.finds_maxima is not None:
        maximum = lax.fori_loop(0, search_steps, update_maximum, mosaic.fill_row_vector(MASKED / 2))
        shift -= maximum * inputs.finds_maxima[0].astype(jnp.float32)
    pl.run_scoped(accumulate, plgpu.ACC((TILE, inputs.rows.shape[1]), jnp.float32))
    pl.when(group == 0)(wait_for_turn)
