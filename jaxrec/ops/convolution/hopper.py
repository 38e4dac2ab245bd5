"""A stack of blocks (b) on Hopper, with one launch for each convolution in each direction."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrec.ops import random_bits
from jaxrec.ops.convolution import hopper_kernel
from jaxrec.ops.convolution.hopper_kernel import Activations, Geometry, Gradients, Operands
from jaxrec.ops.dropout import compute_threshold, is_zero
from jaxrec.ops.embedding import pad_to_multiple
from jaxrec.ops.mosaic import ROW_ALIGNMENT, TILE

_SPLIT_COUNT = 8  # A kernel's gradient is too small a matrix to fill the GPU, so its tokens are split.


class Layer(NamedTuple):
    """A convolution with its [K * D, D] `kernel`, and the norm after it. `gate` scales a block's last layer."""

    kernel: Array
    bias: Array
    gain: Array
    shift: Array
    gate: Array | float
    dilation: int


def apply_blocks(
    layers: Sequence[Layer],
    x: Array,
    segment_positions: Array,
    seeds: Array | None,
    dropout_rate: float,
    epsilon: float,
) -> Array:
    """Applies residual blocks of two `layers` each. Products are in bfloat16, and all else in float32.

    Args:
        layers: Two for each block.
        x: float32 [B, L, D].
        segment_positions: int32 [B, L]. A tap never reads before the start of its segment.
        seeds: uint32 [B], or None for no dropout. Block i uses the mask of `dropout` stream 1 + i.
        dropout_rate: Drop probability on each block's branch.
        epsilon: Added to the variance in each layer norm.

    Returns:
        float32 [B, L, D].
    """
    batch_size, length, width = x.shape
    geometry = Geometry(width, batch_size + -batch_size % ROW_ALIGNMENT, epsilon)
    dropout = None
    if seeds is not None and not is_zero(dropout_rate):
        streams = random_bits.create_stream(seeds[:, None, None], 1 + np.arange(len(layers) // 2))
        streams = random_bits.advance_stream(streams, width * jnp.arange(length)[:, None])
        scale = jnp.float32(1 / (1 - dropout_rate))
        dropout = _to_tokens(streams).T, compute_threshold(dropout_rate)[None], scale[None]
    kernels, biases, gains, shifts, gates, dilations = zip(*layers, strict=True)
    vectors = jnp.concatenate([*biases, *gains, *shifts, *(jnp.full(width, gate) for gate in gates)])
    pad = functools.partial(pad_to_multiple, multiple=TILE)
    operands = Operands(
        pad(pad(jnp.concatenate(kernels).reshape(len(layers), -1, width, width), axis=2), axis=3),
        pad(vectors.reshape(4, -1, width), axis=2),
        _to_tokens(jnp.minimum(segment_positions, jnp.arange(length))),
        dropout,
    )
    dilations = tuple(min(dilation, length) for dilation in dilations)  # Keeps row offsets within int32.
    y = _apply_padded(geometry, dilations, operands, _to_tokens(pad(x, axis=2)))
    y = y[TILE : TILE + length * geometry.batch_size].reshape(length, geometry.batch_size, -1)
    return y.swapaxes(0, 1)[:batch_size, :, :width]


def _to_tokens(x: Array) -> Array:
    """[B, L, ...] -> time-major [N, ...]. A tile of zeros at each end keeps shifted tiles in bounds."""
    x = lax.collapse(pad_to_multiple(x, ROW_ALIGNMENT).swapaxes(0, 1), 0, 2)
    return jnp.pad(x, [(TILE, TILE + -len(x) % TILE)] + [(0, 0)] * (x.ndim - 1))


def _run_forward(
    geometry: Geometry, dilations: tuple[int, ...], operands: Operands, x: Array
) -> tuple[Array, tuple[Operands, Activations]]:
    operands = operands._replace(kernels=operands.kernels.astype(jnp.bfloat16))
    shape = len(dilations), *x.shape
    saved = Activations(
        lax.dynamic_update_index_in_dim(lax.empty(shape, jnp.bfloat16), x.astype(jnp.bfloat16), 0, 0),
        lax.empty(shape, jnp.bfloat16),
        lax.empty(shape[:2], jnp.float32),
    )
    for indices in enumerate(dilations):
        saved, x = hopper_kernel.run_forward_layer(
            geometry, operands, np.array([indices], np.int32), saved, x
        )
    return x, (operands, saved)


def _run_backward(
    geometry: Geometry, dilations: tuple[int, ...], residuals: tuple[Operands, Activations], cotangent: Array
) -> tuple[Operands, Array]:
    operands, saved = residuals
    layer_count, kernel_size, width, _ = operands.kernels.shape
    gradients = Gradients(
        lax.empty((layer_count, len(cotangent), kernel_size * width), jnp.bfloat16),
        lax.empty((len(cotangent) // TILE, 3, layer_count, width), jnp.float32),
        cotangent,
    )
    for indices in reversed(list(enumerate((*dilations, 0), start=-1))):
        gradients = hopper_kernel.run_backward_layer(
            geometry, operands, np.array([indices], np.int32), saved, gradients
        )
    factors = (x.reshape(layer_count * _SPLIT_COUNT, -1, x.shape[-1]) for x in (saved.inputs, gradients.taps))
    products = jnp.einsum("sni,sno->sio", *factors, preferred_element_type=jnp.float32)
    kernels = products.reshape(layer_count, -1, width, kernel_size, width).sum(axis=1).swapaxes(1, 2)
    (bias_sum, gain_sum, shift_sum), (_, gain, shift, gate) = gradients.sums.sum(axis=0), operands.vectors
    # The branch is linear in its gain and shift, so the gate's gradient follows from theirs.
    vectors = jnp.stack([bias_sum, gate * gain_sum, gate * shift_sum, gain * gain_sum + shift * shift_sum])
    return Operands(kernels, vectors, None, None), gradients.residual


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _apply_padded(*arguments: Any) -> Array:
    return _run_forward(*arguments)[0]


_apply_padded.defvjp(_run_forward, _run_backward)
