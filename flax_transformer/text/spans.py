"""Spans that a translation must keep as they are: placeholders, tags, addresses, emoji, numbers."""

from collections import Counter
from collections.abc import Callable
from itertools import count

import regex

from flax_transformer.data.variation import TAUGHT, UNSPACED, stand_in

LETTER = rf"[\w--[{UNSPACED}]]"  # in a script with no spaces, a span touches the next word
IN_URL = rf"(?:{LETTER}|[\-.~:/?#@!$&'*+,;=%{{}}]|(?<=[/=])\w+|\([\w.,%\-]*\))"
URL = rf"(?i:(?<![a-z])(?:[a-z]{{3,5}}://|www\.)){IN_URL}+(?<![.,:;?!'])"
ADDRESS = rf"(?<![{LETTER}.+\-])[{LETTER}.+\-]+@[{LETTER}\-]+(?:\.[{LETTER}\-]+)+"
PLACEHOLDER = (  # {{name}}, {name}, ${name}, %{name}; %s, %1$s, %(name)s, %.2f, %1; &amp;
    r"\{\{[^{}]*\}\}|[$%]?\{ ?[^{}\s]* ?\}"
    r"|(?<!\d)%(?:(?:\d+\$|\(\w+\))?[-+#]?\d*(?:\.\d+)?l{0,2}[sdifuxXr@]|\d(?!\d))"
    r"|&(?!apos;|quot;|#3[49];)#?\w+;"  # a translation may drop a quote or an apostrophe
)
TAG = r"</?[A-Za-z][\w:.\-]*(?:\s[^<>]*=[^<>]*|\s)?/?>"
EMOJI = r"(?:(?=[\p{Extended_Pictographic}\p{Regional_Indicator}]|[\d#*]\uFE0F)\X)+"
# One digit is as good as a word, but a model may take a percent sign for a placeholder.
NUMBER = r"(?<![A-Za-z0-9]|&#)[0-9](?:(?:[.,:]?[0-9])+%?|%)(?![A-Za-z0-9])"

SPAN = regex.compile("|".join([URL, ADDRESS, PLACEHOLDER, TAG, EMOJI, NUMBER]), regex.V1)
MARKUP = regex.compile(f"{TAG}|{EMOJI}", regex.V1)  # spans that are not words of their sentence
STAND_IN = regex.compile(r"\{[0-9]+\}")
MYRIADS = regex.compile(r"\d ?[千万萬亿億천만억]")  # so 25 million is 2500万


def is_number(span: str) -> bool:
    return span[0].isdigit() and regex.fullmatch(NUMBER, span) is not None


def has_number(text: str) -> bool:
    return any(map(str.isdecimal, text))


def around_spans(change: Callable[[str], str], text: str) -> str:
    """`text` with `change` applied to all but its spans."""
    kept = [*SPAN.findall(text), ""]
    return "".join(change(part) + span for part, span in zip(SPAN.split(text), kept, strict=True))


def with_stand_ins(source: str) -> str:
    numbers = count()
    return SPAN.sub(lambda _: stand_in(next(numbers)), source)


def restored(source: str, translation: str) -> tuple[str, list[str]]:
    """The translation with each span in the first place of its stand-in, and the spans left."""
    left = {stand_in(number): span for number, span in enumerate(SPAN.findall(source))}
    return STAND_IN.sub(lambda found: left.pop(found[0], ""), translation), [*left.values()]


def lost(source: str, translation: str) -> list[str]:
    """The spans that a translation of the source as typed lacks."""
    if not (wanted := SPAN.findall(source)):
        return []
    missing = (Counter(wanted) - Counter(SPAN.findall(translation))).elements()
    scaled = bool(MYRIADS.search(f"{source}\n{translation}"))
    return [it for it in missing if not (is_number(it) and _rewritten(it, translation, scaled))]


def invented(source: str, translation: str) -> list[str]:
    """The spans of training that the translation holds more often than the source."""
    return [*Counter(TAUGHT.findall(translation)) - Counter(TAUGHT.findall(source))]


def with_numbers_mended(source: str, translation: str) -> str:
    """If it holds one strange number for each that it lost, those were garbled copies."""
    missing = [*filter(is_number, lost(source, translation))] if has_number(source) else []
    if not missing or MYRIADS.search(f"{source}\n{translation}"):
        return translation
    known = [*filter(is_number, SPAN.findall(source))]
    numbers = (span for span in SPAN.finditer(translation) if is_number(span[0]))
    strange = [it for it in numbers if not any(_rewritten(own, it[0], False) for own in known)]
    if len(strange) == len(missing):
        for wrong, right in zip(reversed(strange), reversed(missing), strict=True):
            translation = translation[: wrong.start()] + right + translation[wrong.end() :]
    return translation


def well_nested(source: str, translation: str) -> str:
    """The translation, with any tag that the model closed before opening it turned round."""
    for name in dict.fromkeys(regex.findall(r"</(\w+)>", source)):
        opening = rf"<{name}(?:\s[^<>]*)?>"
        reverse = regex.compile(rf"^((?:(?!{opening}).)*?)(</{name}>)(.*?)({opening})")
        if not reverse.match(source):
            translation = reverse.sub(r"\1\4\3\2", translation)
    return translation


def _rewritten(number: str, translation: str, scaled: bool) -> bool:
    """Whether it is there in other digits, or with other signs between them, as 1.000 for 1,000."""
    text = regex.sub(r"\d", lambda digit: str(int(digit[0])), translation)
    digits = regex.sub(r"\D", "", number)
    digits, zeros = (digits.strip("0"), "0*") if scaled else (digits.lstrip("0"), "")
    return bool(regex.search(r"(?<!\d)0*" + r"\D?".join(digits or "0") + rf"{zeros}(?!\d)", text))
