import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from flax_transformer.planning.laws import LAWS
from flax_transformer.planning.quantities import format_count, parse_count

REFERENCE = json.loads(Path(__file__).with_name("scaling.json").read_text())


def besiroglu(params, tokens):
    return 1.8172 + 482.01 / params**0.3478 + 2085.43 / tokens**0.3658


@pytest.mark.parametrize(("params", "printed"), REFERENCE["optimal_tokens"].items())
def test_optimal_tokens_equal_the_reference(plan, run_plan, params, printed):
    law = REFERENCE["law"]
    expected = 10 ** (law["slope"] * np.log10(float(params)) + law["intercept"])
    answer = plan(f"--params {params}")
    assert answer["tokens"] == approx(expected, rel=1e-9)
    assert (answer["params"], answer["days"], answer["law"]) == (float(params), None, "chinchilla")
    assert printed.replace(" ", "") in run_plan(f"--params {params}")[1]


def test_days_equal_the_reference(plan):
    answer = plan("--params 280M --tokens 80B --gpus 8 --gpu a100")
    assert answer["days"] == approx(REFERENCE["training_days"]["days"], rel=1e-12)
    assert answer["flops"] == 1.344e20


def test_a_budget_buys_the_reference_model(plan, run_plan):
    printed = run_plan("--gpus 8 --gpu a100 --days 2")[1]
    assert REFERENCE["budget"]["params"].replace(" ", "") in printed
    assert REFERENCE["budget"]["tokens"].replace(" ", "") in printed
    assert plan("--gpus 8 --gpu A100 --days 2")["days"] == approx(2)


@pytest.mark.parametrize(
    ("hardware", "peak"), [("--gpu a100", 312), ("--gpu h100", 989), ("--peak-tflops 989", 989)]
)
def test_the_table_equals_the_reference(plan, run_plan, hardware, peak):
    expected = REFERENCE[f"optimal_billions_of_params_at_{peak}e12"]
    cells = plan(f"--table {hardware}")["table"]
    assert {(c["gpus"], c["days"]): round(c["params"] / 1e9, 2) for c in cells} == {
        (int(gpus), days): size
        for gpus, sizes in expected.items()
        for days, size in zip(REFERENCE["table_days"], sizes, strict=True)
    }
    lines = [line.split() for line in run_plan(f"--table {hardware}")[1].splitlines()]
    for gpus, sizes in expected.items():
        assert [f"{int(gpus):,}", *(f"{size:.2f}B" for size in sizes)] in lines


@pytest.mark.parametrize(("params", "times"), [("7B", 13.1), ("13B", 6.88), ("70B", 1.19)])
def test_llama_2_trained_past_the_optimum(plan, run_plan, params, times):
    arguments = f"--params {params} --tokens '{REFERENCE['llama2_actual_tokens']}'"
    assert plan(arguments)["times_optimal_tokens"] == approx(times, rel=2e-3)
    printed = run_plan(f"{arguments} --table --gpu a100")[1]
    assert f"this is {times}× that" in printed and "154.24B" in printed


def test_each_unknown_of_the_budget_can_be_solved_for(plan):
    days = REFERENCE["training_days"]["days"]
    assert plan(f"--params 280M --gpus 8 --gpu a100 --days {days}")["tokens"] == approx(80e9)
    assert plan(f"--tokens 80B --gpus 8 --gpu a100 --days {days}")["params"] == approx(280e6)
    assert plan("--params 280M --tokens 80B --gpu a100 --days 1.25")["gpus"] == 8
    assert plan("--params 280M --tokens 80B --gpu a100 --days 1.24")["gpus"] == 9
    assert plan("--tokens 152.66B")["params"] == approx(7e9, rel=1e-4)


def test_days_scale_inversely_with_efficiency_and_gpus(plan):
    answer = plan("--params 280M --tokens 80B --gpu mine --peak-tflops 312 --efficiency 0.25")
    assert answer["days"] == approx(16 * REFERENCE["training_days"]["days"])


def test_twenty_tokens_a_parameter(plan):
    assert plan("--params 70B --law 20x")["tokens"] == 1.4e12
    answer = plan("--peak-tflops 1 --efficiency 1 --days 1 --law 20x")
    assert answer["params"] == approx((86_400e12 / 120) ** 0.5)


def test_the_parametric_optimum_equals_a_search(plan):
    answer = plan("--gpus 64 --gpu h100 --days 10 --law parametric")
    sizes = np.geomspace(1e8, 1e12, 200_001)
    losses = besiroglu(sizes, 64 * 989e12 * 0.5 * 864_000 / (6 * sizes))
    assert answer["params"] == approx(sizes[losses.argmin()], rel=1e-4)
    assert answer["loss"] == approx(losses.min())


def test_sardanas_example(plan):
    answer = plan("--law sardana --loss 1.947 --inference-tokens 2e12")
    assert (round(answer["params"] / 1e9, 2), round(answer["tokens"] / 1e12, 3)) == (24.18, 2.657)


