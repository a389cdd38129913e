"""Whatever a model writes, each span comes out once, tags stay nested, and nothing is made up."""

import json
import re
from pathlib import Path
from random import Random
from xml.etree import ElementTree

import pytest

import flax_transformer as ft
from flax_transformer.text.spans import CLOSE, OPEN, Masked, Spans, find_spans

CASES = json.loads(Path(__file__).with_name("cases.json").read_text("utf-8"))
SPANS = [
    *("{name}", "{{ user }}", "{ $user }", "${n}", "%d", "%1$s", "%(n).2f", "%APPDATA%", "$HOME"),
    *("&amp;", "<br/>", '<a href="x. Y>">', "<input disabled>", "<!-- a -->", "{% if a %}"),
    *("{{{a}}}", "{user name}", "%zu", "<%= a %>", "<a href='a>b'>", "<my-tag disabled>"),
    *("https://a.org/?q=a|b&y[]=2", "a.org/a?b=1&c=2", "localhost:8080/api", "http://[::1]:80/x"),
    *("o'brien@a.org", "git@a.org:b/c.git", r"C:\Program Files\My App\run.exe", "--utf8=true"),
    *("a.txt", "2024.csv", "Résumé.PDF", "*.txt", "_private_var", "192.168.1.10"),
    *("12345678-1234-1234-abcd-426614174000", "{n, plural, one {# a} other {# b}}"),
    *("🙂", "👨‍👩‍👧", "🇩🇪", "1️⃣", "`ls -l`", "``a b``", "@ann", "--dry-run"),
    *("https://a.org/b_(c)?d=1", "www.a.org", "josé.b+c@d-e.org", "example.org/about"),
    *(
        "/etc/hosts",
        "~/.ssh/config",
        r"C:\Users\ann\a.txt",
        "src/main.c",
        "config.yaml",
        "a1.tar.gz",
    ),
    *(
        "NL0045559921",
        "A380",
        "COVID-19",
        "v1.2.3-rc1",
        "make_report",
        "__total__",
        "550e8400-e29b",
    ),
]
PROSE = "a % of a<b and c>d, e.g. the 7th AT&T; at 5 & more; 9%sure and/or U.S. km/h don`t it`s"
NUMBERS = "1990s 7:30pm mid-1990s 19h30 1.5 -15 50% $5 1/2 3.5km 2024-01-05 제3장 Ph.D. 9 a.m. No.1"
# Written apart from the code under test: anything that looks like a span, or like a part of one.
DEBRIS = re.compile(r"[{}<>`🙂]|%[sd](?![a-z])|://\w|X\d")


def found_in(text):
    return [each.text for each in find_spans(text)]


@pytest.mark.parametrize("span", SPANS)
def test_a_span_is_hidden_from_the_model_and_copied(scripted, span):
    texts = [f"He has {span}, and {span} too.", f"他有{span}，好。"]
    translator = scripted()
    assert [(it.text, it.warnings) for (it,) in translator.search(texts)] == [
        (t, []) for t in texts
    ]
    assert translator.engine.read == ["He has {0}, and {1} too.", "他有{0}，好。"]


def test_prose_and_numbers_are_no_spans():
    assert found_in(PROSE) == found_in(NUMBERS) == []


@pytest.mark.parametrize(
    ("source", "written", "expected"),
    [
        ("He gave {1} to %s.", "{1} b {0}.", "%s b {1}."),
        ("<b>A</b> or <i>B</i>?", "{2}b{3} o {0}a{1}?", "<i>b</i> o <b>a</b>?"),
        ("Go <b>now</b> please.", "a{0} b {1}c.", "a <b>b</b> c."),
        ("See www.a.org now.", "a{0}b.", "a www.a.org b."),
        ("Wait %ds now.", "a {0}s.", "a %ds."),
        ("See %s now.", ["a.", "{0} {0}.", "a。{0}", "b {0}."], "b %s."),
        ("I am 12.", ["我{0}岁", "20}", "<b>", "12 🙂", "我12岁"], "我12岁"),
        ("I am 12.", "我{12}岁🙂", "我12岁"),
        ("It is } 100%sure.", ["0} 0}", "%s }", "b }"], "b }"),
        ("See `a` `b` now.", "看{0}{1}。", "看`a` `b`。"),
        ("Open {dir}/{name}.txt now.", "开{0}。", "开{dir}/{name}.txt。"),
        ("Press `Ctrl`+`C` now.", "按{0}。", "按`Ctrl`+`C`。"),
        ("<id> is foo_Barr.", "是{0}。", "<id> 是foo_Barr。"),
        ("apple", ["", "苹果"], "苹果"),
        ("It is < 5.", "a < 5.", "a < 5."),
        ("It is 5%.", "%5 oldu.", "%5 oldu."),
    ],
)
def test_the_models_own_places_are_used_if_they_are_sound(scripted, source, written, expected):
    assert scripted(lambda _: written).translate([source]) == [expected]


