import json
import os
import re
import subprocess
import sys
import tomllib

import pytest

from benchmarks.gpu_check import main
from benchmarks.harness import ROOT

# A GPU machine may have no network. Of our dependencies, it is trusted to hold only these.
COMMON = {
    *("filelock", "flax", "huggingface_hub", "jax", "jaxtyping", "markdown_it_py", "numpy"),
    *("optax", "orbax_checkpoint", "psutil", "pyyaml", "regex", "requests", "rich", "sacrebleu"),
    *("safetensors", "scipy", "sentencepiece", "tokenizers"),
}


@pytest.fixture
def python(tmp_path):
    """Runs Python in the checkout. Neither it nor its children can import a rarer package."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    names = {re.split("[<>=]", each)[0].replace("-", "_") for each in project["dependencies"]}
    absent = [*names - COMMON, "ctranslate2"]
    hiding = f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    (tmp_path / "sitecustomize.py").write_text(hiding)

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def gpu_check(python):
    def run(out, *checks):
        done = python("-m", "benchmarks.gpu_check", "--out", out, "--only", *checks)
        return json.loads(out.read_text()), done.stderr

    return run


def test_all_that_the_gpu_check_runs_imports_without_the_rarer_packages(python):
    parts = "jobs.resolve", "jobs.run", "parity.twin.stages", "parity.speed.comparison"
    parts += "parity.speed.flax_side", "parity.speed.torch_side"
    modules = ", ".join(f"flax_transformer.{part}" for part in parts)
    python("-c", f"import sys, benchmarks.gpu_check, {modules}; assert not sys.modules['plotly']")


@pytest.mark.slow
def test_the_gpu_check_passes_without_the_optional_packages(gpu_check, tmp_path):
    result, errors = gpu_check(tmp_path / "check.json", "learning", "attention")
    assert "report.html is skipped" in errors
    assert result["learning"]["ok"]
    assert result["attention"]["leak"] == {"own": 0, "xla": 0}


@pytest.mark.slow
def test_the_gpu_check_compares_the_twins_and_their_speeds(gpu_check, tmp_path):
    result, _ = gpu_check(tmp_path / "check.json", "parity", "speed")
    assert result["parity"]["checks"] > 1000
    assert result["speed"]["ok"] and result["speed"]["flax"]["tokens_per_second"] > 0


def test_the_gpu_check_refuses_to_pass_on_the_cpu_of_a_gpu_machine(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("benchmarks.gpu_check.unused_gpu", lambda: "JAX cannot use this GPU")
    monkeypatch.setattr("benchmarks.gpu_check.tune_process", lambda: None)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with pytest.raises(SystemExit):
        main(["--out", str(tmp_path / "check.json")])
    assert "JAX cannot use this GPU" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