@pytest.mark.parametrize("start", ["--params 30B", "--params 7B --tokens 100B"])
def test_serving_favours_a_smaller_model_of_the_same_loss(plan, start):
    answer = plan(f"{start} --inference-tokens 5T")
    before = answer["instead_of"]
    loss = besiroglu(before["params"], before["tokens"])
    tokens = np.geomspace(before["tokens"], 1e14, 200_001)
    sizes = (482.01 / (loss - 1.8172 - 2085.43 / tokens**0.3658)) ** (1 / 0.3478)
    costs = 6 * sizes * tokens + 2 * sizes * 5e12
    assert answer["law"] == "parametric"
    assert answer["params"] == approx(sizes[costs.argmin()], rel=1e-4)
    assert answer["params"] < before["params"]
    assert answer["lifetime_flops"] == approx(costs.min())


@pytest.mark.parametrize(
    ("hardware", "verdict"),
    [
        ("--gpu h200", "fits one GPU"),
        ("--gpu a100 --gpus 8", "fits if sharded over at least 2 GPUs"),
        ("--gpu l4 --gpus 4", "does not fit; needs at least 5 GPUs"),
    ],
)
def test_it_says_whether_the_training_state_fits(run_plan, hardware, verdict):
    printed = run_plan(f"--params 7B {hardware}")[1]
    assert "112.00 GB" in printed and verdict in printed


@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize("form", ["--params 1B", "--table --gpu a100"])
def test_every_answer_names_its_law_and_its_limit(plan, run_plan, law, form):
    printed = run_plan(f"{form} --law {law}")[1]
    assert f"{law}: " in printed and "decoder-only" in printed
    answer = plan(f"{form} --law {law}")
    assert answer["law"] == law and answer.keys() >= {"params", "tokens", "flops", "days"}


@pytest.mark.parametrize(
    "text", ["7B", "7b", "7 B", "7e9", "7,000,000,000", "7_000_000_000", "7000M", "0.007T", ".7e10"]
)
def test_numbers_read_as_people_write_them(text):
    assert parse_count(text, "--params") == 7_000_000_000


def test_numbers_print_in_the_largest_unit():
    printed = [format_count(count) for count in (999, 1500, 124e6, 999_999_999, 2.657e12)]
    assert printed == ["999", "1.50K", "124M", "1.00B", "2.66T"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("", ["--params", "--gpus", "--data"]),
        ("--gpus 8 --gpu a100", ["--days", "--params"]),
        ("--gpus 8 --days 2", ["--gpu NAME", "--peak-tflops"]),
        ("--table", ["--gpu NAME"]),
        ("--params 1B --efficiency 0.4", ["--efficiency", "--gpu NAME"]),
        ("--inference-tokens 1T", ["--params"]),
        ("--table --gpu a100 --inference-tokens 1T", ["--params"]),
        ("--params 1B --tokens 1T --gpus 8 --gpu a100 --days 2", ["--tokens", "--days", "twice"]),
        ("--table --gpu a100 --days 2", ["--table", "leave out --days"]),
        ("--params 1B --gpu a100 --peak-tflops 9", ["only one of --gpu, --peak-tflops"]),
        ("--params 1B --loss 2", ["--loss", "leave out --params"]),
        ("--params 1B --data builtin:copy", ["--data", "leave out --params"]),
        ("--data builtin:copy --gpu a100 --days 1", ["--minutes", "leave out --days"]),
        ("--params 1B --embed-dim 64", ["--embed-dim", "--data"]),
        ("--preset tutorial", ["--preset", "--data"]),
        ("--params 1B --law 20x --inference-tokens 1T", ["20x", "parametric"]),
        ("--params 1B --law kaplan", ["kaplan", "chinchilla, 20x, parametric"]),
        ("--params 1B --gpu tpu", ["tpu", "--peak-tflops", "a100"]),
        ("--loss 1.5", ["--loss above 1.8172"]),
        ("--loss 1e20", ["less than one parameter", "--loss"]),
        ("--params 1e25 --gpus 1 --gpu a100 --days 1", ["less than one", "--days"]),
        ("--params 1 --tokens 1 --inference-tokens 1", ["less than one", "--inference-tokens"]),
        *[
            (f"--params {n}", ["--params"])
            for n in ("0", "-7B", "1,5B", "nan", "1e999", "''", "7X")
        ],
        *[(f"--gpu a100 --days {n}", ["--days", "above 0"]) for n in ("0", "-1", "nan", "inf")],
        *[(f"--gpu a100 --days 1 --gpus {n}", ["--gpus"]) for n in ("0", "-8", "1.5")],
        *[(f"--gpu a100 --days 1 --efficiency {n}", ["--efficiency"]) for n in ("0", "50")],
        ("--peak-tflops 0 --days 1", ["--peak-tflops", "above 0"]),
        ("--params 1B --tokens 0", ["--tokens"]),
        ("--params 1B --inference-tokens -1", ["--inference-tokens"]),
    ],
)
def test_bad_input_says_what_is_needed(run_plan, arguments, named):
    status, out, err = run_plan(arguments)
    assert (status, out) == (2, "")
    assert [words for words in named if words not in err] == []


def test_arithmetic_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "flax_transformer", "plan", "--params=7B"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded and "152.66B" in done.stdout
    assert not loaded & {"jax", "torch", "plotly", "datasets"}
