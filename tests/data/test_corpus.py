"""Filters, the validation split and the token cache."""

import random
from pathlib import Path

import pytest

from flax_transformer.config import DataConfig
from flax_transformer.data.corpus import check_enough_left, open_corpus
from flax_transformer.data.directions import Direction, directions_of, open_test_set
from flax_transformer.data.splitting import split_validation
from flax_transformer.data.tokenizing.fast import FastTokenizer
from flax_transformer.data.tokenizing.loading import build_tokenizer
from flax_transformer.data.tokenizing.tokens import TokenizedPairs, tokenize, usable_pairs
from flax_transformer.errors import InputError
from tests.data.samples import (
    PAIRS,
    REVERSED,
    account,
    first_numbers,
    numbered,
    raw,
    sentences,
    tmx,
)


@pytest.fixture(scope="module")
def bytewise():
    """With no merges, a text has one token for each byte, and then </s>."""
    return build_tokenizer(["a"], DataConfig(vocab_size=261))


def test_duplicates_and_lopsided_pairs_stay_unless_asked(read):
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


COPIES = [("Gute Nacht.", "Gute Nacht."), ("007", "007")]


def test_untranslated_copies_are_dropped_and_counted(read):
    corpus = read("a.tsv", raw(PAIRS + COPIES))
    assert list(corpus) == [*PAIRS, ("007", "007")]
    assert first_numbers(corpus) == {"untranslated copy": [6]}
    assert list(open_corpus(["a.tsv"], DataConfig(), held_out=True)) == PAIRS + COPIES
    with pytest.raises(InputError, match="--keep-copies"):
        read(COPIES[:1])


@pytest.mark.parametrize(
    ("header", "settings"),
    [
        ("", {"keep_copies": True}),
        ("", {"languages": ["de:deu_Latn"]}),
        ("de\tde\n", {}),
        ("de-DE\tde-CH\n", {}),
        ("source_de\ttarget_de\n", {}),
    ],
)
def test_copies_stay_if_asked_for_or_if_both_sides_are_one_language(read, header, settings):
    assert list(read("a.tsv", header + raw(PAIRS + COPIES), **settings)) == PAIRS + COPIES


@pytest.mark.parametrize("names", ["wrong.de,right.de", "a.src.de,a.tgt.de", "a.de.src,a.de.tgt"])
def test_copies_stay_in_files_that_are_named_for_one_language(read, names):
    for name, side in zip(names.split(","), zip(*PAIRS, *COPIES, strict=True), strict=True):
        Path(name).write_text("\n".join(side), "utf-8")
    read("b.tsv", raw(PAIRS + COPIES))
    joined = open_corpus([names, "b.tsv"], DataConfig())
    assert [len(joined.only(index)) for index in (0, 1)] == [7, 6]


@pytest.mark.parametrize(
    ("lost", "settings", "remedy"),
    [
        (COPIES[0], {}, "--keep-copies"),
        (("Ja.", ""), {}, "--columns"),
        (("Ja.", "Oui, sans le moindre doute."), {"max_length_ratio": 2}, "--max-length-ratio"),
        (("Ja, " * 9, "Oui, " * 9), {}, "--max-length,"),
    ],
)
def test_a_source_that_loses_most_pairs_stops_a_job(read, bytewise, lost, settings, remedy):
    def kept(count):
        read("b.tsv", raw(numbered(10) + [lost] * count))
        corpus = open_corpus([numbered(100), "b.tsv"], DataConfig(**settings))
        split = split_validation(corpus, None)
        return usable_pairs(split, tokenize(split.training, bytewise, 30).skipped, bytewise, 30)

    check_enough_left(kept(10))
    with pytest.raises(InputError, match=f"b.tsv loses 11 of its 21 pairs; .*{remedy}"):
        check_enough_left(kept(11))


def test_duplicates_and_units_in_other_languages_are_no_loss(read):
    repeated = read(PAIRS * 3, drop_duplicates=True)
    units = [{"de": a, language: b} for a, b in PAIRS for language in ("fr", "it", "es")]
    chosen = read("a.tmx", tmx(*units), columns="de,fr")
    for corpus in repeated, chosen:
        assert (corpus.summary.read, len(corpus)) == (15, 5)
        check_enough_left(corpus)


@pytest.mark.parametrize("as_valid", [False, True])
def test_sources_that_disagree_on_their_direction_are_refused(read, as_valid):
    def split(first, second, **settings):
        config = DataConfig(**settings)
        if as_valid:
            return split_validation(open_corpus([first], config), open_corpus([second], config))
        return split_validation(open_corpus([first, second], config), None)

    read("a.tsv", raw([("de", "fr"), *numbered(9)]))
    read("b.tsv", raw([("French", "German"), *REVERSED]))
    read("c.tsv", raw([("de", "it"), *PAIRS]))
    with pytest.raises(InputError, match=r"b\.tsv is fr:de, but a\.tsv is de:fr.*--columns de,fr"):
        split("a.tsv", "b.tsv")
    agreed = split("a.tsv", "b.tsv", columns="de,fr")
    assert set(PAIRS) <= {*agreed.training, *agreed.valid}
    with pytest.raises(InputError, match=r"c\.tsv is de:it, but a\.tsv is de:fr"):
        split("a.tsv", "c.tsv")
    with pytest.raises(InputError, match="runs the other way"):
        split([("Yes.", "是。")], [("不。", "No.")])


def test_a_corpus_with_no_names_takes_the_direction_of_one_that_it_is_joined_to(read):
    read("a.tsv", raw([("de", "fr"), *PAIRS]))
    assert directions_of(open_corpus([numbered(9), "a.tsv"], DataConfig())) == [("de", "fr")]


def test_a_test_set_is_read_in_the_direction_of_the_model(read):
    def opened(name, *languages, **settings):
        return list(open_test_set(name, DataConfig(**settings), Direction(*languages)))

    read("a.tsv", raw([("fr", "de"), *REVERSED, COPIES[0]]))
    assert opened("a.tsv", "deu_Latn", "French") == [*PAIRS, COPIES[0]]
    assert opened("a.tsv") == opened("a.tsv", "de", "fr", columns="1,2") == [*REVERSED, COPIES[0]]
    with pytest.raises(InputError, match="read as fr:de, but the model translates de:it"):
        opened("a.tsv", "de", "it")
    Path("b.tsv").write_text(raw([("it", "fr", "de"), ("Sì.", "Oui.", "Ja.")]), "utf-8")
    Path("c.fr").write_text("Oui.")
    Path("c.de").write_text("Ja.")
    assert opened("b.tsv", "de", "fr") == opened("c.fr,c.de", "de", "fr") == [("Ja.", "Oui.")]


@pytest.mark.parametrize(("marked", "warned"), [(301, True), (300, False)])
def test_a_side_that_is_the_same_in_over_a_tenth_of_the_pairs_is_named(
    read, capsys, marked, warned
):
    pairs = [(a, "__NULL__" if n < marked else b) for n, (a, b) in enumerate(numbered(3000))]
    split_validation(read(pairs), None)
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
