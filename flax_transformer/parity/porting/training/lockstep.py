"""Step two models under their two optimizers.

Each step starts from the port's weights on both sides, and once the gradients agree both optimizers
get the port's. Rounding then cannot build up, and Adam cannot blow up the noise in a gradient that
is truly zero.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import jax
import numpy as np
import torch

from flax_transformer.errors import InputError
from flax_transformer.parity.porting.compare import check_variables, judge_layouts, report_on
from flax_transformer.parity.porting.diagnosis.locating import NO_CAUSE
from flax_transformer.parity.porting.tracing.graph import at_least_float32
from flax_transformer.parity.porting.tracing.original import Original, check_module
from flax_transformer.parity.porting.tracing.port import open_ports
from flax_transformer.parity.porting.tracing.primitives import widen
from flax_transformer.parity.porting.training.optimizers import (
    Update,
    explain,
    fresh_optimizer,
)
from flax_transformer.parity.porting.training.passes import Passes, read_batch
from flax_transformer.parity.porting.verdict.judge import Settings, first_or_worst
from flax_transformer.parity.porting.verdict.link import joined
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
    torch_kwargs, flax_kwargs = dict(torch_kwargs or {}), dict(flax_kwargs or {})
    args, kwargs, _ = read_batch(first)
    original = Original(torch_module, args, kwargs | torch_kwargs, training=True)
    ports = open_ports(original, flax_module, variables, args, kwargs | flax_kwargs)
    verdicts = judge_layouts(original, ports, Settings(tolerance, excused=excuse))
    report = report_on(verdicts, diagnose=True)
    if not report.ok:
        return replace(report, checks=_at_step(report.checks, 1))

    passes = Passes(verdicts[0], (torch_loss, flax_loss), (torch_kwargs, flax_kwargs))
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


_ONE_BIAS = (
    "one bias for two: the port holds the sum of {} and {}, and PyTorch trains both, so its sum "
    "moves twice as far; double the port's updates of that bias"
)


class Updates:
    def __init__(
        self, module: Any, optimizer: Any, scheduler: Any, clip: Any, optax_rule: Any
    ) -> None:
        states = optimizer.state.values() if isinstance(optimizer, torch.optim.Optimizer) else None
        if states is None or any(state.get("step", bool(state)) for state in states):
            raise InputError("torch_optimizer must be a torch.optim.Optimizer with no step made")
        if not all(hasattr(optax_rule, name) for name in ("init", "update")):
            raise InputError("flax_optimizer must be an optax transformation, as optax.sgd(0.1) is")
        if scheduler and getattr(scheduler, "optimizer", None) is not optimizer:
            raise InputError("torch_scheduler must be a scheduler of torch_optimizer")
        names = {id(tensor): name for name, tensor in module.named_parameters()}
        # The copies share the module's parameters, which they never step.
        shared = {id(tensor): tensor for tensor in module.parameters()}
        self.optimizer, self.scheduler = deepcopy((optimizer, scheduler), shared)
        groups = [(p, group) for group in self.optimizer.param_groups for p in group["params"]]
        if not all(id(tensor) in names for tensor, _ in groups):
            raise InputError("torch_optimizer holds parameters that are not torch_module's")
        self.groups = {names[id(tensor)]: group for tensor, group in groups if tensor.requires_grad}
        self.clip = clip
        self.init, self.update, self.state = optax_rule.init, jax.jit(optax_rule.update), None
        self.rules: dict[str, Callable] = defaultdict(partial(fresh_optimizer, self.optimizer))
        self.histories: defaultdict[str, list[Update]] = defaultdict(list)
        self.wrong: dict[str, None] = {}
        self.halved: dict[str, Check] = {}  # reported last, so as to hide no other difference

    def step(self, passes: Passes) -> Check:
        """Compare the two optimizers' updates, then apply the port's to both models."""
        self.tolerance = passes.tolerance / 10  # both optimizers get the very same numbers
        weight, gradient, move = self._port_update(passes)
        linked = passes.link.offsets.items()
        offsets = {name: at for name, at in linked if name in passes.expected and at.max() >= 0}
        norm = np.linalg.norm(joined([gradient[offsets[n]] for n in offsets if n in self.groups]))
        errors = {}
        for name, at in offsets.items():
            group = self.groups.get(name, {})
            settings = {key: deepcopy(x) for key, x in group.items() if "param" not in key}
            settings["clip"] = self.clip
            update = Update(weight[at], gradient[at], float(norm), settings, move[at])
            expected = self.rules[name](update) if group else np.zeros(at.shape)
            if group:
                self.histories[name].append(update)
            errors[name] = update.error(expected)
            second = name.replace("bias_ih", "bias_hh")
            if second != name and second in passes.link.merged and second in self.groups:
                is_sum = np.arange(len(at)) < passes.link.merged[second]
                doubled = update.error(np.where(is_sum, 2 * expected, expected))
                if errors[name] <= self.tolerance < doubled:
                    check = first_or_worst({name: doubled}, self.tolerance, "update")
                    check = replace(check, cause=_ONE_BIAS.format(name, second))
                    self.halved.setdefault(name, check)
                errors[name] = min(errors[name], doubled)
            passes.weights[name] = np.where(at >= 0, weight[at] + move[at], passes.weights[name])
        self.wrong |= {name: None for name, gap in errors.items() if not gap <= self.tolerance}
        if self.scheduler:
            with warnings.catch_warnings(action="ignore"):  # it warns that `optimizer` made no step
                self.scheduler.step()
        return first_or_worst(errors, self.tolerance, "update")

    def _port_update(self, passes: Passes) -> list[np.ndarray]:
        """Step the port. Gives its earlier weights, its gradients and its updates, each flat."""
        port, before = passes.port, list(passes.leaves)
        leaves, gradients = list(before), list(passes.gradients)
        free = [n for n, kind in enumerate(port.kinds) if kind == "params"]
        for n in free:
            dtype = at_least_float32(port.leaves[n].dtype)
            leaves[n], gradients[n] = leaves[n].astype(dtype), gradients[n].astype(dtype)
        params = port.params(leaves)
        state = self.init(params) if self.state is None else self.state
        tree, self.state = self.update(port.params(gradients), state, params)
        moves = [np.zeros(leaf.shape) for leaf in leaves]
        for n, move in zip(free, map(widen, jax.tree.leaves(tree)), strict=True):
            moves[n], passes.leaves[n] = move, before[n] + move
        return [passes.link.flat(arrays) for arrays in (before, gradients, moves)]

    def explained(self, check: Check) -> Check:
        detail, wrong = "The gradients agree, so the optimizers differ.", list(self.wrong)
        moving = [n for n, steps in self.histories.items() if any(s.actual.any() for s in steps)]
        steps = self.histories.get(wrong[0])
        if not steps:
            causes = [f"a frozen tensor: the port trains {wrong[0]}, and PyTorch does not"]
        elif moving and wrong[0] not in moving and any(step.gradient.any() for step in steps):
            causes = [f"a frozen tensor: PyTorch trains {wrong[0]}, and the port does not"]
        else:
            causes = explain(self.optimizer, self.histories, wrong, self.tolerance)
        if len(causes) == 1:
            return replace(check, cause=causes[0], detail=detail)
        rivals = f"These batches cannot tell which holds, so give more: {'; or '.join(causes)}."
        return replace(check, detail=f"{detail} {rivals if causes else NO_CAUSE}")
