"""A CTranslate2 export, opened as a translator, against the run that it came from."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import flax_transformer as ft
from flax_transformer.decoding.hypothesis import Cut


@pytest.fixture(scope="module")
def folder(tiny_run, tmp_path_factory):
    return ft.export(tiny_run, "ctranslate2", tmp_path_factory.mktemp("export"))


def test_an_export_gives_its_runs_greedy_text_and_scores(tiny_run, folder, pairs):
    run, export = ft.load(tiny_run), ft.load(folder)
    # An export shares out the probability of the tokens that are never written.
    run.search_config = replace(run.search_config, renormalize=True)
    texts = [source for source, _ in pairs[:8]]
    theirs, ours = (translator.search(texts, beam=1) for translator in (export, run))
    assert [it.text for (it,) in theirs] == [it.text for (it,) in ours]
    np.testing.assert_allclose([it.score for (it,) in theirs], [it.score for (it,) in ours], 1e-4)
    np.testing.assert_allclose(export.score(pairs[:8]), run.score(pairs[:8]), 1e-4)


def test_an_export_keeps_spans_and_terms(folder):
    text = "He wants <b>tea</b> from https://example.com/a?b=1."
    (found,) = ft.load(folder).translate([text], glossary={"tea": "乌龙茶"})
    assert [found.count(it) for it in ("<b>", "</b>", "乌龙茶", "https://example.com/a?b=1")] == [
        1
    ] * 4


def test_bans_and_limits_are_each_sentences_own(plain_run, tmp_path):
    export = ft.load(ft.export(plain_run, "ctranslate2", tmp_path))
    engine, search = export.engine, export.search_config
    (source,) = export.tokenizer.encode(["Good morning."])
    ((free,),) = engine.search([source], search)
    assert isinstance(free, Cut) and len(free.ids) == engine.config.max_length
    (banned,), (other,) = engine.search([source] * 2, search, [{free.ids[0]}, set()])
    assert free.ids[0] not in banned.ids and other.ids == free.ids


def test_what_an_export_cannot_do_is_named(folder, tmp_path):
    with pytest.raises(ft.InputError, match="use its run for --sample"):
        ft.load(folder).translate(["I read."], sample=True)
    cut = shutil.copytree(folder, tmp_path / "cut")
    (cut / "model.bin").write_bytes((folder / "model.bin").read_bytes()[:5000])
    with pytest.raises(ft.InputError, match="export the run again"):
        ft.load(cut)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Nllb", "MBart"])
def test_an_export_follows_the_languages(cli, make_multilingual, kind, tmp_path):
    options = ["--from", "en", "--to", "zh", "--out", tmp_path / "run"]
    assert cli("import", make_multilingual(kind)[0], *options).status == 0
    run = ft.load(tmp_path / "run")
    export = ft.load(ft.export(tmp_path / "run", "ctranslate2", tmp_path / "export"))
    for target in ["zh"] if kind == "MBart" else ["zh", "de"]:
        ours, theirs = (
            it.translate(["I read."], 1, target_language=target) for it in (run, export)
        )
        assert theirs == ours
    if kind == "MBart":
        with pytest.raises(ft.InputError, match="writes one language"):
            export.translate(["I read."], target_language="de")
