"""docs/porting.md runs, and prints what it shows."""

import re
from pathlib import Path

import jax
import numpy as np
import torch

from tests.porting.ports import with_nnx

PAGE = (Path(__file__).parents[2] / "docs" / "porting.md").read_text(encoding="utf-8")


def loosely(text):
    """Rounding errors vary with the machine, and the page is no Python file."""
    return re.sub(r"\d\.\de[-+]\d\d", "error", re.sub(r"\S+:\d+\.", "line.", text)).split()


def test_the_examples_run_and_print_what_the_page_shows(capsys, monkeypatch, tmp_path):
    with_nnx()
    monkeypatch.chdir(tmp_path)
    page = {"__name__": __name__}
    for kind, text in re.findall(r"```(python|text)\n(.*?)```", PAGE, re.DOTALL):
        if kind == "python":
            exec(compile(text, "port.py", "exec"), page)
        else:
            printed = capsys.readouterr().out
            assert loosely(printed) == loosely(text), printed

    x = torch.tensor(page["x"])
    for actual, expected in [
        (page["linen_output"], page["block"](x)),
        (page["nnx_output"], page["classifier"](x[0])),
        (jax.vmap(page["equinox_model"])(page["x"][1]), page["mlp"](x[1])),
    ]:
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)
