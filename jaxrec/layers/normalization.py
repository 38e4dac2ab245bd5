"""Layer normalisation. Saved parameter paths contain its class name."""

import flax.linen as nn
from jax import Array


class LayerNorm(nn.Module):
    """Normalises each position over its channels. The scale is 1 + `gain`, so it decays towards 1 and not 0."""

    epsilon: float = 1e-8

    @nn.compact
    def __call__(self, x: Array) -> Array:
        gain = self.param("gain", nn.initializers.zeros, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return nn.standardize(x, epsilon=self.epsilon) * (1 + gain) + bias
