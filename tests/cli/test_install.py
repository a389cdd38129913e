import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_trains_outside_the_checkout(tmp_path, route):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    package = f"git+{ROOT.as_uri()}"
    if route == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, package], check=True)
        (package,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    subprocess.run([*pip, "install", "--no-deps", "--target", site, package], check=True)

    # With -S, Python finds the dependencies but not the editable install of the checkout.
    paths = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    command = [sys.executable, "-S", site / "bin/flax-transformer"]
    for arguments in (["train", "--steps", "3", "--out", "run"], ["trace"]):
        environment = os.environ | {"PYTHONPATH": paths}
        subprocess.run([*command, *arguments], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "run/model/model.safetensors").is_file()
    assert (tmp_path / "run/report.html").is_file()
