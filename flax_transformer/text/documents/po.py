"""gettext's PO files. Empty translations are filled in and marked fuzzy, for someone to review."""

import gettext
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from flax_transformer.errors import InputError
from flax_transformer.text.documents import icu
from flax_transformer.text.documents.parts import Part, Piece, concatenate
from flax_transformer.text.spans import Kind, Span

STRING = r'"((?:[^"\\\n]|\\.)*+)"'
FIELD = re.compile(rf"(?P<key>msg[a-z_]+(?:\[\d+\])?)(?P<strings>(?:\s*{STRING})+)")
STRINGS = rf"(?:\s*{STRING})++"
ENTRY = re.compile(
    r"(?P<comments>(?:\s*+#.*)*+\s*+)"
    rf"(?P<source>(?:msgctxt{STRINGS}\s*)?msgid{STRINGS}\s*(?:msgid_plural{STRINGS}\s*)?)"
    rf"(?P<targets>(?:\s*msgstr(?:\[\d+\])?{STRINGS})++)"
)
FLAGS = re.compile(r"^#,.*", re.M)
# Each line of a message is a segment, unless the break is in the middle of a sentence.
WRAP = re.compile(r"(?<=[a-z,] |.[a-z,])\n(?=[a-z])")
LINE_BREAKS = re.compile(r"((?: *\n)+ *)")
ESCAPE = (
    r"\\(?:(?:033|x1[bB])\[[\d;]*[A-Za-z]|[0-7]{1,3}|x[0-9A-Fa-f]+|.)"  # or a terminal's colour
)
PRINTF = (
    r"%(?:\d+\$|\(\w+\))?[-+#0']*(?:\d+|\*)?(?:\.(?:\d+|\*))?(?:hh|ll|[hljztL])?"
    r"[diouxXeEfFgGcsprm@]"
)
BRACES = r"\{\{[^{}]*\}\}|[$%]?\{[^{}\s]*\}"
CAN_NUMBER = re.compile(r"\b(?<!-)(c|objc|php|perl|awk|java-printf|javascript)-format")


def po(text: str) -> list[Part]:
    parts: list[Part] = []
    header, end = "", 0
    while entry := ENTRY.match(text, end):
        fields = {
            field["key"]: "".join(re.findall(STRING, field["strings"]))
            for field in FIELD.finditer(entry["source"] + entry["targets"])
        }
        if not fields["msgid"]:
            header = header or fields.get("msgstr", "")
        parts += _entry(entry, fields, header)
        end = entry.end()
    rest = re.match(r"(?:\s*+#.*)*+\s*+", text[end:])[0]  # type: ignore[index]
    if end + len(rest) < len(text):
        line = text.count("\n", 0, end + len(rest)) + 1
        raise InputError(f"line {line} does not begin a valid PO entry; `msgfmt` can say why")
    return [*parts, rest]


def _entry(entry: re.Match, fields: dict[str, str], header: str) -> list[Part]:
    targets = {key: value for key, value in fields.items() if key.startswith("msgstr")}
    sources = {"msgstr": fields["msgid"]}
    if "msgid_plural" in fields:
        sources = _plural_forms(fields["msgid"], fields["msgid_plural"], header, len(targets))
    if not fields["msgid"] or all(targets.get(key) for key in sources):
        return [entry[0]]

    flags = " ".join(FLAGS.findall(entry["comments"]))
    parts: list[Part] = [entry["comments"] if "fuzzy" in flags else _fuzzy(entry["comments"])]
    parts.append(entry["source"])
    for key in sources | {key: "" for key in targets if targets[key]}:
        message = [targets[key]] if targets.get(key) else _message(sources[key], flags)
        parts += [f'{key} "', *message, '"', "\n"]
    return parts[:-1]


def _fuzzy(comments: str) -> str:
    """The flags come last among the comments, but before any previous msgid."""
    if flags := FLAGS.search(comments):
        return f"{comments[: flags.start()]}#, fuzzy,{comments[flags.start() + 2 :]}"
    return re.sub(r"^(?=#\|)|\Z", "#, fuzzy\n", comments, count=1, flags=re.M)


