"""Both frameworks train side by side, from the same weights on the same pairs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import jax
import numpy as np
import optax
import torch

from flax_transformer.config import ModelConfig, TrainConfig, settings_of
from flax_transformer.data.batches import Layout, PackedBatches, Position, read_from
from flax_transformer.data.packing import Shape, pack
from flax_transformer.devices.hardware import detect
from flax_transformer.fast.model import FastPaths, FastTransformer
from flax_transformer.fast.training import step as fast_step
from flax_transformer.fast.training.compiling import compiler_options
from flax_transformer.interop import twin as transfer
from flax_transformer.model.weights import Params
from flax_transformer.parity.compiling import quick_jit
from flax_transformer.parity.record import Call, record_torch
from flax_transformer.parity.report import Check, Report
from flax_transformer.parity.twin import values
from flax_transformer.parity.twin.subject import LONGEST, PAIRS, Subject, computing_in
from flax_transformer.parity.twin.tolerances import TOLERANCES, measure, worst_of_each
from flax_transformer.training import step as plain_step
from flax_transformer.training.state import init_state
from torch_reference import config as twin_config
from torch_reference.model import Transformer as Twin
from torch_reference.model.dropout import Dropout
from torch_reference.training import step as twin_step
from torch_reference.training.optimizer import make_optimizer

STEPS = 200  # as long as the tolerance is made for
LATE = 180  # from this step on, the rate is low enough to leave trained weights sound
# At ten times this rate, two right models part.
RECIPE = TrainConfig(steps=STEPS, lr=3e-3, warmup=0.1)
# Layers other than the classic ones get a lower rate, since T5's training is chaotic at that one.
# Their gradients then stay larger, so the limit is higher, to leave some steps unclipped.
GENTLE_RECIPE = replace(RECIPE, lr=RECIPE.lr / 10, clip_norm=2.0)

# Over 512 target slots, and an odd number, so that the loss cuts them into unequal chunks.
PACKED = Shape(rows=13, source=32, target=41)
BATCH_TOKENS = 512
MOST_NUDGES = 100
KINK_MARGIN = 1e-5  # a share of the largest input, and far above float32's rounding


@dataclass(frozen=True, kw_only=True, repr=False)
class Training(Report):
    """The curves end at the first step that differs."""

    flax_losses: list[float]
    torch_losses: list[float]
    clipped_steps: int
    params: Params


def long_run(subject: Subject, recipe: TrainConfig) -> Training:
    """200 steps on two batches in turn, which are few enough to learn in that time."""
    rows, shape = [[index] for index in range(12)], Shape(6, *LONGEST)
    layouts = [Layout(rows[step % 2 :: 2], shape) for step in range(STEPS)]
    return train_both(subject.without_dropout(), recipe, f"{STEPS} steps", layouts)


def train_in_lockstep(subject: Subject, steps: int) -> Training:
    """Train as `train` does, on packed batches, but in float64."""
    batches = PackedBatches(subject.tokenized.lengths, BATCH_TOKENS, subject.seed)
    layouts = [layout for layout, _ in islice(read_from(batches, Position()), steps)]
    # A trained model has small, sharp minima, which the usual rate would throw it out of.
    recipe = TrainConfig(steps=steps, lr=1e-4 if subject.trained else RECIPE.lr)
    subject = replace(subject.without_dropout(), fast=FastPaths())
    return train_both(subject, recipe, "lockstep", layouts, optimised=True)


def check_dropout(subject: Subject) -> Report:
    """One step with dropout on, in which the twin drops what Flax dropped."""
    config = subject.config
    rates = {"dropout": config.dropout or 0.1, "inner_dropout": config.inner_dropout or None}
    subject = subject.with_settings(**rates)
    in_flax = values.flax_values(subject, "float64", plain_step.step_key(init_state({}, RECIPE)))
    twin = subject.twin("float64").train()
    for name, module in twin.named_modules():
        if isinstance(module, Dropout) and name in in_flax:
            # A kept 0 looks dropped, but either way it passes nothing on and nothing back.
            kept = torch.tensor(in_flax[name] != 0)
            module.keep_mask = partial(lambda kept, x: kept.to(x.device), kept)  # type: ignore[method-assign]
    in_torch = values.torch_values(subject, twin)
    checks = values.compare_places(in_flax, in_torch, "value, dropout", "float64")
    step = train_both(subject, RECIPE, "dropout", [subject.sample], start=LATE, twin=twin)
    return Report([*checks, *step.checks])


def check_packed(subject: Subject, precision: str, fused: bool = False) -> Report:
    """The step of `train`, with Muon; if `fused`, with fused attention and rematerialisation."""
    lengths = subject.tokenized.lengths[:PAIRS]
    source, target = np.maximum(lengths.max(0), PACKED[1:]).tolist()
    # The last row stays empty, as at the end of an epoch.
    rows = pack(lengths, source, target)[: PACKED.rows - 1]
    layout = Layout(rows, Shape(PACKED.rows, source, target))
    fast = FastPaths("xla", remat=True) if fused else FastPaths()
    subject = replace(subject.without_dropout(), fast=fast)
    recipe = replace(RECIPE, optimizer="muon")
    label = f"{'fused' if fused else 'packed'} {precision}"
    if precision == "float64":
        return train_both(subject, recipe, label, [layout, layout], start=LATE)
    if subject.config.activation == "relu":
        subject = _clear_of_kinks(subject, layout)
    return train_both(subject, recipe, label, [layout], precision, LATE, optimised=not fused)


def train_both(
    subject: Subject,
    recipe: TrainConfig,
    label: str,
    layouts: Sequence[Layout],
    precision: str = "float64",
    start: int = 0,
    optimised: bool = False,
    twin: Twin | None = None,
) -> Training:
    """Flax takes each batch as it is laid out, and the twin takes the same pairs padded.

    The schedule begins at step `start`. `label` ends each check's `what`.
    """
    assert recipe.steps
    config, twin = subject.config, twin or subject.twin(precision)
    twin_recipe = twin_config.TrainConfig(**settings_of(twin_config.TrainConfig, asdict(recipe)))
    optimizer = make_optimizer(twin, twin_recipe)
    checks: list[Check] = []
    flax_losses, torch_losses, clipped = [], [], 0
    with computing_in(precision):
        model, params = subject.flax(precision)
        state, flax_step = init_state(params, recipe), _flax_step(model, recipe, optimised)
        for done, layout in enumerate(layouts, 1):
            batch, twin_batch = subject.batches(layout)
            progress = (start + done - 1) / recipe.steps
            state, ours = flax_step(state, batch, progress)
            theirs = twin_step.train_step(twin, twin_recipe, optimizer, twin_batch, progress)
            flax_losses.append(float(ours.loss))
            torch_losses.append(theirs.loss)
            clipped += theirs.grad_norm > recipe.clip_norm

            # A first step starts from equal weights, and is held as tightly as a single pass.
            value, gradient = ("value", "gradient") if done == 1 else ("training", "training")
            compared = [
                # A rate is measured against the peak of its schedule.
                ("learning rate", "metric", [ours.lr, recipe.lr], [theirs.lr, recipe.lr], "value"),
                ("loss", "metric", ours.loss, theirs.loss, value),
                ("gradient norm", "metric", ours.grad_norm, theirs.grad_norm, gradient),
            ]
            # The first step has a rate of 0, so a fault in the update shows on the second.
            if done <= 2 or done % 50 == 0 or done == len(layouts):
                compared += _tensors(config, state, twin, optimizer, gradient, precision)
            for place, what, *both, kind in compared:
                limit, detail = TOLERANCES[kind, precision], f"At step {done}."
                checks.append(measure(place, f"{what}, {label}", both[0], both[1], limit, detail))
            checks = worst_of_each(checks)
            if not all(check.ok for check in checks):
                break
            if done % STEPS == 0:  # rounding grows with every step, and in the end would part them
                transfer.load_weights(twin, config, state.params)
                transfer.moments_to_torch(config, _adam(state), twin, optimizer)
    return Training(
        checks,
        flax_losses=flax_losses,
        torch_losses=torch_losses,
        clipped_steps=clipped,
        params=jax.device_get(state.params),
    )


def _flax_step(model: Any, recipe: TrainConfig, optimised: bool) -> Callable[..., Any]:
    """The textbook step, or the fast one. If `optimised`, it is the very program of `train`."""
    if not isinstance(model, FastTransformer):
        return partial(quick_jit(plain_step.train_step, 0, 1), model, recipe)
    step = quick_jit(fast_step.train_step, 0)
    if optimised:
        options = compiler_options(detect(), model)
        step = jax.jit(
            fast_step.train_step, static_argnums=0, donate_argnums=1, compiler_options=options
        )
    return partial(step, fast_step.StepPlan(model, recipe))


def _adam(state: Any) -> optax.ScaleByAdamState:
    return optax.tree.get(state.opt_state, "ScaleByAdamState")


def _tensors(
    config: ModelConfig, state: Any, twin: Twin, optimizer: Any, kind: str, precision: str
) -> Iterator[Any]:
    """Adam's moments and then the weights, each on both sides and with its kind of tolerance."""
    ours, theirs = _adam(state), transfer.moments_from_torch(config, twin, optimizer)
    trees: list[Any] = [("first moment", ours.mu, theirs.mu, kind)]
    # Adam divides a gradient by its own size, so in float32 it makes whole steps of rounding.
    if precision == "float64":
        weights = state.params, transfer.from_torch(config, twin.state_dict())
        trees += [("second moment", ours.nu, theirs.nu, kind), ("weight", *weights, "training")]
    for what, *both, limit in trees:
        in_flax, in_torch = (transfer.to_torch(config, tree) for tree in both)
        yield from ((name, what, in_flax[name], in_torch[name], limit) for name in in_flax)


def _clear_of_kinks(subject: Subject, layout: Layout) -> Subject:
    """Nudge a few units' weights, until no ReLU's input in this batch is within rounding of 0.

    The compiled step shows nothing of its inside, so its gates cannot be shared with the twin.
    """
    twin, (_, batch) = subject.twin("float64"), subject.batches(layout)

    def shift(call: Call, result: torch.Tensor) -> torch.Tensor:
        if not values.feeds_relu(call, subject.config):
            return result
        ids = batch.src if call.name.startswith("encoder") else batch.labels
        linear: Any = twin.get_submodule(call.name)
        x, real = torch.tensor(call.inputs[0]).to(result), ids != subject.config.pad_id
        margin = KINK_MARGIN * result[real].abs().max()
        raising = x[real] / x[real].square().sum(-1, keepdim=True)  # each token's own input by 1
        for _ in range(MOST_NUDGES):
            if not (near := linear.forward(x[real]).abs() < margin).any():
                break
            linear.weight += 2 * margin * near.T.to(x) @ raising
        return linear.forward(x)

    with torch.no_grad(), record_torch(twin, shift):
        twin(batch.src, batch.tgt)
    return replace(subject, params=transfer.from_torch(subject.config, twin.state_dict()))
