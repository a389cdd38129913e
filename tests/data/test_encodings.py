"""Stray bytes, and files that are not UTF-8."""

from pathlib import Path

import pytest

from flax_transformer.errors import InputError
from tests.data.samples import PAIRS, first_numbers, lines, raw, saved, tmx

CHINESE = [("The gate is shut.", "大门关上了。"), ("One.", "一。"), ("It is late.", "不早了。")]
RUSSIAN = [("Yes.", "Да."), ("It is late.", "Уже поздно.")]


@pytest.mark.parametrize(
    "write", [raw, saved, lines, lambda pairs: tmx(*({"de": a, "fr": b} for a, b in pairs))]
)
def test_a_pair_with_a_stray_byte_is_dropped_and_counted(read, write):
    corpus = read("a.txt", write(PAIRS).encode().replace(b"schneit", b"schn\xe9it"))
    assert (list(corpus), first_numbers(corpus)) == (PAIRS[:1] + PAIRS[2:], {"not text": [2]})


def test_a_stray_byte_does_not_shift_aligned_files(read):
    Path("a.en").write_bytes(b"Don\x92t.\n" + b"Yes.\n" * 20)
    Path("a.zh").write_text("别。\n" + "是。\n" * 20, encoding="utf-8")
    assert list(read("a.en,a.zh")) == [("Yes.", "是。")] * 20


@pytest.mark.parametrize(
    ("encoding", "pairs"),
    [
        ("gb18030", CHINESE),
        ("cp1251", RUSSIAN),
        ("cp1252", PAIRS),
        ("cp1252", [(f"{n} " + "a" * 999, f"b{n}") for n in range(1100)] + PAIRS * 2),
    ],
)
def test_another_encoding_is_refused_until_it_is_named(read, capsys, encoding, pairs):
    with pytest.raises(InputError, match=r"line \d+ is not UTF-8.*--encoding"):
        read("a.tsv", raw(pairs).encode(encoding))
    assert list(read("a.tsv", encoding=encoding)) == pairs
    assert "--encoding" not in capsys.readouterr().err


def test_a_named_encoding_wins_though_the_bytes_are_valid_utf_8(read):
    assert list(read("one.tsv", "One\t一\n".encode("gbk"), encoding="gbk")) == [("One", "一")]
