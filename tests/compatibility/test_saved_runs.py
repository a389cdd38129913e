"""A run's folder saved by a release translates, exports and resumes.

`format_1/` was written by release 0.1 (13f2b44) from synthetic pairs, with no `--valid`. `stopped`
is the command of `finished`, interrupted after step 225 of 240. Their paths were made relative, and
their reports and older checkpoints left out. `expected.json` has that release's results.
"""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import flax_transformer as ft
from flax_transformer.cli import main
from flax_transformer.config import PRESETS
from flax_transformer.runs import read_metrics

SAVED = Path(__file__).parent / "format_1"
EXPECTED = json.loads((SAVED / "expected.json").read_text("utf-8"))


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAVED, tmp_path / "copy"))


def losses(run):
    return [row["loss"] for row in read_metrics(run)]


@pytest.mark.parametrize("run", ["finished", "stopped"])
@pytest.mark.parametrize(("search", "beam"), [("greedy", 1), ("beam", 4)])
def test_it_translates_as_it_did(run, search, beam):
    assert ft.load(run).translate(EXPECTED["texts"], beam) == EXPECTED[run][search]


def test_a_stopped_run_resumes_on_its_own_split_to_the_same_losses(bf16_processor):
    """Its precision is `auto`, which was float32 on every CPU."""
    ft.train(out="stopped", resume=True)
    np.testing.assert_allclose(losses("stopped"), EXPECTED["losses"], rtol=1e-4)
    last = read_metrics("stopped")[-1]
    assert [sample["source"] for sample in last["samples"]] == EXPECTED["valid_samples"]
    assert last["valid_loss"] == pytest.approx(EXPECTED["valid_loss"], rel=1e-4)
    assert ft.load("stopped").translate(EXPECTED["texts"]) == EXPECTED["finished"]["beam"]


def test_a_run_with_no_checkpoint_yet_trains_to_the_losses_of_the_release():
    shutil.rmtree("stopped/state")
    Path("stopped/model/model.safetensors").unlink()
    ft.train(out="stopped", resume=True)
    # Rounding differs from one processor to the next, and grows with the steps.
    np.testing.assert_allclose(losses("stopped")[:20], EXPECTED["losses"][:20], rtol=1e-4)
    assert np.mean(losses("stopped")) == pytest.approx(np.mean(EXPECTED["losses"]), rel=0.03)


def test_resuming_a_finished_run_keeps_its_model():
    ft.train(out="finished", resume=True)
    weights = "finished/model/model.safetensors"
    assert Path(weights).read_bytes() == (SAVED / weights).read_bytes()


def test_a_resume_may_name_newer_settings_at_the_values_that_the_run_had():
    """As `--preset tutorial` does, in a command that is repeated with `--resume`."""
    same = {name: PRESETS["tutorial"][name] for name in ("norm", "variation", "keep_by")}
    assert ft.train(out="finished", resume=True, **same) == Path("finished")
    with pytest.raises(ft.InputError, match=r"--norm rms \(was layer\)"):
        ft.train(out="finished", resume=True, norm="rms")


@pytest.mark.parametrize("run", ["finished", "stopped"])
@pytest.mark.parametrize("library", ["torch", "transformers", "ctranslate2"])
def test_it_exports_to_a_copy_that_passes_its_check(run, library):
    with pytest.raises(SystemExit, match="0"):
        main(["export", run, "--to", library, "--out", "copy"])
    assert Path("copy/config.json").is_file()


@pytest.mark.parametrize("is_touched", [False, True])
def test_a_run_whose_file_now_reads_better_goes_on_unless_that_changed(is_touched, capsys):
    """The release took the header `eng bam` for a pair; a lost first pair stands in for that."""
    pairs = Path("pairs.tsv")
    pairs.write_bytes(pairs.read_bytes().partition(b"\n")[2])
    begun_with(pairs, is_touched)
    if is_touched:
        with pytest.raises(ft.InputError, match="has changed"):
            ft.train(out="stopped", resume=True)
    else:
        assert len(losses(ft.train(out="stopped", resume=True))) == 240
        assert "read its corpus differently" in capsys.readouterr().err


def test_a_run_whose_file_now_reads_the_other_way_keeps_its_direction():
    pairs = ft.data.read_pairs("pairs.tsv")
    Path("pairs.tsv").write_text("".join(f"{b}\t{a}\n" for a, b in pairs), "utf-8")
    begun_with(Path("pairs.tsv"))
    ft.train(out="stopped", resume=True)
    np.testing.assert_allclose(losses("stopped"), EXPECTED["losses"], rtol=1e-4)


def begun_with(corpus, is_touched=False):
    record = Path("stopped/run.json")
    record.write_text(
        json.dumps(json.loads(record.read_text()) | {"data": [str(corpus.resolve())]})
    )
    os.utime(corpus, (0, record.stat().st_mtime + (9 if is_touched else -9)))
