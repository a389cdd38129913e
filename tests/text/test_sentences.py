"""What a model is given of a line, and how the line is put together again."""

import json
import sys
import unicodedata
from pathlib import Path

import pytest

import flax_transformer as ft
from flax_transformer.data import train_tokenizer
from flax_transformer.text.spelling import normalized

CASES = json.loads(Path(__file__).with_name("cases.json").read_text("utf-8"))
CORPUS = ["It's Tom's café in the USA.", "Tom isn't hungry.", 'She said "no" to Tom.', "Où est-il?"]


def bracketed(source):
    return f"[{source}]"


@pytest.mark.parametrize(
    "parts",
    [
        ["I am hungry.", "Tom is a doctor.", "Where is the station?"],
        ["Mrs. Li met Dr. Lee at 5 p.m. in the U.S. today.", "It was 5.", "Why?", "好。"],
        ["मैं भूखा हूँ।", "वह कहाँ है।"],
        ["یہ گھر ہے۔", "وہ کیا ہے؟", "ہاں۔"],
        ["ሰላም ነው።", "ደህና ነኝ።"],
        ["ខ្ញុំឃ្លាន។", "គាត់ជាគ្រូ។"],
        ["Τι κάνεις;", "Καλά."],
        ["А. С. Пушкин жил в г. Москве.", "Да."],
        ['"I am hungry.', "It is late.", 'Is it?"', "He left."],
        ['"Why?" he asked.', "No."],
        ["it says &quot; 93 . &quot;"],
        ["See {0}.", "Then go.", "{0} is here."],
        300 * ['"It is late."', '"Go home."'],
    ],
)
def test_a_line_reaches_the_model_sentence_by_sentence(scripted, parts):
    translator = scripted()
    translator.translate([" ".join(parts)])
    assert translator.engine.read == parts


@pytest.mark.parametrize("case", [case for case in CASES if "sentences" in case])
def test_reported_lines_have_so_many_sentences(scripted, case):
    translator = scripted(language_pair=f"{case.get('language', 'en')}:zh")
    assert translator.translate([case["input"]]) == [case["input"]]
    assert len(translator.engine.read) == case["sentences"]


@pytest.mark.parametrize(
    ("line", "written", "expected"),
    [
        ("Hi. Go.", "你好。", "你好。你好。"),
        ("Hi. Go.", "はい?", "はい?はい?"),
        ("Hi. Go.", "ฉันหิว", "ฉันหิว ฉันหิว"),
        ("Hi. Go.", "In 北京 now.", "In 北京 now. In 北京 now."),
        ("你好。走。", "Hi.", "Hi. Hi."),
        ("<p>Hi.</p><p>Go.</p>", "Ja.", "<p>Ja.</p><p>Ja.</p>"),
        ("Hi.\nGo.", "a\nb\u2028c.", "a b c.\na b c."),
        ("Hi\n\nGo\tnow", "好", "好\n\n好\t好"),
        ("\t Hi. \n", "x", "\t x \n"),
        (" \t", "x", " \t"),
        ("    - I am hungry.", "x", "    - x"),
        ("## Go", "x", "## x"),
        ("<p>• Go.</p> 🙂", "x", "<p>• x</p> 🙂"),
        ("✅ Go", "x", "✅ x"),
        ("- 5 is cold.", "x", "x"),
        ("1. Open it. 2. Go.", "x", "1. x 2. x"),
        ("\ufeff<em>Hi.</em>", "x", "<em>x</em>"),
        ("<li>Hi.", "x", "<li>x"),
        ("<em>Hi.", "x", "<em>x"),
        ("__foo__ is", "x {0}", "x __foo__"),
        ("Tom &apos;s &quot; no &#34;.", "x", "x"),
    ],
)
def test_what_surrounds_the_sentences_is_kept(scripted, line, written, expected):
    assert scripted(lambda _: written).translate([line]) == [expected]


@pytest.mark.parametrize("split", [True, False])
def test_a_line_with_no_letters_is_copied(scripted, split):
    lines = ["1", "-18", "2024-01-05", "* * *", "?!", "https://a.org", "{a}: {b}", ""]
    translator = scripted(bracketed)
    assert translator.translate(lines, split=split) == lines
    assert not translator.engine.read


