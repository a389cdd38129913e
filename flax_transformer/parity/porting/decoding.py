"""Compare a port's step-by-step decoding with one whole pass of its PyTorch original."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flax_transformer.errors import InputError
from flax_transformer.parity.porting.diagnosis.locating import NO_CAUSE
from flax_transformer.parity.porting.diagnosis.wiring import relation
from flax_transformer.parity.porting.tracing.graph import HALF_TYPES
from flax_transformer.parity.porting.tracing.masks import error
from flax_transformer.parity.porting.tracing.original import ROOT, Original
from flax_transformer.parity.porting.verdict.judge import Settings
from flax_transformer.parity.porting.verdict.outputs import padded_positions
from flax_transformer.parity.record import arrays_in, to_numpy
from flax_transformer.parity.report import Check, Report

_TOLERANCE = 1e-4  # the port's step runs as it is, in float32


def compare_decoding(
    torch_module: Any,
    step: Callable[[Any, Any, int], tuple[Any, Any]],
    cache: Any,
    tokens: Any,
    /,
    *,
    prompt: int = 1,
    keyword: str | None = None,
    tolerance: float | None = None,
    **kwargs: Any,
) -> Report:
    """Check the port's output at each position, and name the first that differs.

    Args:
        step: `step(cache, tokens, position)` gives `(output, cache)` for the tokens that start at
            `position`. The output is PyTorch's first, such as the logits.
        cache: what `step` is given first.
        tokens: the whole sequence, as [batch, length] or [batch, length, features].
        prompt: how many tokens the first step takes. Each later step takes one.
        keyword: the name under which PyTorch takes the tokens, if they do not go first.
        tolerance: the error allowed, as a share of the output's largest magnitude; 1e-4 by default.
        kwargs: PyTorch's other arguments, such as a mask or an encoder's input.
    """
    tokens = to_numpy(tokens)
    if tokens.ndim < 2 or not 0 < prompt <= tokens.shape[1]:
        raise InputError(
            f"tokens must be [batch, length], with a length of at least prompt={prompt} > 0, "
            f"but their shape is {list(tokens.shape)}"
        )
    batch, length = tokens.shape[:2]
    args, named = ((), {keyword: tokens}) if keyword else ((tokens,), {})
    original = Original(torch_module, args, named | kwargs)
    name, expected = next((n, to_numpy(x)) for n, x in original.trace.outputs.items())
    outputs, is_half = [], False
    for start, stop in zip([0, *range(prompt, length)], range(prompt, length + 1), strict=True):
        with jax.default_matmul_precision("highest"):
            result = step(cache, jnp.asarray(tokens[:, start:stop]), start)
        wanted = expected[:, start:stop].shape
        found = arrays_in(result[0]) if isinstance(result, tuple) and len(result) == 2 else ()
        if expected.shape[:2] != (batch, length) or not found or found[0].size != np.prod(wanted):
            raise InputError(
                f"step must return (output, cache), where PyTorch's output is "
                f"{list(expected.shape)} and the port's at position {start} is {list(wanted)}"
            )
        is_half |= any(array.dtype in HALF_TYPES for array in arrays_in(result))
        outputs.append(to_numpy(found[0]).reshape(wanted))
        cache = result[1]
    if is_half and tolerance is None:
        raise InputError(
            "step computes in half precision, whose rounding would hide a fault; cast its weights "
            "and its cache to float32, or pass a tolerance such as 5e-2"
        )
    tolerance = Settings(tolerance).tolerance or _TOLERANCE
    actual = np.concatenate(outputs, axis=1)

    padded = padded_positions(original).get(name, np.zeros(expected.shape, bool))
    padding = np.asarray(padded.reshape(batch, length, -1).all(-1))
    checks: list[Check] = []
    for position in np.flatnonzero(~padding.all(0)):
        mine, theirs = (array[~padding[:, position], position] for array in (actual, expected))
        check = Check(ROOT, error(mine, theirs), tolerance, f"output at position {position}")
        if not check.ok and all(earlier.ok for earlier in checks):
            check = replace(check, detail=_describe(mine, theirs, tolerance, len(checks)))
        checks.append(check)
    return Report(checks, ["Padded positions were left out."] if padding.any() else [])


def _describe(actual: np.ndarray, expected: np.ndarray, tolerance: float, agreed: int) -> str:
    sentences = [
        "The positions before it agree, so look at the cache, its mask and the position that the "
        "step is given."
        if agreed
        else "No position agrees before it, so run compare_modules on the port's whole pass."
    ]
    if np.isnan(actual).any():
        sentences.append("The port's output holds NaN.")
    elif text := relation(actual, expected, tolerance):
        sentences.append(f"The port's output is PyTorch's {text}.")
    return " ".join([*sentences, NO_CAUSE])
