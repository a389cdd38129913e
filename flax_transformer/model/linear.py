"""The affine map that every projection uses."""

import flax.linen as nn
from jaxtyping import Array, Float

from flax_transformer.model.fast_paths import FastPaths
from flax_transformer.model.products import product


class Linear(nn.Module):
    """x·kernel + bias. The weights stay float32; the product takes the precision of `x`."""

    features: int
    fast: FastPaths = FastPaths()
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... features"]:
        inputs = x.shape[-1]
        shape = (self.features, inputs) if self.fast.transposed else (inputs, self.features)
        kernel = self.param("kernel", nn.initializers.xavier_uniform(), shape)
        # One matrix of tokens: XLA then needs no transposed copy for the kernel's gradient.
        y = product(x.reshape(-1, inputs), kernel, self.fast)
        if self.use_bias:
            y = y + self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return y.reshape(*x.shape[:-1], self.features)
