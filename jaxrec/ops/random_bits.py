"""Counter-based random bits, from a hash of each element's position.

`jax.random` costs more than the layers that consume its samples. These few integer operations fuse with their
consumers, and one seed for each row makes the bits independent of how rows are sharded.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

_GOLDEN_RATIO = 0x9E3779B9


def sample_bits(seeds: Array, shape: tuple[int, ...], stream_id: int) -> Array:
    """Returns uint32 [B, *shape] bits for uint32 [B] `seeds`.

    `stream_id` distinguishes calls that share `seeds`.
    """
    return sample_bits_at(seeds, jnp.arange(math.prod(shape)).reshape(shape), stream_id)


def sample_bits_at(seeds: Array, positions: Array, stream_id: int) -> Array:
    """Returns uint32 [B, ...] bits that depend on the values of `positions`, not on their indices."""
    streams = create_stream(seeds, stream_id).reshape(-1, *[1] * positions.ndim)
    return mix_bits(advance_stream(streams, positions))


def create_stream(seeds: Array, stream_id: Any) -> Array:
    """Returns the uint32 counter of position 0 for each of `seeds`.

    `stream_id` is an integer or an array of them.
    """
    return mix_bits(advance_stream(seeds, np.asarray(stream_id)))


def advance_stream(stream: Array, positions: Any) -> Array:
    """Returns the counters `positions` after `stream`. `mix_bits` turns a counter into random bits."""
    return stream + jnp.asarray(positions).astype(jnp.uint32) * np.uint32(_GOLDEN_RATIO)


def mix_bits(x: Any) -> Any:
    """Applies MurmurHash3's 32-bit finaliser, in JAX or NumPy."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
