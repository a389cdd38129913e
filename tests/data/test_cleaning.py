"""`clean`, on synthetic pairs with planted noise."""

import json
import random
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.cleaning import KINDS, plant
from flax_transformer.cli import clean as command
from flax_transformer.data import read_pairs
from flax_transformer.data.cleaning.files import clean
from flax_transformer.data.synthetic.corpora import builtin_pairs
from flax_transformer.errors import InputError
from tests.data.samples import PAIRS, raw

GOOD = builtin_pairs("en-zh", held_out=True)
TARGETS = {  # for each kind, the reason to be given and the least share to be dropped
    "misaligned": ("misaligned", 0.9),
    "shifted": ("misaligned", 0.9),
    "wrong language": ("wrong language", 0.95),
    "swapped": ("swapped sides", 0.95),
    "copy": ("untranslated copy", 0.95),
    "cut short": ("cut short", 0.6),
    "repeated": ("repeated target", 0.95),
}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(name):
    return [tuple(line.split("\t")) for line in Path(name).read_text("utf-8").splitlines()]


def invented(text):
    """A word-for-word translation into a language that no identifier knows."""
    return " ".join(
        "".join(random.Random(word).choices(["ka", "tü", "sho", "ñi", "qe", "zu", "wë"], k=3))
        for word in text.split()
    )


def test_each_kind_of_noise_is_dropped_under_its_name_and_good_pairs_keep_their_order():
    planted = plant(GOOD, [invented(source) for source, _ in GOOD], 0.35, KINDS, seed=1)
    Path("a.tsv").write_text(raw(pair for _, pair in planted), "utf-8")
    result = clean("a.tsv", "clean.tsv", rejected="rejected.tsv")

    reasons = {int(line): reason for line, reason, _, _ in rows("rejected.tsv")}
    assert rows("clean.tsv") == [it for n, (_, it) in enumerate(planted, 1) if n not in reasons]
    assert (result.read, result.dropped) == (1000, Counter(reasons.values()))
    totals = Counter(kind for kind, _ in planted)
    found = Counter((kind, reasons.get(n)) for n, (kind, _) in enumerate(planted, 1))
    assert found["clean", None] >= 0.95 * totals["clean"]
    for kind, (reason, share) in TARGETS.items():
        assert found[kind, None] <= (1 - share) * totals[kind], kind
        assert found[kind, reason] >= 0.6 * totals[kind], kind


@pytest.mark.parametrize("is_one_language", [False, True])
def test_a_clean_corpus_loses_little(is_one_language):
    pairs = GOOD[:300]
    if is_one_language:
        pairs = [(text.replace(" the ", " ").lower(), text) for text, _ in pairs]
    assert clean(pairs, "clean.tsv").kept >= 0.97 * len(pairs)


def test_every_line_is_accounted_for_even_where_there_is_too_little_to_learn_from(capsys):
    Path("a.tsv").write_text(raw([*PAIRS, ("\x1b[2JLeer.", ""), PAIRS[0], ("allein",)]), "utf-8")
    command.command("a.tsv", Path("clean.tsv"), Path("rejected.tsv"))
    out, err = capsys.readouterr()
    assert rows("clean.tsv") == PAIRS
    assert rows("rejected.tsv") == [
        ("6", "empty side", "\x1b[2JLeer.", ""),
        ("7", "duplicate", *PAIRS[0]),
        ("8", "missing column", "allein", ""),
    ]
    assert "8 read, 5 kept, 3 dropped" in out and "6: '\\x1b[2JLeer.'" in out
    assert "too few to learn from" in err
    command.command("a.tsv", Path("clean.tsv"), as_json=True)
    assert json.loads(capsys.readouterr().out)["examples"]["duplicate"][0]["line"] == 7


@pytest.mark.parametrize(
    ("name", "text"), [("a.tsv", "Eins zwei drei."), ("a.csv", None), ("a.jsonl", None)]
)
def test_what_is_written_reads_back(name, text):
    broken = "Eins\tzwei\ndrei."
    clean([*PAIRS, (broken, "Un.")], name)
    assert read_pairs(name) == [*PAIRS, (text or broken, "Un.")]


