import json
import re

import jax
import numpy as np
import pytest

import flax_transformer as ft
from flax_transformer.explaining.stages import describe_stages, record


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"), [("bart", {}), ("marian", {}), ("marian", {"separate": True})]
)
def test_an_imported_model_is_explained(request, cli, tmp_path, family, settings):
    folder, _, _ = request.getfixturevalue(f"make_{family}")(**settings)
    run, page, text = tmp_path / "run", tmp_path / "page.html", "He wants tea."
    assert cli("import", folder, "--out", run).status == 0
    assert cli("explain", run, text, "--out", page).status == 0
    facts, _ = json.loads(re.search('text/json">(.*?)</script>', page.read_text("utf-8"))[1])
    assert [facts["translation"]] == ft.load(run).translate([text])
    assert max(stage["error"] for stage in facts["stages"]) < 1e-4
    assert facts["stages"][1]["formula"][-1] == "result = norm(x + output)"


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"positions": "rotary", "qk_norm": True, "gated": True}, {"positions": "relative"}]
)
def test_the_pages_arithmetic_gives_the_scores(make_run, settings):
    translator = ft.load(make_run(**settings))
    model, params = translator.model, translator.params
    calls = record(model, params, np.array([[5, 6, 7, 2]]), np.array([[0, 8, 9]]))
    stages = describe_stages(model, params, jax.device_get(calls), [8, 9, 2])["stages"]
    attending = [stage for stage in stages if "attention" in stage]
    assert len(attending) == 3 and max(stage["error"] for stage in stages) < 1e-4
    for stage in attending:
        query, key = (stage["tensors"][it].reshape(-1, 3, 4) for it in ("query", "key"))
        scores = np.einsum("qhd,khd->hqk", query, key) / 2 + stage["attention"].get("bias", 0)
        np.testing.assert_allclose(scores, stage["attention"]["scores"], atol=1e-5)
