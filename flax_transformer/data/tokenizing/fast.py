"""The tokenizer that the `tokenizers` library runs: our own BPE, or a Hugging Face model's."""

import json
import re
import unicodedata
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, pre_tokenizers, processors

from flax_transformer.data.tokenizing.stand_ins import BRACES
from flax_transformer.data.tokenizing.tokenizer import NewPieces, Tokenizer
from flax_transformer.errors import InputError

REMEMBERED_WORDS = 300_000

# Byte-level BPE writes a visible byte as itself, and the others as the characters from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


class FastTokenizer(Tokenizer):
    # The files from which transformers builds M2M100's tokenizer. They cannot take new tokens.
    m2m100_files: Mapping[str, bytes] = {}

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        specials: Mapping[str, str],
        output_vocab_size: int | None = None,
    ) -> None:
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True  # a literal </s> stays text; this is never saved
        ids, added = backend.get_vocab(), backend.get_added_tokens_decoder()
        super().__init__(ids, ids, specials)
        self.backend, self.output_vocab_size = backend, output_vocab_size
        self.is_byte_level = isinstance(backend.decoder, decoders.ByteLevel)
        self.silent_ids |= {id for id, token in added.items() if token.special}
        self._added = {token.content for token in added.values()}
        self._has_rules = "Precompiled" in repr(backend.normalizer)
        self._known_words: dict[str, list[int]] = {}
        own_splits = [pre_split(single_digits).__getstate__() for single_digits in (False, True)]
        self._encodes_words_alone = (
            backend.normalizer is None
            and backend.pre_tokenizer is not None
            and backend.pre_tokenizer.__getstate__() in own_splits
            and all(it.special or it.content in BRACES.names for it in added.values())
            and backend.encode("").ids == [self.eos_id]
        )

    def _encode(self, texts: Sequence[str], target: bool) -> list[list[int]]:
        encode = self._encode_by_word if self._encodes_words_alone else self._encode_whole
        encoded = encode(self._composed(texts))
        if target and (size := self.output_vocab_size):
            return [ids if max(ids) < size else self._respelt(ids, size) for ids in encoded]
        return encoded

    def _encode_whole(self, texts: Sequence[str]) -> list[list[int]]:
        try:
            return [encoding.ids for encoding in self.backend.encode_batch_fast(list(texts))]
        except TypeError as error:
            raise InputError("the text is not valid Unicode; save or send it as UTF-8") from error

    def _encode_by_word(self, texts: Sequence[str]) -> list[list[int]]:
        """The same ids, sooner: in our own BPE no token crosses a space, and most words recur."""
        split = [
            text.replace(" ", "\0 ").split("\0")
            if text.isprintable() and "  " not in text
            else [text]
            for text in texts
        ]
        known = self._known_words
        new = list({word for words in split for word in words if word not in known})
        encoded = self._encode_whole(new) if new else []
        fresh = {word: ids[:-1] for word, ids in zip(new, encoded, strict=True)}
        if len(known) < REMEMBERED_WORDS:  # a longer "word" is a whole sentence with no spaces
            known |= {word: ids for word, ids in fresh.items() if 0 < len(word.encode()) < 30}
        return [
            [*chain.from_iterable([known.get(word) or fresh[word] for word in words]), self.eos_id]
            for words in split
        ]

    def _composed(self, texts: Sequence[str]) -> Sequence[str]:
        """SentencePiece's rules, as `tokenizers` applies them, drop marks that are not composed."""
        return [unicodedata.normalize("NFC", it) for it in texts] if self._has_rules else texts

    def _respelt(self, ids: list[int], size: int) -> list[int]:
        """The same text in ids below `size`. Any other token is cut into the longest that are."""
        known, tokens, spelt = self._ids[True], self._tokens[True], []
        for id in ids:
            rest = tokens[id]
            while rest:
                end = next(n for n in range(len(rest), 0, -1) if known.get(rest[:n], size) < size)
                spelt.append(known[rest[:end]])
                rest = rest[end:]
        return spelt

    def _decode(self, ids: list[int]) -> str:
        spoken = [id for id in ids if id not in self.silent_ids]
        if self.is_byte_level:
            return b"".join(self.token_bytes(spoken)).decode(errors="ignore")
        return self.backend.decode(spoken).replace("\ufffd", "")

    def _bytes_of(self, token: str) -> bytes:
        if token in self._added:
            return token.encode()
        return _byte_level_bytes(token) if self.is_byte_level else super()._bytes_of(token)

    def _save(self, folder: Path) -> dict[str, Any]:
        (folder / "tokenizer.json").write_text(self.backend.to_str(), encoding="utf-8")
        for name, content in self.m2m100_files.items():
            (folder / name).write_bytes(content)
        task = self.task
        settings = {
            # Else the generic class, since RobertaTokenizer would put its own pre-split back.
            "tokenizer_class": task.stock_class or "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "output_vocab_size": self.output_vocab_size,
            **self.specials,
        }
        if task.stock_class:
            settings["extra_special_tokens"] = list(task.tags.values())
            for key, code in ("src_lang", task.source), ("tgt_lang", task.target):
                settings[key] = code if self.m2m100_files else task.tags.get(code or "")
        if task.stock_class == "M2M100Tokenizer" and not self.m2m100_files:
            settings["tokenizer_class"] = "NllbTokenizer"  # the same layout, with any vocabulary
        return settings

    def missing(self, texts: Sequence[str], target: bool) -> set[str]:
        if self.is_byte_level or not isinstance(self.backend.model, models.Unigram | models.BPE):
            return set()
        texts, unknown = self._composed(texts), self.unknown_id(target)
        if normalizer := self.backend.normalizer:
            texts = list(map(normalizer.normalize_str, texts))
        characters = list(set("".join(texts)) - self.vocabulary().keys())
        encoded = zip(characters, self._encode(characters, target), strict=True)
        return {character for character, ids in encoded if unknown in ids}

    def with_pieces(self, pieces: NewPieces, target: bool) -> Tokenizer:
        """The new tokens come last. So that no id moves, the added ones join the model's own."""
        recipe = json.loads(self.backend.to_str())
        model, scores = recipe["model"], {"".join(parts): pieces[parts] for parts in pieces}
        tokens = [self._tokens[target].get(id, f"<unused {id}>") for id in range(self.vocab_size)]
        tokens += [token for token in scores if token not in self.vocabulary()]
        if model["type"] == "Unigram":
            model["vocab"] += [[it, scores.get(it, 0)] for it in tokens[len(model["vocab"]) :]]
        else:
            model["vocab"] = {token: id for id, token in enumerate(tokens)}
            model["merges"] += [parts for parts in pieces if len(parts) == 2]
        return self._from_recipe(recipe)

    def with_tags(self, tags: Sequence[str]) -> Tokenizer:
        typed = self.task.layout == "typed"  # only such a tag is found in text
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        added = [AddedToken(tag, normalized=False, rstrip=typed, special=not typed) for tag in tags]
        backend.add_tokens(added)
        return FastTokenizer(backend, self.specials, self.output_vocab_size)

    def with_rules(self, edit: Callable[[bytes], bytes]) -> Tokenizer:
        if not self._has_rules:
            return self
        recipe = json.loads(self.backend.to_str())
        for step in recipe["normalizer"].get("normalizers", [recipe["normalizer"]]):
            rules = b64decode(step.get("precompiled_charsmap") or "")
            if (edited := edit(rules)) != rules:
                step["precompiled_charsmap"] = b64encode(edited).decode()
                return self._from_recipe(recipe)
        return self

    def _from_recipe(self, recipe: dict[str, Any]) -> Tokenizer:
        return FastTokenizer(tokenizers.Tokenizer.from_str(json.dumps(recipe)), self.specials)


