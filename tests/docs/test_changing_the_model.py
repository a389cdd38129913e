"""Follow docs/changing-the-model.md to the letter, in a copy of the source."""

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


@pytest.fixture
def clone(tmp_path):
    for package in ("flax_transformer", "torch_reference"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=lambda *_: ["__pycache__"])
    return tmp_path


def apply(diff, folder):
    header, *lines = diff.splitlines(keepends=True)
    path = folder / header.removeprefix("---").strip()
    old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
    source = path.read_text(encoding="utf-8")
    assert source.count(old) == 1, f"the guide no longer fits {path.name}:\n{old}"
    path.write_text(source.replace(old, new), encoding="utf-8")
    return path


def run(session, folder):
    """Run each `$` line, find the lines after it in its output, and yield its exit status."""
    for command, shown in re.findall(r"^\$ flax-transformer (.*)\n((?:[^$].*\n)*)", session, re.M):
        result = subprocess.run(
            [sys.executable, "-m", "flax_transformer", *shlex.split(command)],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(folder)},
            capture_output=True,
            text=True,
        )
        for line in shown.splitlines():
            assert line in result.stdout, result.stdout + result.stderr
        yield result.returncode


def test_the_guides_edits_fit_the_source_and_stay_in_four_files(clone):
    assert len({apply(text, clone) for kind, text in BLOCKS if kind == "diff"}) == 4


@pytest.mark.slow
def test_parity_catches_the_mistake_and_the_mended_model_trains(clone):
    statuses = []
    for kind, text in BLOCKS:
        if kind == "diff":
            apply(text, clone)
        else:
            statuses += run(text, clone)
    assert statuses == [1, 0, 0, 0]
    model = clone / "runs" / "rms" / "model"
    assert json.loads((model / "config.json").read_text())["norm"] == "rms"
    weights = load_file(model / "model.safetensors")
    assert {name.rsplit(".")[-1] for name in weights if ".norm." in name} == {"scale"}
