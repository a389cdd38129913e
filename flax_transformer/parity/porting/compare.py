"""Compare a Flax port with its PyTorch original: first the verdict, then a failure's diagnosis."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import flax.linen as nn
import torch

from flax_transformer.errors import InputError
from flax_transformer.parity.porting.diagnosis.locating import explain
from flax_transformer.parity.porting.tracing.original import Original, is_batch_norm
from flax_transformer.parity.porting.tracing.port import Port, is_function, open_ports
from flax_transformer.parity.porting.verdict.judge import GIVEN, Settings, Verdict
from flax_transformer.parity.record import is_array
from flax_transformer.parity.report import Report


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
        variables: Linen's variables, an NNX state or a function's `params`;
            None for an NNX module's own.
        inputs, kwargs: example inputs for both modules, as NumPy arrays.
        tolerance: the error allowed in an output, as a share of its largest magnitude. It is 1e-5
            by default, and gradients get ten times as much.
        gradients: whether to compare the gradients.
        excuse: the names of outputs, weights or layers that cannot be compared.
        diagnose: whether to look for the place and the cause of a failure.
        flax_inputs: the port's positional inputs, where they are not `inputs`.
        torch_kwargs, flax_kwargs: keyword arguments for one side only.

    Returns:
        A report with `ok`, `first_difference` (its `name`, `error` and `cause`) and `assert_ok()`.
    """
    check_variables(flax_module, variables)
    settings = Settings(tolerance, gradients, excuse, own_inputs=flax_inputs is not None)
    original = Original(torch_module, inputs, {**kwargs, **(torch_kwargs or {})})
    args = inputs if flax_inputs is None else flax_inputs
    ports = open_ports(original, flax_module, variables, args, {**kwargs, **(flax_kwargs or {})})
    return report_on(judge_layouts(original, ports, settings), diagnose)


def check_variables(flax_module: Any, variables: Any) -> None:
    needed = isinstance(flax_module, nn.Module) or is_function(flax_module)
    if (is_array(variables) and not is_function(flax_module)) or (variables is None and needed):
        raise InputError(
            "the third argument must be the port's variables, with the inputs after it; "
            "transfer_weights(torch_module, flax_module, *inputs) returns them"
        )


def judge_layouts(original: Original, ports: Iterator[Port], settings: Settings) -> list[Verdict]:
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


def report_on(verdicts: list[Verdict], diagnose: bool) -> Report:
    """The diagnosis adds rows and words to a verdict that failed, and takes no failure away."""
    verdict, checks = verdicts[0], verdicts[0].checks
    if diagnose and not verdict.ok:
        verdict, checks = explain(verdicts)
        assert not all(check.ok for check in checks)
    warnings = list(verdict.warnings)
    return Report(checks, [*_notes(verdict), *verdict.notes, *warnings], warnings)


def _notes(verdict: Verdict) -> Iterator[str]:
    original = verdict.trial.original
    if original.batch_statistics:
        yield "Batch norm ran on the batch's statistics on both sides, and PyTorch without dropout."
    elif not original.training and any(map(_depends_on_mode, original.module.modules())):
        yield "PyTorch's dropout or batch norm was left on, so it was compared as after .eval()."
    if verdict.port.moved:
        yield "The port was given its inputs with the channels last."


def _depends_on_mode(module: torch.nn.Module) -> bool:
    drops = "Dropout" in type(module).__name__ and getattr(module, "p", 1) > 0
    return module.training and (drops or is_batch_norm(module))
