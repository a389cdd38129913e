"""What a `train` command will cost: here, by timing a few steps, or on named GPUs, by its FLOPs."""

import math
import shlex
import time
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import psutil

from flax_transformer.config import BUDGETS, BY_RULE, CORPORA, PRESETS, Request, flag
from flax_transformer.data.batches import Position
from flax_transformer.data.readers.urls import without_secrets
from flax_transformer.devices.hardware import Hardware, detect
from flax_transformer.devices.memory import check_fits, explaining_memory
from flax_transformer.errors import InputError, note, warn
from flax_transformer.fast.training.stepper import LESS_MEMORY, Stepper
from flax_transformer.jobs.job import Job
from flax_transformer.jobs.resolve import new_job
from flax_transformer.planning import answers
from flax_transformer.planning.hardware import Cluster
from flax_transformer.planning.laws import Law
from flax_transformer.planning.quantities import DAY, format_bytes, format_count, format_duration
from flax_transformer.planning.workload import Workload
from flax_transformer.training.budget import TRAINING_SHARE, closing_seconds
from flax_transformer.training.state import init_state

TIMED_SECONDS = 8  # of steps; long enough to average out a machine's jitter
# What a pair costs in a validation and in the final beam search, as multiples of training on it.
GREEDY_COST, BEAM_COST = 2, 6
# Repeated passes make up for a corpus somewhat smaller than a law asks, but not for this much.
FAR_SMALLER = 100


@dataclass(frozen=True)
class Forecast:
    work: Workload
    steps: int | None  # None if the clock decides, and the run could not be timed
    peak_bytes: int  # on each device
    where: str
    seconds: dict[str, float] = field(default_factory=dict)  # by kind of work; empty if unknown

    @property
    def epochs(self) -> float | None:
        return self.steps and self.steps / self.work.epoch_steps

    @property
    def tokens(self) -> int | None:
        return round(self.epochs * self.work.epoch_tokens) if self.epochs else None

    @property
    def flops(self) -> float | None:
        return self.epochs and self.epochs * self.work.epoch_flops


@dataclass(frozen=True)
class Timings:
    start_up: float  # until the first step is done
    compile: float
    step: float


def forecast_here(request: Request, started: float) -> Forecast:
    """`started` is when the command began, by `time.monotonic`."""
    hardware = detect()
    work = _workload(new_job(request, hardware))
    try:
        check_fits(work.peak_bytes(hardware), LESS_MEMORY)
        timings = _time_steps(work, hardware, started)
    except InputError as error:
        warn(f"the run cannot be timed on this machine: {error}")
        return Forecast(work, work.fixed_steps, work.peak_bytes(hardware), hardware.name)
    steps, seconds = time_needed(work, timings)
    resident = psutil.Process().memory_info().rss if hardware.on_cpu else 0
    return Forecast(work, steps, max(resident, work.peak_bytes(hardware)), hardware.name, seconds)


def time_needed(work: Workload, timings: Timings) -> tuple[int, dict[str, float]]:
    """The run's steps, and its seconds by kind of work."""
    start_up = timings.start_up + (len(work.shapes) - 1) * timings.compile
    pass_seconds = work.validation_steps * timings.step

    def validating(steps: int) -> float:
        """The loss, greedy search and beam search each compile, in about half a step's time."""
        passes = GREEDY_COST * work.validations(steps) + BEAM_COST
        return passes * pass_seconds + 1.5 * timings.compile

    steps = work.fixed_steps or 0
    if minutes := work.job.train.minutes:
        left = 60 * minutes - closing_seconds(minutes) - start_up
        if left < (least := TRAINING_SHARE * 60 * minutes):
            warn("start-up takes so much of --minutes that the run will overrun; raise it")
        on_the_way = (work.job.train.validations - 1) * GREEDY_COST * pass_seconds
        steps = work.steps_within(max(left - on_the_way, least), timings.step)
    seconds = {"start-up": start_up, "steps": steps * timings.step, "validation": validating(steps)}
    return steps, seconds


