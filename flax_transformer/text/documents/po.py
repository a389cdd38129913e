"""gettext's PO files. Empty translations are filled in and marked fuzzy, for someone to review."""

import gettext
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from flax_transformer.errors import InputError
from flax_transformer.text.documents import icu
from flax_transformer.text.documents.parts import Part, Piece, Prose, concatenate
from flax_transformer.text.spans import Found, Kind, Masked, Span, find_spans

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
LINE_BREAKS = re.compile(r"(?<! )((?: *+\n)++ *)")
ESCAPE = (
    r"\\(?:(?:033|x1[bB])\[[\d;]*[A-Za-z]|[0-7]{1,3}|x[0-9A-Fa-f]+|.)"  # or a terminal's colour
)
# printf's directives, and those that look like them: strftime's %Y, Qt's %L1 and Windows' %PATH%.
PRINTF = (
    r"%(?:L\d+|[A-Z_]{2,}%|(?:\d+\$|\(\w+\))?[-+#0']*+(?:\d++|\*)?(?:\.(?:\d++|\*))?"
    r"(?:<PRI\w+>|(?:hh|ll|[hljztL])?[A-Za-z@]))"
)
SPACED = r"(?<!\d)% [\d.]*l{0,2}[dieEfgG]"  # a directive only in a message flagged as a format
BRACES = r"\{\{[^{}]*\}\}|[$%]?\{[^{}\s]*\}"
# The key of a menu's item, as in _Open or E&xit, but not in snake_case, R&D or &amp;.
ACCELERATOR = re.compile(
    r"(?<![^\s(])(?![A-Z]+&[A-Z])(?:[^\W_]*+(?=&)|[A-Z][a-z]*+)?([&_])([^\W\d_])[^\W_]*+(?![_;=])"
)
LONGEST_LABEL = 60  # characters; a longer message is taken to have no accelerator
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
        parts += [*_entry(entry, fields, header), entry.end()]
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
    parts += [entry.start("source"), entry["source"]]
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


def _enclosing(text: str, placeholder: str) -> Iterator[Found]:
    """The tags of a text, and the spans such as URLs that have a placeholder in them."""
    # In their stead, `find_spans` sees escapes as quotation marks and placeholders as words.
    plain = re.sub(ESCAPE, lambda it: '"' * len(it[0]), text)
    plain = re.sub(placeholder, lambda it: "q" * len(it[0]), plain)
    for start, end, span in find_spans(plain):
        if span.kind not in ("word", "emoji") or span.text != text[start:end]:
            yield Found(start, end, Span(text[start:end], span.kind))


def _message(source: str, flags: str) -> Iterator[Part]:
    """`source` is as the file has it, between its quotes."""
    is_printf = bool(re.search(r"(?<![\w-])(?!no-|qt-|kde-|\w+-brace)[\w-]+-format", flags))
    is_brace = "brace-format" in flags
    directive = f"{PRINTF}|{SPACED}" if is_printf else rf"(?<!\d){PRINTF}"
    placeholder = f"%%|{directive}|{BRACES}"
    # Arguments with no name or number are filled in in order. Where a translation cannot number
    # them, they are marks, which keep their order.
    anonymous = list(filter(_is_anonymous, re.findall(placeholder, source)))
    is_enclosed = any("%" in it.span.text for it in _enclosing(source, placeholder))
    source = re.sub(ESCAPE, lambda it: "\n" if it[0] == r"\n" else it[0], source)
    lines = LINE_BREAKS.split(WRAP.sub(r"\\n", source))
    can_number = CAN_NUMBER.search(flags) and not is_enclosed and "*" not in "".join(anonymous)
    kind: Kind = "word" if len(anonymous) < 2 or (can_number and len(lines) == 1) else "mark"

    def read(text: str) -> list[Piece]:
        pieces: list[Piece] = []
        for piece in Masked.of([text], partial(_enclosing, placeholder=placeholder)).pieces():
            if isinstance(piece, str):
                pieces += read_between(piece)
            else:
                pieces.append(Span(piece.text, kind) if kind == "mark" else piece)
        return pieces

    def read_between(text: str) -> list[Piece]:
        literals = {r"\"": '"', "\\\\": "\\"} | ({"%%": "%"} if is_printf else {})
        pieces: list[Piece] = [""]
        for index, part in enumerate(re.split(f"({ESCAPE}|{placeholder})", text)):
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
            segment = replace(segment, join=partial(_numbered, segment.pieces))
            yield _with_accelerator(segment) if len(source) <= LONGEST_LABEL else segment


def _with_accelerator(segment: Prose) -> Prose:
    """The model reads a label without its accelerator's sign, which the translation gets back."""
    words = "\0".join(it for it in segment.pieces if isinstance(it, str))
    if len(re.findall("[&_]", words)) != 1 or not (found := ACCELERATOR.search(words)):
        return segment
    sign, key = found.groups()

    def join(pieces: list[Piece]) -> str:
        for index, piece in enumerate(pieces):
            if isinstance(piece, str) and (letter := re.search(key, piece, re.I)):
                marked = piece[: letter.start()] + sign + piece[letter.start() :]
                return segment.join([*pieces[:index], marked, *pieces[index + 1 :]])
        # A translation that lacks the letter shows it in brackets, as Chinese menus do.
        text = segment.join(pieces)
        end = len(text.rstrip(" .…:：。"))
        return f"{text[:end]}({sign}{key.upper()}){text[end:]}"

    bare = [it.replace(sign, "") if isinstance(it, str) else it for it in segment.pieces]
    return replace(segment, pieces=bare, join=join)


def _is_anonymous(placeholder: str) -> bool:
    return bool(re.fullmatch(r"%[^$(%{]*[^m%\d]|\{(?:[:!].*)?\}", placeholder))


def _numbered(source: list[Piece], translation: list[Piece]) -> str:
    """If the translation has reordered `%s` and `%d`, write them as `%2$d` and `%1$s`."""
    arguments = [it for it in source if isinstance(it, Span) and _is_anonymous(it.text)]
    numbered: dict[Piece, str] = {it: f"%{n}${it.text[1:]}" for n, it in enumerate(arguments, 1)}
    if [it for it in translation if it in numbered] == arguments:
        return concatenate(translation)
    return concatenate(numbered.get(piece, piece) for piece in translation)
