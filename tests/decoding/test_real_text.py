"""Text as people type it. The search is a stand-in that shows what a model would be given."""

import json
import shutil
import sys
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flax_transformer as ft
from flax_transformer.data import train_tokenizer
from flax_transformer.decoding import sentences
from flax_transformer.decoding.hypothesis import Cut, Hypothesis
from flax_transformer.text.spans import SPAN
from flax_transformer.text.spelling import familiar
from flax_transformer.text.splitting import joined, split_sentences

FORMAT_1 = Path(__file__).parents[1] / "compatibility/format_1/finished"
CORPUS = ["It's Tom's café in the USA.", "Tom isn't hungry.", 'She said "no" to Tom.', "Où est-il?"]
SPANS = [
    "{name}",
    "{{ user }}",
    "{ $user }",
    "50%",
    "5%",
    "${n}",
    "%d",
    "%1$s",
    "%(n).2f",
    "&amp;",
    "<br/>",
    "🙂",
    "👨‍👩‍👧",
    "🇩🇪",
]
SPANS += ['<a href="x. Y">', "https://a.org/b_(c)?d=1", "www.a.org", "josé.b+c@d-e.org", "1987"]


@pytest.fixture
def fake(tiny_run, monkeypatch):
    """Makes a translator whose model writes `write(source)`."""

    def make(write, run=tiny_run, score=-1.0):
        translator = ft.load(run)
        tokenizer = translator.tokenizer

        def search(model, params, sources, *rest):
            written = tokenizer.encode([write(tokenizer.decode(ids)) for ids in sources])
            return [[Hypothesis(ids, score)] for ids in written]

        monkeypatch.setattr(sentences, "search_all", search)
        return translator

    return make


def garbled(source):
    """As a small model does, it copies the stand-ins that it was taught, and no other span."""
    return SPAN.sub(
        lambda span: span[0] if span[0][1:-1].isdigit() and "{" in span[0] else "?", source
    )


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
        24 * ['"It is late."', '"Go home."'],
        [
            "<p>A cat.</p>",
            '<p title="A. B">A dog.</p>',
            "Hi! 🙂",
            "See https://a.org/b?C=1.",
            "Bye.",
        ],
    ],
)
def test_a_line_is_split_into_its_sentences(parts):
    assert split_sentences(" ".join(parts)) == parts


def test_the_corpus_language_gives_the_abbreviations():
    assert split_sentences("Er kam am 3. Mai. Gut.", "de") == ["Er kam am 3. Mai.", "Gut."]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([*SPANS, "Dr.", *'.?!。"()Ab \n\r\u2028\x1c'])))
def test_splitting_keeps_every_character_and_span(pieces):
    text = "".join(pieces)
    parts = split_sentences(text, "en")
    assert "".join("".join(parts).split()) == "".join(text.split())
    assert [span for part in parts for span in SPAN.findall(part)] == SPAN.findall(text)


@pytest.mark.parametrize(
    ("parts", "gap"),
    [
        (["我饿了。", "你好吗?", "Tom是医生。"], ""),
        (["そうです。", "はい。"], ""),
        (["ฉันหิว", "เขาเป็นหมอ"], " "),
        (["배고파요.", "네."], " "),
        (["He is in 北京 now.", "Good."], " "),
    ],
)
def test_parts_are_joined_as_their_script_does_it(parts, gap):
    assert joined(parts) == gap.join(parts)


def test_splitting_is_the_default_but_for_a_model_of_other_jobs(fake, tmp_path):
    def seen(run, **options):
        return fake("[{}]".format, run).translate(["It is. So? 🙂"], **options)

    assert seen(FORMAT_1) == ["[It is.] [So?] 🙂"]
    assert seen(FORMAT_1, split=False) == ["[It is. So?] 🙂"]
    imported = tmp_path / "imported"  # as the first release saved BART
    config = shutil.copytree(FORMAT_1 / "model", imported / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"longest_output": None}))
    assert seen(imported) == ["[It is. So? 🙂]"]
    assert seen(imported, split=True) == ["[It is.] [So? 🙂]"]


