"""NextItNet's residual blocks (Yuan et al., WSDM 2019)."""

import functools
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxrec.distributed.hardware import Hardware
from jaxrec.layers.convolution import CausalConv
from jaxrec.layers.gated_scan import GatedScanStack
from jaxrec.layers.normalization import LayerNorm
from jaxrec.ops import convolution
from jaxrec.ops.dropout import dropout
from jaxrec.ops.random_bits import create_stream
from jaxrec.ops.verification import Trial, round_size, select_implementation

Block = Literal["a", "b"]
MAX_TRIAL_LENGTH, MAX_TRIAL_TOKENS = 256, 1 << 14


class Bottleneck(nn.Module):
    """The branch of block (a): 1x1 to half the width, dilated, 1x1 back, each after a norm and a ReLU."""

    kernel_size: int
    dilation: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array, segment_positions: Array) -> Array:
        width = x.shape[-1]
        half_width = -(-width // 2)
        for features, kernel_size in ((half_width, 1), (half_width, self.kernel_size), (width, 1)):
            conv = CausalConv(features, kernel_size, self.dilation, self.dtype)
            x = conv(nn.relu(LayerNorm()(x)), segment_positions)
        return x


class DilatedPair(nn.Module):
    """The branch of block (b): two convolutions, the second twice as dilated, each before a norm and a ReLU."""

    kernel_size: int
    dilation: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array, segment_positions: Array) -> Array:
        for dilation in (self.dilation, 2 * self.dilation):
            x = CausalConv(x.shape[-1], self.kernel_size, dilation, self.dtype)(x, segment_positions)
            x = nn.relu(LayerNorm()(x))
        return x


class DilatedStack(nn.Module):
    """One block for each of `dilations`. `rezero` scales each branch by a learned gate that starts at 0.

    With `is_recurrent`, a block of `GatedScanStack` follows them. `convolution` and `recurrence` are "xla", or
    "hopper" for the fused training kernels.
    """

    dilations: tuple[int, ...]
    kernel_size: int = 3
    block: Block = "b"
    residual: bool = True
    rezero: bool = False
    dropout: float = 0.0
    dtype: DTypeLike = jnp.float32
    convolution: str = "xla"
    is_recurrent: bool = False
    recurrence: str = "xla"

    @property
    def receptive_field(self) -> int | None:
        """The number of events on which an output depends, including the current one; None if unbounded."""
        if self.is_recurrent:
            return None
        return 1 + (1 if self.block == "a" else 3) * (self.kernel_size - 1) * sum(self.dilations)

    @nn.compact
    def __call__(self, x: Array, segment_positions: Array, seeds: Array | None = None) -> Array:
        """Maps [B, L, D] to [B, L, D]. The uint32 [B] `seeds` enable dropout."""
        is_fused = self.convolution == "hopper" and not self.is_initializing()
        x = (self._apply_fused if is_fused else self._apply_layers)(x, segment_positions, seeds)
        if not self.is_recurrent:
            return x
        block = GatedScanStack(
            1, dropout=self.dropout, dtype=self.dtype, recurrence=self.recurrence, name="recurrent"
        )
        # Each stack numbers its dropout streams from 1.
        return block(x, segment_positions, None if seeds is None else create_stream(seeds, 0))

    def _apply_layers(self, x: Array, segment_positions: Array, seeds: Array | None) -> Array:
        branch_class = Bottleneck if self.block == "a" else DilatedPair
        for index, dilation in enumerate(self.dilations):
            branch = branch_class(self.kernel_size, dilation, self.dtype, name=f"block_{index}")
            update = dropout(branch(x, segment_positions), self.dropout, seeds, stream_id=1 + index)
            if self.rezero:
                update *= self.param(f"gate_{index}", nn.initializers.zeros, ())
            x = x + update if self.residual else update
        return x

    def _apply_fused(self, x: Array, segment_positions: Array, seeds: Array | None) -> Array:
        """Passes the parameters that the XLA layers have declared to the fused kernels."""
        from jaxrec.ops.convolution.hopper import Layer, apply_blocks

        params, layers = self.variables["params"], []
        for index, dilation in enumerate(self.dilations):
            block = params[f"block_{index}"]
            for layer_index, gate in enumerate((1.0, params[f"gate_{index}"] if self.rezero else 1.0)):
                conv, norm = block[f"CausalConv_{layer_index}"], block[f"LayerNorm_{layer_index}"]
                arrays = conv["kernel"], conv["bias"], 1 + norm["gain"], norm["bias"]
                layers.append(Layer(*arrays, gate, dilation << layer_index))
        return apply_blocks(layers, x, segment_positions, seeds, self.dropout, LayerNorm.epsilon)


@functools.cache
def choose_convolution(
    stack: DilatedStack, batch_size: int, length: int, width: int, hardware: Hardware
) -> str:
    """Returns the `convolution` with which to train `stack` on [batch_size, length, width] inputs."""
    is_fusable = stack.block == "b" and stack.residual and convolution.fits_hopper(width, stack.kernel_size)
    length = round_size(length, MAX_TRIAL_LENGTH)
    shape = round_size(batch_size, MAX_TRIAL_TOKENS // length), length, width
    block = DilatedStack((1,), stack.kernel_size, dropout=0.25 if stack.dropout else 0, dtype=hardware.dtype)

    def create_inputs() -> tuple:
        rng = np.random.default_rng(0)
        x, cotangent = rng.standard_normal((2, *shape), np.float32)
        offsets = rng.integers(8, size=shape[:2], dtype=np.int32)
        segment_positions = np.minimum(offsets, np.arange(length, dtype=np.int32))

        def sample_parameter(path: Any, leaf: Any) -> np.ndarray:
            noise = rng.standard_normal(leaf.shape, np.float32)
            # Large shifts keep the ReLUs' inputs away from 0, where rounding would flip their gradients.
            return 6 * np.sign(noise) if "LayerNorm" in str(path) and path[-1].key == "bias" else noise / 20

        shapes = jax.eval_shape(block.init, jax.random.key(0), x, segment_positions)["params"]
        seeds = rng.integers(2**32, size=len(x), dtype=np.uint32)
        return jax.tree.map_with_path(sample_parameter, shapes), x, segment_positions, seeds, cotangent

    def evaluate(
        name: str, params: Any, x: Array, segment_positions: Array, seeds: Array, cotangent: Array
    ) -> Any:
        network = block.clone(convolution=name)
        y, pullback = jax.vjp(
            lambda params, x: network.apply({"params": params}, x, segment_positions, seeds), params, x
        )
        return y, pullback(cotangent)

    shape_class = {"shape": shape, "kernel_size": stack.kernel_size, "dropout": block.dropout}
    trial = Trial("convolution", shape_class, create_inputs, evaluate)
    candidates = (
        ["hopper"] if is_fusable and hardware.capability == 9 and hardware.dtype == jnp.bfloat16 else []
    )
    return select_implementation(trial, candidates, "xla", hardware)
