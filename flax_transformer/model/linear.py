"""The affine map that every projection uses."""

import flax.linen as nn
from jaxtyping import Array, Float

from flax_transformer.model.bf16 import bf16_product


class Linear(nn.Module):
    """x·kernel + bias. The weights stay float32; the product takes the precision of `x`."""

    features: int
    bf16_products: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... features"]:
        shape = (x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.xavier_uniform(), shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        # One matrix of tokens: XLA then needs no transposed copy for the kernel's gradient.
        tokens = x.reshape(-1, x.shape[-1])
        y = bf16_product(tokens, kernel) if self.bf16_products else tokens @ kernel.astype(x.dtype)
        return (y + bias.astype(x.dtype)).reshape(*x.shape[:-1], self.features)
