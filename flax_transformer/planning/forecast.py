"""`plan --data`: the sizes that `train` would choose, their cost, and a command that fixes them."""

import shlex

import numpy as np

from flax_transformer.config import BUDGETS, BY_RULE, CORPORA, PRESETS, Request, flag
from flax_transformer.data.readers.urls import without_secrets
from flax_transformer.devices.hardware import Hardware, detect
from flax_transformer.errors import note, warn
from flax_transformer.jobs.job import Job
from flax_transformer.jobs.resolve import new_job
from flax_transformer.model.counts import count_parameters
from flax_transformer.planning.arithmetic import Answer
from flax_transformer.planning.cost import Cost, Workload
from flax_transformer.planning.laws import LAWS, Run
from flax_transformer.planning.quantities import DAY, format_bytes, format_count, format_duration
from flax_transformer.planning.question import Question

# Repeated passes make up for a corpus somewhat smaller than a law asks, but not for this much.
FAR_SMALLER = 300


def forecast(question: Question, request: Request, preset: str | None, started: float) -> Answer:
    """`started` is when the command began, by `time.monotonic`."""
    gpus = question.gpus or 1
    hardware = Hardware.of(question.card, gpus) if question.card else detect()
    rate = question.flops_a_day(gpus) / DAY if question.card else None
    job = new_job(request, hardware, rate)
    note("\n".join(job.corpus.usable.summary.lines()))
    work = Workload(job)
    cost = work.cost_on(hardware, rate) if rate else work.cost_here(hardware, started)

    answer = _describe_work(question, work, cost.steps)
    _add_cost(answer, cost, f"{gpus:,} × {question.describe_gpu()}" if rate else hardware.name)
    command = train_command(job, preset)
    answer.add("Command", command, command=command, settings=job.settings.table())
    return answer


def train_command(job: Job, preset: str | None) -> str:
    """The command that trains this very job."""
    words, settings = ["python", "train.py"], job.settings.table()
    for name in CORPORA:
        for source in getattr(job.request, name):
            words += [flag(name), without_secrets(source)]
    if preset:
        words += ["--preset", preset]
    implied = PRESETS[preset] if preset else {}
    if settings["minutes"]:  # which would replace the preset's budget
        implied = {name: value for name, value in implied.items() if name not in BUDGETS}
    # Naming the defaults that depend on the corpus or the device fixes the run anywhere.
    unused = {"batch_tokens": settings["batch_pairs"], "valid_pairs": not settings["minutes"]}
    by_rule = [name for name in BY_RULE if not unused.get(name)]
    for name in dict.fromkeys([*by_rule, *BUDGETS, *job.request.choices()]):
        value = settings[name]
        if value is None or value == implied.get(name):
            continue
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            for each in value if isinstance(value, list) else [value]:
                words += [flag(name), str(each)]
    return shlex.join(words)


def _describe_work(question: Question, work: Workload, steps: int | None) -> Answer:
    model, is_synthetic = work.job.model, bool(work.job.corpus.usable.builtins)
    params, pairs, flops = count_parameters(model), work.epoch_pairs, work.epoch_flops
    tokens = int(work.job.epoch_lengths.sum(dtype=np.int64))
    wanted = LAWS[question.law_name].tokens_for(params)
    if wanted > FAR_SMALLER * tokens:
        warn(
            f"the corpus is far smaller than the model wants: {format_count(tokens)} tokens, where "
            f"the {question.law_name} law gives {format_count(params)} parameters "
            f"{format_count(wanted)}. It is likely to memorise; add pairs, or lower --embed-dim "
            "and --num-layers"
        )

    # On the page, this run stands as the decoder-only model of the same size and FLOPs.
    epochs = steps / work.epoch_steps if steps else 1
    answer = Answer(Run(params, epochs * flops / (6 * params)), question.gpus or 1)
    answer.values = dict.fromkeys(("params", "tokens", "flops", "days", "steps", "epochs"))
    layers = f"{model.num_layers}+{model.decoder_layers} layers, {model.num_heads} heads"
    answer.add("Model", f"width {model.embed_dim}, {layers}, vocabulary {model.tgt_vocab_size:,}")
    answer.add("Parameters", f"{params:,}", params=params)
    kind = "synthetic pairs" if is_synthetic else "pairs"
    epoch = {"pairs": pairs, "tokens": tokens, "flops": flops, "steps": work.epoch_steps}
    text = f"{pairs:,} {kind}, {tokens:,} tokens, {flops:.3g} FLOPs"
    answer.add("An epoch", text, epoch=epoch, synthetic=is_synthetic)
    if steps:
        answer.add("Steps", f"{steps:,} ({epochs:,.2f} epochs)", steps=steps, epochs=epochs)
        text = f"{format_count(epochs * tokens)}; the law gives this size {format_count(wanted)}"
        answer.add("Tokens", text, tokens=round(epochs * tokens))
        answer.add("FLOPs", f"{epochs * flops:.3g}", flops=epochs * flops)
    return answer


def _add_cost(answer: Answer, cost: Cost, device: str) -> None:
    seconds, was_timed = sum(cost.seconds.values()), "start-up" in cost.seconds
    answer.values |= {"seconds": seconds or None, "seconds_by_kind": cost.seconds, "device": device}
    if seconds:
        answer.add("Time", f"{format_duration(seconds)} on {device}", days=seconds / DAY)
    if was_timed:
        parts = (f"{kind} {format_duration(took)}" for kind, took in cost.seconds.items())
        answer.add("", ", ".join(parts))
    memory = f"{format_bytes(cost.peak_bytes)} at its peak"
    text = memory if was_timed else f"{memory} on each device, by formula"
    answer.add("Memory", text, peak_bytes=cost.peak_bytes)