def forecast_on(cluster: Cluster, request: Request) -> Forecast:
    """Nothing is measured."""
    rate, hardware = cluster.flops_a_day / DAY, Hardware.of(cluster.gpu, cluster.count)
    work = _workload(new_job(request, hardware, rate))
    step = work.epoch_flops / work.epoch_steps / rate
    steps = work.steps_within(60 * (work.job.train.minutes or math.inf), step)
    needed = work.peak_bytes(hardware)
    if needed > hardware.memory:
        warn(
            f"a step needs about {format_bytes(needed)}, and one {cluster.gpu.name} has "
            f"{cluster.gpu.memory_gb:g} GB, of which JAX takes {format_bytes(hardware.memory)}; "
            "add --shard-weights and more GPUs, or shrink the model"
        )
    elif work.peak_bytes(replace(hardware, memory=math.inf)) > needed:
        note("to fit this card, train will recompute layers or cut the batch, which takes longer")
    return Forecast(work, steps, needed, answers.describe_cluster(cluster), {"steps": steps * step})


def _workload(job: Job) -> Workload:
    note("\n".join(job.corpus.usable.summary.lines()))
    return Workload.of(job)


@explaining_memory(LESS_MEMORY)
def _time_steps(work: Workload, hardware: Hardware, started: float) -> Timings:
    """Repeat the job's first batch. Other shapes are taken to cost in proportion to their FLOPs."""
    note("compiling, then timing a few real steps")
    job = work.job
    stepper = Stepper(job.model, job.train, hardware, init_state(job.initial_weights(), job.train))
    with closing(stepper.feed(job.pairs, job.batches, Position(), job.concatenation)) as feed:
        batch = next(feed)
    ends = [time.monotonic()]
    while len(ends) < 3 or ends[-1] - ends[1] < TIMED_SECONDS:
        jax.block_until_ready(stepper.step(batch, 0.0))
        ends.append(time.monotonic())
    step = (ends[-1] - ends[1]) / (len(ends) - 2)
    mean_flops = sum(share * work.step_flops(shape) for shape, share in work.shapes.items())
    compiling = max(ends[1] - ends[0] - step, 0)
    return Timings(ends[1] - started, compiling, step * mean_flops / work.step_flops(batch.shape))


def warn_of_small_corpus(work: Workload, law: Law) -> None:
    wanted = law.tokens_for(work.params)
    if wanted > FAR_SMALLER * work.epoch_tokens:
        warn(
            f"the corpus is far smaller than the model wants: {format_count(work.epoch_tokens)} "
            f"tokens, where the {law.name} law gives {format_count(work.params)} parameters "
            f"{format_count(wanted)}. It is likely to memorise; add pairs, or lower --embed-dim "
            "and --num-layers"
        )


def train_command(job: Job, preset: str | None) -> str:
    """The command that trains this very job."""
    words, chosen, settings = (
        ["python", "train.py"],
        job.request.choices(),
        job.settings.table(),
    )
    for name in CORPORA:
        for source in getattr(job.request, name):
            words += [flag(name), without_secrets(source)]
    if preset:
        words += ["--preset", preset]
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
    work, model = forecast.work, forecast.work.job.model
    pairs = (
        f"{work.epoch_pairs:,} {'synthetic pairs' if work.job.corpus.usable.builtins else 'pairs'}"
    )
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
    memory = f"{format_bytes(forecast.peak_bytes)} at its peak"
    rows.append(("Memory", memory if measured else f"{memory} on each device, by formula"))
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
        "steps": forecast.steps,
        "epochs": forecast.epochs,
        "peak_bytes": forecast.peak_bytes,
        "device": forecast.where,
        "epoch": {
            "pairs": work.epoch_pairs,
            "tokens": work.epoch_tokens,
            "flops": work.epoch_flops,
            "steps": work.epoch_steps,
        },
        "synthetic": bool(work.job.corpus.usable.builtins),
        "settings": work.job.settings.table(),
        "command": command,
    }
