"""The log-partition on Hopper (H100, H200). Logits never reach device memory.

Both gradients are one kernel, `exp2(rows @ columns.T + shifts) @ columns` with its row sums, called once from each
side. It keeps no running maximum. The second pass computes probabilities, which cannot overflow. The first needs
no shift if the norms bound every product; otherwise the kernel finds the exact maxima in a pass of its own.
"""

import math

import jax.numpy as jnp
from jax import Array

from jaxrec.ops.embedding import pad_to_multiple
from jaxrec.ops.softmax.inputs import MASKED, LogPartitionInputs, LogPartitionTerms

MAX_WIDTH = 256  # The accumulator must fit one warpgroup's registers.
# In base 2. It leaves 36 of float32's 126 exponents for the number of items and the length of their vectors.
MAX_UNSHIFTED_PRODUCT = 90
_LOG2_E = math.log2(math.e)


def compute_on_hopper(inputs: LogPartitionInputs) -> LogPartitionTerms:
    from jaxrec.ops.mosaic import TILE
    from jaxrec.ops.softmax.hopper_kernel import choose_tiling, sum_exponentials

    (item_count, width), row_count = inputs.table.shape, len(inputs.hidden)
    by_row, by_item = choose_tiling(row_count, item_count, width), choose_tiling(item_count, row_count, width)

    def pad_operand(x: Array, length: int) -> Array:
        """One copy serves as the rows of one pass and the columns of the other."""
        return pad_to_multiple(pad_to_multiple(x.astype(jnp.bfloat16), length), TILE, axis=1)

    hidden = pad_operand(_LOG2_E * inputs.hidden, max(by_row.padded_rows, by_item.padded_columns))
    table = pad_operand(inputs.table, max(by_item.padded_rows, by_row.padded_columns))
    bias = jnp.zeros(item_count) if inputs.bias is None else _LOG2_E * inputs.bias
    max_bias = 0 if inputs.bias is None else bias.max()
    squared_norms = [jnp.square(x.astype(jnp.float32)).sum(axis=1).max() for x in (hidden, table)]
    needs_maxima = squared_norms[0] * squared_norms[1] > MAX_UNSHIFTED_PRODUCT**2

    weighted, totals, shifts = sum_exponentials(
        by_row, hidden, table, bias - max_bias, finds_maxima=needs_maxima
    )
    shift = shifts.min(axis=0)
    scales = jnp.exp2(shift - shifts)
    total = (scales * totals).sum(axis=0)
    lse = (jnp.log2(total) - shift + max_bias) / _LOG2_E
    global_lse = inputs.merge_shards(lse)
    scales *= inputs.compute_shard_weights(inputs.weights, lse, global_lse) / total
    hidden_gradient = (scales[..., None] * weighted).sum(axis=0)

    # Seen from an item, each row's weight and normaliser are a shift. Its constant undoes the scale of `hidden`.
    row_shift = jnp.maximum(jnp.log2(inputs.weights / _LOG2_E) - global_lse * _LOG2_E, MASKED)
    table_gradient, mass, _ = sum_exponentials(by_item, table, hidden, row_shift, row_shift=bias)
    bias_gradient = None if inputs.bias is None else _LOG2_E * mass.sum(axis=0)
    return LogPartitionTerms(
        global_lse, hidden_gradient[:, :width], table_gradient.sum(axis=0)[:, :width], bias_gradient
    )
