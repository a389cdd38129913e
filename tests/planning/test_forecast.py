"""`plan --data`. How near its times come to real runs is for benchmarks/plan_accuracy.py."""

import shlex
from dataclasses import replace

import jax
import numpy as np
import pytest

from flax_transformer import runs
from flax_transformer.cli import main
from flax_transformer.data.batches import Batch
from flax_transformer.jobs.prepare import prepare
from flax_transformer.jobs.request import Request
from flax_transformer.model import Transformer
from flax_transformer.planning import forecast
from flax_transformer.planning.workload import Costs, Workload
from flax_transformer.training.budget import Budget, LoopState
from flax_transformer.training.step import blank_state, train_step


def options(settings):
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in settings.items())


@pytest.fixture
def tiny(tiny_corpus, tiny_settings):
    return f"--data {shlex.quote(str(tiny_corpus))} {options(tiny_settings)}"


@pytest.fixture(scope="module")
def work(tiny_corpus, tiny_settings):
    return Workload.of(prepare(Request([tiny_corpus], [], tiny_settings | {"steps": 100}), 1e10))


@pytest.fixture
def forecast_with(monkeypatch, work):
    """The forecast for a budget, if a run's one-off work takes 10 s and a step takes 0.5 s."""

    def make(**budget):
        planned = replace(work, train=replace(work.train, **{"steps": None} | budget))
        costs = Costs(
            "CPU", 5, compile=3, step=0.5, validation=2, save=1, peak_bytes=9, gpu_bytes=0
        )
        monkeypatch.setattr(
            forecast, "_in_new_process", lambda *_, timed: (planned, costs, 15 if timed else 35)
        )
        return forecast.forecast_here(Request([], [], {}))

    return make


@pytest.mark.slow
def test_the_printed_command_trains_the_planned_run(plan, tiny, tmp_path, capsys):
    answer = plan(f"{tiny} --epochs 3 --no-pre-norm")
    assert answer.keys() >= {"params", "tokens", "flops", "days", "law"}
    assert all(seconds > 0 for seconds in answer["seconds_by_kind"].values())
    assert answer["days"] * 86_400 == pytest.approx(sum(answer["seconds_by_kind"].values()))
    assert answer["peak_bytes"] > 16 * answer["params"]

    python, script, *arguments = shlex.split(answer["command"])
    assert (python, script) == ("python", "train.py")
    with pytest.raises(SystemExit, match="0"):
        main(["train", *arguments, "--out", str(tmp_path)])
    announced = capsys.readouterr().err
    assert f"{answer['params']:,} parameters" in announced
    assert f"{answer['epoch']['flops']:.3g} FLOPs" in announced
    weights = jax.tree.leaves(runs.load_model(tmp_path).params)
    assert answer["params"] == sum(weight.size for weight in weights)
    assert answer["settings"]["precision"] == "auto"  # a run records what that came to
    planned = answer["settings"] | {"precision": "float32"}
    assert runs.read_settings(tmp_path).items() >= planned.items()
    last = runs.read_metrics(tmp_path)[-1]
    assert answer["tokens"] == last["tokens"]
    assert abs(answer["steps"] - last["step"]) <= 2


def test_the_command_fixes_sizes_that_would_depend_on_the_device(plan, tiny_corpus):
    data = f"--data {shlex.quote(str(tiny_corpus))}"
    fast = plan(f"{data} --minutes 1 --peak-tflops 1")
    slow = plan(f"{data} --minutes 1 --peak-tflops 1e-4")
    assert fast["settings"]["dropout"] != slow["settings"]["dropout"]
    again = plan(fast["command"].removeprefix("python train.py") + " --peak-tflops 1e-4")
    assert again["settings"] == fast["settings"]


def test_the_command_quotes_paths_and_carries_a_config_file(plan, tiny_corpus, tmp_path):
    corpus, config = tmp_path / "my pairs; $1.tsv", tmp_path / "settings.toml"
    corpus.write_bytes(tiny_corpus.read_bytes())
    config.write_text('activation = "gelu"\nbatch_pairs = 64\n')
    asked = f"--data {shlex.quote(str(corpus))} --preset tutorial --config {config} --gpu a100"
    answer = plan(asked)
    assert shlex.split(answer["command"])[2:] == [
        *("--data", str(corpus), "--preset", "tutorial"),
        *("--activation", "gelu", "--batch-pairs", "64"),
    ]
    assert answer["steps"] == 10 * -(-answer["epoch"]["pairs"] // 64)


def test_days_on_named_gpus_follow_from_the_exact_flops(plan, tiny):
    answer = plan(f"{tiny} --epochs 7 --gpus 2 --gpu a100 --efficiency 0.1")
    assert answer["flops"] == pytest.approx(7 * answer["epoch"]["flops"])
    assert answer["days"] == pytest.approx(answer["flops"] / (2 * 312e12 * 0.1 * 86_400))


def test_it_warns_only_when_the_corpus_is_far_too_small(run_plan, tiny):
    warning = "far smaller than the model wants"
    assert warning in run_plan(f"{tiny} --embed-dim 256 --gpu a100")[2]
    status, _, err = run_plan(f"{tiny} --embed-dim 8 --gpu a100")
    assert status == 0 and warning not in err


def test_a_model_too_large_to_try_still_gets_its_counts(plan, run_plan, tiny):
    huge = f"{tiny} --embed-dim 65536 --num-layers 50 --steps 10"
    answer = plan(huge)
    assert answer["days"] is None and answer["steps"] == 10
    assert answer["peak_bytes"] > 16 * answer["params"] > 1e13
    assert "one A100 has 80 GB" in run_plan(f"{huge} --gpu a100")[2]


def test_time_adds_up_each_kind_of_work(forecast_with):
    found = forecast_with(steps=1000)
    assert found.seconds == {"start-up": 10, "steps": 500, "validation": 16, "saving": 8}
    assert found.cached_seconds == 20


def test_minutes_buy_the_steps_that_fit(forecast_with, capsys):
    assert forecast_with(minutes=10).steps == (600 - 10 - 5 * 3) / 0.5
    assert forecast_with(minutes=0.1).steps == 1
    assert "--minutes leaves no time" in capsys.readouterr().err


def test_minutes_cap_the_steps(forecast_with):
    assert forecast_with(minutes=10, steps=300).steps == 300
    assert forecast_with(minutes=10, steps=9000).steps == forecast_with(minutes=10).steps


@pytest.mark.parametrize(
    ("steps", "eval_every"), [(1, None), (120, None), (1003, None), (80_000, None), (250, 100)]
)
def test_validations_are_as_many_as_the_loop_makes(work, steps, eval_every):
    train = replace(work.train, steps=steps, eval_every=eval_every)
    budget, state, made = Budget(train, 1, 0), LoopState(), 0
    while state.progress < 1:
        state.step += 1
        budget.advance(state, 0)
        if budget.validation_due(state):
            made += 1
            state.validated_step, state.validated_progress = state.step, state.progress
    assert replace(work, train=train).validations(steps) == made


def test_the_memory_formula_is_near_the_compilers_account(work):
    shape = next(iter(work.shapes))._replace(rows=64)
    model = Transformer(work.model)
    state = blank_state(model, work.train)
    widths = shape.source, shape.target, shape.target, shape.source, shape.target
    batch = Batch(*(jax.ShapeDtypeStruct((shape.rows, width), np.int32) for width in widths))
    lowered = train_step.lower(model, work.train, state, batch, np.float32(0))
    memory = lowered.compile().memory_analysis()
    needed = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    assert work.step_bytes(shape, value_bytes=4) == pytest.approx(needed, rel=0.3)
