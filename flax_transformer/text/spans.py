"""Spans: the parts of a text that are copied into its translation, and never shown to a model.

In *masked* text each span is one character, its *slot*. So a masked text is an ordinary string,
which can be searched, cut and joined with no risk of breaking a span.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import regex

from flax_transformer.data.scripts import UNSPACED
from flax_transformer.errors import InputError

# Slots are code points that Unicode has not assigned, and each kind of span has a range of them.
# A word or an emoji goes wherever the model puts it. The rest is markup, which stays nested as it
# was: an OPEN pairs with a CLOSE, and a MARK, such as a line break, stands alone.
FIRST_SLOT, PER_KIND = 0x40000, 0x20000
KINDS = WORD, EMOJI, OPEN, CLOSE, MARK = [
    f"{chr(first)}-{chr(first + PER_KIND - 1)}"
    for first in range(FIRST_SLOT, FIRST_SLOT + 5 * PER_KIND, PER_KIND)
]
MARKUP = OPEN + CLOSE + MARK
SLOTS = WORD + EMOJI + MARKUP
SLOT, BETWEEN_SLOTS = re.compile(f"[{SLOTS}]"), re.compile(f"[^{SLOTS}]+")

# Each pattern starts only where its kind of span can start, and gives nothing back (`*+`, `++`).
# That keeps the time linear in the length of a line.
LETTER = rf"[\w--[{UNSPACED}]]"  # in a script with no spaces, a span touches the next word
CODE = rf"(?<![{LETTER}`])(?:```[^`]++```|``[^`]++``(?![a-z])|`[^`]++`)"
TAG = (
    r"<(?P<slash>/?)(?P<name>[A-Za-z][\w:.\-]*+|[0-9]{1,3})"
    r"""(?:\s[^<>=]*+(?==)(?:="[^"<]*+"|='[^'<]*+'|[^<>])++|\s?/?)>"""
    rf"|(?<!{LETTER})<(?P<name>[a-z][a-z\-]*+)(?: [a-z\-]++){{1,3}} ?/?>"  # <input disabled>
    r"|<!--[^<>]*-->|<[%?][^<>]*[%?]>"
)
# All that may follow the start of a URL, but for the punctuation of the sentence around it.
REST = (
    rf"(?>{LETTER}|[\-.~:/?#@!$&'*+,;=%{{}}|^\\]|(?<=[/=])\w+|\([\w.,%\-]*+\)|\[[\w:]*+\])+"
    r"(?<![.,:;?!'|])"
)
URL = rf"(?i:(?<![a-z])(?:[a-z][a-z0-9]{{1,9}}://|www\.|mailto:|localhost[:/])){REST}"
ADDRESS = (
    rf"(?<![{LETTER}.+\-]|\w')[{LETTER}.+\-]++(?:'[{LETTER}.+\-]++)*+"
    rf"@[{LETTER}\-]++(?:\.[{LETTER}\-]++)++(?::{REST})?"
)
PLACEHOLDER = (
    r"\{\{\{?[^{}]*+\}\}\}?|[$%#]?\{[^{}]{0,60}+\}"  # {{name}}, {name}, ${name}, {% if %}
    r"|\{\w++, ?(?:plural|select|number|date|time)"  # ICU's, which hold others
    r"(?:[^{}]++|\{(?:[^{}]++|\{[^{}]*+\})*+\})*+\}"
    r"|(?<!\d)%(?:[A-Z_]{2,}+%|(?:\d++\$|\(\w++\))?[\-+#]?\d*+(?:\.\d++)?[hlz]{0,2}[cdefgirsuxX@])"
    r"|&(?!apos;|quot;|#3[49];)#?\w{2,}+;"  # but a translation may drop a quote or an apostrophe
)
# A template's statements, such as {% else %} and {{#each}}, work only in their order.
STATEMENT = regex.compile(
    r"\{%|\{\{[~\-]?\s*+(?:[#/^<%]|(?:if|else|end|range|with|define|block)(?![\w.]))"
)
IN_PATH = rf"\.?+[{LETTER}\-+~@]++(?:\.[{LETTER}\-]++)*+"
PATH = (
    rf"(?<![{LETTER}/.~<)\]%])(?:~|\.\.?)?(?:/{IN_PATH})++/?"  # /etc/hosts
    rf"|(?:(?<![A-Za-z])[A-Za-z]:|(?<![\w\\])\\)"  # C:\Program Files\run.exe
    rf"(?:\\{IN_PATH}(?:(?: [\w()]++){{1,3}}(?=\\))?)++\\?"
)
PICTURE = r"(?:(?=[\p{Extended_Pictographic}\p{Regional_Indicator}]|[\d#*]\uFE0F)\X)++"
# Most names that end in a dot and a short word are a file's or a host's. With these, all are.
SUFFIX = "(?i:com|org|txt|md|[ct]sv|json|ya?ml|xml|html?|pdf|docx?|xlsx?|png|jpe?g|zip|exe|py|js)"
FILE_NAME = (  # config.yaml, src/main.c, example.org/about, Résumé.PDF, .gitignore
    rf"(?<![{LETTER}./\-])(?:[A-Za-z0-9_\-]++/)*+"
    rf"(?:[A-Za-z0-9_\-]{{2,}}+(?<!\b\d++)(?:\.(?:[a-z][a-z0-9]{{1,7}}+|[ch])(?![\p{{LC}}\d]))++"
    rf"|(?:[{LETTER}\-]++|\*)\.{SUFFIX}(?![\p{{LC}}\d]))(?:(?:/|:(?=\d)|\?(?=\w++=)){REST})?"
    r"|(?<!\S)\.[a-z]{3,}+"
)
ALNUM = r"[\p{LC}0-9]"  # in scripts with no case, a word and a number often touch
IDENTIFIER = (
    rf"(?<![\p{{LC}}\p{{M}}\d_])(?:"
    rf"_*+[A-Za-z][A-Za-z0-9]*+(?:_++[A-Za-z0-9]++)++_*+|__[A-Za-z0-9]++__"  # snake_case
    rf"|(?:\p{{LC}}++|[A-Z]++-)[0-9]{ALNUM}*+"  # NL004, COVID-19
    rf"|[0-9a-f]{{8}}(?:-[0-9a-f]{{4}}){{3}}|(?=[0-9]++[a-f]++[0-9])[0-9a-f]{{7,}}+"  # UUID, hash
    rf"|[0-9]{{1,3}}(?:\.[0-9]{{1,3}}){{3}}(?::[0-9]++)?)"  # an IP address
    rf"(?:[\-._](?:\p{{LC}}*+[0-9]{ALNUM}*+|[A-Z]{{2,}}+\b))*+"  # and what goes on, as in v1.2-rc1
)
VARIABLE = rf"(?<![{LETTER}$@])[$@][A-Za-z_][A-Za-z0-9_]*+|(?<!\d)%\d(?![\d.,]?\d)|\\[nt]"
OPTION = rf"(?<![\p{{LC}}\p{{P}}\d])--[a-z][a-z0-9\-]++(?:={REST})?"

