"""Compare two optimizers on the same weights and gradients, and explain a difference.

PyTorch's steps are replayed with one setting changed to a number that the port's optimizer uses.
That setting is the cause if the replay then gives the port's updates at every step.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from inspect import signature
from textwrap import shorten
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from flax_transformer.errors import InputError
from flax_transformer.parity.porting.arrays import error
from flax_transformer.parity.porting.diagnosis.locating import NO_CAUSE
from flax_transformer.parity.porting.tracing.graph import Graph, at_least_float32, is_inexact, widen
from flax_transformer.parity.porting.tracing.original import Original
from flax_transformer.parity.porting.training.passes import Passes, first_or_worst
from flax_transformer.parity.porting.trials.link import joined
from flax_transformer.parity.report import Check

# optax computes its schedules in float32, where step 1 of a long warm-up has only three digits.
_RATE_ROUNDING = 2e-3

_NUMBERS = {
    "weight_decay": "weight decay",
    "eps": "the optimizer's epsilon",
    "beta1": "Adam's b1",
    "beta2": "Adam's b2",
    "momentum": "the optimizer's momentum",
    "clip": "the norm for gradient clipping",
}
_SWITCHES = {
    "decoupled_weight_decay": "weight decay is decoupled, as in AdamW,",
    "nesterov": "Nesterov momentum is on",
    "amsgrad": "AMSGrad is on",
}
_ONE_BIAS = (
    "one bias for two: the port holds the sum of {} and {}, and PyTorch trains both, so its sum "
    "moves twice as far; double the port's updates of that bias"
)


class Update(NamedTuple):
    """One tensor's step."""

    weight: np.ndarray
    gradient: np.ndarray
    norm: float  # of all the gradients together
    settings: dict[str, Any]  # PyTorch's for this tensor and step, with `clip`
    actual: np.ndarray  # what the port's optimizer adds to the weight

    def factor(self, expected: np.ndarray) -> float:
        """The multiple of `expected` that comes closest to the port's update."""
        return float((self.actual * expected).sum() / ((expected**2).sum() or 1))

    def error(self, expected: np.ndarray) -> float:
        # An update far below this could not move a float32 weight at all.
        floor = 1e-5 * float(np.abs(self.weight).max())
        factor = np.clip(self.factor(expected), 1 - _RATE_ROUNDING, 1 + _RATE_ROUNDING)
        return error(self.actual, factor * expected, floor=floor)


def _fresh_optimizer(like: torch.optim.Optimizer) -> Callable[[Update], np.ndarray]:
    """A PyTorch optimizer of this kind for one tensor, in float64."""
    weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
    accepted = signature(type(like)).parameters.keys() & like.defaults.keys() - {"fused"}
    make = cache(lambda: type(like)([weight], **{key: like.defaults[key] for key in accepted}))

    def update(step: Update) -> np.ndarray:
        weight.data = torch.tensor(step.weight, dtype=torch.float64)
        optimizer, group = make(), dict(step.settings)
        group["betas"] = tuple(group[key] for key in ("beta1", "beta2", "beta3") if key in group)
        optimizer.param_groups = [group | {"params": [weight], "fused": None, "foreach": None}]
        weight.grad = torch.tensor(step.gradient, dtype=torch.float64)
        if group["clip"]:
            weight.grad *= min(1, group["clip"] / step.norm) if step.norm else 1
        optimizer.step()
        return weight.detach().numpy() - step.weight

    return update


