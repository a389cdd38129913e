"""The twin on its own."""

import itertools
import json
import shutil
import subprocess
import sys
from dataclasses import asdict, fields
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import torch_reference
from flax_transformer import config
from flax_transformer.config.search import SAVED_SEARCH
from torch_reference import config as twin_config
from torch_reference.decoding.search import beam_search, greedy_search

SIZES = {"embed_dim": 8, "num_heads": 2, "num_layers": 1}
SRC = torch.tensor([[3, 4, 3, 2], [4, 2, 1, 1]])


@pytest.fixture
def model():
    torch.manual_seed(0)
    return torch_reference.create_model(5, 5, device="cpu", **SIZES).eval()


def test_a_copy_under_another_name_runs_without_jax(tmp_path):
    shutil.copytree(Path(torch_reference.__file__).parent, tmp_path / "mine")
    script = """
import sys, torch, mine, mine.training.step, mine.decoding.search
ids = torch.tensor([[0, 3]])
print(tuple(mine.create_model(5, 7, embed_dim=8, num_layers=1)(ids, ids).shape))
print({"jax", "flax", "flax_transformer", "torch_reference"} & sys.modules.keys())
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.stdout.decode().splitlines() == ["(1, 2, 7)", "set()"], done.stderr


def test_the_settings_have_the_flax_names_and_defaults():
    def defaults(kind):
        return {each.name: each.default for each in fields(kind)}

    assert defaults(twin_config.ModelConfig) == defaults(config.ModelConfig)
    saved = {name: defaults(config.SearchConfig)[name] for name in SAVED_SEARCH}
    assert defaults(twin_config.SearchConfig) == saved
    assert defaults(config.TextConfig).keys() <= twin_config.TEXT_SETTINGS
    assert defaults(twin_config.TrainConfig).items() <= defaults(config.TrainConfig).items()


@pytest.mark.parametrize("wrong", [{"num_heads": 3}, {"positions": "nowhere"}, {"dropout": 1}])
def test_a_wrong_setting_is_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        torch_reference.create_model(5, 5, **SIZES | wrong)


@pytest.mark.parametrize(("src_vocab_size", "tables"), [(5, 1), (6, 2)])
def test_tie_weights_ties_what_the_vocabularies_allow(src_vocab_size, tables):
    def count(model):
        return sum("embedding" in name for name, _ in model.named_parameters())

    model = torch_reference.create_model(src_vocab_size, 5, tie_embeddings=False, **SIZES)
    assert count(model) == 3
    model.tie_weights()
    assert count(model) == tables


def save(model, folder, tensors):
    (folder / "config.json").write_text(json.dumps({"format_version": 1, **asdict(model.config)}))
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_a_loaded_model_gives_the_same_logits(model, tmp_path):
    loaded = torch_reference.load(save(model, tmp_path, dict(model.named_parameters())))
    assert torch.equal(loaded(SRC, SRC), model(SRC, SRC))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [("encoder.norm.bias", None), ("encoder.norm.bias", torch.ones(1)), ("stray", torch.ones(1))],
)
def test_loading_names_a_wrong_tensor(model, tmp_path, name, tensor):
    tensors = dict(model.named_parameters()) | {name: tensor}
    save(model, tmp_path, {key: value for key, value in tensors.items() if value is not None})
    with pytest.raises(ValueError, match=name):
        torch_reference.load(tmp_path)


def test_a_loaded_model_searches_with_its_saved_settings(model, tmp_path):
    config = save(model, tmp_path, dict(model.named_parameters())) / "config.json"
    saved = {"forced_first_id": 4, "longest_output": 1, "language_pair": "en:zh"}
    config.write_text(json.dumps(json.loads(config.read_text()) | saved))
    loaded = torch_reference.load(tmp_path)
    assert [best.ids[0] for (best,) in beam_search(loaded, SRC)] == [4, 4]
    assert [best.ids for best in greedy_search(loaded, SRC)] == [[4], [4]]


def log_probs(model, row, ids):
    return model(SRC[row, None], torch.tensor([[0, *ids[:-1]]]))[0].log_softmax(-1)


def test_greedy_takes_the_likeliest_allowed_token_each_time(model):
    for row, found in enumerate(greedy_search(model, SRC, [6, 3])):
        assert found.ids == (2 + log_probs(model, row, found.ids)[:, 2:].argmax(-1)).tolist()
        assert found.ids[-1] == 2 or len(found.ids) == [6, 3][row]


@pytest.mark.parametrize("penalty", [0.0, 1.0])
def test_a_beam_as_wide_as_the_search_equals_brute_force(model, penalty):
    def score(row, ids):
        return log_probs(model, row, ids)[range(len(ids)), ids].sum().item() / len(ids) ** penalty

    every = [[*words, 2] for n in range(4) for words in itertools.product([3, 4], repeat=n)]
    for row, found in enumerate(beam_search(model, SRC, [4, 4], 8, 3, penalty)):
        best = sorted(every, key=lambda ids: -score(row, ids))[:3]
        assert [each.ids for each in found] == best
        assert [each.score for each in found] == pytest.approx([score(row, b) for b in best], 1e-5)
