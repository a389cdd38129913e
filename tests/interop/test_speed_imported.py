"""`compare --speed` on imported models. Both sides run in this process, and nothing is timed."""

import json
from functools import partial

import pytest
import torch

from flax_transformer.parity.speed import comparison, torch_side
from flax_transformer.parity.speed.flax_side import FlaxSide

pytestmark = pytest.mark.slow


class Local:
    peak_bytes = 1

    def __init__(self, kind, *arguments):
        self.side = kind(*arguments)

    def call(self, method, *arguments):
        return getattr(self.side, method)(*arguments)

    def close(self):
        torch.set_num_threads(1)
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("family", "kind"), [("t5", ["T5"]), ("marian", []), ("multilingual", ["Nllb"])]
)
def test_both_sides_agree(request, cli, pairs, family, kind, monkeypatch, tmp_path):
    monkeypatch.setattr(comparison, "_start_flax", partial(Local, FlaxSide))
    monkeypatch.setattr(comparison, "_start_torch", partial(Local, torch_side.TorchSide))
    monkeypatch.setattr(comparison, "DECODING_SECONDS", 0)
    monkeypatch.setattr(comparison, "MOST_SENTENCES", 16)
    monkeypatch.setattr(torch_side, "TRIAL_SECONDS", 1e-9)
    folder, _, _ = request.getfixturevalue(f"make_{family}")(*kind)
    run, data = tmp_path / "run", tmp_path / "pairs.tsv"
    data.write_text("".join(f"{source}\t{target}\n" for source, target in pairs), encoding="utf-8")
    assert cli("import", folder, "--out", run).status == 0

    options = "--data", data, "--languages", "en:zh", "--steps", 4, "--dropout", 0, "--json"
    result = cli("compare", "--speed", run, *options)
    assert result.status == 0, result
    found = json.loads(result.out)
    assert found["flax"]["losses"] == pytest.approx(found["torch"]["losses"], abs=1e-3)
    assert found["same_translations"] == found["sentences"] > 0
