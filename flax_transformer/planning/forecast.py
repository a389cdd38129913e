"""What a `train` command will cost: here, by a short trial run, or on named GPUs, by its FLOPs."""

import bisect
import multiprocessing
import shlex
import time
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from typing import Any

from flax_transformer.config import BUDGETS, BY_RULE, PRESETS, flag
from flax_transformer.errors import InputError, note, warn
from flax_transformer.jobs.prepare import prepare
from flax_transformer.jobs.request import Request
from flax_transformer.planning import answers
from flax_transformer.planning.hardware import Cluster
from flax_transformer.planning.laws import Law
from flax_transformer.planning.quantities import DAY, format_bytes, format_count, format_duration
from flax_transformer.planning.workload import Costs, Workload

# Repeated passes make up for a corpus somewhat smaller than a law asks, but not for this much.
FAR_SMALLER = 100


@dataclass(frozen=True)
class Forecast:
    work: Workload
    steps: int | None  # None if the clock decides, and the run could not be timed
    peak_bytes: int
    where: str = "this machine"
    seconds: dict[str, float] = field(default_factory=dict)  # by kind of work; empty if unknown
    cached_seconds: float = 0  # of compiling and tokenizing, which the forecast has done already
    gpu_bytes: int | None = None

    @property
    def epochs(self) -> float | None:
        return self.steps and self.steps / self.work.epoch_steps

    @property
    def tokens(self) -> int | None:
        return round(self.epochs * self.work.epoch_tokens) if self.epochs else None

    @property
    def flops(self) -> float | None:
        return self.epochs and self.epochs * self.work.epoch_flops


def forecast_here(request: Request) -> Forecast:
    """Two trial runs: first to fill the caches, then as `train` will run with them."""
    work, cold, cold_seconds = _in_new_process(request, timed=False)
    _, costs, seconds = _in_new_process(request, timed=True) if cold else (work, None, 0)
    if cold is None or costs is None:
        return Forecast(work, work.fixed_steps, work.peak_bytes(value_bytes=4))
    once = seconds - costs.not_once
    start_up = once + (len(work.shapes) - 1) * cold.compile

    def parts(steps: int) -> dict[str, float]:
        return {
            "start-up": start_up,
            "steps": steps * costs.step,
            "validation": work.validations(steps) * costs.validation,
            "saving": work.saves(steps, costs.step) * costs.save,
        }

    steps = work.fixed_steps or 0
    if work.train.minutes:
        limit = 60 * work.train.minutes
        candidates = range(1, int(limit / costs.step) + 2)
        steps = bisect.bisect(candidates, limit, key=lambda count: sum(parts(count).values()))
        if steps == 0:
            warn("--minutes leaves no time to train after start-up; raise it, or shrink the model")
        steps = work.capped(steps)
    cached = max(cold_seconds - cold.not_once - once, 0)
    return Forecast(
        work, steps, costs.peak_bytes, costs.device, parts(steps), cached, costs.gpu_bytes
    )


def forecast_on(cluster: Cluster, request: Request) -> Forecast:
    """Nothing is measured."""
    rate = cluster.flops_a_day / DAY
    prepared = prepare(request, rate)
    note("\n".join(prepared.kept.summary.lines()))
    work = Workload.of(prepared)
    step = work.epoch_flops / work.epoch_steps / rate
    minutes = work.train.minutes
    steps = work.capped(int(60 * minutes / step)) if minutes else work.fixed_steps or 0
    needed = work.peak_bytes(value_bytes=4 if work.train.precision == "float32" else 2)
    if (memory_gb := cluster.gpu.memory_gb) and needed > memory_gb * 1e9:
        warn(
            f"a step needs about {format_bytes(needed)}, and one {cluster.gpu.name} has "
            f"{memory_gb:g} GB; raise --accumulate, or shrink the batch or the model"
        )
    return Forecast(work, steps, needed, answers.describe_cluster(cluster), {"steps": steps * step})


def warn_of_small_corpus(work: Workload, law: Law) -> None:
    wanted = law.tokens_for(work.params)
    if wanted > FAR_SMALLER * work.epoch_tokens:
        warn(
            f"the corpus is far smaller than the model wants: {format_count(work.epoch_tokens)} "
            f"tokens, where the {law.name} law gives {format_count(work.params)} parameters "
            f"{format_count(wanted)}. It is likely to memorise; add pairs, or lower --embed-dim "
            "and --num-layers"
        )


