"""The `compare` command. The checks that it runs are tested in parity_tests/."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from flax_transformer import runs
from flax_transformer.cli import app, main
from torch_reference.model import norm as twin_norm


def compare(*args):
    return CliRunner().invoke(app, ["compare", *map(str, args)], catch_exceptions=False)


def test_a_trained_run_agrees_and_trains_in_lockstep(tiny_run, tiny_corpus, tmp_path):
    page = tmp_path / "parity.html"
    result = compare(tiny_run, "--steps", 4, "--data", tiny_corpus, "--json", "--out", page)
    found = json.loads(result.stdout, parse_constant=pytest.fail)
    assert (result.exit_code, found["ok"], found["first_difference"]) == (0, True, None)
    compared = {check["what"] for check in found["checks"]}
    assert {"gradient, float32", "tokens, float64", "weight, lockstep"} <= compared
    curves = found["lockstep"]
    assert len(curves["flax_losses"]) == 4
    assert curves["flax_losses"] == pytest.approx(curves["torch_losses"], rel=1e-8)
    assert "Training in lockstep" in page.read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_fresh_model_trains_in_lockstep_on_real_text(tiny_corpus):
    result = compare("--num-layers", 1, "--no-pre-norm", "--steps", 30, "--data", tiny_corpus)
    assert result.exit_code == 0
    assert "PyTorch loss" in result.stdout
    assert result.stdout.endswith("checks agree.\n")


def test_a_difference_exits_with_1_and_is_named(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    right = twin_norm.LayerNorm.__init__
    monkeypatch.setattr(
        twin_norm.LayerNorm, "__init__", lambda it, width, _: right(it, width, 1e-6)
    )
    result = compare("--num-layers", 1)
    assert result.exit_code == 1
    assert result.stdout.split()[:5] == ["place", "what", "error", "tolerance", "verdict"]
    assert "First difference: encoder.layers.0.self_residual.norm" in result.stdout
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


def test_a_weight_that_is_not_a_number_is_named(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    params = runs.load_model(run).params
    params["decoder"]["norm"]["scale"] = np.full_like(params["decoder"]["norm"]["scale"], np.nan)
    runs.write_weights(run, params)
    result = compare(run, "--json")
    assert result.exit_code == 1
    assert json.loads(result.stdout)["first_difference"]["name"] == "decoder.norm.weight"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["nowhere"], "nowhere does not exist"),
        (["nowhere", "--num-heads", "2"], "leave out --num-heads"),
        (["--num-heads", "5"], "does not divide"),
        (["--steps", "0"], "--steps"),
        (["--data", "missing.tsv"], "missing.tsv"),
    ],
)
def test_bad_input_exits_with_2(args, message, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["compare", *args])
    assert stopped.value.code == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "call",
    [
        "from flax_transformer.cli import main; main(['compare'])",
        "from flax_transformer.cli import main; main(['trace'])",
        "import pytest; sys.exit(pytest.main(['parity_tests']))",
    ],
)
def test_without_torch_it_fails_and_says_why(call):
    script = f"import sys; sys.modules['torch'] = None; {call}"
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert done.returncode != 0
    assert "needs torch, which is missing" in done.stderr
