"""Matrix products on a CPU's bf16 units: the factors are rounded to bf16, the sums are float32.

XLA uses those units only if the result is float32 and no transpose is folded into the product, and
otherwise widens the factors without a word. Autodiff's products meet neither condition.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def rounded_matmul(
    left: Float[Array, "... rows inner"], right: Float[Array, "... _ _"], transposed: bool = False
) -> Float[Array, "... rows columns"]:
    """left·right, or left·rightᵀ."""
    left, right = (_laid_out(each.astype(jnp.bfloat16)) for each in (left, right))
    stack, last = tuple(range(left.ndim - 2)), left.ndim - 1
    axes = ((last,), (last if transposed else last - 1,)), (stack, stack)
    return _laid_out(jax.lax.dot_general(left, right, axes, preferred_element_type=jnp.float32))


def _laid_out(x: Array) -> Array:
    """`x` row by row in memory, so that XLA folds no transpose into the product beside it."""
    return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def bf16_product(
    x: Float[Array, "... inputs"], weights: Float[Array, "_ _"], transposed: bool = False
) -> Float[Array, "... outputs"]:
    """x·weights, or x·weightsᵀ. The two products of its gradient are rounded likewise."""
    return _forward(x, weights, transposed)[0]


def _forward(x: Array, weights: Array, transposed: bool) -> tuple[Array, tuple]:
    x, weights = x.astype(jnp.bfloat16), weights.astype(jnp.bfloat16)
    y = rounded_matmul(_as_matrix(x), weights, transposed)
    return y.reshape(*x.shape[:-1], -1), (x, weights)


def _backward(transposed: bool, factors: tuple, d_y: Array) -> tuple[Array, Array]:
    (x, weights), d_y = factors, _as_matrix(d_y.astype(jnp.bfloat16))
    d_x = rounded_matmul(d_y, weights, not transposed)
    d_weights = rounded_matmul(_as_matrix(x).T, d_y)
    return d_x.reshape(x.shape), d_weights.T if transposed else d_weights


def _as_matrix(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


bf16_product.defvjp(_forward, _backward)
