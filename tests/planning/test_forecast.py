"""`plan --data`. How near its times come to real runs is for benchmarks/plan_accuracy.py."""

import shlex

import jax
import pytest

from flax_transformer import runs
from flax_transformer.cli import main
from flax_transformer.planning.cost import Workload
from flax_transformer.training.budget import Budget, LoopState
from tests.jobs.making import job_for


def options(settings):
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in settings.items())


@pytest.fixture
def tiny(tiny_corpus, tiny_settings):
    return f"--data {shlex.quote(str(tiny_corpus))} {options(tiny_settings)}"


@pytest.fixture
def work_with(tiny_corpus, tiny_settings):
    return lambda **budget: Workload(job_for(tiny_corpus, **tiny_settings, **budget))


@pytest.fixture
def needed(work_with):
    """The steps and seconds for a budget, if start-up takes 10 s and a step 0.5 s."""
    return lambda **budget: work_with(**budget).time_needed(10, 4, 0.5)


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
    assert runs.read_settings(tmp_path).items() >= answer["settings"].items()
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


def test_the_memory_of_each_gpu_follows_gpus_remat_and_sharding(plan, tiny):
    large = f"{tiny} --embed-dim 1024 --num-layers 6 --batch-tokens 65536 --steps 9 --gpu h100"
    savings = "", "--remat", "--gpus 8", "--gpus 8 --shard-weights"
    alone, remat, eight, sharded = (plan(f"{large} {each}")["peak_bytes"] for each in savings)
    assert alone > 2 * remat and alone > 3 * eight and eight > sharded + 2e9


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
    assert "only 60.00 GB of one A100" in run_plan(f"{huge} --gpu a100")[2]


def test_time_adds_up_each_kind_of_work(needed, work_with):
    steps, seconds = needed(steps=1000)
    # 20 of 400 pairs are held out. Eight greedy passes cost 2 each, and the beam's costs 6.
    one_pass = 0.5 * work_with(steps=1000).epoch_steps * 20 / 380
    expected = {"start-up": 10, "steps": 500, "validation": 22 * one_pass + 1.5 * 4}
    assert steps == 1000 and seconds == pytest.approx(expected)


def test_minutes_buy_the_steps_that_fit_and_at_least_half_of_them_train(needed, work_with, capsys):
    on_the_way = 4 * 2 * 0.5 * work_with(minutes=10).epoch_steps * 20 / 380  # four greedy passes
    assert needed(minutes=10)[0] == int((600 - 10 - 32 - on_the_way) / 0.5)
    assert "overrun" not in capsys.readouterr().err
    assert needed(minutes=0.1)[0] == 6
    assert "overrun" in capsys.readouterr().err


def test_minutes_cap_the_steps(needed):
    assert needed(minutes=10, steps=300)[0] == 300
    assert needed(minutes=10, steps=9000)[0] == pytest.approx(needed(minutes=10)[0], abs=12)


@pytest.mark.parametrize(
    ("steps", "eval_every"), [(1, None), (120, None), (1003, None), (80_000, None), (250, 100)]
)
def test_validations_are_as_many_as_the_loop_makes(work_with, steps, eval_every):
    work = work_with(steps=steps, eval_every=eval_every)
    budget, state, made = Budget(work.job.train, 1, float), LoopState(), 0
    while state.progress < 1:
        state.step += 1
        budget.advance(state)
        if budget.validation_due(state):
            made += 1
            state.validated_step, state.validated_progress = state.step, state.progress
    assert work.validations(steps) == made
