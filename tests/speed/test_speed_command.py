"""`compare --speed`. Nothing here depends on how long anything takes."""

import json
import math
import os
import shutil
from collections import namedtuple
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from flax_transformer import runs
from flax_transformer.errors import InputError
from flax_transformer.interop.twin import to_torch
from flax_transformer.parity.speed import comparison, turns
from flax_transformer.parity.speed.comparison import job_for, workload_of
from flax_transformer.parity.speed.process import Remote
from flax_transformer.parity.speed.results import Measured, SpeedComparison

FLAX = Measured("jax", 12.0, [5.0, 4.0, 3.0], [200, 210, 220], [90, 100, 110], 700_000_000)
TORCH = Measured("torch", 3.0, [5.0, 4.0, 3.05], [100, 105, 100], [200, 200, 200], 400_000_000)
FOUND = SpeedComparison(
    FLAX, TORCH, "CPU", "a model", 1e6, 0.02, 10, 9, [("<b>\x1b[2J", "甲", "乙")]
)


def test_the_figures_are_medians_and_the_ratios_are_taken_round_by_round():
    figures = FOUND.to_dict()
    names = "tokens_per_second", "first_step_seconds", "peak_bytes", "sentences_per_second"
    assert [figures["flax"][name] for name in names] == [210, 12, 700_000_000, 100]
    assert [figures["torch"][name] for name in names] == [100, 3, 400_000_000, 200]
    assert figures["training_ratio"] == {"median": 2, "low": 2, "high": 2.2}
    assert (figures["ok"], figures["busy"]) == (True, False)
    assert "trains 2.00 (2.00 to 2.20) times as fast as PyTorch, and decodes 0.50" in str(FOUND)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"others_cpu_share": 0.4}, "other programs took 40%"),
        ({"torch": replace(TORCH, training=[100, 50, 100])}, "changed 2.0-fold"),
    ],
)
def test_a_busy_machine_is_named(change, cause, tmp_path):
    found = replace(FOUND, **change)
    assert found.to_dict()["busy"]
    assert cause in str(found)
    assert cause in found.write_page(tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("last", [3.2, math.nan])
def test_loss_curves_that_part_fail_the_comparison(last, command, monkeypatch):
    found = replace(FOUND, torch=replace(TORCH, losses=[5.0, 4.0, last]))
    monkeypatch.setattr(comparison, "compare_speed", lambda *_: found)
    status, output, _ = command("compare", "--speed", "--json")
    assert (status, json.loads(output, parse_constant=pytest.fail)["ok"]) == (1, False)
    assert "The loss curves differ" in str(found)


@pytest.mark.parametrize(("steps", "gap", "ok"), [(4, 0.3, True), (4, 1, False), (100, 0.3, False)])
def test_dropout_excuses_a_small_gap_only_in_a_short_run(steps, gap, ok):
    flax, torch = replace(FLAX, losses=[5.0] * steps), replace(TORCH, losses=[5.0 + gap] * steps)
    assert replace(FOUND, flax=flax, torch=torch, dropout=0.1).ok == ok


def test_a_sentence_stays_text_in_the_terminal_and_on_the_page(tmp_path):
    assert "<b>\\x1b[2J" in str(FOUND)
    assert "&lt;b&gt;\x1b" in FOUND.write_page(tmp_path / "page.html").read_text(encoding="utf-8")


def test_turns_alternate():
    assert list(turns.take_turns("ab", 2)) == [(0, "a"), (0, "b"), (1, "b"), (1, "a")]


def test_cpu_time_that_is_neither_idle_nor_ours_went_to_others(monkeypatch):
    core = namedtuple("Core", "user idle")
    child = SimpleNamespace(cpu_times=lambda: (3, 1, 99))
    process = SimpleNamespace(
        cpu_affinity=lambda: [0, 2], children=lambda: [child], cpu_times=lambda: (5, 1, 99)
    )
    cores = [core(10, 10), core(20, 0), core(15, 5)]
    machine = SimpleNamespace(Process=lambda: process, cpu_times=lambda percpu: cores)
    monkeypatch.setattr(turns, "psutil", machine)
    assert turns.cpu_seconds() == (15, 40)


def test_a_process_has_its_own_environment_and_its_death_is_named():
    with closing(Remote("Peer", "importlib:import_module", {"SIDE": "peer"}, "os")) as peer:
        peer.call("write", 1, b"what a library prints is no answer")
        assert peer.call("getenv", "SIDE") == "peer"
        assert "SIDE" not in os.environ
        with pytest.raises(InputError, match="Peer's process stopped"):
            peer.call("_exit", 1)


def test_a_run_trains_on_from_its_weights_on_its_own_pairs(tiny_run, tmp_path):
    work = workload_of(job_for(tiny_run, [], {"batch_tokens": 256, "dropout": 0.25}), steps=3)
    saved = runs.load_model(tiny_run)
    np.testing.assert_equal(work.weights, to_torch(saved.config, saved.params))
    assert work.train.lr < runs.read_settings(tiny_run)["lr"]
    assert (len(work.batches), work.model.dropout) == (3, 0.25)
    assert all(batch.count_tokens() <= 256 for batch in work.batches)

    shutil.copytree(tiny_run / "model", tmp_path / "imported/model")
    with pytest.raises(InputError, match="give --data"):
        job_for(tmp_path / "imported", [], {})


def test_options_that_would_be_ignored_are_refused(command, tiny_run):
    status, _, errors = command("compare", "--optimizer", "muon")
    assert (status, "add --speed" in errors) == (2, True)
    status, _, errors = command("compare", "--speed", tiny_run, "--vocab-size", 300)
    assert (status, "leave out --vocab-size" in errors) == (2, True)


@pytest.mark.slow
def test_both_frameworks_find_the_same_losses_and_translations(command, tiny_corpus, tmp_path):
    sizes = ["--embed-dim", 32, "--num-layers", 1, "--vocab-size", 500, "--dropout", 0]
    options = ["--speed", "--data", tiny_corpus, "--steps", 20, "--out", tmp_path / "page.html"]
    status, output, _ = command("compare", *options, *sizes, "--json")
    found = json.loads(output)
    assert status == 0
    assert len(found["flax"]["losses"]) == 20
    assert found["flax"]["losses"] == pytest.approx(found["torch"]["losses"], abs=1e-3)
    assert found["same_translations"] == found["sentences"] > 0
    assert min(found["flax"]["peak_bytes"], found["torch"]["peak_bytes"]) > 1e7
    assert (tmp_path / "page.html").exists()
