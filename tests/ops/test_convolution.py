"""The fused residual blocks against float64 autodiff of the XLA layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrec.distributed.hardware import Hardware
from jaxrec.layers.nextitnet import DilatedStack, choose_convolution


def create_inputs(stack, shape, shift=0, scale=1):
    """A large `shift` keeps the ReLUs' inputs away from 0, where rounding would flip their gradients."""
    rng, position = np.random.default_rng(0), np.arange(shape[1])
    x, cotangent = rng.standard_normal((2, *shape), np.float32)
    segment_positions = position - np.maximum.accumulate(position * (rng.random(shape[:2]) < 0.1), axis=1)
    if len(x) > 2:
        x[1], cotangent[1], segment_positions[1] = 0, 0, -1  # As `Devices.shard` pads a batch.

    def draw_parameter(path, leaf):
        noise = rng.standard_normal(leaf.shape)
        is_shift = "LayerNorm" in str(path) and path[-1].key == "bias"
        return np.float32(noise / 10 + shift * np.sign(noise) * is_shift + (leaf.ndim == 0))

    params = jax.tree.map_with_path(
        draw_parameter, jax.eval_shape(stack.init, jax.random.key(0), x, segment_positions)["params"]
    )
    return (
        params,
        scale * x,
        cotangent,
        segment_positions.astype(np.int32),
        rng.integers(2**32, size=len(x), dtype=np.uint32),
    )


def differentiate(stack, params, x, cotangent, segment_positions, seeds):
    def run(params, x):
        y, pull_back = jax.vjp(
            lambda params, x: stack.apply({"params": params}, x, segment_positions, seeds), params, x
        )
        return y - x, pull_back(cotangent)

    return jax.device_get(jax.jit(run)(params, x))


def compute_errors(stack, inputs, **fields):
    """Returns the relative error of the branches' output and of each gradient. The gates count as one vector."""
    actual = differentiate(stack.clone(**fields), *inputs)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        doubles = jax.tree.map(np.float64, inputs[:3])
        expected = differentiate(stack.clone(dtype=jnp.float64), *doubles, *inputs[3:])

    def list_arrays(tree):
        leaves = jax.tree.leaves(tree)
        return [x for x in leaves if x.ndim] + [np.array([1e-9, *(x for x in leaves if not x.ndim)])]

    pairs = zip(list_arrays(actual), list_arrays(expected), strict=True)
    return np.array([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs])


@pytest.mark.parametrize(
    ("stack", "shape", "scale"),
    [
        (DilatedStack((1, 4), rezero=True, dropout=0.3), (5, 21, 50), 1),
        (DilatedStack((2,), dropout=0.5), (9, 7, 100), 1),
        (DilatedStack((4096,), kernel_size=2), (3, 5, 200), 1),
        (DilatedStack((1,), kernel_size=1), (1, 1, 13), 1),
        (DilatedStack((3,), kernel_size=5), (2, 40, 64), 1000),
    ],
    ids=["odd sizes", "two warpgroups", "lag past the row", "one token", "large inputs"],
)
def test_fused_blocks_match_float64_autodiff(hopper, stack, shape, scale):
    inputs = create_inputs(stack, shape, shift=6, scale=scale)
    assert compute_errors(stack, inputs, convolution="hopper").max() < 0.02


def test_fused_blocks_are_as_accurate_as_xla_where_relus_flip(hopper):
    stack = DilatedStack((1,), rezero=True, dropout=0.2)
    inputs = create_inputs(stack, (8, 40, 64))
    fused, xla = (compute_errors(stack, inputs, convolution=x, dtype=jnp.bfloat16) for x in ("hopper", "xla"))
    assert fused.max() < 1.2 * xla.max() < 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(128, 200, 64), (32, 200, 128), (37, 100, 256)])
def test_fused_blocks_match_at_training_sizes(shape):
    stack = DilatedStack((1, 4), rezero=True, dropout=0.3)
    assert compute_errors(stack, create_inputs(stack, shape, shift=6), convolution="hopper").max() < 0.02


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="the kernels need JAX 0.11")
@pytest.mark.parametrize(
    ("stack", "width", "capability", "expected"),
    [
        (DilatedStack((1,), dropout=0.1), 100, 9, "hopper"),
        (DilatedStack((1,), kernel_size=10), 128, 9, "hopper"),
        (DilatedStack((1,), kernel_size=11), 128, 9, "xla"),
        (DilatedStack((1,)), 257, 9, "xla"),
        (DilatedStack((1,), block="a"), 64, 9, "xla"),
        (DilatedStack((1,), residual=False), 64, 9, "xla"),
        (DilatedStack((1,)), 64, 8, "xla"),
    ],
)
def test_implementation_is_selected_by_stack_and_device(stack, width, capability, expected):
    assert choose_convolution(stack, 7, 30, width, Hardware("gpu", capability)) == expected
