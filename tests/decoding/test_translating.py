import shutil

import numpy as np
import pytest
import sacrebleu

import flax_transformer as ft
from flax_transformer import runs
from flax_transformer.config import SearchConfig
from flax_transformer.data.synthetic.corpora import builtin_pairs
from flax_transformer.decoding import sentences
from flax_transformer.decoding.hypothesis import Hypothesis
from flax_transformer.fast.search.continuous import admit_and_search
from flax_transformer.text.bleu import bleu, bleu_tokenizer
from flax_transformer.text.splitting import split_to_fit

SOURCES = [source for source, _ in builtin_pairs("en-zh", held_out=True)[:12]]


@pytest.fixture(scope="module")
def translator(tiny_run):
    return ft.load(tiny_run)


@pytest.mark.parametrize("beam", [1, 4])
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
    assert (blank, spaces) == ("", "")
    assert first == last != ""
    assert translator.translate([]) == []


def test_line_breaks_and_half_characters_from_the_model_are_mended(tiny_run, monkeypatch):
    tokenizer = runs.read_tokenizer(tiny_run)
    ids, rare = tokenizer.encode(["a\nb\r\nc\u2028d", "龘"])
    written = [[Hypothesis(ids[:-1] + rare[:1], 0.0)]]
    monkeypatch.setattr(sentences, "search_all", lambda *arguments: written)
    assert ft.load(tiny_run).translate(["Hello."]) == ["a b c d"]


def test_a_line_past_the_limit_is_split_with_a_warning_that_names_it(tiny_run, tmp_path, capsys):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    config = run / "model/config.json"
    config.write_text(config.read_text().replace('"max_length": 256', '"max_length": 32'))
    first, whole = ft.load(run).translate([SOURCES[0], " ".join([SOURCES[0]] * 8)], 1, split=False)
    assert "line 2 has" in capsys.readouterr().err
    assert whole.replace(" ", "") == 8 * first.replace(" ", "")


@pytest.mark.parametrize("text", ["One. Two, three four. " * 30, "很长的句子。" * 40, "x" * 500])
def test_splitting_loses_no_text(tiny_run, text):
    tokenizer = runs.read_tokenizer(tiny_run)
    parts = split_to_fit(text, tokenizer, 24)
    assert max(map(len, parts)) <= 24
    assert "".join("".join(map(tokenizer.decode, parts)).split()) == "".join(text.split())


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
