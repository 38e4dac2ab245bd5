"""Dense layers in JAX or NumPy, so that the host can score a few queries without a dispatch."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrec.ops.dropout import dropout


def init_layers(key: Array, widths: Sequence[int]) -> dict[str, Any]:
    """Returns the parameters of one layer for each consecutive pair of `widths`."""
    glorot, keys = jax.nn.initializers.glorot_uniform(), jax.random.split(key, len(widths))
    return {
        f"layer_{index}": {"kernel": glorot(keys[index], shape), "bias": jnp.zeros(shape[1])}
        for index, shape in enumerate(pairwise(widths))
    }


def get_layers(params: dict[str, Any]) -> list[dict[str, Any]]:
    return [params[f"layer_{index}"] for index in range(sum(name.startswith("layer_") for name in params))]


def apply_mlp(
    layers: Sequence[dict[str, Any]],
    x: Any,
    activation: Callable[[Any], Any],
    dropout_rate: float = 0,
    seeds: Any = None,
) -> Any:
    """Applies `activation`, dropout and an affine map for each of `layers`, in that order."""
    for stream_id, layer in enumerate(layers, 1):
        x = dropout(activation(x), dropout_rate, seeds, stream_id)
        x = (x.reshape(-1, x.shape[-1]) @ layer["kernel"] + layer["bias"]).reshape(*x.shape[:-1], -1)
    return x


def relu(x: Any) -> Any:
    return x.__array_namespace__().maximum(x, 0)


def sigmoid(x: Any) -> Any:
    return 0.5 + 0.5 * x.__array_namespace__().tanh(x / 2)
