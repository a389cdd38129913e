"""Of the ways to type one text, the one that a model knows best: the one with the fewest tokens.

The vocabulary was learnt from the corpus, so this needs no rule for any language.
"""

import unicodedata
from functools import partial

import regex

from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.text.spans import SPAN, around_spans

FORMS = [partial(unicodedata.normalize, form) for form in ("NFC", "NFD")]
PLAIN_SIGNS = str.maketrans("‘’‚“”„\u00a0\u202f", "'''" + '"""' + "  ", "\u00ad\u2060\ufeff")
# What a span matches is left as it is. A word takes in the space before it, as a token does.
WORD = regex.compile(
    rf" ?(?:{SPAN.pattern})(*SKIP)(*FAIL)|(?: (?=\p{{L}}))?[\p{{L}}\p{{M}}]+", SPAN.flags
)


def familiar(text: str, tokenizer: Tokenizer) -> str:
    """`text` with the accents, quotes and, if it is all capitals, the case of the corpus."""

    def shortest(*spellings: str) -> str:
        """The first wins a tie."""
        distinct = list(dict.fromkeys(spellings))
        if len(distinct) == 1:
            return distinct[0]
        sizes = list(map(len, tokenizer.encode(distinct)))
        return distinct[sizes.index(min(sizes))]

    def recased(word: regex.Match) -> str:
        usual = [word[0].lower(), word[0].title()]
        opens = not any(map(str.isalnum, word.string[: word.start()]))
        return shortest(*reversed(usual) if opens else usual, word[0])

    spellings = [text]
    if not text.isascii():
        plain = around_spans(lambda part: part.translate(PLAIN_SIGNS), text)
        spellings = [around_spans(form, each) for each in (text, plain) for form in FORMS]
    if regex.search(r"\p{Lu}{2}", text) and "".join(WORD.findall(text)).isupper():
        spellings += [WORD.sub(recased, each) for each in dict.fromkeys(spellings)]
    return shortest(*spellings)
