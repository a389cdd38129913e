"""A damaged file of a run is named, or mended; it never gives a wrong result in silence."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import flax_transformer as ft
from flax_transformer import runs

FORMAT_1 = Path(__file__).parents[1] / "compatibility/format_1/finished"
WEIGHTS, TOKENIZER = "model/model.safetensors", "model/tokenizer.json"


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "finished")


@pytest.fixture(params=["format 1", "today's format"])
def run(request, finished, tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "old") if request.param == "format 1" else finished


def edit_json(path, change):
    content = json.loads(path.read_text("utf-8"))
    change(content)
    path.write_text(json.dumps(content), "utf-8")


def zero_half(content):
    return content[: len(content) // 2].ljust(len(content), b"\0")


def write_nans(content):
    return content[:-400] + np.full(100, np.nan, "f4").tobytes()


def save_again_with_zeros(content):
    tensors = safetensors.numpy.load(content)
    for name in sorted(tensors)[: len(tensors) // 2]:
        tensors[name] = 0 * tensors[name]
    return safetensors.numpy.save(tensors)


@pytest.mark.parametrize("damage", [zero_half, write_nans, save_again_with_zeros])
def test_damaged_weights_are_named(run, damage):
    (run / WEIGHTS).write_bytes(damage((run / WEIGHTS).read_bytes()))
    with pytest.raises(ft.InputError, match=r"model\.safetensors is damaged"):
        ft.load(run)


def test_another_runs_tokenizer_is_named(run, tiny_run):
    shutil.copy(tiny_run / TOKENIZER, run / TOKENIZER)
    for opening in (ft.load, lambda run: ft.train(out=run, resume=True)):
        with pytest.raises(ft.InputError, match=r"tokenizer\.json"):
            opening(run)


def test_checksums_notice_what_no_other_check_could(finished):
    def swap_two_tokens(tokenizer):
        vocab = tokenizer["model"]["vocab"]
        vocab["a"], vocab["b"] = vocab["b"], vocab["a"]

    changes = {TOKENIZER: swap_two_tokens, runs.CONFIG: lambda config: config.update(num_heads=4)}
    for name, change in changes.items():
        sound = (finished / name).read_bytes()
        edit_json(finished / name, change)
        with pytest.raises(ft.InputError, match=name):
            ft.load(finished)
        weights = (finished / WEIGHTS).rename(finished / "aside")
        with pytest.raises(ft.InputError, match=name):  # new weights would vouch for the file
            ft.train(out=finished, resume=True)
        weights.rename(finished / WEIGHTS)
        (finished / name).write_bytes(sound.replace(b"\n", b"\r\n"))  # as git may on Windows
    edit_json(finished / runs.CONFIG, lambda config: config.update(longest_output=9))
    assert ft.load(finished).search_config.longest_output == 9


def test_deleted_weights_come_back_from_the_checkpoint(finished, assert_like_unbroken):
    (finished / WEIGHTS).unlink()
    with pytest.raises(ft.InputError, match="--resume"):
        ft.load(finished)
    assert_like_unbroken(ft.train(out=finished, resume=True))


@pytest.mark.parametrize(
    ("gone", "advice"), [("model", "restore the model folder"), ("state", "trains from step 0")]
)
def test_advice_on_missing_weights_is_true(finished, gone, advice):
    (finished / WEIGHTS).unlink()
    shutil.rmtree(finished / gone)
    with pytest.raises(ft.InputError, match=advice):
        ft.load(finished)


def test_every_file_that_a_run_needs_is_guarded_from_outputs(finished):
    unguarded = set(finished.iterdir()) - set(runs.own_paths(finished))
    assert {path.name for path in unguarded} <= {".lock", "report.html"}


@pytest.mark.parametrize("ending", [b"", b'{"step": 99, "loss": 1.0}\n'], ids=["cut", "glued"])
@pytest.mark.usefixtures("unscored")
def test_metrics_cut_in_a_line_are_whole_rows_after_a_resume(stopped, ending):
    lines = (stopped / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (stopped / "metrics.jsonl").write_bytes(b"".join(lines[:4]) + lines[4][:20] + ending)
    ft.train(out=stopped, resume=True)
    rows = map(json.loads, (stopped / "metrics.jsonl").read_text().splitlines())
    assert [row["step"] for row in rows] == [1, 2, 3, 4, *range(8, 21)]


@pytest.mark.parametrize("key", ["data", "valid", "chosen", "settings", "fingerprint", "lr"])
def test_a_key_missing_from_the_record_is_named(run, command, tmp_path, key):
    edit_json(run / "run.json", lambda it: (it if key in it else it["settings"]).pop(key))
    for arguments in (["train", "--resume", "--out"], ["report", "--out", tmp_path / "a.html"]):
        status, _, message = command(*arguments, run)
        assert status == 2 and f"run.json is damaged: it lacks '{key}'" in message


def test_a_key_missing_from_the_config_is_named(run):
    edit_json(run / runs.CONFIG, lambda config: config.pop("num_heads"))
    with pytest.raises(ft.InputError, match=r"config\.json is damaged: it lacks 'num_heads'"):
        ft.load(run)
