"""Validation pairs, and what the model must not have met before it is scored on them."""

import hashlib
import random

import numpy as np
import pytest

from flax_transformer.config import DataConfig
from flax_transformer.data import splitting
from flax_transformer.data.corpus import open_corpus
from flax_transformer.data.mixture import validation_sets
from flax_transformer.data.splitting import UNKNOWN, restore_split, split_validation
from flax_transformer.data.synthetic.corpora import builtin_pairs
from flax_transformer.errors import InputError
from flax_transformer.runs.pairs import sentences_of
from tests.data.samples import PAIRS, numbered, sentences


@pytest.mark.parametrize("candidates", [100_000, 900])
@pytest.mark.parametrize("seed", range(3))
def test_held_out_pairs_share_no_sentence_with_training(read, monkeypatch, seed, candidates):
    monkeypatch.setattr(splitting, "CANDIDATES", candidates)
    chance = random.Random(seed)
    pairs = [(f"s{chance.randrange(3000)}", f"s{chance.randrange(3000)}") for _ in range(500)] * 2
    *_, training, valid = split_validation(read(pairs), None)
    assert 15 <= len(valid) == len(set(valid)) <= 25
    assert not sentences(training) & sentences(valid)
    assert sorted([*training, *valid, *valid]) == sorted(pairs)


@pytest.mark.parametrize(("count", "held"), [(1, 0), (2, 1), (19, 1), (200, 10), (21_000, 1000)])
def test_about_a_twentieth_is_held_out_and_training_is_never_empty(read, count, held):
    *_, training, valid = split_validation(read(numbered(count)), None)
    assert (len(training), len(valid)) == (count - held, held)


def test_a_builtin_corpus_validates_on_its_own_held_out_pairs(read):
    *_, valid = split_validation(read("builtin:en-zh", columns="zh,en"), None)
    assert valid == [pair[::-1] for pair in builtin_pairs("en-zh", held_out=True)]


def test_validation_sentences_that_occur_in_training_are_warned_of(read, capsys):
    split_validation(read(PAIRS[:3]), read(PAIRS[3:]))
    assert "overlap" not in capsys.readouterr().err
    split_validation(read(PAIRS[:3]), read([PAIRS[3], ("Neu.", PAIRS[0][1])]))
    assert "1 of 2 validation pairs" in capsys.readouterr().err


def test_training_pairs_that_are_validation_pairs_are_left_out_and_stay_out(read):
    pairs = numbered(20)
    corpus, valid = read(pairs), read([pairs[3], ("SATZ 5!", "phrase 5"), pairs[7][::-1], PAIRS[0]])
    split = split_validation(corpus, valid)
    assert split.held.tolist() == [3, 5, 7]
    assert (len(split.training), split.valid) == (17, list(valid))
    assert list(restore_split(corpus, valid, split.held).training) == list(split.training)
    assert list(restore_split(corpus, valid, split.held[:0]).training) == pairs
    published = read([pairs[3], ("SATZ 5!", "phrase 5"), *numbered(400)[20:]])
    assert split_validation(corpus, published).held.tolist() == [3]
    with pytest.raises(InputError, match=r"11 of the 20 pairs .* are also --valid pairs"):
        split_validation(corpus, read(pairs[:11]))


def test_sentences_that_differ_only_in_case_or_punctuation_are_held_out_together(read):
    pairs = [(f"Größe {n}, ja.", f"Taille {n}") for n in range(500)]
    pairs += [(f"«GRÖSSE {n} ja»！", f"Pointure {n}") for n in range(500)]
    *_, training, valid = split_validation(read(pairs), None)
    held, trained = ({target.split()[-1] for _, target in pairs} for pairs in (valid, training))
    assert (len(held), len(trained)) == (25, 475)


def test_a_base_that_lists_its_sentences_as_they_were_written_bars_them(read):
    digests = (hashlib.blake2b(a.encode(), digest_size=8).digest() for a, _ in numbered(1900))
    seen = np.sort(np.array([int.from_bytes(each) for each in digests], np.uint64))
    *_, valid = split_validation(read([(f">>fr<< {a}", b) for a, b in numbered(2000)]), None, seen)
    assert len(valid) == 50
    assert min(int(target.split()[-1]) for _, target in valid) >= 1900


