import re
from pathlib import Path

import pytest

import flax_transformer as ft

FILM = (Path(__file__).parent / "cases/film.srt").read_text("utf-8")
TIME = "00:00:01,000 --> 00:00:02,000"
VTT = """\
WEBVTT - a film
Language: en

NOTE a comment
on two lines

STYLE
::cue { color: red }

intro
00:01.000 --> 00:02.000 align:start line:0
<v Tom>{}
<v.loud Mary Ann>{}</v>

NOTE more

00:03.000 --> 00:04.000
{} <00:03.500><c.red>{}</c>
""".replace("{ color: red }", "{{ color: red }}")


def test_each_speakers_turn_is_one_segment(segments):
    expected = ["I don't know where he lives now.", "·Who are you?·", "I am Tom.", "Good morning."]
    assert segments(FILM, "srt") == expected


def test_webvtt_keeps_its_notes_styles_voices_and_settings(rewrite):
    source = VTT.format("tom &amp;\nmary", "a &lt; b", "c", "d")
    assert rewrite(source, "vtt") == VTT.format("TOM &amp; MARY", "A &lt; B", "C", "D")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (f"\ufeff1\r\n{TIME}\r\na\r\n\r\n", f"\ufeff1\r\n{TIME}\r\nA\r\n\r\n"),
        (f"1\n{TIME}\na\n2\n{TIME}\nb", f"1\n{TIME}\nA\n2\n{TIME}\nB"),
        (f"1\n{TIME}\n\n2\n{TIME}\n42\n", f"1\n{TIME}\n\n2\n{TIME}\n42\n"),
        (f"{TIME}\nTOM: a\nRENÉ: b", f"{TIME}\nTOM: A\nRENÉ: B"),
        (f"{TIME}\n9:00 - 10:00 a", f"{TIME}\n9:00 - 10:00 A"),
        (f"{TIME}\n<i>a</i>\n<i>b</i>", f"{TIME}\n<i>A B</i>"),
        (f"{TIME}\n<i>- a</i>\n<i>- b</i>", f"{TIME}\n<i>- A</i>\n<i>- B</i>"),
        (f"1\n{TIME}\na\n\nb\n", f"1\n{TIME}\nA\n\nB\n"),
        (f"1\n{TIME}\n<i>- a\n- b</i>\n", f"1\n{TIME}\n<i>- A\n- B</i>\n"),
        (f'{TIME}\n<font color="red">a & b</font>', f'{TIME}\n<font color="red">A & B</font>'),
        (f"{TIME}\n{'abcd ' * 9}\nefgh", f"{TIME}\n{'ABCD ' * 4}ABCD\n{'ABCD ' * 4}EFGH"),
    ],
)
def test_only_the_dialogue_changes(rewrite, source, expected):
    assert rewrite(source, "srt") == expected


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(
    ("text", "format"), [(FILM, "srt"), (VTT.format(*"abcd"), "vtt")], ids=["srt", "vtt"]
)
def test_what_a_model_writes_never_becomes_markup(rewrite, hostile, text, format, seed):
    markup = re.compile(r".*-->.*|</?[a-z][^<>\n]*>|\{\\|\n\s*\n")
    assert markup.findall(rewrite(text, format, hostile(seed))) == markup.findall(text)


def test_an_empty_translation_leaves_the_source(rewrite):
    assert rewrite(f"1\n{TIME}\nHello.\n", "srt", lambda _: " ") == f"1\n{TIME}\nHello.\n"


@pytest.mark.parametrize("format", ["srt", "vtt"])
def test_a_file_of_another_kind_is_refused(rewrite, format):
    with pytest.raises(ft.InputError, match="check --format"):
        rewrite("Just a line.", format)


def test_names_notes_and_forced_breaks_are_not_given_to_the_model(segments):
    source = f"{TIME}\n{{\\an8}}TOM: I like\\Ntea.\n- MARY: Yes.\n♪ La la ♪"
    assert segments(source, "srt") == ["I like·tea.", "Yes.", "· La la ·"]


def test_a_cue_may_open_with_a_line_of_spaces(rewrite):
    assert rewrite(f"WEBVTT\n\n{TIME}\n \na\n", "vtt") == f"WEBVTT\n\n{TIME}\n \nA\n"


@pytest.mark.parametrize("bad", [TIME.replace("-->", "->"), TIME.replace(":", ";", 1)])
def test_a_malformed_timing_is_refused_with_its_line(rewrite, bad):
    with pytest.raises(ft.InputError, match="timing on line 6 "):
        rewrite(f"1\n{TIME}\na\n\n2\n{bad}\nb\n", "srt")