def train_command(request: Request, preset: str | None, settings: Mapping[str, Any]) -> str:
    """The command that trains with `settings`."""
    words, chosen = ["python", "train.py"], request.chosen
    for name, values in ("data", request.data), ("valid", request.valid), ("preset", [preset]):
        words += [word for value in values if value for word in (flag(name), value)]
    implied = PRESETS[preset] if preset else {}
    if settings["minutes"]:  # which would replace the preset's budget
        implied = {name: value for name, value in implied.items() if name not in BUDGETS}
    # Naming the defaults that depend on the corpus or the device fixes the run anywhere.
    for name in dict.fromkeys([*BY_RULE, *BUDGETS, *chosen]):
        value = settings[name]
        unused = {"batch_tokens": settings["batch_pairs"], "valid_pairs": not settings["minutes"]}
        if value is None or value == implied.get(name) or (unused.get(name) and name not in chosen):
            continue
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            values = value if isinstance(value, list) else [value]
            words += [word for each in values for word in (flag(name), str(each))]
    return shlex.join(words)


def forecast_rows(forecast: Forecast, law: Law, command: str) -> answers.Rows:
    work, model = forecast.work, forecast.work.model
    pairs = f"{work.epoch_pairs:,} {'synthetic ' * work.synthetic}pairs"
    rows = [
        (
            "Model",
            f"width {model.embed_dim}, {model.num_layers}+{model.decoder_layers} layers, "
            f"{model.num_heads} heads, vocabulary {model.tgt_vocab_size:,}",
        ),
        ("Parameters", f"{work.params:,}"),
        ("An epoch", f"{pairs}, {work.epoch_tokens:,} tokens, {work.epoch_flops:.3g} FLOPs"),
    ]
    if forecast.steps and forecast.tokens:
        optimal = format_count(law.tokens_for(work.params))
        rows += [
            ("Steps", f"{forecast.steps:,} ({forecast.epochs:,.2f} epochs)"),
            ("Tokens", f"{format_count(forecast.tokens)}; the law gives this size {optimal}"),
            ("FLOPs", f"{forecast.flops:.3g}"),
        ]
    if total := sum(forecast.seconds.values()):
        rows.append(("Time", f"{format_duration(total)} on {forecast.where}"))
    measured = len(forecast.seconds) > 1
    if measured:
        parts = (f"{kind} {format_duration(took)}" for kind, took in forecast.seconds.items())
        rows.append(("", ", ".join(parts)))
    if forecast.cached_seconds >= 2:
        extra = format_duration(forecast.cached_seconds)
        rows.append(("", f"{extra} more without the caches that this plan has just filled"))
    memory = f"{format_bytes(forecast.peak_bytes)} at its peak"
    if forecast.gpu_bytes:
        memory += f", and {format_bytes(forecast.gpu_bytes)} on the GPU"
    rows.append(("Memory", memory if measured else f"{memory}, by formula"))
    return [*rows, ("Command", command)]


def forecast_values(forecast: Forecast, command: str) -> dict[str, Any]:
    work, seconds = forecast.work, sum(forecast.seconds.values()) or None
    return {
        "params": work.params,
        "tokens": forecast.tokens,
        "flops": forecast.flops,
        "days": seconds and seconds / DAY,
        "seconds": seconds,
        "seconds_by_kind": forecast.seconds,
        "cached_seconds": forecast.cached_seconds,
        "steps": forecast.steps,
        "epochs": forecast.epochs,
        "peak_bytes": forecast.peak_bytes,
        "gpu_bytes": forecast.gpu_bytes,
        "device": forecast.where,
        "epoch": {
            "pairs": work.epoch_pairs,
            "tokens": work.epoch_tokens,
            "flops": work.epoch_flops,
            "steps": work.epoch_steps,
        },
        "synthetic": work.synthetic,
        "settings": work.settings,
        "command": command,
    }


def _in_new_process(request: Request, timed: bool) -> tuple[Workload, Costs | None, float]:
    """A trial's results, and the seconds from its process's launch to its exit."""
    from flax_transformer.planning.trial import run_trial  # only a trial needs the trainer

    began = time.monotonic()
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            work, costs = process.submit(run_trial, request, timed).result()
    except BrokenProcessPool as error:
        raise InputError(
            "the trial run was killed, most likely for lack of memory; shrink the model or the "
            "batch, or add --gpu NAME to plan without measuring"
        ) from error
    return work, costs, time.monotonic() - began
