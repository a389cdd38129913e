"""The forward and backward pass of one training step, on both sides."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flax_transformer.errors import InputError
from flax_transformer.parity.porting.arrays import error
from flax_transformer.parity.porting.diagnosis.locating import NO_CAUSE
from flax_transformer.parity.porting.names import is_under
from flax_transformer.parity.porting.tracing.graph import Graph, Run
from flax_transformer.parity.porting.tracing.original import ROOT, Original, is_statistic, to_tensor
from flax_transformer.parity.porting.tracing.port import Arrays, Port, gradient_graph
from flax_transformer.parity.porting.tracing.trace import Trace
from flax_transformer.parity.porting.trials.link import Link, Tensor, joined, port_tensors
from flax_transformer.parity.porting.trials.trial import Trial
from flax_transformer.parity.porting.trials.weights import gradient_floor
from flax_transformer.parity.porting.verdict import GRADIENT_FACTOR, Verdict, tensor_check
from flax_transformer.parity.record import is_array
from flax_transformer.parity.report import Check

_TOLERANCE = 1e-4  # of a loss; the verdict has already held the models themselves to less
_VARIANCE = "PyTorch's running variance divides by n - 1 and Flax's by n, which was allowed for."


def read_batch(batch: Any) -> tuple[tuple, dict[str, Any], Any]:
    """The positional inputs, the keywords and the target."""
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise InputError("each batch must be a pair (inputs, target); a target may be None")
    inputs, target = batch
    if isinstance(inputs, Mapping):
        return (), dict(inputs), target
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}, target


def first_or_worst(errors: Mapping[str, float], tolerance: float, what: str) -> Check:
    """One check for many tensors: the first that differs, or else the worst."""
    wrong = (name for name, gap in errors.items() if not gap <= tolerance)
    name = next(wrong, None) or max(errors, key=errors.__getitem__, default=ROOT)
    return tensor_check(name, what, errors.get(name, 0), tolerance)


class Passes:
    """Both models' current weights. After `run`, it also holds the port's gradients."""

    def __init__(self, verdict: Verdict, losses: tuple[Callable, Callable], kwargs: tuple) -> None:
        self.port, self.link = verdict.port, verdict.weights
        if self.link.derived:
            raise InputError(
                f"the port's variables hold no copy of {', '.join(sorted(self.link.derived))}; to "
                "train alike, both models must store the same parameters in the same form"
            )
        (self.torch_loss, self.flax_loss), (self.torch_kwargs, self.flax_kwargs) = losses, kwargs
        self.tolerance = verdict.settings.tolerance or _TOLERANCE
        self.excused = verdict.settings.excused
        self.weights, self.leaves = dict(self.link.original.weights), list(self.link.leaves)
        self.graphs: dict[str, tuple[Port, Graph]] = {}  # for each form of batch
        self.notes: dict[str, None] = {}
        self.agree = False

    def run(self, batch: Any) -> list[Check]:
        args, kwargs, target = read_batch(batch)
        arguments = (args, kwargs | self.flax_kwargs)
        form = str(jax.tree.map(lambda x: x.shape if is_array(x) else x, batch))
        if form not in self.graphs:
            self.graphs[form] = self._trace(arguments, Arrays(target))
        port, graph = self.graphs[form]
        inputs, count = port.to_inputs(arguments), len(self.leaves)
        *rest, loss = Run(graph, self.leaves, inputs + Arrays(target).arrays).outputs
        self.gradients, after = rest[:count], rest[count:]

        module = self.link.original.module
        original = Original(module, args, kwargs | self.torch_kwargs, training=True)
        trial = Trial("step", original.but(weights=self.weights), port, self.leaves, inputs)
        original, dropout = trial.original, trial.dropout
        target = jax.tree.map(lambda x: to_tensor(x) if is_array(x) else x, target)
        trace = original.run(gradients=True, loss=lambda out: self.torch_loss(out, target))
        total: Any = trace.outputs.get("")
        if total is None or total.ndim or not getattr(total, "requires_grad", False):
            raise InputError("torch_loss must give one number, as a tensor that has a gradient")
        self.expected = self.link.gradients(trace, total)
        checks = [check for check in dropout.checks(trace.dropouts) if not check.ok]
        checks += self._compare(original, float(loss), float(total.detach()))
        self.agree = all(check.ok for check in checks)
        if self.agree:
            checks += _statistics(self, trace, after)
            self.leaves = after
        return checks

    def _trace(self, arguments: Any, target: Arrays) -> tuple[Port, Graph]:
        """The port on such a batch, and the graph of its loss, gradients and new variables."""
        first = self.port
        port = Port(first.module, first.variables(first.leaves), arguments, first.moved, True)
        count = len(port.inputs)

        def loss(leaves: list[Any], arrays: list[Any]) -> tuple[Any, list[Any]]:
            result, after = port.call(leaves, arrays[:count])
            value = self.flax_loss(result, target.tree(arrays[count:]))
            if jnp.shape(value) != ():
                raise InputError(f"flax_loss must give one number, but gives {list(value.shape)}")
            changed = Arrays(after)
            named = dict(zip(changed.paths, changed.arrays, strict=True))
            return value, [*(named[path] for path in port.paths), value]

        return port, gradient_graph(loss, port.leaves, port.inputs + target.arrays)

    def _compare(self, original: Original, actual: float, expected: float) -> list[Check]:
        gap = error(np.array(actual), np.array(expected), floor=1e-2)
        check = Check(ROOT, gap, self.tolerance, "loss")
        found, cause = self._gradient_check(original, 1), None
        if check.ok and found.ok:
            return [check, found]
        factor = actual / expected if expected else math.nan
        if check.ok and self._gradient_check(original, 1, skip_pads=True).ok:
            cause = "PyTorch gives an embedding's padding_idx row no gradient, and the port does"
        elif factor > 0 and self._gradient_check(original, factor).ok:
            cause = (
                f"the loss's reduction: the port's loss and gradients are {factor:.4g} times "
                "PyTorch's, as with a sum for a mean, or a mean over another count"
            )
        detail = f"The models' outputs agree. {'' if cause else NO_CAUSE}".strip()
        return [replace(found if check.ok else check, cause=cause, detail=detail)]

    def _gradient_check(self, original: Original, factor: float, skip_pads: bool = False) -> Check:
        """Compare the port's gradients with PyTorch's times `factor`."""
        expected = {name: factor * gradient for name, gradient in self.expected.items()}
        self.link.link(original, self.leaves, expected, self.gradients)
        floor = gradient_floor(expected)
        errors: dict[str, float] = {}
        for pair in self.link.gradient_pairs(expected, self.gradients, skip_pads):
            if not (pair.lacking and is_under(pair.name, self.excused)):
                gap = error(pair.actual, pair.expected, pair.skip, floor)
                errors[pair.name] = max(gap, errors.get(pair.name, 0))
        return first_or_worst(errors, GRADIENT_FACTOR * self.tolerance, "gradient")


def _statistics(passes: Passes, trace: Trace, after: list[Any]) -> list[Check]:
    """Compare what the step adds to batch norm's statistics, and give PyTorch the port's."""
    tolerance, port = GRADIENT_FACTOR * passes.tolerance, passes.port
    steps = {trace.weights.get(v): s for s in trace.ops if s.name == "batch_norm" for v in s.inputs}
    unbiased, biased = {}, {}
    for value, name in trace.weights.items():
        if is_statistic(name) and trace.users[value] and not is_under(name, passes.excused):
            before = passes.weights[name]
            change = unbiased[name] = biased[name] = trace[value] - before
            if name in steps and name.endswith("var") and change.any():
                count = math.prod(trace.shapes[steps[name].inputs[0]]) // before.size
                biased[name] = change - (change + steps[name].kwargs["momentum"] * before) / count
    if not biased:
        return []
    held = {n: passes.leaves[n] for n, kind in enumerate(port.kinds) if kind == "batch_stats"}
    moves = {n: after[n] - leaf for n, leaf in held.items()}
    flat = np.append(joined(list(moves.values())), np.nan)  # the offset -1 reads NaN

    def compared(changes: dict[str, np.ndarray]) -> tuple[Check, dict[str, np.ndarray]]:
        theirs = [Tensor(name, passes.weights[name], change) for name, change in changes.items()]
        offsets = Link(theirs, port_tensors(port.paths, held, moves)).offsets
        moved = {name: flat[offsets[name]] for name in changes}
        errors = {name: error(moved[name], changes[name], floor=1e-3) for name in changes}
        return first_or_worst(errors, tolerance, "change"), moved

    for changes in (biased, unbiased):
        check, moved = compared(changes)
        if check.ok:
            passes.notes |= {_VARIANCE: None} if changes is biased else {}
            passes.weights |= {name: passes.weights[name] + move for name, move in moved.items()}
            return [check]

    passes.agree = False
    check, moved = compared(biased)
    name = next(n for n in biased if error(moved[n], biased[n], floor=1e-3) > tolerance)
    if np.isnan(moved[name]).any():
        detail = f"The port's statistics do not hold {name}. If that is meant, add it to `excuse`."
        return [replace(check, detail=detail)]
    factor = (moved[name] * biased[name]).sum() / ((biased[name] ** 2).sum() or 1)
    if name not in steps or error(moved[name], factor * biased[name], floor=1e-3) > tolerance:
        return [replace(check, detail=NO_CAUSE)]
    momentum = steps[name].kwargs["momentum"]
    cause = (
        f"batch-norm momentum: the port moves its statistics {momentum * factor:.3g} of the way "
        f"to the batch's, PyTorch {momentum:.3g}; in Flax, set momentum={1 - momentum:.4g}"
    )
    return [replace(check, cause=cause)]
