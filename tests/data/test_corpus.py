"""Filters, the validation split and the token cache."""

import random

import pytest

from flax_transformer.config import DataConfig
from flax_transformer.data.corpus import open_corpus
from flax_transformer.data.splitting import split_validation
from flax_transformer.data.tokenizing.tokenizer import FastTokenizer, build_tokenizer
from flax_transformer.data.tokenizing.tokens import TokenizedPairs, tokenize, usable_pairs
from tests.data.samples import PAIRS, REVERSED, account, first_numbers, numbered, raw, sentences


@pytest.fixture(scope="module")
def bytewise():
    """With no merges, a text has one token for each byte, and then </s>."""
    return build_tokenizer(["a"], DataConfig(vocab_size=261))


def test_nothing_is_filtered_unless_asked(read):
    pairs = [
        PAIRS[0],
        ("Ja.", "Oui, sans le moindre doute."),
        PAIRS[0],
        ("Good morning.", "早上好。"),
    ]
    assert list(read("a.tsv", raw(pairs))) == pairs
    filtered = read("a.tsv", drop_duplicates=True, max_length_ratio=2)
    assert list(filtered) == [pairs[0], pairs[3]]
    assert first_numbers(filtered) == {"lopsided": [2], "duplicate": [3]}


def test_several_sources_are_joined_and_drops_name_their_file(read):
    read("a.tsv", raw(PAIRS[:3]))
    read("b.tsv", raw(PAIRS[2:]))
    both = open_corpus(["a.tsv", "b.tsv"], DataConfig(drop_duplicates=True))
    assert list(both) == PAIRS
    assert "duplicate: 1 (b.tsv line 1)" in account(both)
    assert both.fingerprint == read(PAIRS).fingerprint != read(REVERSED).fingerprint
    assert both.text_bytes == len(raw(PAIRS, "", "").encode())


def test_a_source_that_runs_the_other_way_is_warned_of(read, capsys):
    read("a.tsv", raw([("de", "fr"), *PAIRS]))
    read("b.tsv", raw([("French", "German"), *REVERSED]))
    open_corpus(["a.tsv", "b.tsv"], DataConfig(columns="de,fr"))
    assert "the other way" not in capsys.readouterr().err
    open_corpus(["a.tsv", "b.tsv"], DataConfig())
    assert "b.tsv seems to run the other way" in capsys.readouterr().err
    split_validation(read([("Yes.", "是。")]), read([("不。", "No.")]))
    assert "the other way" in capsys.readouterr().err


@pytest.mark.parametrize(("marked", "warned"), [(301, True), (300, False)])
def test_a_side_that_is_the_same_in_over_a_tenth_of_the_pairs_is_named(
    read, capsys, marked, warned
):
    read([(a, "__NULL__" if n < marked else b) for n, (a, b) in enumerate(numbered(3000))])
    assert ("the target is '__NULL__' in" in capsys.readouterr().err) == warned


def test_a_sample_is_spread_over_the_corpus_and_never_changes(read):
    pairs = numbered(20_000)
    corpus = read(pairs)
    sample = corpus.sample(10)
    assert [pairs.index(pair) // 2000 for pair in sample] == list(range(10))
    assert corpus.sample(10) == sample
    assert corpus.sample(10**6) == pairs


def test_each_pair_that_fits_is_tokenized_once_and_in_order(read, bytewise, monkeypatch):
    monkeypatch.setattr("flax_transformer.data.tokenizing.tokens.CHUNK_CHARACTERS", 50)
    chance = random.Random(0)
    pairs = [("a" * chance.randint(1, 12), "é" * chance.randint(1, 6)) for _ in range(100)]
    fits = [len(source) < 10 and 2 * len(target) < 10 for source, target in pairs]
    tokens = tokenize(read(pairs), bytewise, max_length=10)
    kept = [pair for pair, fit in zip(pairs, fits, strict=True) if fit]
    assert [tuple(map(bytewise.decode, tokens[n])) for n in range(len(tokens))] == kept
    assert tokens.lengths.tolist() == [[len(a) + 1, 2 * len(b) + 1] for a, b in kept]
    assert len(tokens.skipped) == fits.count(False)


def test_long_pairs_are_accounted_for_whether_held_out_or_not(read, bytewise):
    pairs = [(a + "!" * 20 * (n % 2), b) for n, (a, b) in enumerate(numbered(200))]
    *_, training, valid = split = split_validation(read("a.tsv", raw(pairs)), None)
    assert any("!" in source for source, _ in valid)
    kept = usable_pairs(split, tokenize(training, bytewise, 20).skipped, bytewise, 20)
    assert list(kept) == pairs[::2]
    assert "200 read, 100 kept, 100 dropped" in account(kept)
    assert "too long: 100 (lines 2, 4, 6, 8, 10, …)" in account(kept)


def test_ids_are_reused_only_for_the_same_tokenizer_and_limit(read, bytewise, monkeypatch):
    corpus = read(PAIRS)
    merging = build_tokenizer(list(sentences(PAIRS)), DataConfig())
    lengths = tokenize(corpus, bytewise, 99).lengths
    assert tokenize(corpus, merging, 99).lengths.sum() < lengths.sum()
    assert len(tokenize(corpus, bytewise, 2)) == 0
    monkeypatch.setattr(FastTokenizer, "encode", None)
    assert (tokenize(corpus, bytewise, 99).lengths == lengths).all()


def test_ids_in_memory():
    tokens = TokenizedPairs.from_ids([([5, 2], [70_000, 6, 2]), ([2], [7, 2])])
    assert [side.tolist() for side in tokens[1]] == [[2], [7, 2]]
    assert tokens[0][1][0] == 70_000
