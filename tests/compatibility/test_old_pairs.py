"""A run of an older format gets its own pairs back."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import flax_transformer as ft
from flax_transformer import runs
from flax_transformer.config import Request
from flax_transformer.data.splitting import UNKNOWN
from tests.data.samples import numbered, raw, sentences

FORMAT_1 = Path(__file__).parent / "format_1"


# Release 0.1 gave these fingerprints. Its split of a repeated corpus had each pair twice.
@pytest.mark.parametrize(
    ("count", "repeats", "fingerprint"),
    [
        (300, 1, "11b6445ef22e97b8c928894cb52b018bb0554cdebbf9310845411deacc5880ec"),
        (300, 2, "c6863cf9fcc6c0bf4dbf438039a96b6b9a315b75bf3325e19b37112c143c6017"),
        pytest.param(
            100_001,
            1,
            "d1935038cdb28d1309270c50fd017b433b0a1366da5279569e85f3c2c729fbe8",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_run_of_format_1_gets_its_old_split_back(count, repeats, fingerprint, tmp_path):
    record = json.loads((FORMAT_1 / "stopped/run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(record | {"fingerprint": fingerprint}))
    record = runs.read_record(tmp_path)
    split = runs.read_split(tmp_path, replace(record, request=Request([numbered(count)] * repeats)))
    assert len(split.training) + repeats * len(split.valid) == repeats * count > len(split.training)
    with pytest.raises(ft.InputError, match="has changed"):
        runs.read_split(tmp_path, replace(record, request=Request([numbered(299)])))


def test_a_base_of_format_1_is_known_by_its_corpus_while_that_is_unchanged(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    pairs = ft.data.read_pairs("pairs.tsv")
    seen = runs.sentences_seen("finished/model")
    assert 0.9 < len(set(seen)) / len(sentences(pairs)) < 1
    assert UNKNOWN[0] not in seen
    Path("pairs.tsv").write_text(raw(pairs[1:]), encoding="utf-8")
    assert runs.sentences_seen("finished").tolist() == UNKNOWN.tolist()
