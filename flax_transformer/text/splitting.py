"""A masked line into the sentences that a model reads, and their translations into a line again."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import regex

from flax_transformer.data.readers.labels import LANGUAGE_OF
from flax_transformer.data.scripts import script_of
from flax_transformer.errors import require
from flax_transformer.text.spans import CLOSE, EMOJI, MARKUP, OPEN, WORD, kind_of

# These tell a model which way to translate: >>de<<, <2de>, deu_Latn and T5's prefix. So do __de__
# and <de> before a sentence, unless that is HTML's tag or a placeholder, such as <id>.
CODE = "|".join(name for name in LANGUAGE_OF if len(name) == 2 and name.isascii())
LANGUAGE_TAG = regex.compile(
    r"(?:(?:>>\S+?<<|<(?:2|to_)[\w\-]+>|[a-z]{3}_(?:Latn|Cyrl|Arab|Deva|Han[stg]|Jpan)\b"
    r"|translate \w+ to \w+:"
    rf"|(?:__(?:{CODE})__|<(?!br|hr|id|li|ol|t[hrt])({CODE})>(?!.*</\1>))(?!\s*\p{{Ll}})"
    r")\s*+){1,3}(?=\S)"
)
STOP = r"[\p{Sentence_Terminal}…។]"
INNER_END = regex.compile(rf"(?:{STOP}|\p{{Greek}};)[^\w{WORD}]*+(*SKIP)[\w{WORD}]")
LANGUAGE_OF_SCRIPT = {"CYRILLIC": "ru", "GREEK": "el", "MYANMAR": "my"}  # where none is named
# What the splitter sees in place of what would mislead it. Each keeps its length.
DISGUISES = [
    (
        regex.compile(f"[{WORD}]"),
        "字",
    ),  # a letter with no case; a capital would pass for an initial
    (regex.compile(f"[{MARKUP}{EMOJI}]"), " "),
    (regex.compile("&(?:quot|apos);"), " " * 6),
    (regex.compile("។"), "।"),  # it lacks Khmer's full stop
    # This dot may or may not end a sentence, and two sentences fare better than two halves.
    (regex.compile(r"\.(?<=\b\p{LC}\.\p{LC}\.)(?= )"), "-"),  # 9 a.m. Monday
]
ORDINAL = regex.compile(r"\.(?<=\p{L},? \d{1,3}\.)(?= )")  # im 3. Stock
DOTTED_ORDINALS = "bs cs da de et fi hr hu is lv nb nn no pl sk sl sr tr".split()  # noqa: SIM905
QUOTATION = regex.compile(r'["“„«「(（]([^"“”«»「」()（）]++)["”“»」)）]')
BLOCK_END = regex.compile(r"(?:\t|\n\r?\n)\s*+(*SKIP)(?=\S)")
WINDOW = 4000  # characters that the splitter gets at once, since its time grows faster than they do

BULLET = r"(?:[-*•>]|#++|\d{1,3}[.)])\s++(?=[^\d\s])"  # but not a minus sign
BEFORE = regex.compile(rf"(?:[\s{MARKUP}]|{BULLET}|[{EMOJI}]\s(?!\p{{Ll}}))*+")
AFTER = regex.compile(  # (?r) matches backwards from the end
    rf"(?r)(?<={STOP}[\"'\p{{Pf}}\p{{Pe}}]?)[\s{MARKUP}{EMOJI}]*+|[\s{MARKUP}]*+"
)
OPENING = regex.compile(rf"(?r)[{OPEN}][\s{OPEN}]*|")
TAG = regex.compile(f"[{OPEN}{CLOSE}]")
# Where to cut a text that is too long, from best to worst: sentences, clauses, words.
BREAKS = [regex.compile(it) for it in (rf"{STOP}\s|[。！？]", r"[,;:،]\s|[，；：、]", r"\s")]
# Chinese and Japanese put no space between sentences. Thai, with none between words, does.
ENDS_TIGHTLY = regex.compile(
    rf"(?r)[\p{{Han}}\p{{Hiragana}}\p{{Katakana}}。！？，；：、][\p{{P}}{MARKUP}]*"
)


def language_tag(line: str) -> tuple[str, str]:
    """Any tag that tells the model which way to translate, which each sentence needs; the rest."""
    end = found.end() if (found := LANGUAGE_TAG.match(line)) else 0
    return line[:end], line[end:]


def split_sentences(text: str, language: str | None = None) -> list[str]:
    """Parts that add up to `text`. A tab or a blank line always ends one."""
    cuts = [0, *(match.end() for match in BLOCK_END.finditer(text)), len(text)]
    return [part for start, end in pairwise(cuts) for part in _sentences(text[start:end], language)]


def _sentences(text: str, language: str | None) -> list[str]:
    """By sentencex, whose abbreviations are those of `language`."""
    if not INNER_END.search(text):
        return [text]
    require("sentencex", "splitting a line into sentences, unless with --no-split,")
    language = language or LANGUAGE_OF_SCRIPT.get(script_of([text]) or "", "en")
    plain = ORDINAL.sub("-", text) if language in DOTTED_ORDINALS else text
    for pattern, disguise in DISGUISES:
        plain = pattern.sub(disguise, plain)
    starts = set(_later_starts(plain, language))
    for quotation in QUOTATION.finditer(plain):  # the splitter keeps these whole
        starts |= {quotation.start(1) + start for start in _later_starts(quotation[1], language)}
    cuts = [OPENING.match(text, 0, start).start() for start in sorted(starts)]
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


def peeled(sentence: str) -> tuple[str, str, str]:
    """The white space, bullet, markup and emoji before a sentence; the sentence; those after it."""
    start = BEFORE.match(sentence).end()
    end = AFTER.match(sentence, start).start()
    opened = []
    for tag in TAG.finditer(sentence):  # a pair that holds only some words must move with them
        if kind_of(tag[0]) == OPEN:
            opened.append(tag.start())
        elif opened:
            first, last = opened.pop(), tag.start()
            if start <= first < end or start <= last < end:
                start, end = min(start, first), max(end, last + 1)
    return sentence[:start], sentence[start:end], sentence[end:]


def halves(text: str) -> tuple[str, str]:
    """Two parts that add up to `text`, cut at the best break near its middle."""
    middle = len(text) // 2
    for pattern in BREAKS:
        ends = [match.end() for match in pattern.finditer(text)]
        if near := [end for end in ends if abs(end - middle) <= 0.8 * middle]:
            middle = min(near, key=lambda end: abs(end - middle))
            break
    return text[:middle], text[middle:]


def joined(sources: Sequence[str], parts: Sequence[str]) -> str:
    """The translated parts of a line, with a space between two if their script takes one.

    Each part keeps the white space around its source, which is one of `sources`.
    """
    line = list(parts)
    for index, (source, part) in enumerate(zip(sources[:-1], parts, strict=False)):
        if part != source and ENDS_TIGHTLY.match(part.rstrip(" ")):
            part = part.rstrip(" ")
        elif ENDS_TIGHTLY.match(source) and not ENDS_TIGHTLY.match(part):
            part += " "
        line[index] = part
    return "".join(line)


def _later_starts(text: str, language: str) -> Iterator[int]:
    """Where the sentences after the first begin."""
    from sentencex import segment

    offset = 0
    while offset < len(text):
        window, starts, end = text[offset : offset + WINDOW], [], 0
        for sentence in filter(None, map(str.strip, segment(language, window))):
            starts.append(window.index(sentence, end))
            end = starts[-1] + len(sentence)
        yield from (offset + start for start in starts[1:])
        # The last sentence may go on beyond the window, so the next window begins with it.
        is_cut = len(window) == WINDOW and len(starts) > 1
        offset += starts[-1] if is_cut else WINDOW
