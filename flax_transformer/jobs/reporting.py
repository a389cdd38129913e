"""What `train` says before and after its loop."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from flax_transformer import runs
from flax_transformer.config import ModelConfig
from flax_transformer.data.summary import printable
from flax_transformer.data.tokenizing import tasks
from flax_transformer.devices.hardware import Hardware
from flax_transformer.errors import InputError, note, warn
from flax_transformer.interop.convert import fitting_exports
from flax_transformer.jobs.job import Job
from flax_transformer.model.counts import count_parameters
from flax_transformer.training.budget import LoopState

if TYPE_CHECKING:
    from flax_transformer.plots.report import RunHistory


def announce(run: Path, job: Job, hardware: Hardware) -> None:
    config, train, corpus, lengths = job.model, job.settings.train, job.corpus, job.epoch_lengths
    rows, source, target = job.batches.shapes[0]
    batches = f"packed, {rows} × ({source} + {target}) tokens"
    if train.batch_pairs:
        batches = f"{rows} random pairs, padded"
    if train.concatenation:
        batches += f", concatenation {train.concatenation:g}"
    budget = ", within ".join(f"{limit:,} {unit}" for unit, limit in train.budget.items())
    vocabulary = f"vocabulary {config.tgt_vocab_size:,}"
    if config.output_vocab_size:
        vocabulary += f" ({config.num_outputs:,} for targets)"
    valid = sum(len(each.pairs) for each in corpus.valid_sets)
    lines = [
        *corpus.usable.summary.lines(),
        f"training on {len(lengths):,} pairs, validating on {valid:,}",
        *corpus.mixture_lines(),
        *filter(None, map(tasks.describe, corpus.tokenizers.values())),
        f"device: {hardware.name}, computing in {train.precision}",
        f"model: width {config.embed_dim}, {config.num_layers}+{config.decoder_layers} layers, "
        f"{config.num_heads} heads, {vocabulary}, "
        f"dropout {config.dropout:g}; {count_parameters(config):,} parameters",
        *_form_lines(config),
        f"an epoch: {lengths.sum(dtype='int64'):,} tokens, {job.epoch_flops():.3g} FLOPs",
        f"batches: {batches}; peak rate {train.lr:g}; budget {budget}",
        f"run: {run}",
    ]
    note("\n".join(lines))
    if rows < hardware.count:
        option = "--batch-pairs" if train.batch_pairs else "--batch-tokens"
        warn(f"a batch has rows for only {rows} of the {hardware.count} devices; raise {option}")


def _form_lines(config: ModelConfig) -> list[str]:
    activation = f"gated {config.activation}" if config.gated else config.activation
    biases = "biases" if config.bias else "no biases"
    lines = [f"form: {config.positions} positions, {config.norm} norm, {activation}, {biases}"]
    fitting = fitting_exports(config)
    if lacking := [it for it in ("transformers", "ctranslate2") if it not in fitting]:
        lines.append(
            f"  no export to {' or '.join(lacking)} fits this form; --preset classic gives the "
            "original Transformer's, and --to torch takes any"
        )
    return lines


def read_history(run: Path, name: str) -> "RunHistory":
    from flax_transformer.plots.report import RunHistory

    run = runs.find_run(run)
    count = count_parameters(runs.read_config(run).model) if (run / runs.CONFIG).is_file() else None
    return RunHistory(
        name, runs.read_settings(run), runs.read_history(run), count, runs.final_score(run)
    )


def write_report(run: Path) -> None:
    try:
        from flax_transformer.plots.report import report_page

        report_page([read_history(run, run.name)], run / runs.REPORT)
    except (InputError, ImportError, OSError) as error:
        warn(f"report.html is skipped: {error}")


def explain_no_gain(job: Job, state: LoopState) -> None:
    """Say why a run ends with the weights that it started with."""
    if state.first_update is None:
        cause = "no step had a learning rate above 0; go on with --resume and a larger budget"
    else:
        score = {"bleu": "BLEU", "chrf": "chrF", "loss": "loss"}[job.train.keep_by]
        cause = (
            f"no validation in its {state.step:,} steps had a better {score}; go on with --resume "
            f"and a larger budget, or start a run with more pairs or an --lr below {job.train.lr:g}"
        )
    note(f"training gained nothing, and the run keeps its starting weights: {cause}")


def sum_up(run: Path, job: Job, state: LoopState) -> None:
    note(f"done: {state.step:,} steps in {state.seconds:,.0f} s; kept step {state.best_step:,}")
    if (score := runs.final_score(run)) and score["pairs"]:
        figures = f"BLEU {score['bleu']:.1f}, chrF {score['chrf']:.1f}"
        note(f"score: {figures} on {score['pairs']:,} validation pairs, {score['search']}")
    corpus = job.corpus
    words, direction = ["TEXT"], corpus.parts[0].direction
    if corpus.valid_sets:
        _, direction, pairs = corpus.valid_sets[0]
        words = [printable(pairs[0][0][:80])]
    if len(corpus.tokenizers) > 1:
        words += ["--from", str(direction.source), "--to", str(direction.target)]
    note(f"try it: flax-transformer translate {shlex.join([str(run), *words])}")
    if corpus.usable.builtins and not job.request.init_from:
        note(
            "This model learnt from synthetic sentences and knows only their words. To train on "
            "real pairs, one to a line with a tab between:\n"
            "  flax-transformer train --data pairs.tsv --minutes 5"
        )