def pre_split(single_digits: bool) -> pre_tokenizers.PreTokenizer:
    """RoBERTa's, except that marks count as letters: its own cuts हिन्दी at every vowel sign."""
    number = r"\p{N}" if single_digits else r" ?\p{N}+"
    endings, letters, signs = "'s|'t|'re|'ve|'m|'ll|'d", r"\p{L}\p{M}", r"^\s\p{L}\p{M}\p{N}"
    word = rf"{endings}| ?[{letters}]+|{number}| ?[{signs}]+|\s+(?!\S)|\s+"
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(word), "isolated"), as_bytes])


def keep_as_text(backend: tokenizers.Tokenizer, specials: Iterable[str]) -> None:
    """Some models would find a literal </s> among their pieces, so cut it after its first sign."""
    if isinstance(backend.model, models.Unigram | models.WordLevel):
        first_signs = (f"{re.escape(it[0])}(?={re.escape(it[1:])})" for it in specials)
        cut = pre_tokenizers.Split(Regex("|".join(first_signs)), "isolated")
        before = backend.pre_tokenizer
        backend.pre_tokenizer = cut if before is None else pre_tokenizers.Sequence([before, cut])


def ending_in_eos(backend: tokenizers.Tokenizer, specials: Mapping[str, str]) -> FastTokenizer:
    """A tokenizer that gives a text's pieces, then the end token, and nothing else."""
    eos = specials["eos_token"]
    backend.post_processor = processors.TemplateProcessing(
        single=["$A", eos],
        pair=["$A", eos, "$B", eos],
        special_tokens=[(eos, backend.token_to_id(eos))],
    )
    return FastTokenizer(backend, specials)


@cache
def _byte_level_bytes(token: str) -> bytes:
    return bytes(map(BYTE_OF.__getitem__, token)) if {*token} <= BYTE_OF.keys() else token.encode()
