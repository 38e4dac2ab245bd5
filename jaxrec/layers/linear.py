"""The mixed-precision linear layer. Saved parameter paths contain its class name."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

default_init = nn.initializers.truncated_normal(0.02)


class Linear(nn.Module):
    """A matrix product in `dtype`, without a bias, that returns float32."""

    features: int
    dtype: DTypeLike = jnp.float32
    kernel_init: nn.initializers.Initializer = default_init

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Maps [..., D] to [..., features]."""
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        return (x.astype(self.dtype) @ kernel.astype(self.dtype)).astype(jnp.float32)
