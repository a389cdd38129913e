import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_check import main

# A GPU machine may hold little besides JAX, PyTorch and transformers, so these must not be needed.
ABSENT = (
    *("datasets", "plotly", "openpyxl", "defusedxml", "tensorboardX", "typer", "ctranslate2"),
    "sentencex",
)


def gpu_check(out, *checks):
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({ABSENT}));"
        "from benchmarks.gpu_check import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", script, "--out", out, "--only", *checks]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(out.read_text()), done.stderr


@pytest.mark.slow
def test_the_gpu_check_passes_without_the_optional_packages(tmp_path):
    result, errors = gpu_check(tmp_path / "check.json", "learning", "attention")
    assert "report.html is skipped" in errors
    assert result["learning"]["ok"]
    assert result["attention"]["leak"] == {"own": 0, "xla": 0}


@pytest.mark.slow
def test_the_gpu_check_compares_the_twins_and_their_speeds(tmp_path):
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