class Updates:
    """Both optimizers, and each tensor's steps so far."""

    def __init__(self, original: Original, optimizer: Any, scheduler: Any, clip: Any, rule: Any):
        states = optimizer.state.values() if isinstance(optimizer, torch.optim.Optimizer) else None
        if states is None or any(state.get("step", bool(state)) for state in states):
            raise InputError("torch_optimizer must be a torch.optim.Optimizer with no step made")
        if not all(hasattr(rule, name) for name in ("init", "update")):
            raise InputError("flax_optimizer must be an optax transformation, as optax.sgd(0.1) is")
        if scheduler and getattr(scheduler, "optimizer", None) is not optimizer:
            raise InputError("torch_scheduler must be a scheduler of torch_optimizer")
        names = {id(tensor): name for name, tensor in original.parameters.items()}
        # The copies share the module's parameters, which they never step.
        shared = {id(tensor): tensor for tensor in original.parameters.values()}
        self.optimizer, self.scheduler = deepcopy((optimizer, scheduler), shared)
        groups = [(p, group) for group in self.optimizer.param_groups for p in group["params"]]
        if not all(id(tensor) in names for tensor, _ in groups):
            raise InputError("torch_optimizer holds parameters that are not torch_module's")
        self.groups = {names[id(tensor)]: group for tensor, group in groups if tensor.requires_grad}
        self.clip = clip
        self.init, self.update, self.state = rule.init, jax.jit(rule.update), None
        self.rules: dict[str, Callable] = defaultdict(partial(_fresh_optimizer, self.optimizer))
        self.histories: defaultdict[str, list[Update]] = defaultdict(list)
        self.wrong: dict[str, None] = {}
        self.halved: dict[str, Check] = {}  # reported last, so as to hide no other difference

    def step(self, passes: Passes, number: int) -> Check:
        """Compare the two optimizers' updates, then apply the port's to both models."""
        self.tolerance = passes.tolerance / 10  # both optimizers get the very same numbers
        if self.clip and number == 2:  # Adam hides the limit if every step is clipped
            passes.gradients = [x / 100 if is_inexact(x) else x for x in passes.gradients]
        weight, gradient, move = self._port_update(passes)
        linked = passes.link.offsets.items()
        offsets = {name: at for name, at in linked if name in passes.expected and at.max() >= 0}
        norm = np.linalg.norm(joined([gradient[offsets[n]] for n in offsets if n in self.groups]))
        errors = {}
        for name, at in offsets.items():
            group = self.groups.get(name, {})
            settings = {key: deepcopy(x) for key, x in group.items() if "param" not in key}
            settings |= {f"beta{n}": beta for n, beta in enumerate(group.get("betas", ()), 1)}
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
        self.last_update = partial(self.update, port.params(gradients), state, params)
        tree, self.state = self.last_update()
        moves = [np.zeros(leaf.shape) for leaf in leaves]
        for n, move in zip(free, map(widen, jax.tree.leaves(tree)), strict=True):
            moves[n], passes.leaves[n] = move, before[n] + move
        return [passes.link.flat(arrays) for arrays in (before, gradients, moves)]

    def explained(self, check: Check) -> Check:
        """The first update that differs, with its cause."""
        detail, first = "The gradients agree, so the optimizers differ.", next(iter(self.wrong))
        moving = [n for n, steps in self.histories.items() if any(s.actual.any() for s in steps)]
        steps = self.histories.get(first)
        if not steps:
            causes = [f"a frozen tensor: the port trains {first}, and PyTorch does not"]
        elif moving and first not in moving and any(step.gradient.any() for step in steps):
            causes = [f"a frozen tensor: PyTorch trains {first}, and the port does not"]
        else:
            causes = self._other_settings(steps[0].settings)
        if len(causes) == 1:
            return replace(check, cause=causes[0], detail=detail)
        rivals = f"These batches cannot tell which holds, so give more: {'; or '.join(causes)}."
        return replace(check, detail=f"{detail} {rivals if causes else NO_CAUSE}")

    def _other_settings(self, own: dict[str, Any]) -> list[str]:
        """Each change of one setting that explains the tensors which have these settings."""
        group = [name for name, steps in self.histories.items() if steps[0].settings == own]
        failing = [name for name in self.wrong if name in group]
        causes, numbers = [], self._port_numbers()
        for key in (key for key in _NUMBERS if key in own):
            # Weight decay may be masked, so it need fit only the tensors that differ.
            names = failing if key == "weight_decay" else failing + group
            for number in [n for n in numbers if self._fits({key: n}, names)][:1]:
                zero = "not set" if key == "clip" else "0"
                mine, theirs = (f"{n:g}" if n else zero for n in (number, own[key]))
                cause = f"{_NUMBERS[key]} is {mine} in the port but {theirs} in PyTorch"
                if key == "weight_decay" and 0 in (number, own[key]):
                    is_grouped = number and len(group) < len(self.histories)
                    if is_grouped or not self._fits({key: number}, group):
                        listed = shorten(", ".join(sorted(failing)), 200)
                        cause = f"weight decay's mask: for {listed}, {cause}"
                causes.append(cause)
        for key, text in _SWITCHES.items():
            if key in own and self._fits({key: not own[key]}, failing + group):
                causes.append(f"{text} in {'PyTorch' if own[key] else 'the port'} only")
        sample = max(failing, key=lambda name: np.abs(self.histories[name][0].gradient).sum())
        rates = np.array([step.factor(unit) for step, unit in self._replay(sample, {"lr": 1.0})])
        # A rate for each step fits much else besides, so a changing one is the last resort.
        is_one_rate = len(rates) > 1 and np.allclose(rates, rates[0], _RATE_ROUNDING)
        if (is_one_rate or not causes) and self._fits({"lr": rates}, failing + group):
            own_rates = [float(step.settings["lr"]) for step in self.histories[sample]]
            return [_rate_cause(rates, np.array(own_rates))]
        return causes

    def _port_numbers(self) -> list[float]:
        """Zero, and each positive number in the program of the port's optimizer."""
        arrays = Graph(lambda *_: jax.tree.leaves(self.last_update()), [], []).constants.values()
        numbers = (float(x) for x in arrays if not x.shape and x.dtype == np.float64)
        return sorted({0, *(float(f"{n:.7g}") for n in numbers if n > 0)})

    def _replay(self, name: str, changes: Mapping) -> Iterator[tuple[Update, np.ndarray]]:
        update, steps = _fresh_optimizer(self.optimizer), self.histories[name]
        for n, step in enumerate(steps):
            now = {key: np.broadcast_to(x, len(steps))[n].item() for key, x in changes.items()}
            yield step, update(step._replace(settings=step.settings | now))

    def _fits(self, changes: Mapping, names: Sequence[str]) -> bool:
        if any(key.startswith("beta") and number >= 1 for key, number in changes.items()):
            return False
        replayed = (pair for name in names for pair in self._replay(name, changes))
        return all(step.error(update) <= self.tolerance for step, update in replayed)


def _rate_cause(rates: np.ndarray, own: np.ndarray) -> str:
    close = partial(np.isclose, rtol=_RATE_ROUNDING, atol=1e-7 * own.max())
    if close(rates, rates[0]).all() and close(own, own[0]).all():
        return f"the learning rate is {rates[0]:.4g} in the port but {own[0]:.4g} in PyTorch"
    first = int(close(rates, own).argmin())
    mine, theirs = (", ".join(f"{rate:.4g}" for rate in side[first:][:8]) for side in (rates, own))
    text = f"the schedule: from step {first + 1}, the learning rates are {mine} in the port"
    text += f" but {theirs} in PyTorch"
    for word, early, late in (("ahead", rates, own), ("behind", own, rates)):
        if len(own) > 2 and close(early[:-1], late[1:]).all():
            return f"{text}, so the port is one step {word}"
    return text