@pytest.mark.parametrize(
    ("source", "written", "liked", "expected"),
    [
        ("Hi, {name}!", "Guten Tag, mein Herr!", "Tag, {0} mein", "Guten Tag, {name} mein Herr!"),
        ("Hi, {name}!", "你好吗？{0}", "好{0}吗", "你好{name}吗？"),
        ("Hi, {name}!", "Ja.", ". {0}", "{name} Ja."),
        ("Pay %s now.", "Es sind 1.5 da.", "1.{0}", "%s Es sind 1.5 da."),
        ("He <b>ran</b> off.", "Er {1}lief{0} weg.", "{0}Er", "<b>Er</b> lief weg."),
        ("A <b>b</b> <i>c</i>.", "我{0}喜欢{1}。", "欢{1}", "<b>我</b><i>喜</i>欢。"),
        ("He <b>ran</b> off.", "Er lief {0}{1} weg.", "{0}lief", "Er <b>lief</b> weg."),
    ],
)
def test_a_lacking_span_goes_where_the_model_likes_it(scripted, source, written, liked, expected):
    ((found,),) = scripted(lambda _: written, lambda text: liked in text).search([source])
    assert found.text == expected and "left out" in found.warnings[0]


@pytest.mark.parametrize(
    ("source", "written", "is_doubted"),
    [
        ("at 7:30 pm", "um 19:30 Uhr", True),
        ("1.5 dollars", "15美元", True),
        ("It is -15", "15度", True),
        ("It is -15", "是-15度", False),
        ("1,000 of 1.5", "1.000 von 1,5", False),
        ("in 1987, 2 men", "عام ١٩٨٧", False),
    ],
)
def test_a_number_is_never_rewritten_but_may_be_doubted(scripted, source, written, is_doubted):
    ((found,),) = scripted(lambda _: written).search([source])
    assert (found.text, bool(found.warnings)) == (written, is_doubted)


@pytest.mark.parametrize(("copies", "expected"), [(True, "1866"), (False, "18666")])
def test_a_copied_number_wins_only_if_the_corpus_converts_none(scripted, copies, expected):
    translator = scripted(lambda _: ["18666", "1866"], copies_numbers=copies)
    assert translator.translate(["In 1866."], length_penalty=0) == [expected]
    unlikely = scripted(lambda _: ["18666", "a", "b", "1866"], copies_numbers=copies)
    assert unlikely.translate(["In 1866."], length_penalty=0) == ["18666"]
    assert [search.beam for search in unlikely.engine.searches] == ([4, 8] if copies else [4])


def test_the_ban_on_repeats_spares_the_sources_numbers(scripted):
    translator = scripted(ngram=4)
    translator.translate(["It is 1234.", "It is 1000000.", "so so so so so 12"])
    bans = dict(zip(translator.engine.read, translator.engine.searches, strict=True))
    assert [bans[text].no_repeat_ngram for text in sorted(bans)] == [8, 4, 4]


@pytest.mark.parametrize(
    ("written", "bans"), [("no " * 8, [None, 4]), ("no no", [None]), ("1000000000", [None])]
)
def test_a_loop_is_searched_again_with_a_ban(scripted, written, bans):
    translator = scripted(lambda _: written)
    translator.translate(["A billion."])
    assert [search.no_repeat_ngram for search in translator.engine.searches] == bans


def test_a_gap_in_what_the_model_wrote_is_warned_of(scripted, unigram):
    tokenizer = unigram(["Open it now.", "ffne es"])
    for written, warning in ("Öffne es", "a character is missing"), ("", "wrote nothing"):
        ((found,),) = scripted(lambda _, it=written: it, tokenizer=tokenizer).search(["Open it."])
        assert warning in found.warnings[0]


def test_a_callers_spans_stay_hidden_also_across_sentences(scripted):
    spans = Spans()
    bold, end, code = spans.hide("**", OPEN), spans.hide("**", CLOSE), spans.hide("a. B")
    segment = Masked(f"Go {bold}to www.A.org now. Run{end} {code}.", spans)
    assert scripted(str.lower).translate([segment]) == [
        f"go {bold}to www.A.org now. run{end} {code}."
    ]


