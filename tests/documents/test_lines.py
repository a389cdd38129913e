import pytest

from flax_transformer.text.documents import Document
from flax_transformer.translator.files import translated
from flax_transformer.translator.pipeline import Translation

TIME = "00:00:01,000 --> 00:00:02,000"


@pytest.mark.parametrize(
    ("format", "source", "expected", "lines"),
    [
        ("text", "a\nb\r\nc\rd", "A\nB\r\nC\rD", [1, 2, 3, 4]),
        ("md", "a\nb\r\n\n```\nc\r\n```\nd\r", "A B\r\n\n```\nc\r\n```\nD\r", [1, 7]),
        ("md", "---\ntitle: a\r\n---\n\n<p>\r\nb\n", "---\ntitle: A\r\n---\n\n<p>\r\nB\n", [2, 6]),
        ("html", "<p>\r\na\nb\r\n<p>\nc", "<p>\r\nA B\r\n<p>\nC", [2, 5]),
        ("srt", f"{TIME}\na\nb\r\n\n{TIME}\r\nc\n", f"{TIME}\nA B\r\n\n{TIME}\r\nC\n", [2, 6]),
        ("po", '# x\nmsgid "a"\r\nmsgstr ""\n', '# x\n#, fuzzy\r\nmsgid "a"\r\nmsgstr "A"\n', [2]),
    ],
)
def test_segments_know_their_lines_and_lines_keep_their_ends(
    rewrite, format, source, expected, lines
):
    assert rewrite(source, format) == expected
    assert Document(source, format).lines == lines


def test_a_warning_names_its_line(tmp_path, capsys):
    def pipeline(segments):
        return [[Translation(it, 0, ["check it"] if it == "b" else [])] for it in segments]

    (source := tmp_path / "a.md").write_text("a\n\n# b\n")
    translated(pipeline, source)
    assert "a.md, line 3: check it" in capsys.readouterr().err
