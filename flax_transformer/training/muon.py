"""Muon (Jordan et al. 2024): step each matrix along its momentum, made nearly orthogonal.

Every direction of the matrix then moves about as fast, which learns more from each token than Adam.
`optax.contrib.muon` takes one matrix at a time and has a state of its own; this one stacks the
matrices of a shape, and keeps Adam's state, so checkpoints and weight transfer know only one kind.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float

ITERATIONS = 3  # the usual five cost a small model on a CPU too large a share of its step
QUINTIC = (3.4445, -4.7750, 2.0315)
ADAM_RMS = 0.2  # the usual size of Adam's steps; matching it lets one rate serve both
EMBEDDING_BOOST = 2  # a row of a table gets a gradient only now and then

Matrices = Float[Array, "... rows columns"]
Orthogonalize = Callable[[Matrices], Matrices]


def matmul(left: Matrices, right: Matrices, transposed: bool = False) -> Matrices:
    """left·right, or left·rightᵀ."""
    return left @ (right.mT if transposed else right)


def orthogonalize(x: Matrices, matmul: Callable[..., Matrices] = matmul) -> Matrices:
    """Move each singular value s towards 1 by repeating s ← a·s + b·s³ + c·s⁵ (Newton-Schulz)."""
    if x.shape[-2] > x.shape[-1]:
        return orthogonalize(x.mT, matmul).mT
    a, b, c = QUINTIC
    x = x / (jnp.linalg.matrix_norm(x, keepdims=True) + 1e-12)
    for iteration in range(ITERATIONS):
        gram = matmul(x, x, transposed=True)
        if iteration == 0:  # a tighter bound on the largest s, which saves an iteration
            bound = jnp.linalg.matrix_norm(gram, keepdims=True) + 1e-12
            x, gram = x / jnp.sqrt(bound), gram / bound
        x = a * x + matmul(b * gram + matmul(c * gram, gram), x)
    return x


def scale_by_muon(
    beta1: float, beta2: float, eps: float, orthogonalize: Orthogonalize = orthogonalize
) -> optax.GradientTransformation:
    """Muon's direction for the kernels of linear layers, and Adam's for everything else."""
    adam = optax.scale_by_adam(beta1, beta2, eps)

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        directions, state = adam.update(gradients, state)
        directions, now, momenta = map(flatten_dict, (directions, gradients, state.mu))
        kernels = defaultdict(list)
        for path, gradient in now.items():
            if path[-1] == "kernel":
                kernels[gradient.shape].append(path)
            elif path[-1] == "embedding":
                directions[path] *= EMBEDDING_BOOST
        for shape, paths in kernels.items():
            nesterov = jnp.stack([beta1 * momenta[at] + (1 - beta1) * now[at] for at in paths])
            steps = ADAM_RMS * math.sqrt(max(shape)) * orthogonalize(nesterov)
            directions.update(zip(paths, steps, strict=True))
        return unflatten_dict(directions), state

    return optax.GradientTransformation(adam.init, update)
