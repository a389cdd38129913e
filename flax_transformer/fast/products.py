"""x·kernel in the forms that XLA computes fastest.

On a CPU it uses the bf16 units only if the result is float32 and no transpose is folded into the
product. Otherwise it silently widens the factors, as it would in the products that autodiff writes.
In float32, a transpose folded into the left factor, as in a kernel's gradient, halves the speed.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Tokens = Float[Array, "tokens inputs"]
Outputs = Float[Array, "tokens outputs"]


def transposed_product(x: Tokens, kernel: Float[Array, "outputs inputs"]) -> Outputs:
    """(kernel·xᵀ)ᵀ. XLA copies the right factor of a product, and in search x is the smaller."""
    return _matmul(kernel, _laid_out(x.astype(kernel.dtype).T)).T


def tensor_core_matmul(left: Array, right: Array, transposed: bool = False) -> Array:
    """`bf16_matmul` for a GPU, which needs no help with the layout."""
    left, right = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    return jnp.matmul(left, right.mT if transposed else right, preferred_element_type=jnp.float32)


def bf16_matmul(
    left: Float[Array, "... rows inner"], right: Float[Array, "... _ _"], transposed: bool = False
) -> Float[Array, "... rows columns"]:
    """left·right, or left·rightᵀ, with the factors rounded to bf16 and the sums in float32."""
    return _matmul(_rounded(left), _rounded(right), transposed)


@jax.custom_vjp
def bf16_product(x: Tokens, kernel: Float[Array, "inputs outputs"]) -> Outputs:
    """`bf16_matmul`, and likewise the two products of its gradient."""
    return bf16_matmul(x, kernel)


def _forward(x: Array, kernel: Array) -> tuple[Array, tuple]:
    factors = _rounded(x), _rounded(kernel)
    return _matmul(*factors), factors


def _backward(factors: tuple, d_y: Array) -> tuple[Array, Array]:
    return _gradients(factors, _rounded(d_y))


def _gradients(factors: tuple, d_y: Array) -> tuple[Array, Array]:
    x, kernel = factors
    d_x = _matmul(d_y, kernel, transposed=True)
    # The left factor must be transposed in memory. If that is d_y, so must the result be, and XLA
    # does so once for each of the optimizer's three passes.
    if x.size <= d_y.size + 3 * kernel.size:
        return d_x, _matmul(_laid_out(x.T), d_y)
    return d_x, _matmul(_laid_out(d_y.T), x).T


@jax.custom_vjp
def laid_out_product(x: Tokens, kernel: Float[Array, "inputs outputs"]) -> Outputs:
    """x·kernel, with nothing rounded. Only the way to the kernel's gradient differs."""
    return x @ kernel


bf16_product.defvjp(_forward, _backward)
laid_out_product.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _gradients)


@jax.custom_jvp
def unrounded_logits(
    x: Float[Array, "... embed"], kernel: Float[Array, "embed vocab"]
) -> Float[Array, "... vocab"]:
    """x·kernel from bf16 factors, in float32. Its gradient's products stay in bf16, for speed."""
    return jnp.matmul(x, kernel, preferred_element_type=jnp.float32)


@unrounded_logits.defjvp
def _narrow_tangent(factors: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    _, tangent = jax.jvp(jnp.matmul, factors, tangents)
    return unrounded_logits(*factors), tangent.astype(jnp.float32)


def _matmul(left: Array, right: Array, transposed: bool = False) -> Array:
    stack, last = tuple(range(left.ndim - 2)), left.ndim - 1
    axes = ((last,), (last if transposed else last - 1,)), (stack, stack)
    sums = jnp.promote_types(left.dtype, jnp.float32)
    return _laid_out(jax.lax.dot_general(left, right, axes, preferred_element_type=sums))


def _rounded(x: Array) -> Array:
    return _laid_out(x.astype(jnp.bfloat16))


def _laid_out(x: Array) -> Array:
    """`x` row by row in memory, so that XLA folds no transpose into the product beside it."""
    return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)
