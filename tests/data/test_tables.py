"""Text tables as people save them."""

import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flax_transformer.config import DataConfig
from flax_transformer.data.corpus import open_corpus
from flax_transformer.errors import InputError
from tests.data.samples import PAIRS, REVERSED, account, first_numbers, raw, saved

HEADED = [("German", "French"), *PAIRS]
CREDIT = "CC-BY 2.0 (France) Attribution: example #{}"
REMARKS = ["checked", "from a film", "informal", "ask twice", "old"]
THIRD = ["The train left.", "Yes, it snows.", "She said no.", "Where do you live?", "We wait."]


def rows(make):
    return [make(index, *pair) for index, pair in enumerate(PAIRS)]


SAME_PAIRS = {
    "raw.tsv": raw(PAIRS),
    "crlf.tsv": raw(PAIRS, end="\r\n"),
    "old_mac.tsv": raw(PAIRS, end="\r"),
    "no_last_line_end.txt": raw(PAIRS).rstrip(),
    "joined_with_marks.tsv": "\ufeff" + raw(PAIRS[:2]) + "\ufeff" + raw(PAIRS[2:]),
    "utf16_be.txt": ("\ufeff" + raw(HEADED)).encode("utf-16-be"),
    "utf16_unmarked.txt": raw(PAIRS).encode("utf-16-le"),
    "empty_rows.tsv": "\n\n" + raw(PAIRS[:1]) + "\n \t \n" + raw(PAIRS[1:]) + "\t\n\n",
    "spreadsheet.tsv": saved(PAIRS, "\t"),
    "all_quoted.tsv": saved(HEADED, "\t", quoting=csv.QUOTE_ALL),
    "headerless.csv": saved(PAIRS),
    "semicolons.csv": saved(PAIRS, ";"),
    "semicolons_named.tsv": saved(PAIRS, ";"),
    "tabs_named.csv": raw(PAIRS),
    "excel_hint.csv": "sep=;\n" + saved(PAIRS, ";"),
    "bars.txt": raw(PAIRS, "|"),
    "moses.txt": raw(PAIRS, " ||| "),
    "padded.csv": saved(HEADED, quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "separator_at_the_end.csv": saved([(*row, "") for row in HEADED]),
    "title.csv": "Phrases, second draft\n" + saved(HEADED),
    "title_without_header.tsv": "My phrases\n\n" + raw(PAIRS),
    "export_details.csv": "Exported,2031-04-02\nAuthor,someone\n" + saved(HEADED),
    "details_without_header.tsv": "Exported\t2031-04-02\nBy\tsomeone\n\n" + raw(PAIRS),
    "two_header_rows.tsv": raw([("Source", "Target"), ("de", "fr"), *PAIRS]),
    "index.tsv": raw(rows(lambda i, a, b: (i, a, b))),
    "pandas.csv": saved([("", 0, 1), *rows(lambda i, a, b: (i, a, b))]),
    "pandas_without_index.csv": saved([(0, 1), *PAIRS]),
    "r.tsv": raw([HEADED[0], *rows(lambda i, a, b: (i + 1, a, b))]),
    "two_ids.tsv": raw(rows(lambda i, a, b: (91 * i, a, f"s{7 * i}", b))),
    "score.tsv": raw(rows(lambda i, a, b: (f"1.0{i}", a, b))),
    "language_codes.tsv": raw(rows(lambda i, a, b: ("deu", "fra", a, b))),
    "credit.tsv": raw(rows(lambda i, a, b: (a, b, CREDIT.format(i)))),
    "credit_on_some.tsv": raw(rows(lambda i, a, b: (a, b, CREDIT.format(i))[: 2 + i % 2])),
    "remarks.tsv": raw(rows(lambda i, a, b: (a, b, REMARKS[i]))),
    "target_first.csv": saved([("target", "source"), *REVERSED]),
    "provenance.csv": saved([("source", "de", "fr"), *rows(lambda i, a, b: (THIRD[i], a, b))]),
    "comment.csv": saved([("A", "B", "Comment"), *rows(lambda i, a, b: (a, b, THIRD[i]))]),
    "unknown_names.csv": saved([("Lfd", "Vorn", "Hinten"), *rows(lambda i, a, b: (i, a, b))]),
}


@pytest.mark.parametrize("name", SAME_PAIRS)
def test_a_file_as_people_save_it_gives_the_same_pairs_as_a_clean_one(read, name):
    assert list(read(name, SAME_PAIRS[name])) == PAIRS


@pytest.mark.parametrize(
    "names",
    [
        "de,fr",
        "DEU,FRA",
        "de-AT,fr_CA",
        "deu_Latn,fra_Latn",
        "Deutsch,Français",
        "German sentence,French translation",
        "sourceText,targetText",
        "sentence1,sentence2",
        "text,translation",
        "Original,Übersetzung",
        "原文,译文",
        "德语句子,法语句子",
        "left_side,right_side",
    ],
)
def test_a_header_is_not_a_pair(read, names):
    corpus = read("a.tsv", raw([names.split(","), *PAIRS]))
    assert list(corpus) == PAIRS
    assert "header: line 1" in account(corpus)


@pytest.mark.parametrize(
    "first", [("English", "英语"), ("no", "不"), ("Tom", "Tom"), ("text", "文本"), ("Go.", "It.")]
)
def test_a_pair_that_resembles_a_header_is_a_pair(read, first):
    pairs = [first, ("pear", "梨"), ("gate", "大门"), ("it", "es"), ("van", "货车")]
    assert list(read("a.tsv", raw(pairs), keep_copies=True)) == pairs


@pytest.mark.parametrize(
    "form", [("source {}", "target {}"), ("sentence {}", "句子 {}", "note {}")]
)
def test_numbered_placeholders_are_pairs(read, form):
    table = [tuple(cell.format(n) for cell in form) for n in range(5)]
    assert list(read("a.tsv", raw(table))) == [row[:2] for row in table]


def test_a_doubtful_first_row_is_kept_aloud_and_columns_settles_it(read):
    corpus = read("a.tsv", raw([("Vorn", "Hinten"), *PAIRS]))
    assert len(corpus) == 6
    assert "is a header, give its names with --columns" in account(corpus)
    assert list(read("a.tsv", columns="Vorn,Hinten")) == PAIRS


@pytest.mark.parametrize("columns", ["2,1", "French,German", "french, GERMAN", "fr,de", "fr,1"])
def test_columns_are_picked_by_position_name_or_language(read, columns):
    assert list(read("a.csv", saved(HEADED), columns=columns)) == REVERSED


@pytest.mark.parametrize("header", [[], [("de", "fr", "en")]])
def test_three_languages_are_ambiguous(read, header):
    with pytest.raises(InputError, match=r"3 columns .* --columns"):
        read("a.tsv", raw(header + rows(lambda i, a, b: (a, b, THIRD[i]))))
    assert [target for _, target in read("a.tsv", columns="1,3")] == THIRD


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (raw(HEADED), {"columns": "German,Welsh"}, r"no column 'Welsh'(.|\n)*2 \(French\)"),
        (raw(PAIRS), {"columns": "1,3"}, "no column '3'"),
        (raw(PAIRS), {"columns": "0,1"}, "no column '0'"),
        (raw(PAIRS), {"columns": "1,1"}, "twice"),
        (raw(PAIRS), {"columns": "1"}, "a source and a target"),
        (raw(PAIRS), {"encoding": "klingon"}, "--encoding 'klingon' is unknown"),
        (raw(rows(lambda i, a, b: (i, a))), {}, "column 1 holds numbers"),
        ("Yes, it snows.\nNo, it rains.\nWell, then.\n", {}, "a.en,a.zh"),
        ("a,b;c\nd,e;f\n", {}, "--separator"),
        ("\n \n", {}, "is empty"),
        (raw(HEADED[:1]), {}, "no usable pairs"),
        (raw(PAIRS[:3]).encode() + b"caf\xe9\tx\n", {}, "line 4 is not UTF-8.*--encoding"),
        ("ok\tok\n" + "x" * 1_000_001, {}, "line 2 is over the limit of 1,000,000"),
        (b"%PDF-1.7", {}, "is a PDF"),
        (bytes(4000), {}, "is not text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_read_is_refused_with_the_remedy(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read("a.txt", content, **options)


def test_the_separator_can_be_named(read):
    assert list(read("a.txt", "a,b;c\nd,e;f\n", separator=";")) == [("a,b", "c"), ("d,e", "f")]
    assert list(read("b.txt", raw(PAIRS, " => "), separator="=>")) == PAIRS


@pytest.mark.parametrize("numbers", ["0.91 0.8 1 .5 7e-3", "0,9 1,0 0,2 n/a 0,5", "1 0 0 1 1"])
@pytest.mark.parametrize("header", [[], [("German", "score")], [("text", "target")]])
def test_numbers_are_no_side_of_a_pair_unless_asked_for(read, header, numbers):
    table = [(text, number) for (text, _), number in zip(PAIRS, numbers.split(), strict=True)]
    with pytest.raises(InputError, match=r"column 2.* holds numbers.*--columns"):
        read("a.tsv", raw(header + table))
    assert list(read("a.tsv", columns="1,2")) == table


def test_numbers_under_the_names_of_two_sides_are_text(read):
    pairs = [("12", "zwölf"), ("3", "drei"), ("40", "vierzig")]
    assert list(read("a.tsv", raw([("source", "target"), *pairs]))) == pairs


def test_a_row_out_of_step_is_dropped_with_its_line(read):
    lines = ["de,fr", "Nein.,Non.", "Ja, gut.,Oui.", "allein", ",vide", "de,fr", '"Halt,Stop']
    corpus = read("a.csv", "\n".join([*lines, "Gut.,Bien."]))
    assert list(corpus) == [("Nein.", "Non."), ("Gut.", "Bien.")]
    assert first_numbers(corpus) == {
        "extra columns": [3],
        "missing column": [4],
        "empty side": [5],
        "repeated header": [6],
        "broken quotes": [7],
    }


def test_an_unquoted_comma_cannot_hide_in_an_empty_last_column(read):
    corpus = read("a.csv", "de,fr,\nNein.,Non.,\nJa, gut.,Oui.,\nGut.,Bien.,\n")
    assert first_numbers(corpus) == {"extra columns": [3]}


def test_a_tab_inside_a_sentence_or_a_lost_cell_does_not_misalign_it(read):
    corpus = read("a.tsv", raw([*PAIRS, ("Ein", "Tab.", "Une tabulation.")]))
    assert (list(corpus), first_numbers(corpus)) == (PAIRS, {"extra columns": [6]})
    corpus = read("b.tsv", SAME_PAIRS["credit.tsv"] + raw([("Allein.", CREDIT)]))
    assert (list(corpus), first_numbers(corpus)) == (PAIRS, {"missing column": [6]})


def test_a_cell_may_span_lines_and_later_numbers_stay_right(read):
    pairs = [("Eins\nzwei.", "Un\tdeux."), PAIRS[0], ("Leer.", "")]
    for name, separator in ("a.csv", ","), ("a.tsv", "\t"):
        corpus = read(name, saved(pairs, separator))
        assert (list(corpus), first_numbers(corpus)) == (pairs[:2], {"empty side": [4]})


def test_quotations_in_raw_tsv_stay_unless_told_otherwise(read):
    pairs = [PAIRS[0], ('"Halt!"', "« Stop ! »"), PAIRS[3]]
    corpus = read("a.tsv", raw(pairs))
    assert list(corpus) == pairs
    assert "--quoted" in account(corpus)
    assert list(read("a.tsv", quoted=True))[1] == ("Halt!", "« Stop ! »")


def test_two_stray_quotes_do_not_swallow_the_lines_between(read):
    pairs = [("Halt.", '"Stop.'), PAIRS[0], ("Gut.", 'Bien."')]
    assert list(read("a.tsv", raw(pairs))) == pairs


def test_the_quotes_that_excel_puts_around_commas_are_removed(read):
    text = raw([PAIRS[0], ('"Ja, es schneit."', '"Oui, il neige."'), ('"So, so."', "Bon.")])
    assert list(read("a.tsv", text)) == [PAIRS[0], PAIRS[1], ("So, so.", "Bon.")]


def test_one_quotation_does_not_hide_that_excel_wrote_the_file(read):
    pairs = [("Yes, please.", "好的。"), ("No, thanks.", "不用。"), ("So, a nod.", "一个“点头”。")]
    assert list(read("a.tsv", raw((f'"{en}"', zh) for en, zh in pairs))) == pairs


def test_a_first_word_that_is_also_a_name_does_not_replace_the_header(read):
    pairs = [("to", "zu"), ("gate", "Tor")]
    assert list(read("a.tsv", raw([("input", "output"), *pairs]))) == pairs


def test_quoting_is_judged_by_the_whole_file(read):
    pairs = [(f"Satz {n}.", f"Phrase {n}.") for n in range(1500)] + [PAIRS[2]]
    assert list(read("a.tsv", saved(pairs, "\t"))) == pairs


def sentences(extra):
    middle = st.text("ab 水é🙂,;|\"'\\<>#0\u2028\x0c\x85" + extra, max_size=8)
    return st.builds("{}{}.{}".format, st.sampled_from('Aa"'), middle, st.sampled_from(["", '"']))


def reread(folder, content):
    (folder / "a.txt").write_bytes(content)
    return list(open_corpus([folder / "a.txt"], DataConfig(keep_copies=True)))


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    pairs=st.lists(st.tuples(sentences("\n\t"), sentences("\n")), min_size=1, max_size=6),
    separator=st.sampled_from(",;"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_whatever_csv_writes_is_read_back(tmp_path_factory, pairs, separator, quoting, encoding):
    text = saved([("en", "zh"), *pairs], separator, quoting=quoting)
    assert reread(tmp_path_factory.mktemp("csv"), text.encode(encoding)) == pairs


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(pairs=st.lists(st.tuples(sentences("\r"), sentences("")), min_size=1, max_size=6))
def test_raw_tsv_is_read_back_once_it_has_stray_quotes(tmp_path_factory, pairs):
    pairs = [*pairs, *[PAIRS[2]] * len(pairs)]
    assert reread(tmp_path_factory.mktemp("tsv"), raw(pairs).encode()) == pairs
