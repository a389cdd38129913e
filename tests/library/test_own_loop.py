"""The public names with which a user writes a training loop."""

import json
import math
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import torch

import flax_transformer as ft
import torch_reference
from flax_transformer.config import TrainConfig
from flax_transformer.data import batches_of, read_pairs, train_tokenizer
from flax_transformer.training import create_optimizer, mean_loss
from flax_transformer.training.state import init_state
from flax_transformer.training.step import train_step

EXAMPLE = Path(__file__).parents[2] / "examples/own_loop.py"


@pytest.fixture(scope="module")
def translator(tiny_run):
    return ft.load(tiny_run)


@pytest.fixture(scope="module")
def pairs(tiny_corpus):
    return read_pairs(tiny_corpus)


@pytest.mark.parametrize(
    ("steps", "bleu"), [(50, 0), pytest.param(500, 30, marks=pytest.mark.slow)]
)
def test_the_example_trains_a_run_that_the_commands_open(
    steps, bleu, tmp_path, monkeypatch, command
):
    source, script = EXAMPLE.read_text("utf-8"), tmp_path / EXAMPLE.name
    assert "STEPS = 500\n" in source
    script.write_text(source.replace("STEPS = 500", f"STEPS = {steps}"), "utf-8")
    monkeypatch.setattr(sys, "argv", [str(script), str(tmp_path / "run")])
    held_out = runpy.run_path(str(script))["held_out"]
    (tmp_path / "test.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in held_out), "utf-8")
    scores = json.loads(command("evaluate", tmp_path / "run", tmp_path / "test.tsv", "--json")[1])
    assert scores["bleu"] > bleu
    assert command("report", tmp_path / "run", "--out", tmp_path / "report.html")[0] == 0
    assert len(EXAMPLE.read_text("utf-8").splitlines()) < 50


def test_batches_hold_each_pair_once_an_epoch(pairs):
    tokenizer = train_tokenizer(pairs, vocab_size=400)
    for size in ({"batch_tokens": 300}, {"batch_pairs": 64}):
        seen = [
            (tokenizer.decode(src[here == number]), tokenizer.decode(labels[there == number]))
            for batch in batches_of(pairs, tokenizer, epochs=2, **size)
            for src, _, labels, here, there in zip(*batch, strict=True)
            for number in range(1, here.max() + 1)
        ]
        assert sorted(seen) == sorted(2 * pairs)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_loss_and_the_optimizer_take_the_steps_of_train(translator, pairs, optimizer):
    model = ft.create_model(**vars(translator.model.config) | {"dropout": 0.0})
    batch = next(batches_of(pairs, translator.tokenizer, batch_tokens=128))
    settings = {"optimizer": optimizer, "lr": 0.01, "warmup": 0.25, "adam_eps": 1e-4}
    config, own = TrainConfig(steps=4, **settings), create_optimizer(4, **settings)

    @jax.jit
    def step(params, moments):
        loss, gradients = jax.value_and_grad(mean_loss, 1)(model, params, batch)
        updates, moments = own.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments, loss

    params = translator.params
    state, moments = init_state(params, config), own.init(params)
    for number in range(4):
        params, moments, loss = step(params, moments)
        state, metrics = train_step(model, config, state, batch, np.float32(number / 4))
        assert float(loss) == pytest.approx(float(metrics.loss), rel=1e-4)


def test_scores_are_the_exported_twins_log_probabilities(translator, tiny_run, pairs, tmp_path):
    twin = torch_reference.load(ft.export(tiny_run, to="torch", out=tmp_path / "twin")).eval()
    some = [*pairs[:40], (pairs[0][0] * 3, ""), ("word " * 300, "长"), pairs[0]]
    scores = translator.score(some)
    assert scores.pop(-2) == -math.inf and some.pop(-2)
    for pair, score in zip(some, scores, strict=True):
        source, labels = translator.tokenizer.encode(pair)
        logits = twin(torch.tensor([source]), torch.tensor([[0, *labels[:-1]]]))[0]
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels), reduction="sum")
        assert score == pytest.approx(-loss.item(), rel=1e-4)
    assert translator.score([]) == []


@pytest.mark.parametrize("penalty", [1, 2])
def test_search_lists_the_best_first_and_agrees_with_translate(translator, pairs, penalty):
    texts = [source for source, _ in pairs[:20]]
    found = translator.search(texts, n_best=3, length_penalty=penalty)
    assert [best.text for best, *_ in found] == translator.translate(texts, length_penalty=penalty)
    assert all(a.score >= b.score >= c.score for a, b, c in found)


def test_saved_weights_come_back_whole(translator, tmp_path):
    parts = translator.model, {"params": translator.params}, translator.tokenizer
    run = ft.Translator.from_weights(*parts).save(tmp_path / "run")
    jax.tree.map(np.testing.assert_array_equal, ft.load(run).params, translator.params)
    with pytest.raises(ft.InputError, match="already holds"):
        translator.save(run)


def test_mistakes_are_named(translator, pairs, tiny_corpus):
    model, params, tokenizer = translator.model, translator.params, translator.tokenizer
    other = ft.create_model(**vars(model.config) | {"ff_dim": 7})
    broken = jax.tree.map(lambda leaf: leaf * np.nan, params)
    batch = next(batches_of(pairs, tokenizer))
    for call, arguments, message in [
        (mean_loss, (model, params, batch._replace(labels=batch.labels + 5000)), "labels holds"),
        (ft.Translator.from_weights, (other, params, tokenizer), r"contract.*, not \(7, 32\)"),
        (ft.Translator.from_weights, (model, broken, tokenizer), "not finite"),
        (ft.Translator.from_weights, (model, params, train_tokenizer(pairs, 600)), "tokenizer"),
        (translator.evaluate, ("test.tsv",), "read_pairs"),
        (translator.evaluate, ([],), "no pairs"),
        (translator.score, (pairs[0],), "pair 1"),
        (lambda: create_optimizer(9, rate=1), (), "not rate"),
        (lambda: read_pairs(tiny_corpus, colums="1,2"), (), "not colums"),
        (lambda: batches_of(pairs, tokenizer, max_length=2), (), "at most 2 tokens"),
    ]:
        with pytest.raises(ft.InputError, match=message):
            call(*arguments)


def test_dir_lists_what_is_public():
    assert all(hasattr(ft, name) for name in dir(ft))
    assert {"train", "export", "data", "training"} <= set(dir(ft))
