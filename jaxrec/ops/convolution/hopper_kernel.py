"""Mosaic GPU kernels for one convolution of block (b) in each direction. Importing it loads Pallas.

A thread block takes one tile of tokens, and each of its warpgroups 64 of the output channels. The layer and its
dilation are data, so all layers share two kernels.

Shapes: C convolutions of K taps, N padded tokens and D padded channels. Tokens are in time-major order, which
aligns every shifted tile for a swizzled copy.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrec.ops import mosaic, random_bits
from jaxrec.ops.convolution import MIN_STAGES, SHARED_TILES
from jaxrec.ops.mosaic import MATRIX, ROW_ALIGNMENT, TILE

# One row of ones, padded to a product's minimum width. XLA would rebuild a uniform constant at every step.
_ONES = np.pad(np.ones((1, TILE)), [(0, ROW_ALIGNMENT - 1), (0, 0)]).astype(jnp.bfloat16)


class Geometry(NamedTuple):
    """The static sizes: the unpadded `width`, the padded `batch_size`, and the layer norm's `epsilon`."""

    width: int
    batch_size: int
    epsilon: float


class Operands(NamedTuple):
    """The inputs that all layers share.

    Attributes:
        kernels: [C, K, D, D].
        vectors: float32 [4, C, D]: each layer's bias, gain, shift and gate.
        segment_positions: int32 [N].
        dropout: None, or uint32 [C / 2, N] streams, the uint32 [1] threshold and the float32 [1] scale.
    """

    kernels: Any
    vectors: Any
    segment_positions: Any
    dropout: Any


class Activations(NamedTuple):
    """What the forward pass saves: bfloat16 [C, N, D] `inputs` and `normalized`, float32 [C, N] `inverse_std`."""

    inputs: Any
    normalized: Any
    inverse_std: Any


class Gradients(NamedTuple):
    """What the backward pass writes.

    Attributes:
        taps: bfloat16 [C, N, K * D]: the gradient of each tap's product, at the token that the tap read.
        sums: float32 [N / TILE, 3, C, D]: each tile's sums for the gradients of the bias, gain and shift.
        residual: float32 [N, D].
    """

    taps: Any
    sums: Any
    residual: Any


class _Scratch(NamedTuple):
    taps: Any
    stages: Any
    vectors: Any
    row_sums: Any
    ones: Any
    taps_loaded: Any
    stage_loaded: Any
    vectors_loaded: Any
    taps_masked: Any
    row_sums_stored: Any


