"""Runs of several corpora and directions, from `train` to the report."""

import os
import signal
from dataclasses import replace

import jax
import pytest

import flax_transformer as ft
from flax_transformer import runs
from flax_transformer.data.synthetic.corpora import builtin_pairs
from flax_transformer.jobs.scoring import Validator
from flax_transformer.model import Transformer
from flax_transformer.training import loop
from tests.jobs.making import job_for

PAIRS = builtin_pairs("en-zh", held_out=True)
SIZES = {"embed_dim": 16, "num_layers": 1, "num_heads": 2, "vocab_size": 400}


@pytest.mark.usefixtures("unscored")
def test_each_direction_is_shown_in_the_terminal_the_metrics_and_the_report(tmp_path, capsys):
    mixing = {"languages": "en:zh", "both_ways": True, "tensorboard": True}
    run = ft.train(PAIRS[:40], tmp_path / "run", valid=PAIRS[40:44], steps=1, **mixing, **SIZES)
    shown, (row,) = capsys.readouterr().err, runs.read_metrics(run)
    assert row["valid_loss"] == pytest.approx(
        (row["valid_loss/en:zh"] + row["valid_loss/zh:en"]) / 2
    )
    for name, side in ("en:zh", 0), ("zh:en", 1):
        loss = f"{row[f'valid_loss/{name}']:.3f}"
        assert f"{name}: loss {loss}, BLEU {row[f'bleu/{name}']:.1f}" in shown
        assert f">{name}<" in (page := (run / "report.html").read_text("utf-8")) and loss in page
        sources = {sample["source"] for sample in row["samples"] if sample["set"] == name}
        assert sources and sources <= {pair[side] for pair in PAIRS[40:44]}
    assert "--from en --to zh" in shown
    assert ft.load(run).directed_as(ft.load(run).directed("zh", "en")).direction == ("zh", "en")


@pytest.mark.slow
def test_a_set_scores_among_others_as_it_does_alone(random_params):
    chosen = SIZES | {"steps": 1, "languages": ["en:zh"], "both_ways": True}
    job = job_for(PAIRS[:40], [PAIRS[40:44], PAIRS[50:70]], **chosen)
    params = jax.device_put(random_params(model := Transformer(job.model)))
    together = Validator(job, model)(params).sets
    assert len({own.valid_loss for own in together.values()}) == 4
    for each in job.corpus.valid_sets:
        alone = Validator(replace(job, corpus=replace(job.corpus, valid_sets=[each])), model)(
            params
        )
        assert together[each.name].valid_loss == pytest.approx(alone.valid_loss, rel=1e-5)
        assert together[each.name].samples == alone.samples


@pytest.mark.slow
def test_a_weighted_mixture_resumes_to_the_same_bytes(tmp_path, monkeypatch):
    recipe = SIZES | {"steps": 20, "batch_tokens": 1024, "eval_every": 10, "dropout": 0.1}
    recipe |= {"data": [PAIRS[:60], [pair[::-1] for pair in PAIRS[60:80]]], "both_ways": True}
    recipe |= {"languages": ["en:zh", "zh:en"], "weight": [1, 2]}
    unbroken, step = ft.train(out=tmp_path / "unbroken", **recipe), loop.Loop._step

    def step_then_interrupt(self, *arguments):
        step(self, *arguments)
        if self.state.step == 9:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(loop.Loop, "_step", step_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        ft.train(out=tmp_path / "stopped", **recipe)
    with pytest.raises(ft.InputError, match="these changed: --weight"):
        ft.train(out=tmp_path / "stopped", resume=True, **recipe | {"weight": [2, 1]})
    resumed = ft.train(out=tmp_path / "stopped", resume=True, **recipe)

    def outcome(run):
        rows = [row | {"seconds": None} for row in runs.read_metrics(run)]
        return rows, (run / runs.WEIGHTS).read_bytes()

    assert runs.read_metrics(resumed)[-1]["pairs"] > 2 * 152  # several epochs
    assert outcome(resumed) == outcome(unbroken)
