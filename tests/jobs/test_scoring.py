import json

import pytest

import flax_transformer as ft
from flax_transformer import runs
from flax_transformer.data.synthetic.corpora import builtin_pairs
from flax_transformer.decoding.length_penalty import fit_length_penalty
from flax_transformer.jobs import scoring
from flax_transformer.text import bleu


@pytest.mark.parametrize(
    ("length_ratio", "expected"),
    [
        (lambda penalty: 0.93 + penalty / 30, 1.0),
        (lambda penalty: 1 + (penalty - 1.7) / 2, 1.7),
        (lambda penalty: 1 + (penalty - 0.3) / 2, 0.3),
        (lambda penalty: 0.5 + penalty / 10, 2.0),
        (lambda penalty: 0.5 + min(penalty, 1.5) / 10, 1.5),
    ],
    ids=["nearly right", "short", "long", "short at any penalty", "no closer"],
)
def test_the_penalty_moves_only_while_that_brings_the_length_closer(length_ratio, expected):
    assert fit_length_penalty(length_ratio) == expected


def test_length_is_counted_in_words_or_else_in_characters():
    assert bleu.length_ratio(["ein hund ruht"], ["ein schäferhund schläft"]) == 1
    assert bleu.length_ratio(["我很好"], ["我们都很好啊"]) == 0.5


@pytest.fixture(scope="module")
def fitted(tiny_settings, tmp_path_factory):
    """A run whose length penalty came out as 1.8, and its validation pairs."""
    pairs = builtin_pairs("en-zh", held_out=True)
    valid = [(f"{source} See {n}.org", target) for n, (source, target) in enumerate(pairs[400:470])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scoring, "fit_length_penalty", lambda _: 1.8)
        patch.setattr(scoring, "BLOCK", 35)
        out = tmp_path_factory.mktemp("fitted")
        return ft.train(pairs[:400], out, valid=valid, steps=100, lr=1e-2, **tiny_settings), valid


def test_a_run_searches_with_the_penalty_that_it_fitted(fitted):
    run, valid = fitted
    translator = ft.load(run)
    usual, chosen, plain = (
        translator.search([valid[0][0]], **options)[0][0].score
        for options in ({}, {"length_penalty": 1.8}, {"length_penalty": 1})
    )
    assert usual == chosen != plain
    assert runs.read_settings(run)["length_penalty"] == 1.8


def test_a_run_ends_with_the_score_that_evaluate_gives(fitted):
    run, valid = fitted
    found, score = ft.load(run).evaluate(valid), runs.final_score(run)
    assert (score["bleu"], score["chrf"]) == pytest.approx((found.bleu, found.chrf))
    assert (score["pairs"], score["search"]) == (70, "beam 4")
    assert found.chrf != pytest.approx(runs.read_metrics(run)[-1]["chrf"])  # which is greedy
    assert f">{found.chrf:.1f}<" in (run / "report.html").read_text("utf-8")


def test_a_run_that_was_killed_while_it_was_scored_is_scored_on_resuming(fitted, capsys):
    run, _ = fitted
    score = json.loads((run / "score.json").read_text())
    (run / "score.json").unlink()
    assert runs.final_score(run)["search"] == "greedy"
    ft.train(builtin_pairs("en-zh", held_out=True)[:400], run, valid=fitted[1], resume=True)
    assert json.loads((run / "score.json").read_text()) == pytest.approx(score)
    assert f"BLEU {score['bleu']:.1f}, chrF {score['chrf']:.1f} on 70" in capsys.readouterr().err
