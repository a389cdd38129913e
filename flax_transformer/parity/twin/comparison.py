"""The work of the `compare` command: choose a model and sentences, run the stages, and report."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax

from flax_transformer.config import DataConfig, ModelConfig, settings_of
from flax_transformer.data.corpus import open_corpus
from flax_transformer.data.tokenizing.loading import build_tokenizer
from flax_transformer.errors import note, warn
from flax_transformer.parity.report import Check, Report
from flax_transformer.parity.twin import subject as subjects
from flax_transformer.parity.twin.lockstep import Lockstep, train_in_lockstep
from flax_transformer.parity.twin.precision import torch_device
from flax_transformer.parity.twin.stages import Stage, run_stages
from flax_transformer.parity.twin.tolerances import worst_of_each
from flax_transformer.translator.jax_engine import load_checked

MOST_PAIRS = 20_000  # taken from a corpus
VOCAB_SIZE = 1000  # of a fresh model that reads one


class Comparison(NamedTuple):
    report: Report
    lockstep: Lockstep | None = None

    def to_dict(self) -> dict[str, Any]:
        run = self.lockstep
        curves = run and {
            # JSON has no NaN or infinity.
            "flax_losses": [loss if math.isfinite(loss) else None for loss in run.flax_losses],
            "torch_losses": [loss if math.isfinite(loss) else None for loss in run.torch_losses],
        }
        return self.report.to_dict() | {"notes": self.report.notes, "lockstep": curves}

    def __str__(self) -> str:
        lines = [Report(worst_of_each(self.report.checks, _row)).table(), ""]
        if run := self.lockstep:
            lines.append(f"{'step':>6}  {'Flax loss':>14}  {'PyTorch loss':>14}")
            last = len(run.flax_losses) - 1
            for step in sorted({round(tenth * last / 10) for tenth in range(11)}):
                ours, theirs = run.flax_losses[step], run.torch_losses[step]
                lines.append(f"{step + 1:>6}  {ours:>14.10f}  {theirs:>14.10f}")
            lines.append("")
        return "\n".join([*lines, *self.report.notes, self.report.summary()])


def compare_twins(
    run: Path | None, data: Sequence[str], steps: int | None, settings: Mapping[str, Any]
) -> Comparison:
    """Check a run's model, or else a random one; then train both for `steps`, if all agrees."""
    subject = _subject(run, data, settings)
    backend, device = jax.default_backend(), torch_device()
    note(f"{subject.size:,} parameters; Flax on {backend}, PyTorch on {device}")
    if backend == "gpu" and device == "cpu":
        warn("this PyTorch cannot use the GPU; install a CUDA build to run both sides there")
    report = run_stages(subject, _announce)
    if steps is None or not report.ok:
        return Comparison(report)
    note(f"training both for {steps} steps")
    lockstep = train_in_lockstep(subject, steps)
    return Comparison(replace(report, checks=[*report.checks, *lockstep.checks]), lockstep)


def _subject(
    run: Path | None, data: Sequence[str], settings: Mapping[str, Any]
) -> subjects.Subject:
    saved = None if run is None else load_checked(run)
    reading = DataConfig(vocab_size=VOCAB_SIZE, **settings_of(DataConfig, settings))
    texts = open_corpus(data, reading).sample(MOST_PAIRS) if data else []
    seed, tokenizer = settings.get("seed", 0), None
    if saved is not None:
        config, params, tokenizer = saved.config, saved.params, saved.tokenizer
        pairs = subjects.random_pairs(config, subjects.PAIRS, seed)
        subject = subjects.Subject(config, params, pairs, seed, trained=True, search=saved.search)
    else:
        model = subjects.SMALL_MODEL | settings_of(ModelConfig, settings)
        if texts:
            tokenizer = build_tokenizer([text for pair in texts for text in pair], reading)
            model |= dict.fromkeys(("src_vocab_size", "tgt_vocab_size"), tokenizer.vocab_size)
        subject = subjects.fresh_subject(ModelConfig(**model), seed)
    return subjects.with_texts(subject, texts, tokenizer) if texts and tokenizer else subject


def _announce(stage: Stage) -> None:
    agreed = f"{sum(check.ok for check in stage.checks)} of {len(stage.checks)} checks agree"
    note(f"{stage.title}: {agreed if stage.checks else 'does not apply'}")


def _row(check: Check) -> str:
    """Values and gradients get a row of the table for each layer; all else gets one in all."""
    if not check.what.startswith(("value, float", "gradient, float")):
        return ""
    return re.findall(r"\w+\.layers\.\d+|\w+", check.name)[0]
