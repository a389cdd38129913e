import json
import shutil
import signal

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import flax_transformer as ft
from flax_transformer import runs
from flax_transformer.jobs.scoring import Validator
from flax_transformer.training import loop
from flax_transformer.training.scores import Scores
from tests.runs.processes import options_of

WEIGHTS = "model/model.safetensors"


@pytest.fixture(scope="module")
def lora_recipe(recipe):
    return {"data": recipe["data"], "lora": 2, "steps": 6, "batch_tokens": 1024, "lr": 0.01}


@pytest.fixture(scope="module")
def lora_run(unbroken, lora_recipe, tmp_path_factory):
    return ft.train(out=tmp_path_factory.mktemp("lora") / "run", init_from=unbroken, **lora_recipe)


def rows_of(run):
    return [row | {"seconds": None} for row in runs.read_metrics(run)]


def test_lora_saves_an_ordinary_model_whose_kernels_changed_by_its_rank(unbroken, lora_run):
    before, after = (flatten_dict(runs.load_model(run).params) for run in (unbroken, lora_run))
    assert before.keys() == after.keys()
    for path, weight in before.items():
        if path[-1] == "kernel":
            assert np.linalg.matrix_rank(after[path] - weight, tol=1e-5) == 2
        else:
            np.testing.assert_array_equal(after[path], weight)


def test_the_starting_weights_are_scored_as_step_0(unbroken, lora_run):
    rows = runs.read_metrics(lora_run)
    assert [row["step"] for row in rows] == list(range(7))
    assert rows[0].keys() == rows[-1].keys()
    assert rows[-1]["valid_loss"] < rows[0]["valid_loss"]


@pytest.mark.parametrize("event", ["interrupt", "crash"])
def test_lora_resumes_to_the_same_bytes_without_its_base(
    unbroken, lora_recipe, lora_run, tmp_path, monkeypatch, event
):
    base, run, step = (
        shutil.copytree(unbroken, tmp_path / "base"),
        tmp_path / "run",
        loop.Loop._step,
    )

    def step_then_stop(self, *arguments):
        step(self, *arguments)
        if self.state.step == 3 and event == "crash":  # the only checkpoint is that of step 0
            raise KeyboardInterrupt
        if self.state.step == 3:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Loop, "_step", step_then_stop)
        ft.train(out=run, init_from=base, **lora_recipe)
    shutil.rmtree(base)
    ft.train(out=run, resume=True, init_from=base)
    assert (run / WEIGHTS).read_bytes() == (lora_run / WEIGHTS).read_bytes()
    assert rows_of(run) == rows_of(lora_run)


def test_lora_writes_a_deleted_model_again_but_needs_its_frozen_weights(lora_run, tmp_path):
    run = shutil.copytree(lora_run, tmp_path / "run")
    (run / WEIGHTS).unlink()
    ft.train(out=run, resume=True)
    assert (run / WEIGHTS).read_bytes() == (lora_run / WEIGHTS).read_bytes()
    frozen = run / "state/frozen.safetensors"
    frozen.write_bytes(frozen.read_bytes()[:-4] + b"oops")
    with pytest.raises(ft.InputError, match=r"frozen\.safetensors is missing or damaged"):
        ft.train(out=run, resume=True, steps=9)


def test_lora_needs_a_model_to_update(lora_recipe, tmp_path):
    with pytest.raises(ft.InputError, match=r"--lora.*--init-from"):
        ft.train(out=tmp_path / "run", **lora_recipe)


def test_a_fine_tuning_that_only_gets_worse_keeps_its_start_and_exits_with_1(
    unbroken, lora_recipe, tmp_path, monkeypatch, command
):
    scores = iter([(2.0, 9.0, 30.0), (1.0, 8.0, 29.0)])
    monkeypatch.setattr(Validator, "__call__", lambda *_: Scores(*next(scores), []))
    run = tmp_path / "run"
    status, _, said = command(
        "train", "--out", run, "--init-from", unbroken, *options_of(lora_recipe)
    )
    assert status == 1 and "done" not in said
    kept, start = (runs.load_model(each).params for each in (run, unbroken))
    jax.tree.map(np.testing.assert_array_equal, kept, start)
    assert "starting weights: no validation in its 6 steps had a better chrF" in said


@pytest.mark.usefixtures("unscored")
def test_a_finished_run_goes_on_under_a_larger_budget(unbroken, recipe, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    rows = rows_of(ft.train(out=run, resume=True, steps=40))
    assert rows[:20] == rows_of(unbroken) and [row["step"] for row in rows] == list(range(1, 41))
    # Two of 40 steps warm up, and a cosine spans the other 38.
    expected = recipe["lr"] * (1 + np.cos(np.pi * (np.arange(20, 40) - 2) / 38)) / 2
    np.testing.assert_allclose([row["lr"] for row in rows[20:]], expected, rtol=1e-3)
    assert rows[-1]["valid_loss"] < rows[19]["valid_loss"]
    assert rows_of(ft.train(out=run, resume=True)) == rows


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        ({"steps": 19}, "--steps 19 is less than this run's 20"),
        ({"epochs": 1}, "has had 20 steps.*raise --epochs"),
        ({"minutes": 1e-6}, "raise --minutes"),
    ],
)
def test_a_budget_that_is_spent_is_refused_and_not_recorded(unbroken, tmp_path, budget, message):
    run = shutil.copytree(unbroken, tmp_path / "run")
    with pytest.raises(ft.InputError, match=message):
        ft.train(out=run, resume=True, **budget)
    assert json.loads((run / "run.json").read_text()) == json.loads(
        (unbroken / "run.json").read_text()
    )