class _Warpgroup:
    """One warpgroup's [TILE, TILE] part of a layer, and the steps that both kernels take on it."""

    def __init__(
        self, geometry: Geometry, operands: Operands, indices: Any, ones: Any, scratch: _Scratch
    ) -> None:
        self.geometry, self.operands, self.scratch = geometry, operands, scratch
        self.layer, self.dilation = indices[0, 0], indices[0, 1]
        self.is_second = self.layer & 1 == 1  # The second layer of its block.
        self.tile, self.group = lax.axis_index("tile"), lax.axis_index("group")
        self.rows, self.channels = pl.ds(self.tile * TILE, TILE), pl.ds(self.group * TILE, TILE)
        self.kernel_size, self.group_count = scratch.taps.shape[:2]
        layer, loaded = jnp.maximum(self.layer, 0), scratch.vectors_loaded.at[self.group]
        plgpu.copy_gmem_to_smem(
            operands.vectors.at[:, layer, self.channels], scratch.vectors.at[self.group], loaded
        )
        plgpu.copy_gmem_to_smem(ones, scratch.ones.at[self.group], loaded)
        if operands.dropout is not None:
            streams, threshold, scale = operands.dropout
            self._dropout = mosaic.load_row_vector(streams.at[layer // 2, self.rows]), threshold[0], scale[0]

    def get_lag(self, tap: int) -> Array:
        return (self.kernel_size - 1 - tap) * self.dilation

    def shift_rows(self, lag: Array) -> Any:
        """Returns the rows `lag` positions later. Every row of a clamped tile is masked or padding."""
        start = (self.tile * TILE + lag * self.geometry.batch_size) // ROW_ALIGNMENT
        last = (len(self.operands.segment_positions) - TILE) // ROW_ALIGNMENT
        return pl.ds(jnp.clip(start, 0, last) * ROW_ALIGNMENT, TILE)

    def load_vectors(self) -> Callable[[int], Array]:
        """Waits for the layer's vectors, and returns a function that broadcasts one of them over the rows."""
        plgpu.barrier_wait(self.scratch.vectors_loaded.at[self.group])
        return lambda index: mosaic.load_columns(self.scratch.vectors.at[self.group, index])

    def load_residual(self, residual: Any) -> Array:
        """Returns the residual stream in a block's second layer, and zeros in its first."""
        source = residual.at[self.rows, self.channels]
        return lax.cond(
            self.is_second,
            lambda: mosaic.load_tile(source),
            mosaic.create_zero_tile,
        )

    def apply_dropout(self, x: Array) -> Array:
        if self.operands.dropout is None:
            return x
        stream, threshold, scale = self._dropout
        stream = mosaic.broadcast_rows(random_bits.advance_stream(stream, self.group * TILE))
        channel = plgpu.broadcasted_iota(jnp.uint32, x.shape, 1, layout=MATRIX)
        return jnp.where(
            random_bits.mix_bits(random_bits.advance_stream(stream, channel)) >= threshold, x * scale, 0
        )

    def compute_row_means(self, *arrays: Array) -> list[Array]:
        """Returns each array's [TILE] means over the channels of all warpgroups. Call it at most once."""
        sums, shared = [x.sum(axis=1) for x in arrays], self.scratch.row_sums
        if self.group_count > 1:
            for index, vector in enumerate(sums):
                shared[index, self.group] = vector
            self._synchronize(self.scratch.row_sums_stored)
            sums = [
                functools.reduce(
                    jnp.add,
                    (mosaic.load_row_vector(shared.at[index, group]) for group in range(self.group_count)),
                )
                for index in range(len(sums))
            ]
        return [vector * (1 / self.geometry.width) for vector in sums]

    def stage_tile(self, index: int, value: Array) -> Any:
        """Writes `value` over a stage of weights that `convolve` has used, and returns that buffer."""
        buffer = self.scratch.stages.at[self.group, index]
        buffer[...] = value.astype(jnp.bfloat16)
        plgpu.commit_smem()
        return buffer

    def convolve(
        self, start: Array, layer: Array, sources: list[Any], position_rows: list[Any], transpose: bool
    ) -> Array:
        """Returns `start` plus the products of the masked taps with the kernel of `layer`.

        Args:
            start: float32 [TILE, TILE].
            layer: The index into `operands.kernels`.
            sources: For each tap, this warpgroup's [TILE, TILE] input in global memory.
            position_rows: For each tap, the tokens whose segment position must be at least its lag.
            transpose: Whether to multiply by the transposed kernel.
        """
        scratch, group = self.scratch, self.group
        stage_count = scratch.stages.shape[1]
        chunks = [(tap, other) for tap in range(self.kernel_size) for other in range(self.group_count)]

        def fetch_weights(index: int) -> None:
            (tap, other), stage = chunks[index], index % stage_count
            block = pl.ds(other * TILE, TILE), self.channels
            source = self.operands.kernels.at[layer, tap, *(block[::-1] if transpose else block)]
            loaded = scratch.stage_loaded.at[group * stage_count + stage]
            plgpu.copy_gmem_to_smem(source, scratch.stages.at[group, stage], loaded)

        for tap, source in enumerate(sources):
            plgpu.copy_gmem_to_smem(source, scratch.taps.at[tap, group], scratch.taps_loaded.at[group])
        tap_positions = [
            mosaic.load_row_vector(self.operands.segment_positions.at[rows]) for rows in position_rows[:-1]
        ]
        for index in range(min(stage_count, len(chunks))):
            fetch_weights(index)
        plgpu.barrier_wait(scratch.taps_loaded.at[group])
        for tap, segment_positions in enumerate(tap_positions):
            mask = mosaic.broadcast_rows((segment_positions >= self.get_lag(tap)).astype(jnp.float32)).astype(
                jnp.bfloat16
            )
            scratch.taps[tap, group] = mask * mosaic.load_tile(scratch.taps.at[tap, group], is_shared=True)
        plgpu.commit_smem()
        if self.group_count > 1:
            self._synchronize(scratch.taps_masked)

        def accumulate(accumulator: Any) -> None:
            for index, chunk in enumerate(chunks):
                stage = index % stage_count
                plgpu.barrier_wait(scratch.stage_loaded.at[group * stage_count + stage])
                weights = scratch.stages.at[group, stage]
                plgpu.wgmma(
                    accumulator, scratch.taps.at[chunk], weights.transpose((1, 0)) if transpose else weights
                )
                if 0 < index <= len(chunks) - stage_count:
                    plgpu.wgmma_wait(1)
                    fetch_weights(index - 1 + stage_count)

        return pl.run_state(accumulate)(plgpu.ACC.init(start))

    def _synchronize(self, barrier: Any) -> None:
        plgpu.barrier_arrive(barrier)
        plgpu.barrier_wait(barrier)


def _run_forward_tile(warpgroup: _Warpgroup, saved: Activations, residual: Any) -> None:
    layer = warpgroup.layer
    rows = warpgroup.rows
    channels = warpgroup.channels
    taps = range(warpgroup.kernel_size)
    x = warpgroup.load_residual(residual)
    sources = [
        saved.inputs.at[layer, warpgroup.shift_rows(-warpgroup.get_lag(tap)), channels] for tap in taps
    ]
    z = warpgroup.convolve(mosaic.create_zero_tile(), layer, sources, [rows for _ in taps], transpose=False)
    get_vector = warpgroup.load_vectors()
    z += get_vector(0)
    mean, mean_square = warpgroup.compute_row_means(z, z * z)
    inverse_std = lax.rsqrt(jnp.maximum(mean_square - mean * mean, 0) + warpgroup.geometry.epsilon)
    normalized = (z - mosaic.broadcast_rows(mean)) * mosaic.broadcast_rows(inverse_std)
    plgpu.copy_smem_to_gmem(warpgroup.stage_tile(0, normalized), saved.normalized.at[layer, rows, channels])
    y = jnp.maximum(normalized * get_vector(1) + get_vector(2), 0)

    def add_to_residual() -> Array:
        residual[rows, channels] = total = x + get_vector(3) * warpgroup.apply_dropout(y)
        return total

    output = lax.cond(warpgroup.is_second, add_to_residual, lambda: y)

    @pl.when(layer + 1 < len(saved.inputs))
    def store_output() -> None:
        plgpu.copy_smem_to_gmem(warpgroup.stage_tile(1, output), saved.inputs.at[layer + 1, rows, channels])

    @pl.when(warpgroup.group == 0)
    def store_inverse_std() -> None:
        saved.inverse_std[layer, rows] = inverse_std


def _run_backward_tile(warpgroup: _Warpgroup, saved: Activations, gradients: Gradients) -> None:
    """Transposes the convolution of `layer + 1`, and then differentiates what follows that of `layer`."""
    layer = warpgroup.layer
    rows = warpgroup.rows
    channels = warpgroup.channels
    last_tap = warpgroup.kernel_size - 1
    source = saved.normalized.at[jnp.maximum(layer, 0), rows, channels]
    packed = mosaic.load_tile(source)
    inverse_std = mosaic.load_row_vector(saved.inverse_std.at[jnp.maximum(layer, 0), rows])
    start = warpgroup.load_residual(gradients.residual)

    def get_columns(tap: int) -> Any:
        return pl.ds((tap * warpgroup.group_count + warpgroup.group) * TILE, TILE)

    def transpose_convolution() -> Array:
        shifted = [warpgroup.shift_rows(warpgroup.get_lag(tap)) for tap in range(warpgroup.kernel_size)]
        sources = [gradients.taps.at[layer + 1, later, get_columns(last_tap)] for later in shifted]
        total = warpgroup.convolve(start, layer + 1, sources, shifted, transpose=True)
        for tap in range(last_tap):
            target = gradients.taps.at[layer + 1, rows, get_columns(tap)]
            plgpu.copy_smem_to_gmem(warpgroup.scratch.taps.at[tap, warpgroup.group], target)
        return total

    output_gradient = lax.cond(layer + 1 < len(saved.inputs), transpose_convolution, lambda: start)

    def enter_branch() -> Array:
        gradients.residual[rows, channels] = output_gradient
        return warpgroup.apply_dropout(output_gradient)

    branch_gradient = lax.cond(warpgroup.is_second, enter_branch, lambda: output_gradient)
    get_vector = warpgroup.load_vectors()

    @pl.when(layer >= 0)
    def differentiate_norm() -> None:
        normalized, ones = packed.astype(jnp.float32), warpgroup.scratch.ones.at[warpgroup.group]
        g = jnp.where(normalized * get_vector(1) + get_vector(2) > 0, branch_gradient, 0)
        terms = [warpgroup.stage_tile(1, g * normalized), warpgroup.stage_tile(2, g)]
        g *= get_vector(1) * get_vector(3)
        mean, projection = map(mosaic.broadcast_rows, warpgroup.compute_row_means(g, g * normalized))
        dz = warpgroup.stage_tile(
            0, (g - mean - normalized * projection) * mosaic.broadcast_rows(inverse_std)
        )
        plgpu.copy_smem_to_gmem(dz, gradients.taps.at[layer, rows, get_columns(last_tap)])

        # Tensor cores sum over tokens in a tenth of the instructions that warp shuffles take.
        def sum_columns(*accumulators: Any) -> None:
            for accumulator, term in zip(accumulators, (dz, *terms), strict=True):
                plgpu.wgmma(accumulator, term.transpose((1, 0)), ones.transpose((1, 0)))
            for index, accumulator in enumerate(accumulators):
                gradients.sums[warpgroup.tile, index, layer, channels] = accumulator[...].sum(axis=1)

        pl.run_scoped(sum_columns, *[plgpu.ACC((TILE, ROW_ALIGNMENT), jnp.float32)] * 3)


def _launch_kernel(
    body: Callable, name: str, geometry: Geometry, operands: Operands, indices: Array, *refs: Any
) -> None:
    _, kernel_size, width, _ = operands.kernels.shape
    group_count = width // TILE
    stage_count = max(MIN_STAGES, min(kernel_size * group_count, SHARED_TILES // group_count - kernel_size))

    def kernel(operands: Operands, indices: Any, ones: Any, refs: tuple, *scratch: Any) -> None:
        body(_Warpgroup(geometry, operands, indices, ones, _Scratch(*scratch)), *refs)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    scratch = _Scratch(
        taps=mosaic.allocate_tiles(kernel_size, group_count, TILE, TILE),
        stages=mosaic.allocate_tiles(group_count, stage_count, TILE, TILE),
        vectors=plgpu.SMEM((group_count, 4, TILE), jnp.float32),
        row_sums=plgpu.SMEM((2, group_count, TILE), jnp.float32),
        ones=mosaic.allocate_tiles(group_count, ROW_ALIGNMENT, TILE),
        taps_loaded=plgpu.Barrier(num_arrivals=kernel_size, num_barriers=group_count),
        stage_loaded=plgpu.Barrier(num_barriers=group_count * stage_count),
        vectors_loaded=plgpu.Barrier(num_arrivals=2, num_barriers=group_count),
        taps_masked=plgpu.Barrier(num_arrivals=group_count),
        row_sums_stored=plgpu.Barrier(num_arrivals=group_count),
    )
    plgpu.kernel(
        kernel,
        scratch_types=list(scratch),
        grid=(len(operands.segment_positions) // TILE,),
        grid_names=("tile",),
        num_threads=group_count,
        thread_name="group",
        kernel_name=name,
        compiler_params=mosaic.COMPILER_PARAMS,
    )(operands, indices, _ONES, refs)


@functools.partial(jax.jit, static_argnums=0)
def run_forward_layer(
    geometry: Geometry, operands: Operands, indices: Array, saved: Activations, residual: Array
) -> tuple[Activations, Array]:
    """Returns `saved` and the [N, D] `residual` stream after the layer and dilation in int32 [1, 2] `indices`."""
    refs = jax.tree.map(jax.new_ref, (saved, residual))
    _launch_kernel(_run_forward_tile, "convolution_forward", geometry, operands, indices, *refs)
    return jax.tree.map(jax.freeze, refs)


@functools.partial(jax.jit, static_argnums=0)
def run_backward_layer(
    geometry: Geometry, operands: Operands, indices: Array, saved: Activations, gradients: Gradients
) -> Gradients:
    """Returns `gradients` after one layer. `indices` holds the layer, from -1, and the next one's dilation."""
    refs = jax.tree.map(jax.new_ref, gradients)
    _launch_kernel(_run_backward_tile, "convolution_backward", geometry, operands, indices, saved, refs)
    return jax.tree.map(jax.freeze, refs)