def test_only_splitting_needs_its_library(fake, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencex", None)
    translator = fake(str)
    assert translator.translate(["It is."]) == ["It is."]
    assert translator.translate(["It is. So?"], split=False) == ["It is. So?"]
    with pytest.raises(ft.InputError, match=r"--no-split.*sentencex"):
        translator.translate(["It is. So?"])


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_a_text_is_spelt_as_the_corpus_spells_it(form):
    corpus = [unicodedata.normalize(form, text) for text in CORPUS]
    tokenizer = train_tokenizer(20 * [(text, text) for text in corpus], 400)
    for text in corpus:
        curly = text.replace("'", "’").replace('"no"', "“no”")
        forms = [unicodedata.normalize(each, text) for each in ("NFC", "NFD")]
        assert {familiar(it, tokenizer) for it in [curly, text.upper(), *forms]} == {text}
    assert familiar("TOM IS {NAME}: %s <B>", tokenizer).endswith(" {NAME}: %s <B>")
    assert familiar("Où {é} {e\u0301}", tokenizer).endswith(" {é} {e\u0301}")


@pytest.mark.parametrize("span", ["HTTP://A.ORG/X7Q", "https://a.org/x", "TOM@A.ORG", "tom@a.org"])
def test_capitals_are_respelt_around_an_address(span):
    corpus = [*CORPUS, "See http://a.org/x7q or tom@a.org"]
    tokenizer = train_tokenizer(20 * [(text, text) for text in corpus], 400)
    assert familiar(f"SHE SAID {span}.", tokenizer) == f"She said {span}."


def test_invisible_marks_do_not_reach_the_model(fake):
    texts = ["\ufeff<i>It is.</i>", "It is hun\u00adgry."]
    assert fake("[{}]".format).translate(texts) == ["<i>[It is.]</i>", "[It is hungry.]"]


def test_a_corpus_of_capitals_and_curly_quotes_keeps_them():
    tokenizer = train_tokenizer(20 * [("L’HOMME EST LÀ.", "x")], 400)
    assert familiar("L’HOMME EST LÀ.", tokenizer) == "L’HOMME EST LÀ."


@pytest.mark.parametrize("span", SPANS)
def test_a_span_is_copied_unchanged(fake, capsys, span):
    texts = [f"He has {span}, and {span} too.", f"他有{span}，好。"]
    assert SPAN.findall(texts[0]) == 2 * [span] and SPAN.findall(texts[1]) == [span]
    assert fake(garbled).translate(texts) == texts
    assert not capsys.readouterr().err


def test_plain_text_holds_no_span():
    assert not SPAN.findall("a % of a<b and c>d, e.g. the 7th A380 {or so} at 5 & more; 9%sure")


def test_spans_follow_their_stand_ins_to_new_places(fake):
    translator = fake(lambda source: "{1} b {0} {0} {7}" if "{0}" in source else "?")
    assert translator.translate(["He gave {1} to %s."]) == ["%s b {1}"]


def test_a_tag_is_opened_before_it_is_closed(fake):
    translator = fake(lambda source: "a{1}b{0}c" if "{0}" in source else "?")
    found = translator.translate(['He <a href="x">ran</a> off.', "He</b> ran <b>off."])
    assert found == ['a<a href="x">b</a>c', "a<b>b</b>c"]


def test_what_surrounds_a_sentence_needs_no_model(fake):
    texts = ["<li>He is here.</li> 🙂", "https://a.org", "{a}: {b}"]
    assert fake(lambda _: "x").translate(texts) == ["<li>x</li> 🙂", *texts[1:]]


def test_signs_alone_and_bullets_need_no_model(fake):
    translator, signs = fake(lambda _: "x"), ["* * *", "—", "...", "?!"]
    assert translator.translate(signs) == signs
    assert translator.translate(["—"], split=False) == ["x"]
    texts = ["- Go.", "## Go", "<p>• Go.</p>", "- 5 is cold.", "*Go* now."]
    assert translator.translate(texts) == ["- x", "## x", "<p>• x</p>", "x", "x"]


def test_an_escaped_quote_or_apostrophe_need_not_be_copied(fake, capsys):
    translator = fake(lambda source: "x")
    assert translator.translate(["Tom &apos;s &quot; no &#34;."]) == ["x"]
    assert capsys.readouterr().err == ""


def test_a_made_up_placeholder_is_avoided_or_reported(fake, capsys):
    translator = fake(lambda source: source if "{0}" in source else "50 %s &amp;")
    assert translator.translate(["It is 50% done.", "Hi."]) == ["It is 50% done.", "50 %s &amp;"]
    assert capsys.readouterr().err == "warning: line 2: the model made up '%s'\n"


@pytest.mark.parametrize(
    ("ids", "loops"),
    [([9, *4 * [5, 6, 7], 2], True), ([*range(5, 30), 7, 7, 7, 7], False), ([5, 5, 5, 5], False)],
)
def test_only_a_cut_translation_that_repeats_is_said_to_loop(monkeypatch, capsys, ids, loops):
    monkeypatch.setattr(sentences, "search_all", lambda *a: [[Cut(ids, -1.0)] for _ in a[2]])
    ft.load(FORMAT_1).translate(["Hi."])
    warning = capsys.readouterr().err
    assert "was cut" in warning and ("no_repeat_ngram" in warning) == loops


def test_the_numbers_of_a_list_need_no_model(fake):
    assert fake(lambda _: "x").translate(["1. Open it. 2. Go."]) == ["1. x 2. x"]


@pytest.mark.parametrize("tag", [">>deu<< ", "<2de> ", "<de>", "translate English to German: "])
def test_each_sentence_gets_the_tag_of_its_language(fake, capsys, tag):
    translator = fake(lambda source: f"[{source.removeprefix(tag)}]" * source.startswith(tag))
    assert translator.translate([f"{tag}It is. So?"]) == ["[It is.] [So?]"]
    assert not capsys.readouterr().err


def test_html_is_no_tag_of_a_language(fake):
    assert fake(lambda _: "x").translate(["<em>Hi.</em>", "<li>Hi."]) == ["<em>x</em>", "<li>x"]


def test_a_span_that_the_model_drops_is_added_with_a_warning(fake, capsys):
    assert fake(lambda _: "x").translate(["Hi.", "Hi, {name}!"]) == ["x", "x {name}"]
    assert capsys.readouterr().err == "warning: line 2: the model did not copy '{name}'\n"


@pytest.mark.parametrize(
    ("source", "written", "score", "expected"),
    [
        ("in 1940", "19400年", -1.0, "1940年"),
        ("in 1940", "很久以前", -1.0, "in 1940"),
        ("1,000 of 1987", "1.000 von 1988", -1.0, "1.000 von 1987"),
        ("1,000 men", "1.000 Mann", -1.0, "1.000 Mann"),
        ("2.5 billion", "25亿", -1.0, "25亿"),
        ("25 men", "二十五人", -0.1, "二十五人"),
        ("in 1987", "1997年", -0.1, "1987年"),
        ("20 men", "200人和30人", -0.1, "20 men"),
        ("25 million", "2500万", -1.0, "2500万"),
        ("at 10:30", "10点30分", -1.0, "10点30分"),
        ("in 1987", "عام ١٩٨٧", -1.0, "عام ١٩٨٧"),
    ],
)
def test_a_number_may_be_rewritten_but_not_garbled(fake, source, written, score, expected):
    translator = fake(lambda text: text if "{0}" in text else written, score=score)
    assert translator.translate([source]) == [expected]