@pytest.mark.parametrize("name", ["b.tsv", "b.csv", "b.jsonl", "b.json"])
@pytest.mark.parametrize(
    "first",
    [('"Halt, Tom."', "Stop Tom."), ('"Ja."', '"Oui ""ou"" non."'), ("user_id", "id_utilisateur")],
)
def test_a_pair_is_not_read_back_as_quoting_or_as_a_header(name, first):
    pairs = [first, ("Ich bin hier.", "Je suis ici."), ("Er schläft.", "Il dort.")]
    clean(pairs, name)
    assert read_pairs(name) == pairs


@pytest.mark.parametrize("name", ["b.tsv", "b.csv", "b.jsonl"])
@pytest.mark.parametrize("languages", [("de", "fr"), ("it", "no"), ("es", "bzd")])
def test_the_languages_of_a_corpus_outlast_its_cleaning(name, languages):
    Path("a.tsv").write_text(raw([languages, *PAIRS]), "utf-8")
    clean("a.tsv", name, columns="2,1")
    assert read_pairs(name) == [pair[::-1] for pair in PAIRS]
    assert read_pairs(name, columns=",".join(languages)) == PAIRS


@pytest.mark.parametrize("name", ["b.tsv", "b.csv", "b.jsonl"])
def test_copies_within_one_language_outlast_its_cleaning(name):
    pairs = [(source, source if n % 2 else source.upper()) for n, (source, _) in enumerate(PAIRS)]
    Path("a.tsv").write_text(raw([("de-DE", "de-CH"), *pairs]), "utf-8")
    clean("a.tsv", name)
    assert read_pairs(name) == pairs


def test_a_csv_file_reads_back_though_bars_split_it_as_evenly():
    pairs = [(f"{source} | Laden", f"{target} | Magasin") for source, target in PAIRS]
    clean(pairs, "b.csv")
    assert read_pairs("b.csv") == pairs


@pytest.mark.parametrize(
    ("name", "bad", "expected"),
    [
        ("a.csv", "Ja,nein,Non.", ["extra columns", "Ja", "nein\tNon."]),
        ("a.csv", '"Ja,Oui.', ["broken quotes", '"Ja', "Oui."]),
        ("a.jsonl", '{"de": "Ja."}', ["missing column", "Ja.", ""]),
    ],
)
def test_a_row_that_is_no_pair_is_rejected_with_its_text(name, bad, expected):
    clean([{"de": source, "fr": target} for source, target in PAIRS], name)
    Path(name).write_text(f"{Path(name).read_text('utf-8')}{bad}\n", "utf-8")
    clean(name, "b.tsv", rejected="rejected.jsonl")
    assert json.loads(Path("rejected.jsonl").read_text())[1:] == expected


def test_a_corpus_with_no_good_pair_is_refused_and_replaces_nothing():
    Path("old.tsv").write_text("kept")
    with pytest.raises(InputError, match="cleaning leaves no pair"):
        clean([(source, "ja .") for source, _ in GOOD[:400]], "old.tsv")
    assert Path("old.tsv").read_text() == "kept"


@pytest.mark.parametrize(
    ("source", "out", "rejected", "message"),
    [
        ("a.de,a.fr", "a.fr", None, "is an input"),
        ("a.de,a.fr", "old.tsv", "link", "is an input"),
        (".", "a.de", None, "is an input"),
        ("a.de,a.fr", "old.tsv", "./old.tsv", "two different files"),
        ("a.de,a.fr", "old.tsv", "nowhere/b.tsv", "cannot write nowhere/b.tsv"),
        ("a.de,a.fr", "b.tsv.gz", None, "cannot write .gz files"),
        ("a.de,a.fr", "b.de,b.fr", None, "one file for both sides"),
        ("a.de", "old.tsv", None, "does not look like pairs"),
    ],
)
def test_a_refusal_leaves_every_file_as_it_was(source, out, rejected, message):
    for name in "a.de", "a.fr", "old.tsv":
        Path(name).write_text(name)
    Path("link").symlink_to("a.de")
    with pytest.raises(InputError, match=message):
        clean(source, out, rejected=rejected)
    files = {path.name: path.read_text() for path in Path().iterdir()}
    assert files == {"a.de": "a.de", "a.fr": "a.fr", "old.tsv": "old.tsv", "link": "a.de"}