UNMISTAKABLE = "|".join([CODE, URL, ADDRESS, PLACEHOLDER, PATH])
SPAN = regex.compile(
    rf"(?P<tag>{TAG})|(?P<emoji>{PICTURE})|{UNMISTAKABLE}"
    rf"|{FILE_NAME}|{IDENTIFIER}|{VARIABLE}|{OPTION}",
    regex.V1,
)
# A translation may rightly join a word and a number, but it has no reason to make up one of these.
INVENTED = regex.compile(
    rf"{TAG}|{PICTURE}|{UNMISTAKABLE}|%[sd](?![a-z])|\bX[0-9]|[{{}}<>`]", regex.V1
)
# Every span holds one of these. Most sentences hold none, and this is far quicker to search for.
HINT = regex.compile(
    r"[{}<>%&`/\\@$_0-9\uFE0F\p{Extended_Pictographic}\p{Regional_Indicator}]|[.:][\w/]|--"
)
DIGIT = regex.compile(r"\d")
NUMBER = regex.compile(r"(?:(?<![\p{LC}\d.\-−])[\-−])?\d++(?:[.,:]\d++)*+")
GROUPING = regex.compile(r"(?<=\d)[.,\s'’](?=\d{3}(?!\d))")  # 1,000 and 1.000 are both 1000


class Span(NamedTuple):
    """Text for a translation to hold exactly once."""

    text: str
    kind: str = WORD
    name: str = ""  # which an opening tag shares with its closing one
    parts: Sequence[Any] = ()  # how a document writes it, if it holds prose such as an alt text


class Found(NamedTuple):
    """A span that takes the place of the characters from `start` to `end`."""

    start: int
    end: int
    text: str
    kind: str = WORD
    name: str = ""


