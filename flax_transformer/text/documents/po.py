"""gettext's PO files. Empty translations are filled in and marked fuzzy, for someone to review."""

import gettext
import re
from collections.abc import Iterator
from functools import partial

from flax_transformer.errors import InputError
from flax_transformer.text.documents.prose import Edit, Part, Prose, message
from flax_transformer.text.spans import EMOJI, MARK, SLOT, WORD, Found, Span, Spans, find_spans

STRING = r'"((?:[^"\\\n]|\\.)*+)"'
FIELD = re.compile(rf"(?P<key>msg[a-z_]+(?:\[\d+\])?)(?P<strings>(?:\s*{STRING})+)")
STRINGS = rf"(?:\s*{STRING})++"
ENTRY = re.compile(
    r"(?P<comments>(?:\s*+#.*)*+\s*+)"
    rf"(?P<source>(?:msgctxt{STRINGS}\s*)?msgid{STRINGS}\s*(?:msgid_plural{STRINGS}\s*)?)"
    rf"(?P<targets>(?:\s*msgstr(?:\[\d+\])?{STRINGS})++)"
)
FLAGS = re.compile(r"^#,.*", re.M)
COMMENTS = re.compile(r"(?:\s*+#.*)*+\s*+")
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
DOLLAR = r"\$\d(?![.,]?\d)"  # in a program's message, $1 is an argument more often than a price
ARGUMENT = f"{PRINTF}|{BRACES}|{DOLLAR}"
ANONYMOUS = re.compile(r"%[^$(%{]*[^m%\d]|\{(?:[:!].*)?\}")  # an argument with no name or number
# The key of a menu's item, as in _Open or E&xit, but not in snake_case, R&D or &amp;.
ACCELERATOR = re.compile(
    r"(?<![^\s(])(?![A-Z]+&[A-Z])(?:[^\W_]*+(?=&)|[A-Z][a-z]*+)?([&_])([^\W\d_])[^\W_]*+(?![_;=])"
)
LONGEST_LABEL = 60  # characters; a longer message is taken to have no accelerator
CAN_NUMBER = re.compile(r"\b(?<!-)(c|objc|php|perl|awk|java-printf|javascript)-format")


