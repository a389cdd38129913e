"""The work of `compare`: the checks in order, from single operations to decoding.

Each stage relies on those before it, so the first check that fails is where the fault is.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import jax
import torch

from flax_transformer.errors import note, warn
from flax_transformer.parity.report import Check, Report
from flax_transformer.parity.twin import decoding, third_party, training, values
from flax_transformer.parity.twin.subject import SMALL, Subject, chosen_subject, torch_device
from flax_transformer.parity.twin.tolerances import worst_of_each

# Above this many parameters, two float64 optimizers no longer fit an ordinary machine's memory.
LARGE = 100_000_000
ONE_THREAD_UP_TO = 20_000_000  # parameters; on a busy machine, more threads wait for each other


def stages(subject: Subject) -> dict[str, Callable[[], Report]]:
    """Each stage by its title. One that does not apply gives no checks, and a note on why."""
    small = subject.miniature()
    stepped = small if subject.size > LARGE else subject

    @cache
    def long_run() -> training.Training:
        is_classic = bool(third_party.check_torch_layers(small).checks)
        run = training.long_run(small, training.RECIPE if is_classic else training.GENTLE_RECIPE)
        start = "fresh weights" if subject.size <= SMALL else "a small model with the same options"
        notes = [
            f"AdamW trained {start}: the loss went from {run.flax_losses[0]:.2f} to "
            f"{run.flax_losses[-1]:.2f}, and {run.clipped_steps} of {len(run.flax_losses)} steps "
            "were clipped."
        ]
        if stepped is small:
            notes.append("The single steps used that small model too, to save memory.")
        return replace(run, notes=notes)

    def writer() -> Subject:
        """Random weights seldom end a sentence, so those that have just learned to are used."""
        if subject.trained or subject.size > SMALL:
            return subject
        return replace(small, params=long_run().params)

    return {
        "weights": lambda: values.check_transfer(subject),
        "values in float64": lambda: values.check_values(subject, "float64"),
        "values in float32": lambda: values.check_values(subject, "float32"),
        "logits in bf16": lambda: values.check_bf16(subject),
        "gradients in float64": lambda: values.check_gradients(subject, "float64"),
        "gradients in float32": lambda: values.check_gradients(subject, "float32"),
        "200 AdamW steps": long_run,
        "a step with dropout": lambda: training.check_dropout(stepped),
        "the packed step in float64": lambda: training.check_packed(stepped, "float64"),
        "the packed step in float32": lambda: training.check_packed(stepped, "float32"),
        # That kernel's softmax is float32 at best.
        "fused attention and remat": lambda: training.check_packed(stepped, "float32", fused=True),
        "decoding in float64": lambda: decoding.check_decoding(writer()),
        "decoding in float32": lambda: decoding.check_translating(writer()),
        "torch.nn.Transformer": lambda: third_party.check_torch_layers(subject),
        "transformers' schedule": third_party.check_schedule,
    }


def run_stages(subject: Subject) -> Report:
    """Go on until a stage fails."""
    checks: list[Check] = []
    notes: list[str] = []
    for title, stage in stages(subject).items():
        found = stage()
        checks += found.checks
        notes += found.notes
        agreed = f"{sum(check.ok for check in found.checks)} of {len(found.checks)} checks agree"
        note(f"{title}: {agreed if found.checks else 'does not apply'}")
        if found.first_difference:
            return Report(checks, [*notes, f'The stage "{title}" failed, so no later one was run.'])
    return Report(checks, notes)


@dataclass(frozen=True, repr=False)
class Comparison(Report):
    losses: tuple[list[float], list[float]] | None = None  # Flax's and PyTorch's, in lockstep

    def to_dict(self) -> dict[str, Any]:
        curves = self.losses and {"flax_losses": self.losses[0], "torch_losses": self.losses[1]}
        return super().to_dict() | {"lockstep": curves}

    def __str__(self) -> str:
        lines = [Report(worst_of_each(self.checks, _row)).table(), ""]
        if self.losses:
            ours, theirs = self.losses
            lines.append(f"{'step':>6}  {'Flax loss':>14}  {'PyTorch loss':>14}")
            for step in sorted({round(tenth * (len(ours) - 1) / 10) for tenth in range(11)}):
                lines.append(f"{step + 1:>6}  {ours[step]:>14.10f}  {theirs[step]:>14.10f}")
            lines.append("")
        return "\n".join([*lines, *self.notes, self.summary()])

    def write_page(self, path: Path) -> Path:
        from flax_transformer.plots.parity import parity_page

        return parity_page(self, self.losses, path)


def compare_twins(
    run: Path | None, data: Sequence[str], settings: Mapping[str, Any], steps: int | None
) -> Comparison:
    """Check a run's model, or else a random one; then train both for `steps`, if all agrees."""
    subject = chosen_subject(run, data, settings)
    backend, device = jax.default_backend(), torch_device()
    note(f"{subject.size:,} parameters; Flax on {backend}, PyTorch on {device}")
    if backend == "gpu" and device == "cpu":
        warn("this PyTorch cannot use the GPU; install a CUDA build to run both sides there")
    if subject.size < ONE_THREAD_UP_TO:
        torch.set_num_threads(1)
    report = run_stages(subject)
    if steps is None or not report.ok:
        return Comparison(report.checks, report.notes)
    note(f"training both for {steps} steps")
    lockstep = training.train_in_lockstep(subject, steps)
    losses = lockstep.flax_losses, lockstep.torch_losses
    return Comparison([*report.checks, *lockstep.checks], report.notes, losses=losses)


def _row(check: Check) -> str:
    """Values and gradients get a row of the table for each layer; all else gets one in all."""
    if not check.what.startswith(("value, float", "gradient, float")):
        return ""
    return re.findall(r"\w+\.layers\.\d+|\w+", check.name)[0]
