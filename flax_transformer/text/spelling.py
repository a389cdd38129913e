"""Of the ways to type one text, the one that a model knows best, and that loses nothing.

That is the one with the fewest tokens. The vocabulary was learnt from the corpus, so this needs no
rule for any language.
"""

import unicodedata
from collections.abc import Iterator

import regex

from flax_transformer.data.scripts import UNSPACED
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.text.spans import Found

PLAIN_SIGNS = str.maketrans("‘’‚“”„\u00a0\u202f", "''" + "'" + '"""' + "  ", "\u00ad\u2060\ufeff")
TWO_CAPITALS = regex.compile(r"\p{Lu}{2}")
# A word takes in the space before it, as a token does. X1 is a stand-in, and no word.
WORD = regex.compile(r" ?(?<![\p{L}\p{M}])[\p{L}\p{M}]++(?![0-9])")
WORD_OR_SIGN = regex.compile(rf"[\p{{L}}\p{{M}}\p{{N}}--[{UNSPACED}]]++|(?!\s)\X", regex.V1)
NOT_WRITTEN = regex.compile(r"[^\p{L}\p{M}\p{N}]")
ALL_BUT_POWERS = regex.compile(r"\P{No}+")


def normalized(text: str, tokenizer: Tokenizer) -> str:
    """`text` with the accents, quotes and, if it is all capitals, the case of the corpus."""
    spellings = _spellings(text)
    if TWO_CAPITALS.search(text) and "".join(WORD.findall(text)).isupper():
        spellings += [_recased(each, tokenizer) for each in spellings]
    return _best(spellings, tokenizer)


def find_unspellable(text: str, tokenizer: Tokenizer) -> Iterator[Found]:
    """The words and signs that the tokenizer would damage, however they are typed."""
    if _is_spellable(text, tokenizer):
        return
    runs: list[list[int]] = []
    for word in WORD_OR_SIGN.finditer(text):
        if _is_spellable(word[0], tokenizer):
            continue
        if runs and not text[runs[-1][1] : word.start()].strip():  # neighbours make one span
            runs[-1][1] = word.end()
        else:
            runs.append([*word.span()])
    yield from (Found(start, end, text[start:end]) for start, end in runs)


def _spellings(text: str) -> list[str]:
    if text.isascii():
        return [text]
    forms = [
        unicodedata.normalize(form, each)
        for each in (text, text.translate(PLAIN_SIGNS))
        for form in ("NFC", "NFD")
    ]
    return list(dict.fromkeys(forms))


def _best(spellings: list[str], tokenizer: Tokenizer) -> str:
    """The first wins a tie."""
    if len(spellings) == 1:
        return spellings[0]
    encoded = zip(spellings, tokenizer.encode(spellings), strict=True)
    return min(encoded, key=lambda it: (_is_damaged(it[0], it[1], tokenizer), len(it[1])))[0]


def _recased(text: str, tokenizer: Tokenizer) -> str:
    opening = regex.search(r" ?[\p{L}\p{N}]", text).start()

    def recased(word: regex.Match) -> str:
        lower, title = word[0].lower(), word[0].title()
        usual = [title, lower] if word.start() == opening else [lower, title]
        return _best([*usual, word[0]], tokenizer)

    return WORD.sub(recased, text)


def _is_spellable(text: str, tokenizer: Tokenizer) -> bool:
    if tokenizer.is_byte_level:
        return True
    spellings = _spellings(text)
    encoded = zip(spellings, tokenizer.encode(spellings), strict=True)
    return not all(_is_damaged(each, ids, tokenizer) for each, ids in encoded)


def _is_damaged(text: str, ids: list[int], tokenizer: Tokenizer) -> bool:
    """Whether the ids lack a letter, mark or digit of the text, or hold the unknown token."""
    if tokenizer.is_byte_level:
        return False
    (added,) = tokenizer.encode([""])
    read = b"".join(tokenizer.token_bytes([id for id in ids if id not in added]))
    is_unknown = tokenizer.unknown_id(target=False) in ids
    return is_unknown or _letters(read.decode(errors="ignore")) != _letters(text)


def _letters(text: str) -> str:
    """ﬁ is as good as fi, and a wide letter as a narrow one, but 10² is not 102."""
    plain = ALL_BUT_POWERS.sub(lambda run: unicodedata.normalize("NFKD", run[0]), text)
    return NOT_WRITTEN.sub("", plain.casefold())