def po(text: str) -> Iterator[Edit]:
    header, end = "", 0
    while entry := ENTRY.match(text, end):
        fields = {
            field["key"]: "".join(re.findall(STRING, field["strings"]))
            for field in FIELD.finditer(entry["source"] + entry["targets"])
        }
        if fields["msgid"]:
            yield from _entry(entry, fields, header)
        else:
            header = header or fields.get("msgstr", "")
        end = entry.end()
    if (end := COMMENTS.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line = text.count("\n", 0, end) + 1
        raise InputError(f"line {line} does not begin a valid PO entry; `msgfmt` can say why")


def _entry(entry: re.Match, fields: dict[str, str], header: str) -> Iterator[Edit]:
    targets = {key: value for key, value in fields.items() if key.startswith("msgstr")}
    sources = {"msgstr": fields["msgid"]}
    if "msgid_plural" in fields:
        sources = _plural_forms(fields["msgid"], fields["msgid_plural"], header, len(targets))
    if all(targets.get(key) for key in sources):
        return
    flags = " ".join(FLAGS.findall(entry["comments"]))
    if "fuzzy" not in flags:
        yield Edit(*entry.span("comments"), [_fuzzy(entry["comments"])])
    parts: list[Part] = [entry["source"]]
    for key in sources | {key: "" for key in targets if targets[key]}:
        value = [targets[key]] if targets.get(key) else _translatable(sources[key], flags)
        parts += [f'{key} "', *value, '"', "\n"]
    yield Edit(entry.start("source"), entry.end(), parts[:-1])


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
    shows_number = re.findall(ARGUMENT, singular) == re.findall(ARGUMENT, plural)
    use_singular = count > 1 and (forms.count(forms[1]) == 1 or shows_number)
    return {
        f"msgstr[{form}]": singular if use_singular and form == forms[1] else plural
        for form in range(count)
    }


def _translatable(source: str, flags: str) -> Iterator[Part]:
    """`source` is as the file has it, between its quotes."""
    is_printf = bool(re.search(r"(?<![\w-])(?!no-|qt-|kde-|\w+-brace)[\w-]+-format", flags))
    placeholder = f"%%|{ARGUMENT}|{SPACED}" if is_printf else rf"%%|(?<!\d){ARGUMENT}"
    enclosing = partial(_enclosing, placeholder)
    literals = {r"\"": '"', "\\\\": "\\"} | ({"%%": "%"} if is_printf else {})
    broken = re.sub(ESCAPE, lambda it: "\n" if it[0] == r"\n" else it[0], source)
    lines = LINE_BREAKS.split(WRAP.sub(r"\\n", broken))

    # Arguments with no name or number are filled in in order. Where a translation cannot number
    # them, they are marks, which keep their order.
    anonymous = list(filter(ANONYMOUS.fullmatch, re.findall(placeholder, source)))
    can_number = CAN_NUMBER.search(flags) and len(lines) == 1 and "*" not in "".join(anonymous)
    is_enclosed = any("%" in found.text for found in enclosing(source))
    keeps_order = len(anonymous) > 1 and (is_enclosed or not can_number)

    def read(spans: Spans, text: str) -> str:
        def hidden(match: re.Match) -> str:
            is_mark = match[0][0] == "\\" or (keeps_order and ANONYMOUS.fullmatch(match[0]))
            return literals.get(match[0]) or spans.hide(match[0], MARK if is_mark else WORD)

        def find(text: str) -> list[Found]:
            return [it._replace(kind=MARK) if keeps_order else it for it in enclosing(text)]

        return re.sub(f"{ESCAPE}|{placeholder}", hidden, spans.hide_found(find, text))

    def escape(text: str) -> str:
        text = text.replace("\\", "\\\\").replace('"', r"\"")
        text = re.sub("[{}]", r"\g<0>\g<0>", text) if "brace-format" in flags else text
        return text.replace("%", "%%") if is_printf else text

    for index, line in enumerate(lines):
        if index % 2:
            yield line.replace("\n", r"\n")
        else:
            spans = Spans()
            segment = message(line, spans, partial(read, spans), escape)
            segment.join = partial(_numbered, segment.text)
            yield _with_accelerator(segment) if len(source) <= LONGEST_LABEL else segment


def _enclosing(placeholder: str, text: str) -> Iterator[Found]:
    """The tags of a text, and the spans such as URLs that have a placeholder in them."""
    # In their stead, `find_spans` sees escapes as quotation marks and placeholders as words.
    plain = re.sub(ESCAPE, lambda it: '"' * len(it[0]), text)
    plain = re.sub(placeholder, lambda it: "q" * len(it[0]), plain)
    for found in find_spans(plain):
        if found.kind not in (WORD, EMOJI) or found.text != text[found.start : found.end]:
            yield found._replace(text=text[found.start : found.end])


def _numbered(source: str, spans: Spans, text: str) -> str:
    """If the translation has reordered `%s` and `%d`, write them as `%2$d` and `%1$s`."""
    arguments = [slot for slot in SLOT.findall(source) if ANONYMOUS.fullmatch(spans[slot].text)]
    if sorted(arguments, key=text.find) != arguments:
        for number, slot in enumerate(arguments, 1):
            spans[slot] = Span(f"%{number}${spans[slot].text[1:]}")
    return spans.reveal(text)


def _with_accelerator(label: Prose) -> Prose:
    """The model reads a label without its accelerator's sign, which the translation gets back."""
    if len(re.findall("[&_]", label.text)) != 1 or not (found := ACCELERATOR.search(label.text)):
        return label
    sign, key = found.groups()

    def escape(translation: str) -> str:
        text, count = re.subn(key, rf"{sign}\g<0>", label.escape(translation), count=1, flags=re.I)
        # A translation that lacks the letter shows it in brackets, as Chinese menus do.
        end = len(text.rstrip(" .…:：。"))
        return text if count else f"{text[:end]}({sign}{key.upper()}){text[end:]}"

    return Prose(label.text.replace(sign, ""), label.spans, escape, label.join)
