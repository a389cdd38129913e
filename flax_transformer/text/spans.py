"""Spans: the parts of a text that are copied into its translation, and never shown to a model."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import regex

from flax_transformer.data.variation import UNSPACED

Kind = Literal["word", "emoji", "open", "close", "mark"]

# In masked text each span is one character, which tells its kind. Unicode sets these
# "noncharacters" aside for a program's internal use.
SLOTS = WORD, EMOJI, OPEN, CLOSE, MARK = "\ufdd0\ufdd1\ufdd2\ufdd3\ufdd4"
SLOT_OF = {"word": WORD, "emoji": EMOJI, "open": OPEN, "close": CLOSE, "mark": MARK}
MARKUP = OPEN + CLOSE + MARK
SLOT = regex.compile(f"[{SLOTS}]")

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


@dataclass(frozen=True, eq=False)
class Span:
    """Text for a translation to hold exactly once. Two spans with the same text are still two.

    A word or an emoji goes wherever the model puts it. The rest is markup, which stays nested as
    it was: an "open" pairs with a "close", and a "mark", such as a line break, stands alone.
    """

    text: str
    kind: Kind = "word"


class Found(NamedTuple):
    """The span that takes the place of `text[start:end]`."""

    start: int
    end: int
    span: Span


Segment = str | Sequence[str | Span]


class Masked(NamedTuple):
    """A text in which each span is one of the `SLOTS`, and those spans in order."""

    text: str
    spans: Sequence[Span] = ()

    @classmethod
    def of(cls, pieces: Iterable[str | Span], find: Callable[[str], Iterable[Found]]) -> Self:
        """Mask the spans among the pieces, and those that `find` gives, in order, for a text."""
        texts: list[str] = []
        spans: list[Span] = []

        def add_text(text: str) -> None:
            typed = SLOT.findall(text)  # a slot in the text itself is a span too
            spans.extend(map(Span, typed))
            texts.append(SLOT.sub(WORD, text) if typed else text)

        for piece in pieces:
            if isinstance(piece, Span):
                texts.append(SLOT_OF[piece.kind])
                spans.append(piece)
                continue
            done = 0
            for start, end, span in find(piece):
                add_text(piece[done:start])
                texts.append(SLOT_OF[span.kind])
                spans.append(span)
                done = end
            add_text(piece[done:])
        return cls("".join(texts), spans)

    def pieces(self) -> list[str | Span]:
        first, *others = SLOT.split(self.text)
        pieces: list[str | Span] = [first]
        for span, text in zip(self.spans, others, strict=True):
            pieces += [span, text]
        return pieces

    def divided(self, texts: Iterable[str]) -> list["Masked"]:
        """Each of `texts`, which add up to this text, with its own spans."""
        if not self.spans:
            return list(map(Masked, texts))
        spans = iter(self.spans)
        return [Masked(text, [next(spans) for _ in SLOT.findall(text)]) for text in texts]


def find_spans(text: str) -> list[Found]:
    """The placeholders, tags, URLs, addresses, paths, code, identifiers and emoji of a text."""
    if not HINT.search(text):
        return []
    matches = list(SPAN.finditer(text))
    paired = _paired_tags(matches)
    found = []
    for index, match in enumerate(matches):
        kind: Kind = "mark" if match["tag"] else "emoji" if match["emoji"] else "word"
        found.append(Found(match.start(), match.end(), Span(match[0], paired.get(index, kind))))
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
    found = NUMBER.findall(DIGIT.sub(lambda digit: str(int(digit[0])), GROUPING.sub("", text)))
    return sorted(number.replace(",", ".").replace("−", "-") for number in found)


def nesting(spans: Iterable[Span]) -> dict[Span, Span | None]:
    """For each piece of markup, the one that it lies in or must follow.

    Two orders of the same spans with the same nesting differ only in the order of whole pairs.
    """
    enclosing: list[Span | None] = [None]
    parents = {}
    for span in spans:
        if span.kind in ("word", "emoji"):
            continue
        parents[span] = enclosing[-1]
        if span.kind == "open":
            enclosing.append(span)
        elif span.kind == "close" and len(enclosing) > 1:
            enclosing.pop()
        else:
            enclosing[-1] = span
    return parents


def _paired_tags(matches: list[regex.Match]) -> dict[int, Kind]:
    """Which of the matches open a pair of tags, and which close one."""
    kinds: dict[int, Kind] = {}
    unclosed: list[tuple[str, int]] = []
    counts: Counter[str] = Counter()
    for index, match in enumerate(matches):
        if not match["name"] or match[0].endswith("/>"):
            continue
        name = match["name"].lower()
        if not match["slash"]:
            unclosed.append((name, index))
            counts[name] += 1
        elif counts[name]:
            inner = None
            while inner != name:  # passing over those that are never closed, such as <br>
                inner, opening = unclosed.pop()
                counts[inner] -= 1
            kinds |= {opening: "open", index: "close"}
    return kinds
