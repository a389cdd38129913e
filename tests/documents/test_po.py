from pathlib import Path

import polib
import pytest

import flax_transformer as ft
from flax_transformer.text.documents import Document
from flax_transformer.text.spans import MARK, SLOT, kind_of

MESSAGES = (Path(__file__).parent / "cases/messages.po").read_text("utf-8")
RUSSIAN = (
    "nplurals=3; plural=(n%10==1 && n%100!=11 ? 0 : "
    "n%10>=2 && n%10<=4 && (n%100<10 || n%100>=20) ? 1 : 2);"
)
ARABIC = "nplurals=6; plural=n==0 ? 0 : n==1 ? 1 : n==2 ? 2 : n%100<=10 ? 3 : n%100<=99 ? 4 : 5;"


def test_new_entries_are_fuzzy_and_all_else_stays(rewrite):
    kept = '# a note\nmsgid "a"\nmsgstr ""\n"done"\n\n#~ msgid "old"\n#~ msgstr ""\n'
    source = (
        '#. why\n#: a.c:1\n#| msgid "x"\nmsgctxt "menu"\nmsgid ""\n"b \\"c\\" "\n"d"\nmsgstr ""\n'
    )
    filled = source.replace("#|", "#, fuzzy\n#|").replace('msgstr ""', 'msgstr "B \\"C\\" D"')
    assert rewrite(f"{source}\n{kept}", "po") == f"{filled}\n{kept}"


def test_flags_are_kept_beside_fuzzy(rewrite):
    counted, plain = polib.pofile(rewrite(MESSAGES, "po"))
    assert (counted.flags, counted.msgstr_plural) == (
        ["fuzzy", "c-format"],
        {0: "YOU HAVE %d BOOKS."},
    )
    assert (plain.flags, plain.msgstr) == (["fuzzy"], "OPEN THE DOOR.")


@pytest.mark.parametrize(
    ("rule", "singular", "expected"),
    [
        ("nplurals=2; plural=(n != 1);", "one cat", ["ONE CAT", "%d CATS"]),
        ("nplurals=INTEGER; plural=EXPRESSION;", "one cat", ["ONE CAT", "%d CATS"]),
        ("nplurals=1; plural=0;", "%d cat", ["%d CATS"]),
        (RUSSIAN, "%d cat", ["%d CAT", "%d CATS", "%d CATS"]),
        (RUSSIAN, "one cat", ["%d CATS"] * 3),  # the first form is for 21 too
        (ARABIC, "one cat", ["%d CATS", "ONE CAT", *["%d CATS"] * 4]),
    ],
)
def test_every_plural_form_is_filled(rewrite, rule, singular, expected):
    header = f'msgid ""\nmsgstr "Plural-Forms: {rule[:30]}"\n"{rule[30:]}\\n"\n\n'
    entry = f'msgid "{singular}"\nmsgid_plural "%d cats"\nmsgstr[0] ""\nmsgstr[1] ""\n'
    (found,) = polib.pofile(rewrite(header + entry, "po"))
    assert found.msgstr_plural == dict(enumerate(expected))


def test_a_form_that_is_translated_stays(rewrite):
    source = 'msgid "a"\nmsgid_plural "b"\nmsgstr[0] "mine"\nmsgstr[1] ""\n'
    assert polib.pofile(rewrite(source, "po"))[0].msgstr_plural == {0: "mine", 1: "B"}


def message(rewrite, source, *translate, flag="other"):
    text = rewrite(f'#, {flag}\nmsgid "{source}"\nmsgstr ""\n', "po", *translate)
    return text.rpartition('msgstr "')[2][:-2]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (r"\nUsage:\n\ta \033[1mb\\n\n", r"\nUSAGE:\n\tA \033[1mB\\N\n"),
        ("hi %(name)s, {count} and %1$s", "HI %(name)s, {count} AND %1$s"),
        (
            "got {n, plural, offset:1 =0 {none} one {# cat} other {{who} has # cats}} now",
            "GOT {n, plural, offset:1 =0 {NONE} one {# CAT} other {{who} HAS # CATS}} NOW",
        ),
        (
            "{g, select, male {his {n, plural, other {# o''clock '{'}}} other {no. #}}",
            "{g, select, male {HIS {n, plural, other {# O'CLOCK '{'}}} other {NO. #}}",
        ),
    ],
)
def test_escapes_placeholders_and_icu_choices_stay(rewrite, source, expected):
    assert message(rewrite, source) == expected