def test_a_model_of_another_job_gets_its_text_whole_and_as_typed(scripted):
    translator = scripted(bracketed, translates=False)
    assert translator.translate(["IT IS. So? 🙂", " 1 2 "]) == ["[IT IS. So? 🙂]", " [1 2] "]
    assert translator.translate(["It is. So?"], split=True) == ["[It is.] [So?]"]


@pytest.mark.parametrize("tag", [">>deu<< ", "<2de> ", "<de>", "translate English to German: "])
def test_each_sentence_gets_the_tag_of_its_language(scripted, tag):
    translator = scripted(lambda _: "x", translates=not tag.startswith("translate"))
    assert translator.translate([f"{tag}It is. So?"]) == ["x x"]
    assert translator.engine.read == [f"{tag}It is.", f"{tag}So?"]


def test_lines_keep_their_order_when_threads_share_them(scripted):
    translator, lines = scripted(), [f"Line {'a' * (n % 7)} {n}" for n in range(300)]
    translator.engine.runs_in_background = True
    assert translator.translate(lines) == lines != translator.engine.read


def test_only_splitting_needs_its_library(scripted, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencex", None)
    assert scripted().translate(["It is."]) == ["It is."]
    assert scripted().translate(["It is. So?"], split=False) == ["It is. So?"]
    with pytest.raises(ft.InputError, match=r"--no-split.*sentencex"):
        scripted().translate(["It is. So?"])


@pytest.mark.parametrize("text", ["One, two three four " * 30, "很长的句子" * 40, "x" * 500])
def test_a_sentence_past_the_limit_is_split_with_a_warning(scripted, bpe, capsys, text):
    translator = scripted(max_length=24)
    _, (found,) = translator.search(["Hi.", text])
    assert found.text == text and max(map(len, bpe.encode(translator.engine.read))) <= 24
    assert found.warnings == ["too long for the model's 24 tokens, so it was split"]
    assert capsys.readouterr().err == f"warning: line 2: {found.warnings[0]}\n"


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_a_text_is_spelt_as_the_corpus_spells_it(form):
    corpus = [unicodedata.normalize(form, text) for text in CORPUS]
    tokenizer = train_tokenizer(20 * [(text, text) for text in corpus], 400)
    for text in corpus:
        curly = text.replace("'", "’").replace('"no"', "“no”")
        forms = [unicodedata.normalize(each, text) for each in ("NFC", "NFD")]
        assert {normalized(it, tokenizer) for it in [curly, text.upper(), *forms]} == {text}
    assert normalized("Tom isn't hun\u00adgry.", tokenizer) == "Tom isn't hungry."


def test_a_corpus_of_capitals_and_curly_quotes_keeps_them():
    tokenizer = train_tokenizer(20 * [("L’HOMME EST LÀ.", "x")], 400)
    assert normalized("L’HOMME EST LÀ.", tokenizer) == "L’HOMME EST LÀ."


@pytest.mark.parametrize("form", ["NFC", "NFD"])
@pytest.mark.parametrize("text", ["나는 학생입니다.", "Ẹ́ kú àárọ̀, ọ̀rẹ́ mi.", "Tôi ở Việt Nam."])
def test_sentencepiece_loses_no_mark_however_the_text_is_composed(scripted, unigram, text, form):
    text = unicodedata.normalize("NFC", text)
    tokenizer, typed = unigram([text, *CORPUS]), unicodedata.normalize(form, text)
    translator = scripted(tokenizer=tokenizer)
    translator.translate([typed])
    assert translator.engine.read == [text]
    assert tokenizer.decode(tokenizer.encode([typed], target=True)[0]) == text  # as in training


@pytest.mark.parametrize("kind", ["unigram", "marian"])
def test_what_the_vocabulary_cannot_spell_is_copied(scripted, request, kind):
    translator = scripted(tokenizer=request.getfixturevalue(kind)([*CORPUS, "X1 X2 X3 go 102"]))
    ((found,),) = translator.search(["Tom’s Győr Łódź is 10² ~ “no”."])
    assert translator.engine.read == ['Tom\'s X1 is X2 "no".']
    assert found.text == 'Tom\'s Győr Łódź is 10² ~ "no".' and "Győr" in found.warnings[0]