def test_the_characters_that_mask_spans_are_text_too(scripted):
    text = "a %s \U00040001 \U00040000 \U00080000 b"
    assert scripted().translate([text]) == [text]


def random_line(random):
    """Words, spans and nested pairs of tags, and the spans among them."""
    spans = []

    def content(depth):
        parts = []
        for _ in range(random.randint(1, 5)):
            kind, serial = random.random(), len(spans)
            if kind < 0.2 and depth < 3:
                spans.extend([f"<t{serial}>", f"</t{serial}>"])
                parts.append(f"<t{serial}>{content(depth + 1)}</t{serial}>")
            elif kind < 0.45:
                forms = ["{{n{}}}", "https://a.org/{}/", "`c {}`", "ID{}Z", "a{}@b.org", "<e{}/>"]
                spans.append(random.choice(forms).format(serial))
                parts.append(spans[-1])
            else:
                parts.append(random.choice(["the dog", "runs", "Tom is here.", "Why?", "好", "12"]))
        return " ".join(parts)

    return content(0) + random.choice([".", ""]), spans


def tree(text):
    root = ElementTree.fromstring(f"<root>{re.sub('[^ -%(-~]', '', text)}</root>")
    return {child.tag: parent.tag for parent in root.iter() for child in parent}


def check(lines, translations):
    for (line, spans), text in zip(lines, translations, strict=True):
        assert [text.count(span) for span in spans] == [1] * len(spans), (line, text)
        assert tree(text) == tree(line), (line, text)
        for span in spans:
            text = text.replace(span, " ")
        assert not DEBRIS.search(text), (line, text)


@pytest.mark.parametrize("family", ["{%d}", "X%d"])
def test_spans_survive_a_model_that_writes_anything(scripted, bpe, unigram, family):
    random = Random(0)
    junk = [*(family % n for n in range(10)), *["word ", "好", ". ", " "] * 3]
    tokenizer = unigram(["X0123456789 the dog runs. Tom is here. Why? 好 word <b> %s"])

    def write(source):
        own = re.findall(r"\{\d\}|X\d", source)
        pieces = random.sample(own, len(own)) + random.choices(junk, k=random.randrange(6))
        pieces += random.choices(["<b>", "%s ", "}", "🙂"], k=random.random() < 0.2)
        return " ".join(random.sample(pieces, len(pieces))[random.random() < 0.3 :])

    translator = scripted(write, lambda _: random.random(), bpe if "{" in family else tokenizer)
    lines = [random_line(random) for _ in range(150)]
    check(lines, translator.translate([line for line, _ in lines]))


def test_spans_survive_an_untrained_model(bpe, random_params):
    sizes = {"embed_dim": 8, "num_layers": 1, "num_heads": 2, "max_length": 16}
    model, random = ft.create_model(bpe.vocab_size, bpe.vocab_size, **sizes), Random(1)
    translator = ft.Translator.from_weights(model, random_params(model, deviation=1.0), bpe)
    lines = [random_line(random) for _ in range(20)]
    check(lines, translator.translate([line for line, _ in lines], beam=2, batch_size=1))


@pytest.mark.parametrize("case", [case for case in CASES if "sentences" not in case])
def test_reported_spans_survive_a_tiny_model(tiny_run, case):
    (text,) = ft.load(tiny_run).translate([case["input"]])
    for wanted in filter(found_in, case.get("holds", [])):  # numbers need a model that has learnt
        assert text.count(wanted) == 1
    assert not any(unwanted in text for unwanted in case.get("lacks", []))
    assert text == case.get("is", text) and text.startswith(case.get("starts", ""))


@pytest.mark.parametrize("suffix", [".txt", ".md", ".html"])
@pytest.mark.parametrize(
    "tags",
    [
        ("{% if a %}", "{% else %}", "{% endif %}"),
        ("{{#if a}}", "{{else}}", "{{/if}}"),
        ("{{ if .A }}", "{{- else }}", "{{ end }}"),
        ("<% if a %>", "<% else %>", "<% end %>"),
    ],
)
def test_a_templates_statements_keep_their_order(scripted, tmp_path, tags, suffix):
    source = tmp_path / f"a{suffix}"
    source.write_text("He has {}a dog{}a cat{} here.".format(*tags), "utf-8")
    translator = scripted(lambda _: "Er {2} hat {1} einen {0} Hund.")
    text = translator.translate_file(source, tmp_path / "b").read_text("utf-8")
    assert sorted(tags, key=text.index) == list(tags)


def test_a_digit_that_is_newer_than_python_is_no_error(scripted):
    assert scripted().translate(["Room \U00010d41 is free."]) == ["Room \U00010d41 is free."]
