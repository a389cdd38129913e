"""JSON, TMX, xlsx, aligned files and archives."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import tarfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flax_transformer.config import DataConfig
from flax_transformer.data.corpus import open_corpus
from flax_transformer.data.readers import archives
from flax_transformer.errors import InputError
from tests.data.samples import (
    PAIRS,
    REVERSED,
    account,
    first_numbers,
    lines,
    raw,
    saved,
    tmx,
    zipped,
)

GERMAN, FRENCH = map(list, zip(*PAIRS, strict=True))
RECORDS = [{"de": de, "fr": fr} for de, fr in PAIRS]
NESTED = [{"id": str(n), "translation": it} for n, it in enumerate(RECORDS)]


def workbook(**sheets):
    book, data = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(data)
    return data.getvalue()


SAME_PAIRS = {
    "arrays.json": json.dumps(PAIRS),
    "arrays_with_header.json": json.dumps([("de", "fr"), *PAIRS], indent=2),
    "records.json": json.dumps(RECORDS).encode("utf-16"),
    "wrapped.json": json.dumps({"tags": ["a", "b"], "result": {"pairs": RECORDS}}),
    "splits.json": json.dumps({"test": RECORDS[:1], "train": RECORDS}),
    "columns.json": json.dumps({"name": "x", "de": GERMAN, "fr": FRENCH}),
    "pandas.json": json.dumps({"de": dict(enumerate(GERMAN)), "fr": dict(enumerate(FRENCH))}),
    "pandas_index.json": json.dumps(dict(enumerate(RECORDS))),
    "pandas_split.json": json.dumps({"columns": ["tgt", "src"], "index": [0], "data": REVERSED}),
    "numbered.json": json.dumps(dict(enumerate(PAIRS))),
    "mapping.json": json.dumps(dict(PAIRS)),
    "arrays.jsonl": lines(PAIRS),
    "lines_named.json": lines(RECORDS),
    "lines_named.txt": lines(RECORDS),
    "array_named.jsonl": json.dumps(RECORDS),
    "translation.jsonl": "\n" + lines(NESTED).replace("\n", "\r\n\r\n"),
    "keys_in_any_order.jsonl": lines([{"fr": FRENCH[0], "de": GERMAN[0]}, *RECORDS[1:]]),
    "roles.jsonl": lines({"output": b, "task": "translate", "input": a} for a, b in PAIRS),
    "indented.jsonl": "".join(json.dumps(record, indent=1) for record in RECORDS),
    "plain.tmx": tmx(*RECORDS),
    "source_last.xml": tmx(*({"fr-FR": b, "de-DE": a} for a, b in PAIRS)).encode("utf-16"),
    "latin1.tmx": tmx(*RECORDS, start='<?xml version="1.0" encoding="ISO-8859-1"?>').encode("l1"),
    "namespace.tmx": tmx(*RECORDS)
    .replace("<tmx", '<tmx xmlns="a:b"')
    .replace("a note", " " * 70_000),
    "dtd.tmx": tmx(*RECORDS, start='<!DOCTYPE tmx SYSTEM "tmx14.dtd">'),
    "plain.xlsx": workbook(Pairs=PAIRS, Empty=[]),
    "titled.xlsx": workbook(
        About=[("Made by someone",)],
        Pairs=[("Phrases",), (), (None, "No.", "German", "French")]
        + [(None, n, *pair, None, "check" if n == 2 else None) for n, pair in enumerate(PAIRS)],
    ),
    "dated.xlsx": workbook(Pairs=[("Exported", datetime.date(2031, 3, 1)), ("de", "ja"), *PAIRS]),
    "a.tsv.gz": gzip.compress(raw(PAIRS).encode()),
    "a.csv.bz2": bz2.compress(saved(PAIRS).encode()),
    "a.jsonl.xz": lzma.compress(lines(RECORDS).encode()),
    "a.xlsx.gz": gzip.compress(workbook(Pairs=PAIRS)),
    "tatoeba.zip": zipped({"_about.txt": "a\tb\n", "deu.txt": raw(PAIRS)}),
    "mac.zip": zipped({"x/a.json": json.dumps(PAIRS), "__MACOSX/x/._a.json": "", ".DS_Store": ""}),
    "nested.zip": zipped({"a.tmx.gz": gzip.compress(tmx(*RECORDS).encode())}),
    "opus.zip": zipped(
        {
            "README": "",
            "Books.de-fr.fr": "\n".join(FRENCH),
            "Books.de-fr.de": "\n".join(GERMAN),
            "Books.de-fr.xml": "",
            "Books.de-fr.ids": "",
        }
    ),
}


@pytest.mark.parametrize("name", SAME_PAIRS)
def test_every_format_gives_the_same_pairs(read, name):
    assert list(read(name, SAME_PAIRS[name])) == PAIRS


BROKEN = {
    "cut.json": (json.dumps(PAIRS, indent=0)[:-30], r"cut.json: line \d+ is not valid JSON"),
    "cut_between.json": (json.dumps(PAIRS)[:-1], "ends too soon"),
    "more.json": (
        json.dumps(PAIRS) + "\n" + json.dumps(PAIRS),
        "line 1 .*or the end",
    ),
    "bad.jsonl": (lines(RECORDS[:2]) + '{"de": "x\n' + lines(RECORDS), "line 3 is not valid"),
    "deep.json": ("[" * 100_000, "recursion|Stack overflow"),
    "deep_objects.json": ('{"a":' * 100_000, "recursion|Stack overflow"),
    "long.json": (json.dumps([["x" * 5_000_000, "y"]]), "limit of 1,000,000"),
    "uneven.json": (json.dumps({"de": GERMAN, "fr": FRENCH[1:]}), "de has 5, fr has 4"),
    "lists.json": (json.dumps({"a": RECORDS, "b": RECORDS}), r"several lists .*\(a, b\)"),
    "texts.jsonl": (lines(GERMAN), "not a pair"),
    "one_key.jsonl": (lines({"text": it} for it in GERMAN), "only one column"),
    "three.tmx": (tmx({"de": "Ja.", "fr": "Oui.", "en": "Yes."}), "--columns de,fr"),
    "long.tmx.gz": (gzip.compress(tmx({"de": "a " * 10**6}).encode()), "unit 1 is over the limit"),
    "scripts.tmx": (
        tmx({"de": "Tor.", "zh-Hans": "门。"}, {"de": "Pferd.", "zh-Hant": "馬。"}),
        "3 columns",
    ),
    "cut.tmx": (tmx(*RECORDS)[:-20], "as TMX: .* line 5"),
    "entities.tmx": (tmx(*RECORDS, start='<!DOCTYPE tmx [<!ENTITY a "b">]>'), "entities"),
    "page.html": ("<!DOCTYPE html><html><p>a,b</p></html>", "an HTML page"),
    "sheets.xlsx": (workbook(A=PAIRS, B=PAIRS), "several sheets.*sheets.xlsx#A"),
    "cut.xlsx": (workbook(A=PAIRS)[:900], "damaged"),
    "hollow.xlsx": (zipped({"[Content_Types].xml": ""}), "damaged"),
    "a.ods": (zipped({"mimetype": "x"}), "OpenDocument"),
    "cut.tsv.gz": (gzip.compress(raw(PAIRS).encode())[:-12], "cut off"),
    "two.zip": (zipped({"train.tsv": raw(PAIRS), "test.tsv": raw(PAIRS)}), "two.zip#FILE"),
    "none.zip": (zipped({"README.md": "a\tb"}), "holds no corpus"),
    "layers.gz": (gzip.compress(gzip.compress(gzip.compress(gzip.compress(b"a\tb")))), "3 times"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_or_ambiguous_file_is_refused_by_name(read, name):
    content, message = BROKEN[name]
    with pytest.raises(InputError, match=message) as refusal:
        read(name, content)
    assert name in str(refusal.value)


@pytest.mark.parametrize("pack", [gzip.compress, lambda data: zipped({"a.tsv": data})])
def test_an_archive_that_swells_is_refused(read, monkeypatch, pack):
    monkeypatch.setattr(archives, "ALWAYS_UNPACKED", 10**6)
    with pytest.raises(InputError, match="unpacks to over"):
        read("a.bin", pack(b"a\tb\n" * 10**6))


def test_json_numbers_stay_as_written_and_other_values_are_accounted_for(read):
    odd = '[1.50, 7], [null, "x"], [NaN, "x"], [true, "x"], ["\\ud83d", "x"], ["x"], null, []'
    corpus = read("a.json", json.dumps(PAIRS)[:-1] + ", " + odd + "]")
    assert list(corpus) == [*PAIRS, ("1.50", "7")]
    expected = {"empty side": [7, 8, 13], "not text": [9, 10], "missing column": [11, 12]}
    assert first_numbers(corpus) == expected


def test_a_first_record_without_its_source_does_not_turn_the_direction(read):
    corpus = read("a.jsonl", lines([{"fr": "Seul."}, *RECORDS]))
    assert (list(corpus), first_numbers(corpus)) == (PAIRS, {"missing column": [1]})


@pytest.mark.parametrize("columns", ["fr,de", "2,1", "translation.fr,translation.de"])
def test_columns_reach_into_a_translation_field(read, columns):
    assert list(read("a.jsonl", lines(NESTED), columns=columns)) == REVERSED


def test_id_is_indonesian_when_it_holds_sentences(read):
    record = {"score": 1, "en": "Good morning.", "id": "Selamat pagi."}
    assert list(read("a.jsonl", lines([record]))) == [("Good morning.", "Selamat pagi.")]


def test_json_larger_than_the_buffer_keeps_its_pairs_and_lines(read):
    pairs = [(f"{n} " + "a" * 3000, "b" * n) for n in range(1, 1500)]
    assert list(read("a.json", json.dumps({"data": pairs}))) == pairs
    assert first_numbers(read("a.jsonl", lines([*pairs, ("", "x")]))) == {"empty side": [1500]}


texts = st.text(st.characters(codec="utf-8"), max_size=12).map("A{}.".format)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    pairs=st.lists(st.tuples(texts, texts), min_size=1, max_size=5),
    write=st.sampled_from([json.dumps, lines, lambda it: json.dumps({"data": it}, indent=1)]),
    keyed=st.booleans(),
)
def test_any_text_survives_json(tmp_path_factory, pairs, write, keyed):
    path = tmp_path_factory.mktemp("json") / "a.json"
    path.write_bytes(write([{"en": a, "zh": b} for a, b in pairs] if keyed else pairs).encode())
    assert list(open_corpus([path], DataConfig(keep_copies=True))) == pairs


def test_tmx_markup_goes_and_its_text_stays(read):
    marked = 'Ein <bpt i="1">&lt;b></bpt>Wort<ept i="1">&lt;/b></ept> <hi>&amp; mehr</hi><ph/>.'
    units = [{"de-DE": marked, "fr": "Un mot.", "en": "A word."}, {"de-AT": "Ja.", "fr": "Oui."}]
    corpus = read("a.tmx", tmx(*units, {"de-DE": "Nein.", "en": "No."}), columns="de,fr")
    assert list(corpus) == [("Ein Wort & mehr.", "Un mot."), ("Ja.", "Oui.")]
    assert "missing column: 1 (unit 3)" in account(corpus)


@pytest.mark.parametrize(
    ("segment", "text"),
    [
        ("shut<ph>&lt;br/></ph>it", "shut it"),
        ("Stop.<ph/><ph/>Go on.", "Stop. Go on."),
        ("बंद है<ut>&lt;br></ut>आज", "बंद है आज"),
        ("문을<ph/>닫아", "문을 닫아"),
        ("请关<ph/>门", "请关门"),
        ("a <ph/>b (<ph/>c<ph/>), l'<ph/>eau<ph/>.", "a b (c), l'eau."),
        ("Open<ph>{name}</ph> at <ph>%d</ph><ph>&amp;nbsp;</ph>h", "Open{name} at %d h"),
        ("a<ph>{\\b}</ph>b<x/>c <g>d</g><bx/>e", "a b c de"),
        ("un<bpt>&lt;b></bpt>told<ept>&lt;/b></ept>", "untold"),
    ],
)
def test_a_tmx_placeholder_keeps_words_apart(read, segment, text):
    assert list(read("a.tmx", tmx({"de": segment, "fr": "Oui."}))) == [(text, "Oui.")]


def test_variants_of_a_language_share_a_tmx_column_unless_a_unit_holds_both(read):
    units = [{"de-DE": "Ja.", "fr": "Oui."}, {"FR-ca": "Non.", "DE": "Nein."}]
    corpus = read("a.tmx", tmx(*units))
    assert list(corpus) == [("Ja.", "Oui."), ("Nein.", "Non.")]
    assert "fr is made of fr, fr-ca" in account(corpus)
    assert list(read("a.tmx", columns="de,fr-CA")) == [("Nein.", "Non.")]
    assert list(read("b.tmx", tmx({"de-CH": "Velo", "de": "Rad"}))) == [("Rad", "Velo")]


@pytest.mark.parametrize("write", [lambda units: tmx(*units), lines], ids=["tmx", "jsonl"])
def test_a_language_that_first_appears_late_can_be_chosen(read, write):
    early = [{"de": f"Tor {n}.", "en": f"Gate {n}."} for n in range(2500)]
    corpus = read("a.txt", write(early + RECORDS), columns="de,French")
    assert (list(corpus), corpus.summary.dropped) == (PAIRS, {"missing column": 2500})
    with pytest.raises(InputError, match="no column 'it'"):
        read("a.txt", columns="de,it")


NOT_PLAIN = {
    "SGML": '<refset setid="x">\n<doc docid="1">\n<seg id="1">Ja.</seg>\n</doc>\n</refset>',
    "IWSLT's tags": "<url>https://example.org</url>\n<talkid>1</talkid>\nJa.\n",
    "IWSLT's or NIST's XML": '<?xml version="1.0"?>\n<mteval>\n<seg id="1">Ja.</seg></mteval>',
    "WMT XML": '<?xml version="1.0"?>\n<dataset id="x"><doc/></dataset>',
    "XLIFF": '<!-- exported -->\n<xliff version="1.2">\n<file/>\n</xliff>',
    "PO file": '# A comment\nmsgid ""\nmsgstr ""\n\nmsgid "Yes."\nmsgstr "Ja."\n',
    "SRT": "1\r\n00:00:01,000 --> 00:00:02,500\r\nJa.\r\n",
    "WebVTT": "WEBVTT\n\n00:01.000 --> 00:02.500\nJa.\n",
    "SubStation": "[Script Info]\nTitle: x\n",
    "timed text": "[ar:x]\n[00:12.00]Ja.\n",
    "markup": "<CHAPTER ID=1>\nJa.\n<SPEAKER ID=1>\n",
}


@pytest.mark.parametrize("source", ["a.de", "a.de,a.fr"])
@pytest.mark.parametrize("name", NOT_PLAIN)
def test_markup_and_timed_text_are_refused_by_the_name_of_their_format(read, name, source):
    for file in ("a.de", "a.fr"):
        Path(file).write_bytes(NOT_PLAIN[name].encode("utf-8-sig"))
    with pytest.raises(InputError, match=rf"a\.de is .*{name}"):
        read(source)


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("<title>{}</title>", "markup"),
        ('<SPEAKER ID=7 NAME="{}">', "markup"),
        ("<s>{}</s>", "markup"),
        ("12:07", "timed text"),
        ("00:12:07 {}", "timed text"),
    ],
)
def test_markup_is_found_anywhere_in_aligned_files(read, line, kind):
    for name, word in ("a.de", "Tor"), ("a.fr", "Porte"):
        texts = [f"{word} {n}." for n in range(2000)] + [line.format(word), word] * 900
        Path(name).write_text("\n".join(texts))
    with pytest.raises(InputError, match=f"{kind}, with lines such as.*--as-text"):
        read("a.de,a.fr")
    assert len(read("a.de,a.fr", as_text=True)) == 3800


def test_a_program_s_strings_are_no_markup(read):
    pairs = [("<b>Ja</b>", "<b>Oui</b>"), ("<keine>", "<aucun>"), ("3:16 Denn", "3:16 Car")] * 3
    for name, side in zip(("a.de", "a.fr"), zip(*PAIRS, *pairs, strict=True), strict=True):
        Path(name).write_text("\n".join(side), "utf-8")
    assert list(read("a.de,a.fr")) == PAIRS + pairs


def test_scores_are_no_targets_under_any_name(read):
    scores = dict(zip(GERMAN, [0.5, 0.25, 1, 3.75, 0.125], strict=True))
    Path("a.de").write_text("\n".join(scores), "utf-8")
    Path("a.sc").write_text("\n".join(map(str, scores.values())))
    for source, content in [
        ("a.de,a.sc", None),
        ("a.json", json.dumps(scores)),
        ("a.jsonl", lines({"input": text, "output": it} for text, it in scores.items())),
        ("a.tsv", raw([("source", "target"), *scores.items()])),
    ]:
        with pytest.raises(InputError, match="holds numbers"):
            read(source, content)


@pytest.mark.parametrize("first", ["<b>Ja.</b>", "<unk>", '<a href="x">Ja</a>, gut.', "1 --> 2"])
def test_a_tag_in_a_sentence_is_text(read, first):
    Path("a.de").write_text(f"{first}\n<br/>\n")
    Path("a.fr").write_text("Oui.\nNon.\n")
    assert list(read("a.de,a.fr")) == [(first, "Oui."), ("<br/>", "Non.")]


def test_cells_that_a_spreadsheet_converted_are_not_passed_off_as_text(read):
    odd = [(12, 2.5), (datetime.date(2031, 3, 1), "x"), ("#N/A", "x"), (True, "x"), ("x", None)]
    corpus = read("a.xlsx", workbook(A=PAIRS + odd))
    assert list(corpus) == [*PAIRS, ("12", "2.5")]
    assert first_numbers(corpus) == {"not text": [7, 8, 9], "empty side": [10]}


def test_a_sheet_or_member_is_picked_after_a_hash(read):
    Path("a.xlsx").write_bytes(workbook(A=PAIRS, B=REVERSED))
    members = {"x/train.tsv": raw(PAIRS), "t.de": "\n".join(GERMAN), "t.fr": "\n".join(FRENCH)}
    Path("a.zip").write_bytes(zipped(members))
    assert list(read("a.xlsx#A")) == list(read("a.zip#train.tsv")) == PAIRS
    assert list(read("a.xlsx#B")) == list(read("a.zip#t.fr,t.de")) == REVERSED
    with pytest.raises(InputError, match=r"x/train\.tsv"):
        read("a.zip#test.tsv")


def test_a_tar_archive_is_read_and_its_paths_are_never_used(read, tmp_path):
    with tarfile.open("a.tgz", "w:gz") as tar:
        member = tarfile.TarInfo(str(tmp_path / "escaped.tsv"))
        member.size = len(data := raw(PAIRS).encode())
        tar.addfile(member, io.BytesIO(data))
    assert list(read("a.tgz")) == PAIRS
    assert not (tmp_path / "escaped.tsv").exists()


def test_aligned_files_may_differ_in_how_they_were_saved(read):
    Path("a.de.gz").write_bytes(gzip.compress("\r\n".join(GERMAN).encode()))
    Path("a.fr.gz").write_bytes(gzip.compress(("\n".join(FRENCH) + "\n\n\n").encode("utf-16")))
    assert list(read("a.de.gz,a.fr.gz")) == PAIRS
    assert list(read("a.de.gz,a.fr.gz", columns="fr,de")) == REVERSED


def test_a_blank_line_that_shifts_one_file_is_refused(read):
    Path("a.de").write_text("Eins.\n\nZwei.\n")
    Path("a.fr").write_text("Un.\nDeux.\n")
    with pytest.raises(InputError, match=r"a\.fr has 2 lines but a\.de has 3"):
        read("a.de,a.fr")


def test_ids_before_the_texts_of_aligned_files_must_agree_and_are_no_side(read):
    for name, side in ("a.de", GERMAN), ("a.fr", FRENCH):
        Path(name).write_text(raw((f"LOG 1:{n}", text) for n, text in enumerate(side)), "utf-8")
    assert list(read("a.de,a.fr")) == PAIRS
    with pytest.raises(InputError, match="column 1 holds numbers"):
        read("a.de")
    Path("a.fr").write_text(Path("a.fr").read_text("utf-8").replace("1:3", "1:9"), "utf-8")
    with pytest.raises(InputError, match="line 4 is not the same ID in the first column"):
        read("a.de,a.fr")


@pytest.mark.parametrize("name", ["x.tsv", "x.json"])
def test_two_whole_corpora_are_not_aligned_with_each_other(read, name):
    read(name, raw(PAIRS) if name == "x.tsv" else lines(PAIRS))
    with pytest.raises(InputError, match="repeat --data"):
        read(f"{name},{name}")
