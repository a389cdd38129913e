import re
import shutil

import jax
import pytest

import flax_transformer as ft
from flax_transformer import runs
from flax_transformer.cli import main


def run(*args):
    with pytest.raises(SystemExit) as exit:
        main([str(each) for each in args])
    return exit.value.code


def test_attention_shows_a_given_target_as_typed(tiny_run, tmp_path, capsys):
    page = tmp_path / "page.html"
    assert run("attention", tiny_run, "a <b> cat", "--target", "龘🙂", "--out", page) == 0
    assert capsys.readouterr().out == f"{page}\n"
    text = page.read_text(encoding="utf-8")
    assert ">a &lt;b&gt; cat<" in text and ">龘🙂<" in text


def test_attention_defaults_to_the_models_own_translation(tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run("attention", tiny_run, "I like tea.") == 0
    assert ">Translation<" in (tmp_path / "attention.html").read_text(encoding="utf-8")


def test_report_overlays_a_finished_run_and_one_caught_mid_line(tiny_run, tmp_path):
    growing, page = shutil.copytree(tiny_run, tmp_path / "growing"), tmp_path / "page.html"
    lines = (growing / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (growing / "metrics.jsonl").write_bytes(b"".join(lines[:37]) + lines[37][:20])
    assert run("report", tiny_run, growing, "--out", page) == 0
    text = page.read_text(encoding="utf-8")
    summary = re.sub("<.*?>", " ", text.rsplit("<main>", 1)[1].split("</table>")[0]).split()
    count = sum(leaf.size for leaf in jax.tree.leaves(ft.load(tiny_run).params))
    assert "tiny growing BLEU of the kept weights" in " ".join(summary)
    assert f"Parameters {count:,} {count:,} Steps 200 37" in " ".join(summary)
    assert f">{count:,}<" in (tiny_run / "report.html").read_text(encoding="utf-8")


def test_report_shows_the_length_penalty_that_the_model_searches_with(tiny_run, tmp_path):
    fitted, page = shutil.copytree(tiny_run, tmp_path / "fitted"), tmp_path / "page.html"
    runs.write_length_penalty(fitted, 1.75)
    assert run("report", fitted, "--out", page) == 0
    assert ft.load(fitted).search_config.length_penalty == 1.75
    assert re.search(r">length_penalty</td><td[^>]*>1.75<", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("command", [["report"], ["attention", "Hello."], ["explain", "Hello."]])
def test_a_missing_run_is_explained_and_no_page_is_written(command, tmp_path, capsys):
    page = tmp_path / "page.html"
    assert run(command[0], tmp_path / "absent", *command[1:], "--out", page) == 2
    assert "absent does not exist" in capsys.readouterr().err
    assert not page.exists()
