"""Stand-ins: what a model reads and writes in place of text that must be copied.

Training teaches them and translating relies on them, so both take them from here.
"""

from typing import NamedTuple

import regex

from flax_transformer.data.tokenizing.tokenizer import Tokenizer


class StandIns(NamedTuple):
    names: tuple[str, ...]
    pattern: regex.Pattern  # matches anything of their form
    is_word: bool  # and so needs a space between itself and another word


# A vocabulary that is learnt for varied pairs reserves a token for each of these. Any other
# byte-level vocabulary spells them in pieces.
BRACES = StandIns(tuple(f"{{{n}}}" for n in range(10)), regex.compile(r"\{[0-9]+\}"), False)
# A SentencePiece vocabulary may have no braces. Its model has learnt to copy product names.
NAMES = StandIns(tuple(f"X{n}" for n in range(1, 10)), regex.compile(r"X[0-9]+"), True)


def stand_ins_for(tokenizer: Tokenizer) -> StandIns:
    return BRACES if tokenizer.is_byte_level else NAMES
