"""Selects the fastest implementation that a shape, a device and this JAX allow."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrec.distributed.hardware import Hardware
from jaxrec.ops.softmax import cudnn, hopper
from jaxrec.ops.softmax.op import log_partition
from jaxrec.ops.verification import Trial, round_size, select_implementation

# Up to here cuDNN, which multiplies twice, loses to the plain softmax.
SMALL_CATALOGUE = 8192
MAX_TRIAL_ROWS, MAX_TRIAL_ITEMS = 1 << 13, 1 << 14  # Both fill a GPU, and their logits fit one tile.


@functools.cache
def choose_implementation(
    row_count: int,
    item_count: int,
    width: int,
    hardware: Hardware,
    *,
    biased: bool = False,
    excludes: bool = False,
) -> str:
    """Selects the fastest implementation of `log_partition` that passes its trial on `hardware`.

    Args:
        row_count: Number of query vectors.
        item_count: Number of items.
        width: Width of the vectors.
        hardware: The target device type.
        biased: Whether there are item biases.
        excludes: Whether items will be excluded.

    Returns:
        A value for the `implementation` argument.
    """
    is_hopper, fits_tile = hardware.capability == 9, row_count * item_count <= hardware.tile_size
    candidates = []
    if is_hopper and width <= hopper.MAX_WIDTH:
        candidates.append("hopper")
    if hardware.capability >= 8 and not (fits_tile and item_count <= SMALL_CATALOGUE):
        cudnn_width = width + cudnn.BIAS_COLUMNS if biased else width
        candidates += ["cudnn"] if cudnn_width <= (256 if is_hopper else 128) else []
    trial_shape = round_size(row_count, MAX_TRIAL_ROWS), round_size(item_count, MAX_TRIAL_ITEMS), width
    trial, reference = _create_trial(*trial_shape, hardware, biased), "plain" if fits_tile else "chunked"
    is_fusable = not excludes and hardware.dtype == jnp.bfloat16  # The fused kernels multiply in bfloat16.
    return select_implementation(trial, candidates if is_fusable else [], reference, hardware)


def _create_trial(row_count: int, item_count: int, width: int, hardware: Hardware, biased: bool) -> Trial:
    def create_inputs() -> tuple:
        rng = np.random.default_rng(0)
        hidden, table = (rng.standard_normal((count, width), np.float32) for count in (row_count, item_count))
        weights = rng.random(row_count, np.float32)
        # A masked row with a large norm also runs the Hopper kernel's search for maxima.
        hidden[1:2], weights[1:2] = 100 * hidden[1:2], 0
        bias = rng.standard_normal(item_count, np.float32) if biased else None
        return hidden, table / width**0.5, weights, bias

    def evaluate(implementation: str, *inputs: Any) -> Any:
        op = functools.partial(log_partition, implementation=implementation, hardware=hardware)
        return jax.value_and_grad(op, (0, 1, 3))(*inputs)

    shape_class = {"rows": row_count, "items": item_count, "width": width, "biased": biased}
    return Trial("softmax", shape_class, create_inputs, evaluate)
