from pathlib import Path

import pytest

import flax_transformer as ft
from flax_transformer.translator.files import translate_file

CASES = Path(__file__).parent / "cases"


@pytest.fixture(scope="module")
def translator():
    """A tiny model, which writes nonsense."""
    return ft.load(Path(__file__).parents[1] / "interop/first_release/ctranslate2")


@pytest.fixture
def translate(translator, tmp_path):
    def run(name, content, format=None):
        (tmp_path / name).write_bytes(content)
        target = translate_file(translator.pipeline(), tmp_path / name, tmp_path / "out", format)
        return target.read_bytes().decode()

    return run


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("guide.md", ["layout: post", "](https://example.com/book)", "`make test`", "import os"]),
        ("page.html", ["<!DOCTYPE html>", '<a href="/books">', "<code>ls -la</code>", '"Tom";']),
        ("film.srt", ["13\n00:01:04,250 --> 00:01:06,900\n{\\an8}", "<i>", "</i>"]),
        ("messages.po", ['msgid "Open the door."', "#: main.c:10\n#, fuzzy, c-format"]),
    ],
)
def test_a_file_keeps_its_markup_however_it_was_saved(translate, name, kept):
    text = (CASES / name).read_text("utf-8")
    clean = translate(name, text.encode())
    assert clean != text
    assert [clean.count(each) for each in kept] == [1] * len(kept)
    windows = text.replace("\n", "\r\n")
    assert translate(name.upper(), windows.encode("utf-16")) == clean.replace("\n", "\r\n")
    assert translate(name, text.encode("utf-8-sig")) == "\ufeff" + clean


def test_plain_text_is_translated_line_by_line(translator, translate):
    lines = ["# I read.", "", "  He reads. I read.", "12"]
    expected = "\n".join(translator.translate(lines))
    assert translate("a.md", "\n".join(lines).encode(), "text") == expected
    assert translate("a.log", "\n".join(lines).encode()) == expected


def test_the_input_is_never_overwritten(translator, tmp_path):
    (source := tmp_path / "a.md").write_text("I read.")
    (tmp_path / "link.md").symlink_to(source)
    for target in (source, tmp_path / "link.md"):
        with pytest.raises(ft.InputError, match="is an input"):
            translate_file(translator.pipeline(), source, target)
    assert source.read_text() == "I read."


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("a.srt", "café".encode("cp1252"), "save it as UTF-8"),
        ("a.docx", b"PK\3\4\0\0", "not UTF-8 text"),
        ("a.po", b"msgid", "a.po as po: line 1"),
    ],
)
def test_a_failure_leaves_the_old_output(translate, name, content, named, tmp_path):
    (tmp_path / "out").write_text("old")
    with pytest.raises(ft.InputError, match=named):
        translate(name, content)
    assert (tmp_path / "out").read_text() == "old"
    assert {path.name for path in tmp_path.iterdir()} == {name, "out"}


def test_the_translation_of_a_private_file_is_private(translator, tmp_path):
    (source := tmp_path / "a.md").touch(0o600)
    target = translate_file(translator.pipeline(), source, tmp_path / "b.md")
    assert target.stat().st_mode & 0o777 == 0o600
