"""The affine map that every projection uses."""

import flax.linen as nn
from jaxtyping import Array, Float


class Linear(nn.Module):
    """x·kernel + bias. The weights stay float32; the product takes the precision of `x`."""

    features: int
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... features"]:
        y = self.multiply(x)
        if self.use_bias:
            y = y + self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return y

    def multiply(self, x: Float[Array, "... inputs"]) -> Float[Array, "... features"]:
        shape = x.shape[-1], self.features
        return x @ self.param("kernel", nn.initializers.xavier_uniform(), shape).astype(x.dtype)
