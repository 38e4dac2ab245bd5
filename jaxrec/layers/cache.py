"""The Flax collection in which causal layers keep their state between consecutive chunks of a row.

Apply a network with `mutable=CACHE`, and pass the returned collection to the next call. Segment positions
continue across chunks, so a layer discards cached state at the start of a segment as it does within a chunk.
"""

import flax.linen as nn
from jax import Array

CACHE = "cache"


def is_caching(layer: nn.Module) -> bool:
    """Returns whether `layer` is applied with a mutable cache."""
    return layer.is_mutable_collection(CACHE)


def read_cache(layer: nn.Module, name: str, default: Array) -> Array:
    """Returns the array that `layer` cached as `name` in the previous chunk, or `default` if there is none."""
    return layer.get_variable(CACHE, name, default)


def write_cache(layer: nn.Module, name: str, value: Array) -> None:
    """Caches the [B, ...] `value` as `name` for the next chunk. Does nothing if the cache is not mutable."""
    if is_caching(layer):
        layer.put_variable(CACHE, name, value)
