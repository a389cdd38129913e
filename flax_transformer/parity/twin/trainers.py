"""The trainer's compiled step and the twin's, taken together from the same weights."""

from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from typing import Any

import jax
import optax

from flax_transformer.config import TrainConfig, settings_of
from flax_transformer.data.batches import Batch, Layout
from flax_transformer.devices.hardware import detect
from flax_transformer.fast.model import FastTransformer
from flax_transformer.fast.training.compiling import compiler_options
from flax_transformer.fast.training.step import StepPlan, train_step
from flax_transformer.interop import twin as transfer
from flax_transformer.model.weights import Params
from flax_transformer.parity.report import Check
from flax_transformer.parity.twin.precision import quick_jit
from flax_transformer.parity.twin.subject import Subject
from flax_transformer.parity.twin.tolerances import TOLERANCES, measure
from flax_transformer.training import step as flax_step
from flax_transformer.training.state import init_state
from torch_reference import config as twin_config
from torch_reference.training import optimizer as twin_optimizer
from torch_reference.training import step as twin_step


def plain_step(*arguments: Any) -> Any:
    """The textbook step, compiled in haste."""
    return quick_jit(flax_step.train_step, 0, 1)(*arguments)


def fast_step(model: FastTransformer, recipe: TrainConfig, *arrays: Any) -> Any:
    """The step that `train` runs, compiled in haste."""
    return quick_jit(train_step, 0)(StepPlan(model, recipe), *arrays)


def optimised_step(model: FastTransformer, recipe: TrainConfig, *arrays: Any) -> Any:
    """The very program that `train` runs."""
    options = tuple(compiler_options(detect(), model).items())
    return _jit_with(options)(StepPlan(model, recipe), *arrays)


@cache
def _jit_with(options: tuple) -> Callable[..., Any]:
    return jax.jit(train_step, static_argnums=0, donate_argnums=1, compiler_options=dict(options))


class Trainers:
    """Make and use one inside `computing_in(precision)`. `label` ends each check's `what`."""

    def __init__(
        self,
        subject: Subject,
        recipe: TrainConfig,
        precision: str,
        label: str,
        train_step: Callable[..., Any] = plain_step,
    ) -> None:
        self.subject, self.recipe, self.precision, self.label = subject, recipe, precision, label
        self.train_step = train_step
        self.model, params = subject.flax(precision)
        self.state = init_state(params, recipe)
        self.twin = subject.twin(precision)
        settings = settings_of(twin_config.TrainConfig, asdict(recipe))
        self.twin_recipe = twin_config.TrainConfig(**settings)
        self.optimizer = twin_optimizer.make_optimizer(self.twin, self.twin_recipe)
        self.flax_metrics: list[flax_step.StepMetrics] = []
        self.torch_metrics: list[twin_step.StepMetrics] = []

    @property
    def params(self) -> Params:
        return jax.device_get(self.state.params)

    @property
    def adam(self) -> optax.ScaleByAdamState:
        return jax.device_get(optax.tree.get(self.state.opt_state, "ScaleByAdamState"))

    def step(self, layout: Layout, progress: float) -> None:
        batch, twin_batch = self.subject.batches(layout)
        self.step_flax(batch, progress)
        self.step_torch(twin_batch, progress)

    def step_flax(self, batch: Batch, progress: float) -> None:
        self.state, metrics = self.train_step(self.model, self.recipe, self.state, batch, progress)
        self.flax_metrics.append(jax.device_get(metrics))

    def step_torch(self, batch: Any, progress: float) -> None:
        metrics = twin_step.train_step(self.twin, self.twin_recipe, self.optimizer, batch, progress)
        self.torch_metrics.append(metrics)

    def check_metrics(self) -> list[Check]:
        """The last step's rate, loss and gradient norm."""
        ours, theirs, peak = self.flax_metrics[-1], self.torch_metrics[-1], self.recipe.lr
        # Beside the peak, since a rate is measured against the largest of its schedule.
        rates = [ours.lr, peak], [theirs.lr, peak]
        norms = ours.grad_norm, theirs.grad_norm
        return [
            self._measure("learning rate", "metric", *rates, TOLERANCES["value", self.precision]),
            self._measure("loss", "metric", ours.loss, theirs.loss, self._limit("value")),
            self._measure("gradient norm", "metric", *norms, self._limit("gradient")),
        ]

    def check_tensors(self) -> list[Check]:
        """Adam's moments, then the weights."""
        config, limit = self.subject.config, self._limit("gradient")
        ours, theirs = self.adam, transfer.moments_from_torch(config, self.twin, self.optimizer)
        checks = self._measure_all("first moment", ours.mu, theirs.mu, limit)
        # Adam divides a gradient by its own size, so in float32 it makes whole steps of rounding.
        if self.precision == "float64":
            checks += self._measure_all("second moment", ours.nu, theirs.nu, limit)
            weights = self.params, transfer.from_torch(config, self.twin.state_dict())
            checks += self._measure_all("weight", *weights, TOLERANCES["training", "float64"])
        return checks

    def align(self) -> None:
        """Give the twin the Flax model's weights and moments."""
        transfer.load_weights(self.twin, self.subject.config, self.params)
        transfer.moments_to_torch(self.subject.config, self.adam, self.twin, self.optimizer)

    def _limit(self, kind: str) -> float:
        """A first step starts from equal weights, and is held as tightly as a single pass."""
        return TOLERANCES[kind if len(self.flax_metrics) == 1 else "training", self.precision]

    def _measure_all(self, kind: str, ours: Any, theirs: Any, limit: float) -> list[Check]:
        ours, theirs = (transfer.to_torch(self.subject.config, tree) for tree in (ours, theirs))
        return [self._measure(name, kind, ours[name], theirs[name], limit) for name in ours]

    def _measure(self, place: str, kind: str, ours: Any, theirs: Any, limit: float) -> Check:
        what, detail = f"{kind}, {self.label}", f"At step {len(self.flax_metrics)}."
        return measure(place, what, ours, theirs, limit, detail)
