import numpy as np
import pytest
import sacrebleu

import flax_transformer as ft
from flax_transformer.config import SearchConfig
from flax_transformer.data.synthetic.corpora import builtin_pairs
from flax_transformer.fast.search.continuous import admit_and_search
from flax_transformer.text.bleu import bleu, bleu_tokenizer

SOURCES = [source for source, _ in builtin_pairs("en-zh", held_out=True)[:12]]


@pytest.fixture(scope="module")
def translator(tiny_run):
    return ft.load(tiny_run)


@pytest.mark.parametrize("beam", [4, pytest.param(1, marks=pytest.mark.slow)])
def test_a_sentence_gives_the_same_text_alone_and_among_longer_ones(translator, beam):
    short = sorted(SOURCES, key=len)[:3]
    alone = [translator.translate([text], beam)[0] for text in short]
    among = translator.translate([f"{SOURCES[0]} {SOURCES[1]}", *short], beam, split=False)
    assert among[1:] == alone
    assert len(set(among)) > 1


def test_a_long_input_and_bf16_give_the_scores_of_a_short_one_in_float32(translator):
    """A long input, and any in bf16, is searched with a transposed copy of the kernels."""

    def scores(texts, **options):
        return [best.score for (best,) in translator.search(texts, beam=1, **options)]

    short = scores(SOURCES)
    assert scores(2 * SOURCES) == pytest.approx(2 * short, rel=1e-5)
    rounded = scores(SOURCES, precision="bf16")
    assert 1e-5 < np.median(np.abs(np.divide(rounded, short) - 1)) < 1e-2


def test_blank_lines_keep_their_places(translator):
    first, blank, spaces, last = translator.translate([SOURCES[0], "", " \t", SOURCES[0]], 1)
    assert (blank, spaces) == ("", " \t")
    assert first == last != ""
    assert translator.translate([]) == []


def test_many_lengths_share_a_few_compiled_shapes(translator):
    before = admit_and_search._cache_size()
    for words in range(1, 29):
        translator.translate([" ".join(["the"] * words)], 1)
    assert admit_and_search._cache_size() - before <= 2


def test_a_bare_string_is_not_taken_for_a_list_of_letters(translator):
    with pytest.raises(ft.InputError, match="list"):
        translator.translate("Hello.")


@pytest.mark.parametrize(
    "options",
    [
        {"beam": 0},
        {"beam": 2, "n_best": 3},
        {"batch_size": 0},
        {"beam": None},
        {"precision": "int8"},
        *({"length_penalty": each} for each in (-1, 1000, "1")),
    ],
)
def test_an_impossible_search_is_refused(options):
    with pytest.raises(ft.InputError):
        SearchConfig(**options)


@pytest.mark.parametrize(
    ("text", "tokenizer"),
    [
        ("The sign said 北京 in red.", "13a"),
        ("Tom把大门锁上了。", "zh"),
        ("私は学生です。", "char"),
        ("ฉันชอบแมว", "char"),
        ("Я люблю кошек.", "13a"),
    ],
)
def test_bleu_follows_the_script(text, tokenizer):
    assert bleu_tokenizer([text]) == tokenizer


def test_chinese_bleu_is_sacrebleus():
    found, wanted = ["我把大门锁好了。"], ["我把大门锁上了。"]
    score, signature = bleu(found, wanted)
    assert score == sacrebleu.corpus_bleu(found, [wanted], tokenize="zh").score > 50
    assert "tok:zh" in signature
