"""Add a place and a cause to the checks of a verdict that failed."""

from dataclasses import replace

import numpy as np

from flax_transformer.parity.porting.diagnosis.locating import NO_CAUSE, Locator
from flax_transformer.parity.porting.tracing.masks import error
from flax_transformer.parity.porting.tracing.original import without_dropout
from flax_transformer.parity.porting.tracing.patches import dropout_patch
from flax_transformer.parity.porting.verdict.judge import GIVEN, Verdict
from flax_transformer.parity.record import to_numpy
from flax_transformer.parity.report import Check


def explain(verdicts: list[Verdict]) -> tuple[Verdict, list[Check]]:
    """The verdict whose layout of the inputs suits the port best, and its checks, explained."""
    locators = {verdict: Locator(verdict) for verdict in verdicts}
    verdict = max(verdicts, key=lambda verdict: len(locators[verdict].matched))
    checks = list(verdict.checks)
    at = next((n for n, check in enumerate(checks) if not check.ok), None)
    if at is None or checks[at].cause:
        return verdict, checks
    first = checks[at]
    if moved := _moved_dropout(verdict, first):
        checks[at] = moved
    elif layers := locators[verdict].checks():
        # The layers' rows end with the outputs that the diagnosis has more to say about.
        explained = {(check.name, check.what) for check in layers if not check.ok}
        checks = layers + [check for check in checks if (check.name, check.what) not in explained]
    elif first.what.startswith("gradient"):
        checks[at] = _explain_gradient(verdict, first)
    at = next(n for n, check in enumerate(checks) if not check.ok)
    if verdict.trial.name != GIVEN and not first.what.startswith("the port's"):
        when = f"The given weights and inputs hide this, and {verdict.trial.name} ones show it."
        checks[at] = replace(checks[at], detail=f"{when} {checks[at].detail}".strip())
    return verdict, checks


def _moved_dropout(verdict: Verdict, check: Check) -> Check | None:
    """Blame a dropout whose input the port does not drop, if the two agree without dropout."""
    trial, misplaced = verdict.trial, verdict.dropout.misplaced
    if not misplaced or not check.what.startswith("output"):
        return None
    outputs = trial.original.but(draw=without_dropout).trace.outputs
    with trial.run.patched(dropout_patch(trial.run)):
        for output in verdict.outputs:
            expected = to_numpy(outputs[output.name])
            actual = output.arrange(trial.run.outputs[output.position], expected.shape)
            if error(actual, expected, verdict.padded.get(output.name, False)) > check.tolerance:
                return None
    return replace(
        check,
        name=trial.original.trace.dropouts[misplaced[0]],
        cause="dropout in another place: the port drops another value than PyTorch does here",
        detail="With the same masks the outputs differ, and without dropout they agree.",
    )


def _explain_gradient(verdict: Verdict, check: Check) -> Check:
    detail = "The outputs agree, so the fault is in the backward pass, at or after this place."
    pair, port, graph = verdict.failed[0], verdict.port, verdict.port.graph
    # Softmax stops the gradient of its maximum, which changes nothing.
    stops = [op for op in graph.ops if op.name == "stop_gradient" and op.line]
    stops = [op for op in stops if graph.shapes[op.inputs[0]][-1:] != (1,)]
    if stops and not pair.lacking and not pair.actual.any():
        lines = ", ".join(dict.fromkeys(op.line or "" for op in stops))
        cause = f"stop_gradient in the port ({lines}) blocks a gradient that PyTorch passes"
        return replace(check, cause=cause, detail=detail)
    weight = np.sort(verdict.trial.original.weights.get(pair.name, np.zeros(0)), None)
    alike = (n for n in verdict.weights.learned if port.leaves[n].size == weight.size)
    copies = [n for n in alike if np.allclose(np.sort(verdict.trial.leaves[n], None), weight)]
    if len(copies) > 1 and weight[0] < weight[-1]:
        names = " and ".join(port.paths[n] for n in copies)
        cause = f"an untied weight: {names} are one tensor in PyTorch, with the summed gradient"
        return replace(check, cause=cause, detail=detail)
    return check if pair.lacking else replace(check, detail=f"{detail} {NO_CAUSE}")