class Spans(dict[str, Span]):
    """What each slot of a masked text hides. Any other character stands for itself."""

    def __missing__(self, character: str) -> Span:
        return Span(character)

    def hide(self, text: str, kind: str = WORD, name: str = "", parts: Sequence[Any] = ()) -> str:
        """A new slot for this span."""
        if len(self) == PER_KIND:
            raise InputError(f"a line or paragraph has over {PER_KIND:,} spans; break it up")
        slot = chr(ord(kind[0]) + len(self))
        self[slot] = Span(text, kind, name, parts)
        return slot

    def hide_matches(self, pattern: str, text: str, kind: str = WORD) -> str:
        def hidden(match: regex.Match) -> str:
            return self.hide(self.reveal(match[0]), kind)

        return regex.sub(pattern, hidden, text, flags=regex.V1)

    def hide_found(self, find: Callable[[str], Iterable[Found]], text: str) -> str:
        """`find` is given each stretch between the slots, and gives its spans in order."""

        def masked(stretch: re.Match) -> str:
            plain, parts, done = stretch[0], [], 0
            for start, end, *span in find(plain):
                parts += [plain[done:start], self.hide(*span)]
                done = end
            return self.paired("".join(parts)) + plain[done:] if parts else plain

        return BETWEEN_SLOTS.sub(masked, text)

    def paired(self, text: str) -> str:
        """`text`, in which each tag that has no partner has become a mark."""
        unclosed: list[str] = []
        lone: list[str] = []
        for slot in re.findall(f"[{OPEN}{CLOSE}]", text):
            if kind_of(slot) == OPEN:
                unclosed.append(slot)
            elif unclosed and self[unclosed[-1]].name == self[slot].name:
                unclosed.pop()
            else:
                lone.append(slot)
        marks = {it: self.hide(*self[it]._replace(kind=MARK)) for it in lone + unclosed}
        return text.translate(str.maketrans(marks))

    def reveal(self, text: str) -> str:
        return SLOT.sub(lambda slot: self[slot[0]].text, text)


class Masked(str):
    """A text in which the caller has hidden some spans. Its translation keeps their slots."""

    spans: Spans

    def __new__(cls, text: str, spans: Spans) -> Self:
        masked = super().__new__(cls, text)
        masked.spans = spans
        return masked


def kind_of(character: str) -> str | None:
    return KINDS[(ord(character) - FIRST_SLOT) // PER_KIND] if SLOT.match(character) else None


def nesting(text: str) -> dict[str, str]:
    """For each slot of markup, the one that it lies in or must follow.

    Two orders of the same slots with the same nesting differ only in the order of whole pairs.
    """
    enclosing, parents = [""], {}
    for slot in re.findall(f"[{MARKUP}]", text):
        parents[slot] = enclosing[-1]
        if kind_of(slot) == OPEN:
            enclosing.append(slot)
        elif kind_of(slot) == CLOSE and len(enclosing) > 1:
            enclosing.pop()
        else:
            enclosing[-1] = slot
    return parents


def word_or_mark(placeholder: str) -> str:
    return MARK if STATEMENT.match(placeholder) else WORD


def find_spans(text: str) -> list[Found]:
    """The placeholders, tags, URLs, addresses, paths, code, identifiers and emoji of a text."""
    found = []
    for match in SPAN.finditer(text) if HINT.search(text) else ():
        name = (match["name"] or "").lower()
        kind = MARK if match["tag"] else EMOJI if match["emoji"] else word_or_mark(match[0])
        if name and name not in ("br", "hr", "img", "input") and not match[0].endswith("/>"):
            kind = CLOSE if match["slash"] else OPEN
        found.append(Found(match.start(), match.end(), match[0], kind, name))
    return found


def find_invented(text: str, source: str) -> list[str]:
    """The spans in a translation, and the signs left from half of one, that its source lacks."""
    if not HINT.search(text):
        return []
    written, given = (Counter(it[0] for it in INVENTED.finditer(each)) for each in (text, source))
    return list(written - given)


def numbers_of(text: str) -> list[str]:
    """Sorted, in ASCII digits, and with a point for a decimal comma.

    A number is no span, since a model may rightly convert it.
    """
    if not DIGIT.search(text):
        return []
    # `regex` knows digits that are newer than Python's own tables. Those stay as they are.
    in_ascii = DIGIT.sub(lambda it: str(unicodedata.digit(it[0], it[0])), GROUPING.sub("", text))
    found = NUMBER.findall(in_ascii)
    return sorted(number.replace(",", ".").replace("−", "-") for number in found)
