"""What `train` says before and after its loop."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import jax

from flax_transformer import runs
from flax_transformer.config import BUDGETS
from flax_transformer.data.summary import printable
from flax_transformer.data.tokenizing import tasks
from flax_transformer.devices.hardware import detect
from flax_transformer.errors import InputError, note, warn
from flax_transformer.jobs.prepare import Prepared
from flax_transformer.model.counts import count_parameters
from flax_transformer.training.budget import LoopState

if TYPE_CHECKING:
    from flax_transformer.plots.report import RunHistory


def announce(run: Path, prepared: Prepared) -> None:
    config, train, lengths = prepared.model, prepared.train, prepared.epoch_lengths
    rows, source, target = prepared.batches.shapes[0]
    batches = f"packed, {rows} row{'s' * (rows > 1)} of {source} + {target} tokens"
    if train.batch_pairs:
        batches = f"{rows} random pairs, padded"
    if train.concatenation:
        batches += f", concatenation {train.concatenation:g}"
    limits = [f"{getattr(train, unit):,} {unit}" for unit in BUDGETS if getattr(train, unit)]
    budget = ", within ".join(limits)
    writable = f" ({config.num_outputs:,} for targets)" * bool(config.output_vocab_size)
    valid = sum(len(each.pairs) for each in prepared.valid_sets)
    lines = [
        *prepared.kept.summary.lines(),
        f"training on {len(lengths):,} pairs, validating on {valid:,}",
        *prepared.mixture_lines(),
        *filter(None, map(tasks.describe, prepared.tokenizers.values())),
        f"device: {detect().name}, computing in {train.precision}",
        f"model: width {config.embed_dim}, {config.num_layers}+{config.decoder_layers} layers, "
        f"{config.num_heads} heads, vocabulary {config.tgt_vocab_size:,}{writable}, "
        f"dropout {config.dropout:g}; {count_parameters(config):,} parameters",
        f"an epoch: {lengths.sum(dtype='int64'):,} tokens, {prepared.epoch_flops():.3g} FLOPs",
        f"batches: {batches}; peak rate {train.lr:g}; budget {budget}",
        f"run: {run}",
    ]
    note("\n".join(lines))
    if rows < (devices := jax.device_count()):
        option = "--batch-pairs" if train.batch_pairs else "--batch-tokens"
        warn(f"a batch has rows for only {rows} of the {devices} devices; raise {option}")


def read_history(run: Path, name: str) -> "RunHistory":
    from flax_transformer.plots.report import RunHistory

    run = runs.find_run(run)
    count = count_parameters(runs.read_config(run).model) if (run / runs.CONFIG).is_file() else None
    return RunHistory(name, runs.read_settings(run), runs.read_metrics(run), count)


def write_report(run: Path) -> None:
    try:
        from flax_transformer.plots.report import report_page

        report_page([read_history(run, run.name)], run / runs.REPORT)
    except (InputError, ImportError, OSError) as error:
        warn(f"report.html is skipped: {error}")


def sum_up(run: Path, prepared: Prepared, state: LoopState) -> None:
    if not state.finished:
        note(f"saved after step {state.step:,}")
        return
    note(f"done: {state.step:,} steps in {state.seconds:,.0f} s; kept step {state.best_step:,}")
    words, direction = ["TEXT"], prepared.parts[0].direction
    if prepared.valid_sets:
        _, direction, pairs = prepared.valid_sets[0]
        words = [printable(pairs[0][0][:80])]
    if len(prepared.tokenizers) > 1:
        words += ["--from", str(direction.source), "--to", str(direction.target)]
    note(f"try it: flax-transformer translate {shlex.join([str(run), *words])}")
    if prepared.kept.builtins:
        note(
            "This model learnt from synthetic sentences and knows only their words. To train on "
            "real pairs, one to a line with a tab between:\n"
            "  flax-transformer train --data pairs.tsv --minutes 5"
        )
