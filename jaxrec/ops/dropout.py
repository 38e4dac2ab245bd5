"""Dropout with one seed for each row."""

import jax.numpy as jnp
from jax import Array

from jaxrec.ops.random_bits import sample_bits, sample_bits_at


def is_zero(value: Array | float) -> bool:
    """Returns whether `value` is a static zero, as opposed to nonzero or traced."""
    return not isinstance(value, Array) and value == 0


def dropout(
    x: Array, rate: float, seeds: Array | None, stream_id: int, positions: Array | None = None
) -> Array:
    """Zeroes a fraction `rate` of the elements of `x`, and scales the others by `1 / (1 - rate)`.

    Args:
        x: [B, ...] activations.
        rate: Drop probability, in [0, 1).
        seeds: uint32 [B], new at each step. None disables dropout.
        stream_id: Distinguishes the calls that share `seeds`.
        positions: A counter for each element of a row, if its index depends on the rest of the batch.

    Returns:
        An array with the shape and type of `x`.
    """
    if seeds is None or is_zero(rate):
        return x
    if positions is None:
        bits = sample_bits(seeds, x.shape[1:], stream_id)
    else:
        bits = sample_bits_at(seeds, positions, stream_id)
    return x * jnp.where(bits >= compute_threshold(rate), 1 / (1 - rate), 0).astype(x.dtype)


def compute_threshold(rate: Array | float) -> Array:
    """Returns the uint32 value below which random bits drop their element."""
    return jnp.float32(rate * 2.0**32).astype(jnp.uint32)
