"""Explain why two optimizers make different updates from the same weights and gradients.

Each setting of PyTorch's optimizer is fitted in turn, by replaying the steps, and is the cause if
it alone then gives the port's updates at every step.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize_scalar

from flax_transformer.parity.porting.tracing.masks import error

# optax computes its schedules in float32, where step 1 of a long warm-up has only three digits.
_RATE_ROUNDING = 2e-3

# What to call each setting that is a number, and where to start looking for its value.
_POWERS = [0, *np.logspace(-12, 3, 31)]
_DECAYS = [0, *(1 - np.logspace(-0.1, -4, 14))]
_NUMBERS = {
    "weight_decay": ("weight decay", _POWERS),
    "eps": ("the optimizer's epsilon", _POWERS[1:]),
    "beta1": ("Adam's b1", _DECAYS),
    "beta2": ("Adam's b2", _DECAYS),
    "momentum": ("the optimizer's momentum", _DECAYS),
    "clip": ("the norm for gradient clipping", [0, *_POWERS[13:]]),
}
_SWITCHES = {
    "decoupled_weight_decay": "weight decay is decoupled, as in AdamW,",
    "nesterov": "Nesterov momentum is on",
    "amsgrad": "AMSGrad is on",
}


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

    def aligned(self, expected: np.ndarray) -> np.ndarray:
        return expected * np.clip(self.factor(expected), 1 - _RATE_ROUNDING, 1 + _RATE_ROUNDING)

    def error(self, expected: np.ndarray) -> float:
        # An update far below this could not move a float32 weight at all.
        floor = 1e-5 * float(np.abs(self.weight).max())
        return error(self.actual, self.aligned(expected), floor=floor)


def fresh_optimizer(like: torch.optim.Optimizer) -> Callable[[Update], np.ndarray]:
    """A PyTorch optimizer of this kind for one tensor, in float64."""
    weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
    accepted = signature(type(like)).parameters.keys() & like.defaults.keys() - {"fused"}
    make = cache(lambda: type(like)([weight], **{key: like.defaults[key] for key in accepted}))

    def update(step: Update) -> np.ndarray:
        weight.data = torch.tensor(step.weight, dtype=torch.float64)
        optimizer, group = make(), dict(step.settings)
        betas = enumerate(group.get("betas", ()), 1)
        group |= {"betas": tuple(group.get(f"beta{n}", beta) for n, beta in betas)}
        optimizer.param_groups = [group | {"params": [weight], "fused": None, "foreach": None}]
        weight.grad = torch.tensor(step.gradient, dtype=torch.float64)
        if group["clip"]:
            weight.grad *= min(1, group["clip"] / step.norm) if step.norm else 1
        optimizer.step()
        return weight.detach().numpy() - step.weight

    return update


Histories = Mapping[str, Sequence[Update]]  # each tensor's steps


def explain(
    like: torch.optim.Optimizer,
    histories: Histories,
    wrong: list[str],
    tolerance: float,
) -> list[str]:
    """Each cause that fits the tensors whose updates differ."""
    own = histories[wrong[0]][0].settings
    group = [name for name, history in histories.items() if history[0].settings == own]
    failing = [name for name in wrong if name in group]
    # Fit on a tensor that is quick to replay, but too large to fit by chance.
    active = [n for n in failing if np.abs(histories[n][0].gradient).max() > 1e-9] or failing
    sample = histories[min(active, key=lambda n: abs(np.log(histories[n][0].weight.size / 256)))]

    def replay(steps: Sequence[Update], changes: dict) -> Iterator[tuple[Update, np.ndarray]]:
        update = fresh_optimizer(like)
        for n, step in enumerate(steps):
            now = {key: np.broadcast_to(x, len(steps))[n].item() for key, x in changes.items()}
            yield step, update(step._replace(settings=step.settings | now))

    def fits(changes: dict, names: Sequence[str] = ()) -> bool:
        names = names or (failing if "weight_decay" in changes else failing + group)
        return all(s.error(u) <= tolerance for n in names for s, u in replay(histories[n], changes))

    def squares(key: str, number: float) -> float:
        return sum(((s.actual - s.aligned(u)) ** 2).sum() for s, u in replay(sample, {key: number}))

    causes = []
    own = own | {f"beta{n}": beta for n, beta in enumerate(own.get("betas", ()), 1)}
    # A limit just under the largest norm would fall between two of the powers.
    limits = np.multiply(max(step.norm for step in sample), _DECAYS)
    for key, (name, grid) in _NUMBERS.items():
        points = sorted({*grid, *limits}) if key == "clip" else grid
        if key in own and fits({key: (number := _least(partial(squares, key), points))}):
            mine, theirs = (
                f"{n:.{4 if grid is _DECAYS else 3}g}" if n or "clip" not in key else "not set"
                for n in (number, own[key])
            )
            text = f"{name} is {mine} in the port but {theirs} in PyTorch"
            if key == "weight_decay" and not number * own[key]:
                # It is a mask if one side decays some tensors and not others.
                decays = {bool(history[0].settings[key]) for history in histories.values()}
                if (number and len(decays) > 1) or not fits({key: number}, names=group):
                    text = f"weight decay's mask: for {_listed(sorted(failing))}, {text}"
            causes.append(text)
    for key, text in _SWITCHES.items():
        if key in own and fits({key: not own[key]}):
            causes.append(f"{text} in {'PyTorch' if own[key] else 'the port'} only")
    rates = np.array([step.factor(unit) for step, unit in replay(sample, {"lr": 1.0})])
    own_rates = np.array([float(step.settings["lr"]) for step in sample])
    # A rate for each step fits much else besides, so a changing one is the last resort.
    is_one_rate = len(rates) > 1 and np.allclose(rates, rates[0], _RATE_ROUNDING)
    if (is_one_rate or not causes) and fits({"lr": rates}):
        return [_rate_cause(rates, own_rates)]
    return causes


def _least(function: Callable[[float], float], grid: Sequence[float]) -> float:
    """Where the function is least: on the grid, and then between that point's neighbours."""
    errors = np.nan_to_num([function(point) for point in grid], nan=np.inf)
    at = int(errors.argmin())
    if errors[at] >= errors[0] / 2:
        at = 0
    low, high = grid[max(at - 1, 0)], grid[min(at + 1, len(grid) - 1)]
    best = minimize_scalar(function, bounds=(low, high), options={"xatol": high * 1e-8})
    return float(best.x) if best.fun < errors[0] / 2 else grid[0]


def _rate_cause(rates: np.ndarray, own: np.ndarray) -> str:
    close = partial(np.isclose, rtol=_RATE_ROUNDING, atol=1e-7 * own.max())
    if close(rates, rates[0]).all() and close(own, own[0]).all():
        return f"the learning rate is {rates[0]:.4g} in the port but {own[0]:.4g} in PyTorch"
    first = int(close(rates, own).argmin())
    mine, theirs = (_listed([f"{rate:.4g}" for rate in side[first:]]) for side in (rates, own))
    text = f"the schedule: from step {first + 1}, the learning rates are {mine} in the port"
    text += f" but {theirs} in PyTorch"
    for word, early, late in (("ahead", rates, own), ("behind", own, rates)):
        if len(own) > 2 and close(early[:-1], late[1:]).all():
            return f"{text}, so the port is one step {word}"
    return text


def _listed(words: Sequence[str]) -> str:
    return ", ".join([*words[:8], "…"] if len(words) > 8 else words)
