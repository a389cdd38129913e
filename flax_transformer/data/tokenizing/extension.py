"""Extending a pretrained model's vocabulary for a language that it cannot spell.

Every new piece holds a missing character, so text that the model could read keeps its tokens.
"""

import math
import string
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np

from flax_transformer.config import ModelConfig
from flax_transformer.data.mixture import Part
from flax_transformer.data.summary import Pair
from flax_transformer.data.tokenizing.tokenizer import NewPieces, Tokenizer

LEAST_COUNT = 40  # of a longer piece; a rarer one could not be learnt
MOST_PIECES = 500
COUNTED_WORDS = 20_000  # the most frequent
RARE = -12.0  # the log-probability of a new character
KINSHIP = 0.7  # below 1, so that a new token starts out less likely than its kin
MOST_RESPELLING = 1.02  # how much longer targets may get for lack of the sources' tokens

Word = tuple[str, ...]


def unknown_rate(tokenizer: Tokenizer, texts: Sequence[str], target: bool) -> float:
    """The share of tokens, end tokens aside, that stand for text which the vocabulary lacks."""
    encoded, unknown = tokenizer.bare.encode(texts, target), tokenizer.unknown_id(target)
    count = sum(len(ids) - 1 for ids in encoded)
    return sum(ids.count(unknown) for ids in encoded if unknown is not None) / max(count, 1)


def suited_to(tokenizer: Tokenizer, targets: Sequence[str]) -> Tokenizer:
    """With every token writable, if these targets need those that only sources held."""
    widened = tokenizer.all_writable()
    narrow, wide = (sum(map(len, it.encode(targets, target=True))) for it in (tokenizer, widened))
    return tokenizer if narrow <= MOST_RESPELLING * wide else widened


def extended(tokenizer: Tokenizer, pairs: Sequence[Pair]) -> Tokenizer:
    """With the characters that these pairs need, and the frequent pieces that hold them.

    A model can only write what its targets keep, so none of their characters is normalized away.
    """
    kept = set(unicodedata.normalize("NFC", "".join(target for _, target in pairs)))
    larger = base = tokenizer.with_rules(partial(_without_rules_for, kept - set(string.whitespace)))
    for target, texts in zip((False, True), zip(*pairs, strict=True), strict=True):
        if missing := base.missing(texts, target):
            larger = larger.with_pieces({(it,): RARE for it in sorted(missing)}, target)
            larger = larger.with_pieces(_merges(_words(larger, texts, target), missing), target)
    return tokenizer if larger is tokenizer else larger.with_task(tokenizer.task)


def covering(parts: Sequence[Part]) -> list[Pair]:
    """A few pairs that hold every character of these parts, which a sample of them may not."""
    found = []
    sources: set[str] = set()
    targets: set[str] = set()
    for part in parts:
        for pair in part.corpus:
            source, target = pair[::-1] if part.backwards else pair
            if not (sources.issuperset(source) and targets.issuperset(target)):
                sources.update(source)
                targets.update(target)
                found.append((source, target))
    return found


def resized(config: ModelConfig, old: Tokenizer, new: Tokenizer) -> tuple[ModelConfig, int]:
    """The config for the `new` vocabulary, and how many of each table's last rows are new.

    Spare rows, which no token had, are dropped. Both sides get as many new ones.
    """
    if _is_unchanged(old, new):
        return config, 0
    source = min(config.src_vocab_size, _count(old, False))
    target = min(config.tgt_vocab_size, _count(old, True))
    added = max(_count(new, False) - source, _count(new, True) - target)
    return replace(config, src_vocab_size=source + added, tgt_vocab_size=target + added), added


def grown(params: dict[str, Any], old: Tokenizer, new: Tokenizer, config: ModelConfig) -> dict:
    """The weights for `config`. A new token starts near the tokens that spell its plain letters."""

    def grow(table: np.ndarray, target: bool) -> np.ndarray:
        rows = config.tgt_vocab_size if target else config.src_vocab_size
        kept = np.asarray(table)[: _count(old, target)]
        known = {token: id for token, id in old.vocabulary(target).items() if id < len(kept)}
        tokens = {id: token for token, id in new.vocabulary(target).items()}
        old_tags = [known[tag] for tag in old.task.tags.values() if tag in known]
        new_tags, mean = set(new.task.tags.values()), kept.mean(0)

        def start(token: str) -> np.ndarray:
            kin = old_tags if token in new_tags else _kin(token, known)
            return KINSHIP * kept[kin].mean(0) + (1 - KINSHIP) * mean if kin else mean

        return np.concatenate([kept, [start(tokens.get(id, "")) for id in range(len(kept), rows)]])

    if _is_unchanged(old, new):
        return params
    tables = {
        name: {"embedding": grow(module["embedding"], name != "src_embedding")}
        for name, module in params.items()
        if name.endswith("_embedding")
    }
    bias = {"output_bias": grow(params["output_bias"], True)} if config.output_bias else {}
    return params | tables | bias


