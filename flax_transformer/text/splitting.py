"""A line into sentences that fit the model, and their translations into a line again."""

from collections.abc import Iterable
from itertools import pairwise

import regex

from flax_transformer.data.readers.header import script_of
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.errors import require
from flax_transformer.text.spans import MARKUP, SPAN, TAG, is_number

# >>de<<, <2de>, __de__, [de], deu_Latn, T5's `translate English to German:`, and <de> unless it
# is HTML's.
LANGUAGE_TAG = regex.compile(
    r"(?:(?:>>\S+?<<|<(?:2|to_)[\w\-]+>|__[a-z]{2,3}__|\[[a-z]{2}\]|[a-z]{3}_[A-Z][a-z]{3}\b"
    r"|translate \w+ to \w+:|<(?!br|hr|li|[dou]l|[dt][dhrt])([a-z]{2})>(?!.*</\1>))\s*)+(?=\S)"
)
INNER_END = regex.compile(r"(?:[\p{Sentence_Terminal}…។]|\p{Greek};).*\w", regex.DOTALL)
LANGUAGE_OF_SCRIPT = {"CYRILLIC": "ru", "GREEK": "el", "MYANMAR": "my"}  # where none is named
QUOTATION = regex.compile(r'["“„«「(（][^"“”«»「」()（）]+["”“»」)）]')
BULLET = regex.compile(r"\s*(?:(?:[-*•>]|#+)\s+(?=[^\d\s]))*")  # but not a minus sign
OPENING_TAGS = regex.compile(rf"(?:(?!</){TAG}\s*)+$")
# Where to split a sentence that is too long, from best to worst: clauses, words.
BREAKS = (r"[,;:،]\s+|[，；：、]", r"\s+")
# Chinese and Japanese put no space between sentences. Thai, with none between words, does.
ENDS_TIGHTLY = regex.compile(r"(?:[\p{Han}\p{Hiragana}\p{Katakana}]\p{P}*|[。！？]\p{P}*)$")


def language_tag(line: str) -> tuple[str, str]:
    """Any tag that tells the model which way to translate, which each sentence needs; the rest."""
    end = found.end() if (found := LANGUAGE_TAG.match(line)) else 0
    return line[:end], line[end:]


def split_sentences(text: str, language: str | None = None) -> list[str]:
    """By sentencex, whose abbreviations are those of `language`. No span is ever cut."""
    if not INNER_END.search(text):
        return [text]
    require("sentencex", "splitting a line into sentences, unless with --no-split,")
    from sentencex import segment

    language = language or LANGUAGE_OF_SCRIPT.get(script_of([text]) or "", "en")
    plain = SPAN.sub(lambda span: "X" * len(span[0]), _without_markup(text))
    plain = plain.replace("។", "।")  # the library lacks Khmer's full stop
    ends, end = [], 0
    for outer in map(str.strip, segment(language, plain)):
        # It keeps a quotation whole, even one that is all there is.
        inner = segment(language, outer[1:-1]) if QUOTATION.fullmatch(outer) else []
        found = [*filter(None, map(str.strip, inner or [outer]))]
        for place, sentence in enumerate(found):
            start = plain.index(sentence if place else outer, end)
            opening = OPENING_TAGS.search(text, end, start)
            ends.append(opening.start() if opening else start)
            end = plain.index(sentence, start) + len(sentence)
    return [text[start:end].strip() for start, end in pairwise([0, *ends[1:], len(text)])]


def peeled(sentence: str) -> tuple[str, str, str]:
    """The tags, emoji and bullet before a sentence, the rest, and those after it."""
    if not SPAN.search(sentence):
        start = len(sentence) - len(BULLET.sub("", sentence, count=1))
        return sentence[:start], sentence[start:], ""
    bare = _without_markup(sentence)
    start, end = len(bare) - len(BULLET.sub("", bare, count=1)), len(bare.rstrip())
    words = SPAN.sub(lambda span: span[0] * is_number(span[0]), sentence)
    if words != sentence and not any(map(str.isalnum, words)):
        return sentence, "", ""  # there is nothing to translate
    if regex.search(TAG, sentence[start:end]):  # an outer tag may belong to an inner one
        return "", sentence, ""
    return sentence[:start], sentence[start:end], sentence[end:]


def split_to_fit(text: str, tokenizer: Tokenizer, limit: int, prefix: str = "") -> list[list[int]]:
    """The ids of `text` in parts of at most `limit`, halved at the best break near the middle."""
    (ids,) = tokenizer.encode([prefix + text])
    if len(ids) <= limit:
        return [ids]
    if len(text) == 1:
        return [ids[: limit - 1] + ids[-1:]]
    middle = cut = len(text) // 2
    for pattern in BREAKS:
        ends = [match.end() for match in regex.finditer(pattern, text) if match.end() < len(text)]
        if near := [end for end in ends if abs(end - middle) <= 0.8 * middle]:
            cut = min(near, key=lambda end: abs(end - middle))
            break
    halves = filter(None, [text[:cut].strip(), text[cut:].strip()])
    return [part for half in halves for part in split_to_fit(half, tokenizer, limit, prefix)]


def joined(parts: Iterable[str]) -> str:
    """One line, with a space between the parts if their script takes one."""
    texts = list(filter(None, (" ".join(part.splitlines()).strip() for part in parts)))
    gaps = ["" if ENDS_TIGHTLY.search(MARKUP.sub("", text).strip()) else " " for text in texts[:-1]]
    return "".join(text + gap for text, gap in zip(texts, [*gaps, ""], strict=False))


def _without_markup(text: str) -> str:
    return SPAN.sub(lambda span: " " * len(span[0]) if MARKUP.match(span[0]) else span[0], text)