def test_a_sentence_is_whole_across_a_wrap(segments):
    assert segments('msgid "Go to the\\nstation.\\nStop."\nmsgstr ""', "po") == [
        "Go to the·station.",
        "Stop.",
    ]


def kinds(flag, source):
    (segment,) = Document(f'#, {flag}\nmsgid "{source}"\nmsgstr ""', "po").segments
    return list(map(kind_of, SLOT.findall(segment)))


def test_reordered_arguments_are_numbered_or_held_in_order(rewrite):
    assert message(rewrite, "%s a %d", lambda it: it[::-1], flag="c-format") == "%2$d a %1$s"
    assert kinds("python-format", "%s has %d") == [MARK] * 2


@pytest.mark.parametrize("seed", range(20))
def test_what_a_model_writes_never_becomes_an_argument(rewrite, hostile, seed):
    def translated(flag, source):
        text = f'#, {flag}\nmsgid "{source}"\nmsgstr ""\n'
        (entry,) = polib.pofile(rewrite(text, "po", hostile(seed)))
        return entry.msgstr

    assert "42" in translated("python-format", "100%% of %d") % 42
    assert "42" in translated("python-brace-format", "all {n}").format(n=42)


def test_a_damaged_file_is_refused_with_its_line(rewrite):
    with pytest.raises(ft.InputError, match="line 4 "):
        rewrite('msgid "a"\nmsgstr ""\n\nmsgid "b\nmsgstr ""\n', "po")


@pytest.mark.parametrize(
    ("flag", "source", "read"),
    [
        ("python-format", r"Go <a href=\"%(url)s\">home</a>.", "Go ·home·."),
        ("python-brace-format", r"Go <a href=\"{url}\">home</a>.", "Go ·home·."),
        ("c-format", r"Open \"https://a.com/%s/b\" or %s.txt", 'Open "·" or ·'),
        ("c-format", "Got %<PRIu64>, % d and %a", "Got ·, · and ·"),
        ("qt-format", "Got %L1 of %n in %PATH%", "Got · of · in ·"),
        ("other", "%B %d, %Y at %H:%M", "· ·, · at ·:·"),
        ("other", "$1 paid $2. It was $1.50 or $20", "· paid ·. It was $1.50 or $20"),
        ("other", "Sa&ve it", "Save it"),
        ("other", "E_xit", "Exit"),
        *(("other", it, it) for it in ("100% done", "R&D", "my_name", "a &amp; b", "a & b")),
    ],
)
def test_the_model_reads_no_markup(rewrite, segments, flag, source, read):
    assert segments(f'#, {flag}\nmsgid "{source}"\nmsgstr ""', "po") == [read]
    assert message(rewrite, source, str, flag=flag) == source


def test_arguments_keep_their_order_if_one_lies_in_a_tag():
    assert kinds("c-format", "<a href=%s>go</a> to %s") == [MARK] * 3


@pytest.mark.parametrize(
    ("source", "written", "expected"),
    [("Save &As...", "另存为...", "另存为(&A)..."), ("_Open", "Abrir todo", "Abrir t_odo")],
)
def test_a_translation_gets_the_accelerator(rewrite, source, written, expected):
    assert message(rewrite, source, lambda _: written) == expected


def test_a_long_run_of_spaces_is_kept(rewrite):
    spaces = " " * 200_000
    assert message(rewrite, f"a{spaces}b") == f"A{spaces}B"
