"""The one seam through which speed enters the model.

`FastTransformer` is the textbook model with the same weights. While it runs, Flax hands it each
call of a module's method, and it swaps three things for faster forms: `Linear.multiply`,
`MultiHeadAttention.attend` with its `scores`, and the way a layer is differentiated.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float

from flax_transformer.devices.mesh import gather
from flax_transformer.fast import products
from flax_transformer.fast.attention import Kernel, fused_attention, scores_for_few_queries
from flax_transformer.model.attention import MultiHeadAttention
from flax_transformer.model.layers import DecoderLayer, EncoderLayer, Residual
from flax_transformer.model.linear import Linear
from flax_transformer.model.transformer import Transformer
from flax_transformer.model.weights import Params


@dataclass(frozen=True)
class FastPaths:
    kernel: Kernel | None = None  # for attention, wherever its weights get no dropout
    remat: bool = False  # keep only each layer's input, and redo the layer in the backward pass
    bf16_products: bool = False  # round only the factors of products with weights, as suits a CPU
    laid_out: bool = False  # transpose in memory for each kernel's gradient, as suits a CPU
    barriers: bool = False  # let no GPU kernel span two sublayers
    transposed: bool = False  # the weights are as `transposed_weights` gives them

    def product(self, x: Float[Array, "... inputs"], kernel: Array) -> Float[Array, "... outputs"]:
        # With all tokens in one matrix, XLA needs no transposed copy for the kernel's gradient.
        tokens = x.reshape(-1, x.shape[-1])
        if self.transposed:
            y = products.transposed_product(tokens, kernel)
        elif self.bf16_products:
            y = products.bf16_product(tokens, kernel)
        elif self.laid_out:
            y = products.laid_out_product(tokens, kernel.astype(x.dtype))
        else:
            y = tokens @ kernel.astype(x.dtype)
        return y.reshape(*x.shape[:-1], -1)

    def intercept(self, method: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
        """For `nn.intercept_methods`. `method` is the textbook's."""
        match context.module, context.method_name:
            case Linear() as linear, "multiply":
                return self._multiply(linear, *args)
            case MultiHeadAttention() as attention, "attend" if self.kernel:
                queries, (keys, values), mask, train, bias = args
                if not (train and attention.dropout_rate):
                    return fused_attention(queries, keys, values, mask, bias, self.kernel)
            case MultiHeadAttention(), "scores":
                return scores_for_few_queries(*args)
            case Residual(), "__call__" if self.barriers:
                # XLA would fuse the sums of all earlier sublayers into each norm, and the time
                # that it takes to compile a deep model would explode.
                return jax.lax.optimization_barrier(method(*args, **kwargs))
            case EncoderLayer() | DecoderLayer() as layer, "__call__" if self.remat:
                static = tuple(i for i, arg in enumerate(args, 1) if isinstance(arg, bool))
                return nn.remat(_run_layer, static_argnums=static)(layer, *args)
        return method(*args, **kwargs)

    def _multiply(self, linear: Linear, x: Array) -> Array:
        kernel: Array = linear.get_variable("params", "kernel")
        shape = x.shape[-1], linear.features
        if self.transposed or kernel.shape == shape:
            return self.product(x, kernel)

        # This device holds a shard. The whole kernel is gathered for this product alone, and
        # again for its gradient, so that a device never holds more than a few whole ones.
        @jax.checkpoint
        def gathered_product(x: Array, shard: Array) -> Array:
            return self.product(x, gather(shard, shape, x.dtype))

        return gathered_product(x, kernel)


def _run_layer(layer: Any, *args: Any) -> Array:
    """The layer's method without Flax's wrapper, through which it would be intercepted again."""
    return inspect.unwrap(type(layer).__call__)(layer, *args)


class FastTransformer(Transformer):
    """It runs on the weights of a `Transformer`, and makes none of its own."""

    fast: FastPaths = FastPaths()

    def encode(self, *args: Any, **kwargs: Any) -> Array:
        with nn.intercept_methods(self.fast.intercept):
            return super().encode(*args, **kwargs)

    def decode(self, *args: Any, **kwargs: Any) -> Array:
        with nn.intercept_methods(self.fast.intercept):
            return super().decode(*args, **kwargs)

    def output_weights(self) -> tuple[Array, Array | None]:
        kernel, bias = super().output_weights()
        if self.fast.transposed:
            kernel = self.get_variable("params", "output_kernel")
        return kernel, bias

    @nn.nowrap
    def score_outputs(self, x: Array, kernel: Array) -> Array:
        if x.dtype == jnp.bfloat16:
            return products.unrounded_logits(x, kernel.astype(x.dtype))
        return self.fast.product(x, kernel)


@partial(jax.jit, static_argnames="model")
def transposed_weights(model: FastTransformer, params: Params) -> Params:
    """For `FastPaths.transposed`: each kernel as [outputs, inputs], in bf16 if products are."""
    weights = flatten_dict(params)
    weights["output_kernel",], _ = (
        Transformer(model.config).bind({"params": params}).output_weights()
    )
    for path, weight in weights.items():
        if path[-1].endswith("kernel"):
            weights[path] = weight.T.astype(
                jnp.bfloat16 if model.fast.bf16_products else weight.dtype
            )
    return unflatten_dict(weights)
