import errno
import json
import os
import resource
import shutil
import signal
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import flax_transformer as ft
from flax_transformer import api, runs
from flax_transformer.fast.training.stepper import Stepper
from flax_transformer.jobs import run as running
from flax_transformer.jobs.scoring import Validator
from flax_transformer.runs import folder
from flax_transformer.training import loop
from flax_transformer.training.scores import Scores
from flax_transformer.training.signals import deferred_stop

FORMAT_1 = Path(__file__).parent / "format_1"


def contents(run):
    files = (path for path in run.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def test_ctrl_c_saves_and_resuming_gives_the_same_bytes(stopped, assert_like_unbroken):
    assert sorted(path.name for path in (stopped / "state").iterdir()) == ["4", "7"]
    assert len(ft.load(stopped).translate(["Hello."], beam=1)) == 1
    assert_like_unbroken(ft.train(out=stopped, resume=True))


def test_resuming_a_finished_run_changes_nothing(unbroken, tmp_path, recipe, assert_like_unbroken):
    run = shutil.copytree(unbroken, tmp_path / "run")
    assert_like_unbroken(ft.train(out=run, resume=True, **recipe))


def flip_bits(checkpoint):
    largest = max(contents(checkpoint).items(), key=lambda item: len(item[1]))
    damaged = bytearray(largest[1])
    for place in range(0, len(damaged), 500):  # in many places, since some bytes are never read
        damaged[place] ^= 0xFF
    largest[0].write_bytes(damaged)


def truncate(checkpoint):
    for path, content in contents(checkpoint).items():
        path.write_bytes(content[: len(content) // 2])


@pytest.mark.parametrize("damage", [flip_bits, truncate])
@pytest.mark.usefixtures("unscored")
def test_a_damaged_checkpoint_falls_back(stopped, damage, capsys, assert_like_unbroken):
    damage(stopped / "state/7")
    assert_like_unbroken(ft.train(out=stopped, resume=True))
    messages = capsys.readouterr().err
    assert "7 is damaged" in messages
    assert "resuming after step 4" in messages


def test_with_every_checkpoint_damaged_nothing_is_lost(stopped):
    truncate(stopped / "state")
    before = contents(stopped)
    with pytest.raises(ft.InputError, match="--init-from"):
        ft.train(out=stopped, resume=True)
    assert contents(stopped) == before


@pytest.mark.parametrize("emptied", [False, True])
def test_without_checkpoints_a_run_is_not_trained_again_over_its_model(stopped, emptied):
    shutil.rmtree(stopped / "state")
    if emptied:
        (stopped / "state").mkdir()
    before = contents(stopped)
    with pytest.raises(ft.InputError, match=r"state is missing or empty.*--init-from"):
        ft.train(out=stopped, resume=True)
    assert contents(stopped) == before


def test_a_model_of_a_newer_format_is_neither_resumed_nor_called_unfinished(tmp_path):
    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    (run / "model/config.json").write_text('{"format_version": 99}')
    (run / "model/model.safetensors").unlink()
    with pytest.raises(ft.InputError, match="format_version 99, newer"):
        ft.train(data=FORMAT_1 / "pairs.tsv", out=run, resume=True)
    with pytest.raises(ft.InputError, match="format_version 99, newer"):
        ft.load(run)


@contextmanager
def files_no_larger_than(size):
    """The system then fails a longer write part-way, as it does on a full disk."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Orbax's writers
def test_a_full_disk_leaves_the_checkpoint_whole(stopped, monkeypatch, assert_like_unbroken):
    before, save = contents(stopped / "state"), loop.save_checkpoint
    with monkeypatch.context() as patch, pytest.raises(ft.InputError, match="no space is left"):
        patch.setattr(loop, "save_checkpoint", files_no_larger_than(5000)(save))
        ft.train(out=stopped, resume=True)
    assert before.items() <= contents(stopped / "state").items()
    assert_like_unbroken(ft.train(out=stopped, resume=True))


def test_a_checkpoint_that_cannot_fit_is_not_begun(stopped, monkeypatch):
    before = contents(stopped / "state")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=1000))
    with pytest.raises(ft.InputError, match=r"it needs .* MB.*no space is left"):
        ft.train(out=stopped, resume=True)
    assert contents(stopped / "state") == before


def test_a_full_disk_leaves_the_model_whole(stopped, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(stopped)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ft.InputError, match="no space is left"):
        runs.write_weights(stopped, {"other": np.ones(3)})
    assert contents(stopped) == before


def test_nothing_is_overwritten(stopped, recipe, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/thesis.txt").write_text("mine")
    (tmp_path / "other.tsv").write_text("a b\tc d\ne f\tg h\ni j\tk l\n")
    before = contents(tmp_path)
    for arguments, message in [
        ({"out": stopped, **recipe}, "--resume"),
        ({"out": tmp_path / "notes", **recipe}, "already holds files"),
        ({"out": tmp_path / "notes/thesis.txt", **recipe}, "is a file"),
        ({"out": tmp_path / "notes", "resume": True}, "no run to resume"),
        ({"out": stopped, "resume": True, "lr": 0.5}, r"--lr 0.5 \(was 0.01\)"),
        ({"out": stopped, "resume": True, "data": tmp_path / "other.tsv"}, "data has changed"),
    ]:
        with pytest.raises(ft.InputError, match=message):
            ft.train(**arguments)
    with runs.claimed(stopped, resume=True), pytest.raises(ft.InputError, match="another process"):
        ft.train(out=stopped, resume=True)
    assert contents(tmp_path) == before


def test_each_run_without_a_name_gets_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({folder._new_folder() for _ in range(3)}) == 3


def test_a_run_that_fails_before_its_first_step_leaves_no_folder(tmp_path):
    with pytest.raises(ft.InputError, match=r"missing\.tsv"):
        ft.train(data=tmp_path / "missing.tsv", out=tmp_path / "run")
    assert list(tmp_path.iterdir()) == []


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_model(stopped, monkeypatch):
    before, step = contents(stopped / "model") | contents(stopped / "state"), loop.Loop._step

    def poisoned(self, *arguments):
        params = jax.tree.map(lambda leaf: leaf * np.nan, self.stepper.state.params)
        self.stepper.state = self.stepper.state._replace(params=params)
        step(self, *arguments)

    monkeypatch.setattr(loop.Loop, "_step", poisoned)
    with pytest.raises(ft.InputError, match=r"not finite at step 8.*--lr"):
        ft.train(out=stopped, resume=True)
    assert contents(stopped / "model") | contents(stopped / "state") == before


def test_running_out_of_memory_names_the_option_to_lower(stopped, recipe, tmp_path, monkeypatch):
    with pytest.raises(ft.InputError, match=r"out of memory.*--embed-dim"):
        ft.train(out=tmp_path / "huge", **recipe | {"embed_dim": 2**20})
    monkeypatch.setattr(loop.Loop, "_step", lambda *_: jax.numpy.zeros(2**45).block_until_ready())
    with pytest.raises(ft.InputError, match=r"out of memory.*--batch-tokens"):
        ft.train(out=stopped, resume=True)


@pytest.mark.parametrize(("keep_by", "kept"), [("loss", 0), ("bleu", 1), ("chrf", 2)])
@pytest.mark.usefixtures("unscored")
def test_patience_stops_a_run_and_the_best_model_is_kept(
    recipe, keep_by, kept, tmp_path, monkeypatch
):
    scores, seen = iter([(1, 5, 10), (2, 9, 20), (3, 8, 30), (4, 7, 25), (5, 50, 5)]), []

    def scripted(self, params):
        seen.append(jax.tree.map(np.array, params))
        return Scores(*next(scores), [])

    monkeypatch.setattr(Validator, "__call__", scripted)
    changes = {"eval_every": 2, "patience": 2, "keep_by": keep_by}
    run = ft.train(out=tmp_path / "run", **recipe | changes)
    assert runs.read_metrics(run)[-1]["step"] == 2 * (kept + 3)
    jax.tree.map(np.testing.assert_array_equal, runs.load_model(run).params, seen[kept])


@pytest.mark.usefixtures("unscored")
def test_epochs_see_each_pair_once_and_tensorboard_gets_the_numbers(recipe, tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    pairs = [line.split("\t") for line in recipe["data"].read_text("utf-8").splitlines()]
    changes = {"data": iter(pairs[:150]), "valid": pairs[150:160], "steps": None, "epochs": 2}
    run = ft.train(out=tmp_path / "run", tensorboard=True, **recipe | changes)
    rows = runs.read_metrics(run)
    assert rows[-1]["pairs"] == 300

    (file,) = (run / "tensorboard").iterdir()
    data, losses = file.read_bytes(), []
    while data:  # each record: its length, a checksum, an event, a checksum
        end = 12 + int.from_bytes(data[:8], "little")
        values = Event.FromString(data[12:end]).summary.value
        losses += [value.simple_value for value in values if value.tag == "loss"]
        data = data[end + 4 :]
    assert losses == [row["loss"] for row in rows]


@pytest.mark.usefixtures("unscored")
def test_fine_tuning_starts_from_the_model_and_keeps_its_architecture(unbroken, recipe, tmp_path):
    options = {"data": recipe["data"], "init_from": unbroken, "steps": 2, "batch_tokens": 1024}
    with pytest.raises(ft.InputError, match="leave out --embed-dim"):
        ft.train(out=tmp_path / "run", embed_dim=64, **options)
    run = ft.train(out=tmp_path / "run", **options)
    assert runs.read_metrics(run)[0]["loss"] < runs.read_metrics(unbroken)[0]["loss"] - 0.5
    tokenizer = "model/tokenizer.json"
    assert (run / tokenizer).read_bytes() == (unbroken / tokenizer).read_bytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "format_version 99, newer"),
        ({"num_layers": 2}, "another .*config.json"),
        ({"colour": "red"}, "damaged"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(stopped, change, message):
    config = stopped / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ft.InputError, match=message):
        ft.load(stopped)


def test_cut_off_weights_are_refused(stopped):
    weights = stopped / "model/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ft.InputError, match=r"model\.safetensors is damaged"):
        ft.load(stopped)


@pytest.mark.slow
def test_a_folder_of_format_1_translates_and_resumes(tmp_path):
    """The folder holds random weights: its one step was the warm-up's first, at a rate of 0."""
    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    expected = json.loads((FORMAT_1 / "expected.json").read_text("utf-8"))
    translator = ft.load(run)
    greedy = replace(translator.search_config, beam=1)  # `translate` would stop its loop
    ((best,),) = translator.engine.search(translator.tokenizer.encode([expected["text"]]), greedy)
    assert translator.tokenizer.decode(best.ids).strip() == expected["translation"]
    weights = translator.attention_maps(expected["text"], expected["target"]).weights
    np.testing.assert_allclose(weights["cross"][0, 0], expected["cross_attention"], atol=1e-4)

    ft.train(data=FORMAT_1 / "pairs.tsv", out=run, resume=True)
    losses = [row["loss"] for row in runs.read_metrics(run)]
    np.testing.assert_allclose(losses, expected["losses"], rtol=1e-3)


def test_a_run_that_fails_at_its_first_step_leaves_nothing(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(loop.Loop, "_step", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ft.train(out=tmp_path / "run", tensorboard=True, **recipe)
    assert list(tmp_path.iterdir()) == []


def test_the_first_ctrl_c_says_that_it_is_saving(capsys):
    with pytest.raises(KeyboardInterrupt), deferred_stop():
        signal.raise_signal(signal.SIGINT)
        assert "saving" in capsys.readouterr().err


@pytest.mark.usefixtures("unscored")
def test_minutes_end_a_run_in_time_with_its_schedule_complete(recipe, tmp_path, monkeypatch):
    """On a clock by which a step takes a second, a validation five, and all else no time."""
    clock = SimpleNamespace(now=1000.0)
    for module in (api, running):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def taking(seconds, owner, name):
        work = getattr(owner, name)

        def slowly(*arguments):
            clock.now += seconds
            return work(*arguments)

        monkeypatch.setattr(owner, name, slowly)

    taking(1, Stepper, "step")
    taking(5, Validator, "__call__")
    timed = {"steps": None, "eval_every": None, "checkpoint_every": None, "minutes": 3}
    rows = runs.read_metrics(ft.train(out=tmp_path / "run", **recipe | timed))
    assert 160 <= clock.now - 1000 <= 180
    assert len(rows) >= 150 and sum("bleu" in row for row in rows) == 3 and "bleu" in rows[-1]
    rates = [row["lr"] for row in rows]
    assert max(rates) == pytest.approx(recipe["lr"], rel=0.02) and rates[-1] < max(rates) / 100
    assert rows[-1]["loss"] < 0.8 * rows[0]["loss"]
    assert ft.load(tmp_path / "run").translate(["He has a dog."], 1) != [""]
