"""Learning our own vocabulary: byte-level BPE, in which no text is unknown."""

import json
from collections import Counter
from collections.abc import Sequence

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers, trainers

from flax_transformer.data.tokenizing.fast import BYTE_OF, FastTokenizer, ending_in_eos, pre_split
from flax_transformer.data.tokenizing.stand_ins import BRACES

# In the order of RoBERTa's ids.
SPECIALS = {
    "bos_token": "<s>",
    "pad_token": "<pad>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "mask_token": "<mask>",
}
MULTIPLE = 64  # of the number of writable tokens, which suits matrix products and `top_k`


def train_bpe(texts: Sequence[str], vocab_size: int, for_copying: bool) -> FastTokenizer:
    """`for_copying` gives each digit and each stand-in a token, which a model can learn to copy."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    has_room = vocab_size >= len(SPECIALS) + len(alphabet) + len(BRACES.names)
    reserved = BRACES.names if for_copying and has_room else ()
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_split(single_digits=for_copying)
    backend.decoder = decoders.ByteLevel()
    most = sum(len(text.encode()) for text in texts) + 1000  # the trainer takes this room at once
    trainer = trainers.BpeTrainer(
        vocab_size=min(vocab_size, most),
        special_tokens=[*SPECIALS.values(), *reserved],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    backend.model = _with_character_starts(backend, "".join(texts), vocab_size)
    backend.add_tokens([AddedToken(name, normalized=False) for name in reserved])  # not special
    return ending_in_eos(backend, SPECIALS)


def _with_character_starts(backend: tokenizers.Tokenizer, text: str, size: int) -> models.BPE:
    """The last merges give way to ones that join the first two bytes of a longer character.

    A model that spells a rare character in three tokens loses count, and writes no valid UTF-8.
    """
    learnt, sign = json.loads(backend.to_str())["model"], {b: s for s, b in BYTE_OF.items()}
    long = (each.encode() for each in sorted(set(text)) if each >= "\u0800")
    counts = Counter((sign[each[0]], sign[each[1]]) for each in long)
    starts = [start for start, _ in counts.most_common(len(learnt["merges"]) // 8)]
    tokens, joined = sorted(learnt["vocab"], key=learnt["vocab"].get), list(map("".join, starts))
    while len({*tokens, *joined}) > size:
        tokens.pop()
    vocab = {token: id for id, token in enumerate(dict.fromkeys(tokens + joined))}
    merges = dict.fromkeys([*map(tuple, learnt["merges"]), *starts])
    return models.BPE(vocab, [pair for pair in merges if {*pair, "".join(pair)} <= vocab.keys()])


def with_targets_first(tokenizer: FastTokenizer, targets: Sequence[str]) -> FastTokenizer:
    """The same tokens, renumbered so that the output layer can skip those that only sources hold.

    Single bytes stay writable, so any text can be spelt. So do numbers and signs, which get copied.
    """
    used = tokenizer.silent_ids.union(*tokenizer.encode(targets))
    pieces = tokenizer.token_bytes(range(tokenizer.vocab_size))

    def is_left_out(id: int) -> bool:
        has_letters = any(map(str.isalpha, pieces[id].decode(errors="ignore")))
        return has_letters and len(pieces[id]) > 1 and id not in used

    order = sorted(range(len(pieces)), key=is_left_out)
    size = sum(not is_left_out(id) for id in order)
    size += -size % MULTIPLE
    if size >= len(pieces):
        return tokenizer
    recipe, token_of = json.loads(tokenizer.backend.to_str()), tokenizer.backend.id_to_token
    recipe["model"]["vocab"] = {token_of(old): new for new, old in enumerate(order)}
    return FastTokenizer(tokenizers.Tokenizer.from_str(json.dumps(recipe)), SPECIALS, size)