@pytest.mark.parametrize("settings", [{}, {"weight": [1, 2]}])
def test_train_only_pairs_are_never_validated_on_and_leak_no_held_out_sentence(settings):
    real = numbered(400)
    synthetic = [(source, f"Autre {target}") for source, target in numbered(600)]
    corpus = open_corpus([real], DataConfig(**settings), train_only=[synthetic])
    split = split_validation(corpus, None)
    assert len(split.valid) == 20 and set(split.valid) <= set(real)
    assert len(split.training) == 380 + 580
    assert not sentences(split.training) & sentences(split.valid)
    assert [each.pairs for each in validation_sets(split)] == [split.valid]
    assert restore_split(corpus, None, split.held).valid == split.valid


def test_a_back_translation_of_a_given_validation_sentence_is_left_out(capsys):
    real, valid = numbered(400)[:300], numbered(400)[300:]
    synthetic = [(f"Andere {source}", target) for source, target in numbered(900)[350:]]
    corpus = open_corpus([real], DataConfig(), train_only=[synthetic])
    split = split_validation(corpus, open_corpus([valid], DataConfig(), held_out=True))
    assert list(split.training) == real + synthetic[50:]
    assert "repeat validation text: 50" in capsys.readouterr().err


def test_two_files_name_their_languages_whatever_their_stems(tmp_path):
    for name, side in ("few.de", 0), ("few.fr", 1), ("back.de", 0), ("mono.fr", 1):
        (tmp_path / name).write_text("\n".join(pair[side] for pair in numbered(400)), "utf-8")
    real, turned = f"{tmp_path}/few.de,{tmp_path}/few.fr", f"{tmp_path}/mono.fr,{tmp_path}/back.de"
    with pytest.raises(InputError, match=r"is fr:de, but .* is de:fr; give --columns de,fr"):
        split_validation(open_corpus([real], DataConfig(), train_only=[turned]), None)
    assert list(open_corpus([turned], DataConfig(columns="de,fr"))) == numbered(400)


@pytest.mark.parametrize("candidates", [100_000, 4000])
def test_repeating_a_corpus_neither_repeats_nor_shrinks_its_validation(
    read, monkeypatch, candidates
):
    monkeypatch.setattr(splitting, "CANDIDATES", candidates)
    *_, training, valid = split_validation(read(numbered(2000) * 3), None)
    assert len(valid) == len(set(valid)) == 100
    assert not sentences(training) & sentences(valid)


@pytest.mark.parametrize(
    "tag",
    ["", ">>{}<< ", "<2{}> ", "[{}]", "__{}__ ", "{}_XX ", "{}: ", "translate English to {}: "],
)
def test_a_sentence_is_held_out_on_whichever_side_and_under_whichever_tag(read, tag):
    both = [(tag.format("fr") + a, b) for a, b in numbered(1000)]
    both += [(tag.format("de") + b, a) for a, b in numbered(1000)]
    *_, training, valid = split_validation(read(both), None)
    held, trained = ({target.split()[-1] for _, target in pairs} for pairs in (valid, training))
    assert (len(held), len(trained)) == (50, 950)


@pytest.mark.parametrize(("count", "warned"), [(1980, True), (2000, False)])
def test_too_few_validation_pairs_are_warned_of(read, capsys, count, warned):
    split_validation(read(numbered(count)), None)
    assert ("too few validation pairs (99)" in capsys.readouterr().err) == warned


@pytest.mark.parametrize("candidates", [100_000, 2000])
def test_what_the_base_trained_on_is_never_held_out(read, monkeypatch, capsys, candidates):
    monkeypatch.setattr(splitting, "CANDIDATES", candidates)
    old = [(b, a) for a, b in numbered(4000)]
    seen = sentences_of(read(old), None)
    *_, training, valid = split_validation(read(numbered(4200)), None, seen)
    assert len(valid) == 100
    assert not sentences(valid) & sentences([*old, *training])
    assert not capsys.readouterr().err
    assert not split_validation(read(numbered(4000)), None, seen).valid
    assert "no pair can be held out" in capsys.readouterr().err
    split_validation(read(PAIRS), read(numbered(3)), seen)
    assert "3 of 3 validation pairs" in capsys.readouterr().err


def test_a_base_with_an_unknown_past_is_warned_of_along_the_chain(read, capsys):
    split_validation(read(numbered(2000)), None, sentences_of(read(PAIRS), UNKNOWN))
    assert "what the base model trained on is unknown" in capsys.readouterr().err
