import pytest

import flax_transformer as ft
from flax_transformer.data.synthetic.corpora import builtin_pairs
from flax_transformer.decoding import bleu
from flax_transformer.training.length_penalty import fit_length_penalty
from flax_transformer.training.validation import Validator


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


def test_a_run_searches_with_the_penalty_that_it_fitted(tiny_settings, tmp_path, monkeypatch):
    monkeypatch.setattr(Validator, "length_ratio", lambda _, __, penalty: penalty / 1.8)
    pairs = builtin_pairs("en-zh", held_out=True)[:200]
    run = ft.train(pairs[:100], tmp_path, valid=pairs[100:], steps=2, **tiny_settings)
    translator = ft.load(run)
    usual, fitted, plain = (
        translator.search([pairs[0][0]], **options)
        for options in ({}, {"length_penalty": 1.8}, {"length_penalty": 1})
    )
    assert usual == fitted != plain
