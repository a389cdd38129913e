"""A run's folder saved by a release translates, exports and resumes.

Each `format_N/` was written from synthetic pairs, with no `--valid`, by the release that had that
format. `stopped` is the command of `finished`, interrupted 15 steps before its end. Paths were
made relative, and reports and older checkpoints left out. `expected.json` has that release's
results. The corpus of format 2 holds copies, and sentences that differ only in case.
"""

import json
import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import flax_transformer as ft
from flax_transformer.cli import main
from flax_transformer.config import PRESETS, Request
from flax_transformer.runs import final_score, read_metrics, read_record, read_split
from tests.data.samples import numbered

BOTH = pytest.mark.parametrize("saved", ["format_1", "format_2"], indirect=True)


@pytest.fixture(autouse=True)
def saved(request, tmp_path, monkeypatch):
    """The test runs in a copy of this folder."""
    folder = Path(__file__).parent / getattr(request, "param", "format_1")
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    return folder


@pytest.fixture
def expected(saved):
    return json.loads((saved / "expected.json").read_text("utf-8"))


def searched(run, texts, beam):
    """What the model writes. `translate` would search again where these small models loop."""
    translator = ft.load(run)
    assert all(translator.translate(texts, beam))
    search = replace(translator.search_config, beam=beam)
    found = translator.engine.search(translator.tokenizer.encode(texts), search)
    return [translator.tokenizer.decode(best.ids).strip() for best, *_ in found]


def losses(run):
    return [row["loss"] for row in read_metrics(run)]


@BOTH
@pytest.mark.parametrize("run", ["finished", pytest.param("stopped", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("search", "beam"), [("greedy", 1), ("beam", 4)])
def test_it_translates_as_it_did(run, search, beam, expected):
    assert searched(run, expected["texts"], beam) == expected[run][search]


@BOTH
def test_a_stopped_run_resumes_on_its_own_split_to_the_same_losses(
    bf16_processor, expected, request
):
    """Format 1's precision is `auto`, which was float32 on every CPU."""
    ft.train(out="stopped", resume=True)
    np.testing.assert_allclose(losses("stopped"), expected["losses"], rtol=1e-4)
    last = read_metrics("stopped")[-1]
    assert [sample["source"] for sample in last["samples"]] == expected["valid_samples"]
    assert last["valid_loss"] == pytest.approx(expected["valid_loss"], rel=1e-4)
    assert searched("stopped", expected["texts"], 4) == expected["finished"]["beam"]
    request.getfixturevalue("unscored")
    assert len(losses(ft.train(out="stopped", resume=True, steps=250))) == 250  # in today's format


@pytest.mark.parametrize("saved", ["format_2"], indirect=True)
@pytest.mark.usefixtures("unscored")
def test_a_stopped_lora_run_resumes_to_the_same_losses_without_its_base(expected):
    shutil.rmtree("finished")
    ft.train(out="lora", resume=True)
    np.testing.assert_allclose(losses("lora"), expected["lora_losses"], rtol=1e-4)


@BOTH
def test_its_kept_weights_have_a_score(expected):
    score = final_score("finished")
    assert (score["step"], score["search"]) == (len(expected["losses"]), "greedy")


@BOTH
@pytest.mark.usefixtures("unscored")
def test_a_run_with_no_checkpoint_yet_trains_to_the_losses_of_the_release(expected):
    shutil.rmtree("stopped/state")
    Path("stopped/model/model.safetensors").unlink()
    ft.train(out="stopped", resume=True)
    # Rounding differs from one processor to the next, and grows with the steps.
    np.testing.assert_allclose(losses("stopped")[:20], expected["losses"][:20], rtol=1e-4)
    assert np.mean(losses("stopped")) == pytest.approx(np.mean(expected["losses"]), rel=0.03)


@BOTH
def test_resuming_a_finished_run_keeps_its_model(saved):
    ft.train(out="finished", resume=True)
    weights = "finished/model/model.safetensors"
    assert Path(weights).read_bytes() == (saved / weights).read_bytes()


def test_a_resume_may_name_newer_settings_at_the_values_that_the_run_had():
    """As `--preset tutorial` does, in a command that is repeated with `--resume`."""
    same = {name: PRESETS["tutorial"][name] for name in ("norm", "variation", "keep_by")}
    assert ft.train(out="finished", resume=True, **same) == Path("finished")
    with pytest.raises(ft.InputError, match=r"--norm rms \(was layer\)"):
        ft.train(out="finished", resume=True, norm="rms")


@BOTH
@pytest.mark.parametrize("library", ["torch", "transformers", "ctranslate2"])
def test_it_exports_to_a_copy_that_passes_its_check(library):
    with pytest.raises(SystemExit, match="0"):
        main(["export", "stopped", "--to", library, "--out", "copy"])
    assert Path("copy/config.json").is_file()


@pytest.mark.parametrize("is_touched", [False, True])
@pytest.mark.usefixtures("unscored")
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


@pytest.mark.usefixtures("unscored")
def test_a_run_whose_file_now_reads_the_other_way_keeps_its_direction(expected):
    pairs = ft.data.read_pairs("pairs.tsv")
    Path("pairs.tsv").write_text("".join(f"{b}\t{a}\n" for a, b in pairs), "utf-8")
    begun_with(Path("pairs.tsv"))
    ft.train(out="stopped", resume=True)
    np.testing.assert_allclose(losses("stopped"), expected["losses"], rtol=1e-4)


def begun_with(corpus, is_touched=False):
    record = Path("stopped/run.json")
    record.write_text(
        json.dumps(json.loads(record.read_text()) | {"data": [str(corpus.resolve())]})
    )
    os.utime(corpus, (0, record.stat().st_mtime + (9 if is_touched else -9)))


@pytest.mark.parametrize("saved", ["format_2"], indirect=True)
@pytest.mark.parametrize("is_same_file", [False, True])
def test_format_2_goes_on_with_a_tmx_file_that_now_keeps_placeholders_but_not_another(
    is_same_file, capsys
):
    pairs = ft.data.read_pairs("pairs.tsv") if is_same_file else numbered(300)
    unit = '<tu><tuv xml:lang="en"><seg>{}</seg></tuv><tuv xml:lang="zh"><seg>{}</seg></tuv></tu>'
    units = [unit.format(*pair) for pair in [*pairs, ("Hi <ph>%s</ph>", "嗨 <ph>%s</ph>")]]
    tmx = f'<tmx version="1.4"><header srclang="en"/><body>{"".join(units)}</body></tmx>'
    Path("moved.tmx").write_text(tmx, "utf-8")
    run = Path("stopped")
    read = partial(read_split, run, replace(read_record(run), request=Request(["moved.tmx"])))
    if is_same_file:
        assert ("Hi %s", "嗨 %s") in list(read().whole)
        assert "read its corpus differently" in capsys.readouterr().err
    else:
        with pytest.raises(ft.InputError, match="has changed"):
            read()


@pytest.mark.parametrize("saved", ["format_2"], indirect=True)
def test_format_2_refuses_a_changed_file_however_old_it_looks():
    pairs = Path("pairs.tsv")
    pairs.write_bytes(pairs.read_bytes() + "One more.\t再来一个。\n".encode())
    begun_with(pairs)
    with pytest.raises(ft.InputError, match="has changed"):
        ft.train(out="stopped", resume=True)