def _is_unchanged(old: Tokenizer, new: Tokenizer) -> bool:
    return all(_count(new, target) == _count(old, target) for target in (False, True))


def _count(tokenizer: Tokenizer, target: bool) -> int:
    return max(tokenizer.vocabulary(target).values()) + 1


def _kin(token: str, known: Mapping[str, int]) -> list[int]:
    """The longest known tokens that spell `token` without its accents."""
    rest = "".join(
        it for it in unicodedata.normalize("NFKD", token) if not unicodedata.combining(it)
    )
    kin = []
    while rest:
        end = next((end for end in range(len(rest), 0, -1) if rest[:end] in known), 0)
        kin += [known[rest[:end]]] if end else []
        rest = rest[end or 1 :]
    return kin


def _words(tokenizer: Tokenizer, texts: Sequence[str], target: bool) -> Counter[Word]:
    """Each word as its tokens. SentencePiece begins a word with ▁."""
    tokens = {id: token for token, id in tokenizer.vocabulary(target).items()}
    words: list[list[str]] = []
    for ids in tokenizer.encode(texts, target):
        for place, token in enumerate(map(tokens.__getitem__, ids[:-1])):
            if place == 0 or token.startswith("▁"):
                words.append([])
            words[-1].append(token)
    return Counter(map(tuple, words))


def _merges(words: Counter[Word], missing: set[str]) -> NewPieces:
    """Byte-pair encoding, carried on from the present tokens, for pairs that hold a new one."""
    total, new = sum(len(word) * count for word, count in words.items()), set(missing)
    merges: dict[tuple[str, ...], float] = {}
    holding = Counter({word: count for word, count in words.items() if not new.isdisjoint(word)})
    counts = dict(holding.most_common(COUNTED_WORDS))
    while len(merges) < MOST_PIECES:
        pairs: Counter[tuple[str, str]] = Counter()
        for word, count in counts.items():
            for pair in pairwise(word):
                if not new.isdisjoint(pair):
                    pairs[pair] += count
        best, count = next((it for it in pairs.most_common() if _is_letters(it[0])), (("", ""), 0))
        if count < LEAST_COUNT:
            break
        merges[best] = math.log(count / total)
        new.add("".join(best))
        counts = {_merged(word, best): count for word, count in counts.items()}
    return merges


def _is_letters(pair: tuple[str, str]) -> bool:
    return all(it == "▁" or unicodedata.category(it)[0] in "LM" for it in chain(*pair))


def _merged(word: Word, pair: tuple[str, str]) -> Word:
    merged: list[str] = []
    for token in word:
        if merged and (merged[-1], token) == pair:
            merged[-1] += token
        else:
            merged.append(token)
    return tuple(merged)


def _without_rules_for(characters: set[str], rules: bytes) -> bytes:
    """SentencePiece's rules of normalization, such as ² → 2, without those for these characters.

    No library can edit this "precompiled charsmap". It holds the size of a trie of UTF-8 bytes,
    that trie as a double array of 32-bit units, and the replacements. A unit holds its byte, a flag
    in bit 8 for a rule that ends there, and the offset of its children.
    """
    if not rules:
        return rules
    size = int.from_bytes(rules[:4], "little")
    units = np.frombuffer(rules, "<u4", size // 4, 4).copy()
    for character in characters:
        place = 0
        for byte in character.encode():
            unit = int(units[place])
            place ^= ((unit >> 10) << (8 if unit & 512 else 0)) ^ byte
            if int(units[place]) & 0x800000FF != byte:
                break
        else:
            units[place] = int(units[place]) & ~(1 << 8)
    return rules[:4] + units.tobytes() + rules[4 + size :]
