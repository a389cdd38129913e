import json
import subprocess
import sys
from pathlib import Path

# A GPU machine may hold little besides JAX, so the check must run without these.
ABSENT = ("datasets", "plotly", "openpyxl", "defusedxml", "tensorboardX", "typer")


def test_the_gpu_check_passes_without_the_optional_packages(tmp_path):
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({ABSENT}));"
        "from benchmarks.gpu_check import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", script, "--out", tmp_path / "check.json"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "report.html is skipped" in done.stderr
    result = json.loads((tmp_path / "check.json").read_text())
    assert all(result[check]["ok"] for check in ("learning", "isolation", "speed"))
    assert 30 < result["speed"]["mean_sentence_tokens"] < 40
