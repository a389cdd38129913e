"""Step two models under their two optimizers.

Each step starts from the port's weights on both sides, and once the gradients agree both optimizers
get the port's. Rounding then cannot build up, and Adam cannot blow up the noise in a gradient that
is truly zero.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from flax_transformer.errors import InputError
from flax_transformer.parity.porting.compare import check_variables, judge_layouts, report_on
from flax_transformer.parity.porting.tracing.original import Original, check_module
from flax_transformer.parity.porting.tracing.port import open_ports
from flax_transformer.parity.porting.training.passes import Passes, Side, read_batch
from flax_transformer.parity.porting.training.updates import Updates
from flax_transformer.parity.porting.verdict.judge import Settings
from flax_transformer.parity.report import Check, Report

# A setting may show at one step, and be told from its rivals only by the next few.
_STEPS_AFTER_A_DIFFERENCE = 7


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
    PyTorch is given the port's dropout masks throughout. Nothing that is passed in is changed.

    Args:
        flax_module, variables, tolerance, excuse, torch_kwargs, flax_kwargs: as for
            `compare_modules`.
        batches: pairs (inputs, target). The inputs are an array, a tuple or a dict of keywords.
        torch_loss, flax_loss: each gives a number for (the model's result, target).
        torch_optimizer: a new optimizer over `torch_module`'s parameters.
        flax_optimizer: an optax transformation.
        torch_scheduler: a scheduler of `torch_optimizer`, to be stepped after each batch.
        torch_clip_norm: the `max_norm` that PyTorch's loop gives to `clip_grad_norm_`.
    """
    check_module(torch_module)
    check_variables(flax_module, variables)
    updates = Updates(
        torch_module, torch_optimizer, torch_scheduler, torch_clip_norm, flax_optimizer
    )
    batches = iter(batches)
    if (first := next(batches, None)) is None:
        raise InputError("batches is empty; give a few pairs (inputs, target)")
    torch_side = Side(torch_loss, dict(torch_kwargs or {}))
    flax_side = Side(flax_loss, dict(flax_kwargs or {}))
    args, kwargs, _ = read_batch(first)
    original = Original(torch_module, args, kwargs | torch_side.kwargs, training=True)
    ports = open_ports(original, flax_module, variables, args, kwargs | flax_side.kwargs)
    verdicts = judge_layouts(original, ports, Settings(tolerance, excused=excuse))
    report = report_on(verdicts, diagnose=True)
    if not report.ok:
        return replace(report, checks=_at_step(report.checks, 1))

    passes = Passes(verdicts[0], torch_side, flax_side)
    checks = [check for check in report.checks if check.what.startswith("dropout")]
    wrong: list[int] = []  # the positions of the updates that differ
    for step, batch in enumerate(chain([first], batches), 1):
        checks += _at_step(passes.run(batch), step)
        if not passes.agree:
            break
        checks += _at_step([updates.step(passes)], step)
        if not checks[-1].ok:
            wrong.append(len(checks) - 1)
        if len(wrong) > _STEPS_AFTER_A_DIFFERENCE:
            break
    if wrong:
        checks[wrong[0]] = updates.explained(checks[wrong[0]])
    checks += _at_step(updates.halved.values(), 1)
    return Report(checks, [*report.notes, *passes.notes], report.warnings)


def _at_step(checks: Iterable[Check], step: int) -> list[Check]:
    return [replace(check, what=f"{check.what}, step {step}") for check in checks]
