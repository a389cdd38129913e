"""Compare a Flax port with its PyTorch original: in one pass, in training and in decoding."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from flax_transformer.errors import InputError
from flax_transformer.parity.porting.arrays import error
from flax_transformer.parity.porting.diagnosis.locating import NO_CAUSE, explain
from flax_transformer.parity.porting.tracing.graph import HALF_TYPES
from flax_transformer.parity.porting.tracing.original import ROOT, Original, is_batch_norm
from flax_transformer.parity.porting.tracing.padding import Padding
from flax_transformer.parity.porting.tracing.port import Port, is_function, open_ports
from flax_transformer.parity.porting.training.optimizers import Updates
from flax_transformer.parity.porting.training.passes import Passes, read_batch
from flax_transformer.parity.porting.trials.trial import GIVEN, SIZES
from flax_transformer.parity.porting.verdict import Settings, Verdict
from flax_transformer.parity.record import arrays_in, is_array, to_numpy
from flax_transformer.parity.report import Check, Report

_DECODING_TOLERANCE = 1e-4  # the port's step runs as it is, in float32
_IN_CACHE = "The positions before it agree, so look at the cache, its mask and the step's position."
_IN_WHOLE_PASS = "No position agrees before it, so run compare_modules on the port's whole pass."


def compare_modules(
    torch_module: Any,
    flax_module: Any,
    variables: Any,
    /,
    *inputs: Any,
    tolerance: float | None = None,
    gradients: bool = True,
    excuse: Collection[str] = (),
    diagnose: bool = True,
    flax_inputs: tuple | None = None,
    torch_kwargs: Mapping[str, Any] | None = None,
    flax_kwargs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Report:
    """Check the outputs and the gradients, on the given weights and others. Nothing is changed.

    Args:
        flax_module: a Linen or NNX module, or a function `apply(params, *inputs)`.
        variables: Linen's variables, a function's `params`, or an NNX state; None for NNX's own.
        inputs, kwargs: example inputs for both modules, as NumPy arrays.
        tolerance: the error allowed in an output, as a share of its largest magnitude. It is 1e-5
            by default, and gradients get ten times as much.
        gradients: whether to compare the gradients.
        excuse: the names of outputs, weights or inputs that cannot be compared, and of trials
            with inputs that the model never gets, such as "left padding".
        diagnose: whether to look for the place and the cause of a failure.
        flax_inputs: the port's positional inputs, where they are not `inputs`.
        torch_kwargs, flax_kwargs: keyword arguments for one side only.
    """
    _check_variables(flax_module, variables)
    settings = Settings(tolerance, gradients, excuse, own_inputs=flax_inputs is not None)
    original = Original(torch_module, inputs, {**kwargs, **(torch_kwargs or {})})
    args = inputs if flax_inputs is None else flax_inputs
    ports = open_ports(original, flax_module, variables, args, {**kwargs, **(flax_kwargs or {})})
    return _report_on(_judge_layouts(original, ports, settings), diagnose)


def compare_training(
    torch_module: Any,
    flax_module: Any,
    variables: Any,
    batches: Iterable[tuple[Any, Any]],
    /,
    *,
    torch_loss: Callable[[Any, Any], Any],
    flax_loss: Callable[[Any, Any], Any],
    torch_optimizer: Any,
    flax_optimizer: Any,
    torch_scheduler: Any = None,
    torch_clip_norm: float | None = None,
    tolerance: float | None = None,
    excuse: Collection[str] = (),
    torch_kwargs: Mapping[str, Any] | None = None,
    flax_kwargs: Mapping[str, Any] | None = None,
) -> Report:
    """Check the loss, gradients, statistics and updates of one step for each batch.

    First the models must pass `compare_modules`' verdict in training mode, on the first batch.
    PyTorch is given the port's dropout masks throughout. Each step starts from the port's weights
    on both sides, and both optimizers get the port's gradients, so rounding cannot build up.

    Args, besides those of `compare_modules`:
        batches: pairs (inputs, target). The inputs are an array, a tuple or a dict of keywords.
        torch_loss, flax_loss: each gives a number for (the model's result, target).
        torch_optimizer: a new optimizer over `torch_module`'s parameters.
        flax_optimizer: an optax transformation.
        torch_scheduler: a scheduler of `torch_optimizer`, to be stepped after each batch.
        torch_clip_norm: the `max_norm` that PyTorch's loop gives to `clip_grad_norm_`.
    """
    _check_variables(flax_module, variables)
    batches = iter(batches)
    if (first := next(batches, None)) is None:
        raise InputError("batches is empty; give a few pairs (inputs, target)")
    torch_kwargs, flax_kwargs = dict(torch_kwargs or {}), dict(flax_kwargs or {})
    args, kwargs, _ = read_batch(first)
    original = Original(torch_module, args, kwargs | torch_kwargs, training=True)
    updates = Updates(original, torch_optimizer, torch_scheduler, torch_clip_norm, flax_optimizer)
    ports = open_ports(original, flax_module, variables, args, kwargs | flax_kwargs)
    verdicts = _judge_layouts(original, ports, Settings(tolerance, excused=excuse))
    report = _report_on(verdicts, diagnose=True)
    if not report.ok:
        return replace(report, checks=_at_step(report.checks, 1))

    passes = Passes(verdicts[0], (torch_loss, flax_loss), (torch_kwargs, flax_kwargs))
    checks = [check for check in report.checks if check.what.startswith("dropout")]
    for step, batch in enumerate(chain([first], batches), 1):
        checks += _at_step(passes.run(batch), step)
        if not passes.agree:
            break
        # A setting may be told from its rivals only by later steps, so a difference ends nothing.
        checks += _at_step([updates.step(passes, step)], step)
    if updates.wrong:
        at = next(n for n, check in enumerate(checks) if not check.ok)
        checks[at] = updates.explained(checks[at])
    checks += _at_step(updates.halved.values(), 1)
    return Report(checks, [*report.notes, *passes.notes], report.warnings)


def _at_step(checks: Iterable[Check], step: int) -> list[Check]:
    return [replace(check, what=f"{check.what}, step {step}") for check in checks]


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
    name, expected = next(iter(original.outputs.items()))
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
    tolerance = Settings(tolerance).tolerance or _DECODING_TOLERANCE
    actual = np.concatenate(outputs, axis=1)

    padded = Padding(original).in_outputs().get(name, np.zeros(expected.shape, bool))
    padding = np.asarray(padded.reshape(batch, length, -1).all(-1))
    checks: list[Check] = []
    for position in np.flatnonzero(~padding.all(0)):
        mine, theirs = (array[~padding[:, position], position] for array in (actual, expected))
        check = Check(ROOT, error(mine, theirs), tolerance, f"output at position {position}")
        if not check.ok and all(earlier.ok for earlier in checks):
            seen = "The port's output holds NaN." if np.isnan(mine).any() else NO_CAUSE
            check = replace(check, detail=f"{_IN_CACHE if checks else _IN_WHOLE_PASS} {seen}")
        checks.append(check)
    return Report(checks, ["Padded positions were left out."] if padding.any() else [])


def _check_variables(flax_module: Any, variables: Any) -> None:
    needed = isinstance(flax_module, nn.Module) or is_function(flax_module)
    if (is_array(variables) and not is_function(flax_module)) or (variables is None and needed):
        raise InputError(
            "the third argument must be the port's variables, with the inputs after it; "
            "transfer_weights(torch_module, flax_module, *inputs) returns them"
        )


def _judge_layouts(original: Original, ports: Iterator[Port], settings: Settings) -> list[Verdict]:
    """The verdict for the layout of images and the mode of batch norm that fit; or else for all."""
    modes = [original]
    norms = filter(is_batch_norm, original.module.modules())
    if not original.training and any(norm.training for norm in norms):
        with suppress(ValueError):  # one example has no batch statistics
            with_statistics = original.but(batch_statistics=True)
            modes += [with_statistics] if with_statistics.trace else []
    verdicts = []
    for port in ports:
        for mode in modes:
            verdicts.append(Verdict(mode, port, settings))
            if verdicts[-1].ok or verdicts[-1].trial.name != GIVEN:
                return verdicts[-1:]
    return verdicts


def _report_on(verdicts: list[Verdict], diagnose: bool) -> Report:
    """The diagnosis adds rows and words to a verdict that failed, and takes no failure away."""
    verdict, checks = verdicts[0], verdicts[0].checks
    if not verdict.all_trials_agree and checks:
        verdict, checks = explain(verdicts) if diagnose else (verdict, checks)
        at = next(n for n, check in enumerate(checks) if not check.ok)
        detail = f"{_when(verdict.trial.name)} {checks[at].detail}".strip()
        checks[at] = replace(checks[at], detail=detail)
    warnings = list(verdict.warnings)
    return Report(checks, [*_notes(verdict), *verdict.notes, *warnings], warnings)


def _when(trial: str) -> str:
    if trial in SIZES:
        return f"The given weights and inputs hide this, and {trial} ones show it."
    advice = f"It shows only with {trial}; if the model never gets that, add {trial!r} to `excuse`."
    return "" if trial == GIVEN else advice


def _notes(verdict: Verdict) -> Iterator[str]:
    original = verdict.trial.original
    left_on = (child for child in original.module.modules() if child.training)
    has_modes = any("Dropout" in type(child).__name__ or is_batch_norm(child) for child in left_on)
    if original.batch_statistics:
        yield "Batch norm ran on the batch's statistics on both sides, and PyTorch without dropout."
    elif has_modes and not original.training:
        yield "PyTorch's dropout or batch norm was left on, so it was compared as after .eval()."
    if verdict.port.moved:
        yield "The port was given its inputs with the channels last."
