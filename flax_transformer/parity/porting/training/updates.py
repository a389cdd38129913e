"""Compare the updates that the two optimizers make from the same weights and gradients."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import torch

from flax_transformer.errors import InputError
from flax_transformer.parity.porting.diagnosis.locating import NO_CAUSE
from flax_transformer.parity.porting.tracing.graph import at_least_float32
from flax_transformer.parity.porting.tracing.primitives import widen
from flax_transformer.parity.porting.training.optimizers import (
    Update,
    explain,
    fresh_optimizer,
)
from flax_transformer.parity.porting.training.passes import Passes
from flax_transformer.parity.porting.verdict.judge import first_or_worst
from flax_transformer.parity.porting.verdict.link import joined
from flax_transformer.parity.report import Check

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
