"""Why each token was written: its rivals, each layer's guess, and the source tokens that count."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from flax_transformer.explaining.stages import Calls
from flax_transformer.model.transformer import Transformer
from flax_transformer.model.weights import Params
from flax_transformer.parity.compiling import quick_jit

SHOWN = 6  # the page lists this many of the likeliest tokens
TEMPERATURES = np.arange(1, 31) / 10


def describe_choices(
    model: Transformer, params: Params, calls: Calls, written: list[int]
) -> dict[str, Any]:
    (src, tgt, *_), logits = calls[""].inputs, np.asarray(calls[""].output[0], float)
    # The page gets few logits, so it needs the slider's denominators: log Σ exp(logit / T).
    totals = np.stack([np.logaddexp.reduce(logits / t, -1) for t in TEMPERATURES], -1)

    layers = [calls[f"decoder.layers_{n}"].output[0] for n in range(model.config.decoder_layers)]
    guesses = np.asarray(quick_jit(_logit_lens, 0)(model, params, np.stack(layers)))
    norms = np.asarray(quick_jit(_gradient_norms, 0)(model, params, src, tgt, np.array(written)))
    choices = [
        {
            "logits": _likeliest(logits[step], token, SHOWN),
            "totals": totals[step].tolist(),
            "layers": [_likeliest(each[step], token, 1) for each in guesses],
            "gradient_norms": norms[step].tolist(),
        }
        for step, token in enumerate(written)
    ]
    return {"choices": choices, "temperatures": TEMPERATURES.tolist()}


def _likeliest(values: np.ndarray, token: int, count: int) -> list[dict[str, Any]]:
    """The `count` largest values, and that of `token` if it is not among them."""
    order = np.argsort(-values, kind="stable")
    ranks = sorted({*range(len(order))[:count], int(np.argmax(order == token))})
    return [{"id": int(order[r]), "rank": r + 1, "value": float(values[order[r]])} for r in ranks]


def _logit_lens(
    model: Transformer, params: Params, x: Float[Array, "layers target embed"]
) -> Float[Array, "layers target vocab"]:
    """The probabilities that each layer would give, if it were the last."""
    bound = model.bind({"params": params})
    return jax.nn.softmax(bound.logits(bound.decoder.norm(x) if model.config.has_final_norm else x))


def _gradient_norms(
    model: Transformer, params: Params, src: Array, tgt: Array, written: Array
) -> Float[Array, "target source"]:
    """‖∂ log p(written token) / ∂ embedding‖, for each step and each source token."""

    def log_probs(nudge: Array) -> Array:
        def add(method: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
            if (context.module.name, context.method_name) == ("encoder", "__call__"):
                args = (args[0] + nudge, *args[1:])
            return method(*args, **kwargs)

        with nn.intercept_methods(add):
            logits = model.bind({"params": params})(src, tgt)[0]
        return jax.nn.log_softmax(logits)[jnp.arange(len(written)), written]

    _, backward = jax.vjp(log_probs, jnp.zeros((src.size, model.config.embed_dim)))
    return jax.lax.map(lambda step: jnp.linalg.norm(*backward(step), axis=-1), jnp.eye(tgt.size))
