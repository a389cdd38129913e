"""Follow docs/changing-the-model.md to the letter, in a copy of the source.

None of these is a quick test, since `make test` must also pass for a reader who has changed the
guide's files in another way.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs" / "changing-the-model.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"^```(diff|console)\n(.*?)^```", GUIDE, re.M | re.S)
DIFFS = [text for kind, text in BLOCKS if kind == "diff"]

pytestmark = pytest.mark.slow


@pytest.fixture
def clone(tmp_path):
    """The source as it is before the guide, also if this checkout has followed it."""

    def left_out(folder, names):
        unwanted = r"\..*|runs|build|dist|.*\.egg-info" if Path(folder) == ROOT else "__pycache__"
        return [name for name in names if re.fullmatch(unwanted, name)]

    folder = shutil.copytree(ROOT, tmp_path / "clone", ignore=left_out)
    for diff in reversed(DIFFS):
        path, old, new = parse(diff, folder)
        path.write_text(path.read_text(encoding="utf-8").replace(new, old), encoding="utf-8")
    return folder


def parse(diff, folder):
    header, *lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
    return folder / header.removeprefix("---").strip(), old, new


def apply(diff, folder):
    path, old, new = parse(diff, folder)
    source = path.read_text(encoding="utf-8")
    assert source.count(old) == 1, f"the guide no longer fits {path.name}:\n{old}"
    path.write_text(source.replace(old, new), encoding="utf-8")


def run(folder, *command):
    """The exit status, and all that was printed. XLA's flags are left to the command."""
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    environment["PYTHONPATH"] = str(folder)
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def follow(session, folder):
    """Run each `$` line, find the lines after it in its output, and yield its exit status."""
    for command, shown in re.findall(r"^\$ flax-transformer (.*)\n((?:[^$].*\n)*)", session, re.M):
        status, output = run(
            folder, sys.executable, "-m", "flax_transformer", *shlex.split(command)
        )
        for line in shown.splitlines():
            assert line in output, output
        if command.startswith("train"):
            weights = load_file(folder / "runs/scale/model/model.safetensors")
            assert f"{sum(each.size for each in weights.values()):,} parameters" in output, output
            assert {name.rsplit(".")[-1] for name in weights if ".norm." in name} == {"scale"}
        yield status


def test_each_command_does_what_the_guide_says(clone):
    statuses = []
    for kind, text in BLOCKS:
        if kind == "diff":
            apply(text, clone)
        else:
            statuses += follow(text, clone)
    assert statuses == [1, 0, 0, 0, 0, 2]
    assert json.loads((clone / "runs/scale/model/config.json").read_text())["norm"] == "scale"
    assert not (clone / "scale-transformers").exists()


def test_the_linters_and_the_tests_still_pass_after_the_guide(clone):
    for diff in DIFFS:
        apply(diff, clone)
    # The quick tests that go through the settings, and the parity test that the new one gains.
    reading_settings = [
        path
        for path in sorted(clone.glob("tests/**/test_*.py"))
        if re.search(r"\bSETTINGS\b|fields\(|asdict\(|--help|config\.json", path.read_text("utf-8"))
    ]
    pytest_ = [sys.executable, "-m", "pytest", "-n0", "-q"]
    for command in (
        ["make", "lint", f"VENV={sys.prefix}", f"--assume-old={sys.prefix}/.installed-dev"],
        [*pytest_, *reading_settings],
        [*pytest_, "parity_tests/test_stages.py::test_every_stage_agrees[norm=scale]"],
        [*pytest_, "parity_tests", "-k", "a_new_norm or said_to_have"],
    ):
        status, output = run(clone, *command)
        assert status == 0, output