def _plural_forms(singular: str, plural: str, header: str, listed: int) -> dict[str, str]:
    """The source of each form that the header asks for, or else of each that the entry lists."""
    rule = re.search(r"nplurals\s*=\s*(\d\d?)\s*;\s*plural\s*=([^;\\]+)", header)
    count, expression = (int(rule[1]), rule[2]) if rule else (listed, "n != 1")
    try:
        forms = list(map(gettext.c2py(expression), range(200)))
    except (ValueError, ArithmeticError) as error:
        raise InputError(f"its Plural-Forms header is not valid ({error}); mend it") from error
    # Russian counts 21 with the form for 1, which must then show the number.
    shows_number = _placeholders(singular) == _placeholders(plural)
    use_singular = count > 1 and (forms.count(forms[1]) == 1 or shows_number)
    return {
        f"msgstr[{form}]": singular if use_singular and form == forms[1] else plural
        for form in range(count)
    }


def _placeholders(message: str) -> list[str]:
    return re.findall(f"{PRINTF}|{BRACES}", message)


def _message(source: str, flags: str) -> Iterator[Part]:
    """`source` is as the file has it, between its quotes."""
    is_printf = bool(re.search(r"(?<![\w-])(?!no-|qt-|kde-|\w+-brace)[\w-]+-format", flags))
    is_brace = "brace-format" in flags
    # Arguments with no name or number are filled in in order. Where a translation cannot number
    # them, they are marks, which keep their order.
    anonymous = [it for it in _placeholders(source.replace("%%", "")) if _is_anonymous(it)]
    source = re.sub(ESCAPE, lambda it: "\n" if it[0] == r"\n" else it[0], source)
    lines = LINE_BREAKS.split(WRAP.sub(r"\\n", source))
    can_number = CAN_NUMBER.search(flags) and not any("*" in it for it in anonymous)
    kind: Kind = "word" if len(anonymous) < 2 or (can_number and len(lines) == 1) else "mark"

    def read(text: str) -> list[Piece]:
        literals = {r"\"": '"', "\\\\": "\\"} | ({"%%": "%"} if is_printf else {})
        pieces: list[Piece] = [""]
        for index, part in enumerate(re.split(rf"({ESCAPE}|%%|(?<!\d){PRINTF}|{BRACES})", text)):
            if index % 2 == 0 or part in literals:
                pieces[-1] += literals.get(part, part)  # type: ignore[operator]
            else:
                is_ordered = kind == "mark" and _is_anonymous(part)
                pieces += [Span(part, "mark" if is_ordered or part[0] == "\\" else "word"), ""]
        return pieces

    def escape(text: str) -> str:
        text = text.replace("\\", "\\\\").replace('"', r"\"")
        text = re.sub("[{}]", r"\g<0>\g<0>", text) if is_brace else text
        return text.replace("%", "%%") if is_printf else text

    for index, line in enumerate(lines):
        if index % 2:
            yield line.replace("\n", r"\n")
        else:
            segment = icu.prose([line], escape, read)
            yield replace(segment, join=partial(_numbered, segment.pieces))


def _is_anonymous(placeholder: str) -> bool:
    return bool(re.fullmatch(r"%[^$(%{]*[^m%]|\{(?:[:!].*)?\}", placeholder))


def _numbered(source: list[Piece], translation: list[Piece]) -> str:
    """If the translation has reordered `%s` and `%d`, write them as `%2$d` and `%1$s`."""
    arguments = [it for it in source if isinstance(it, Span) and _is_anonymous(it.text)]
    if [it for it in translation if it in arguments] == arguments:
        return concatenate(translation)
    numbered: dict[Piece, str] = {it: f"%{n}${it.text[1:]}" for n, it in enumerate(arguments, 1)}
    return concatenate(numbered.get(piece, piece) for piece in translation)
