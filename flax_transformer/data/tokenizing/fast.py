"""Text to ids and back by the `tokenizers` library: our own BPE, or a Hugging Face model's."""

import base64
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from operator import index
from pathlib import Path
from typing import NamedTuple

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, pre_tokenizers, processors

from flax_transformer.data.json_objects import write_json
from flax_transformer.data.summary import excerpt
from flax_transformer.data.tokenizing.normalization import without_rules_for
from flax_transformer.data.tokenizing.output_vocabulary import respelt, targets_first
from flax_transformer.data.tokenizing.stand_ins import BRACES
from flax_transformer.errors import InputError

# In the order of RoBERTa's ids.
SPECIALS = {
    "bos_token": "<s>",
    "pad_token": "<pad>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "mask_token": "<mask>",
}
OUTPUT_SIZE = "output_vocab_size"  # in tokenizer_config.json
MOST_RESPELLING = 1.02  # how much longer new targets may get for lack of the sources' tokens
REMEMBERED_WORDS = 300_000

# Byte-level BPE writes a visible byte as itself, and the others as the characters from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


class NewPiece(NamedTuple):
    """A token to add: a character, or the two tokens that it joins."""

    parts: tuple[str, ...]
    score: float  # its log-probability, for a unigram model


class FastTokenizer:
    """A `tokenizers.Tokenizer`, and which of its tokens play the roles named in `SPECIALS`."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        specials: Mapping[str, str],
        output_vocab_size: int | None = None,
    ) -> None:
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True  # a literal </s> stays text; this is never saved
        self._backend = backend
        self._specials = dict(specials)
        self._added = backend.get_added_tokens_decoder()
        self.is_byte_level = isinstance(backend.decoder, decoders.ByteLevel)
        self._vocabulary = vocabulary = backend.get_vocab()
        self.vocab_size: int = max(vocabulary.values()) + 1
        self.output_vocab_size = output_vocab_size
        self.pad_id: int = vocabulary[specials["pad_token"]]
        self.start_id: int = vocabulary[specials["bos_token"]]
        self.eos_id: int = vocabulary[specials["eos_token"]]
        self._silent = {id for id, token in self._added.items() if token.special}
        self._silent |= {self.pad_id, self.start_id, self.eos_id}
        self._has_rules = "Precompiled" in repr(backend.normalizer)
        self._bytes: dict[int, bytes] = {}
        self._words: dict[str, list[int]] | None = {} if self._is_ours() else None

    def _is_ours(self) -> bool:
        """Whether it is our own BPE, in which no token crosses a space."""
        if not self.is_byte_level or self._backend.normalizer is not None:
            return False
        ours = [pre_split(single_digits).__getstate__() for single_digits in (False, True)]
        return (
            self._backend.pre_tokenizer.__getstate__() in ours
            and all(it.special or it.content in BRACES.names for it in self._added.values())
            and self._encode_whole([""], with_specials=True) == [[self.eos_id]]
        )

    def encode(self, texts: Sequence[str], target: bool = False) -> list[list[int]]:
        check_texts(texts)
        texts = self._composed(texts)
        if self._words is None:
            encoded = self._encode_whole(texts, with_specials=True)
        else:
            encoded = self._encode_by_word(texts, self._words)
        if target and (size := self.output_vocab_size):
            return [respelt(ids, self._backend, size) for ids in encoded]
        return encoded

    def with_targets_first(self, targets: Sequence[str]) -> "FastTokenizer":
        """The same tokens, renumbered so that those which only sources hold come last."""
        used = {*chain.from_iterable(self.encode(targets))} | self._silent
        pieces = self.token_bytes(range(self.vocab_size))
        backend, size = targets_first(self._backend, pieces, used)
        return FastTokenizer(backend, self._specials, size)

    def suited_to(self, targets: Sequence[str]) -> "FastTokenizer":
        """With every token writable, if these targets need those that only sources held."""
        spelt, whole = (sum(map(len, self.encode(targets, side))) for side in (True, False))
        return self if spelt <= MOST_RESPELLING * whole else self.all_writable()

    def all_writable(self) -> "FastTokenizer":
        return FastTokenizer(self._backend, self._specials)

    def vocabulary(self, target: bool = False) -> Mapping[str, int]:
        return self._vocabulary

    def unknown_id(self, target: bool) -> int | None:
        return self._vocabulary.get(self._specials.get("unk_token", ""))

    def missing(self, texts: Sequence[str], target: bool) -> set[str]:
        """The characters that become the unknown token, if this kind of model can take more."""
        if self.is_byte_level or not isinstance(self._backend.model, models.Unigram | models.BPE):
            return set()
        normalizer, unknown = self._backend.normalizer, self.unknown_id(target)
        texts = self._composed(texts)
        found = [*{*"".join(map(normalizer.normalize_str, texts) if normalizer else texts)}]
        lacking = zip(found, self.encode(found), strict=True)
        return {it for it, ids in lacking if unknown in ids and it not in self._vocabulary}

    def sparing(self, characters: set[str]) -> "FastTokenizer":
        normalizer = self._backend.normalizer
        if not self._has_rules:
            return self
        changed = [it for it in characters if normalizer.normalize_str(it) != it]
        if not changed:
            return self
        recipe = json.loads(self._backend.to_str())
        for step in recipe["normalizer"].get("normalizers", [recipe["normalizer"]]):
            if step["type"] == "Precompiled":
                rules = without_rules_for(changed, base64.b64decode(step["precompiled_charsmap"]))
                step["precompiled_charsmap"] = base64.b64encode(rules).decode()
        return FastTokenizer(tokenizers.Tokenizer.from_str(json.dumps(recipe)), self._specials)

    def with_pieces(self, pieces: Sequence[NewPiece], target: bool) -> "FastTokenizer":
        """The new tokens come last. So that no id moves, the added ones join the model's own."""
        recipe = json.loads(self._backend.to_str())
        model, new = recipe["model"], {"".join(piece.parts): piece.score for piece in pieces}
        tokens = [
            self._backend.id_to_token(id) or f"<unused {id}>" for id in range(self.vocab_size)
        ]
        tokens += [token for token in new if token not in self._vocabulary]
        if model["type"] == "Unigram":
            model["vocab"] += [
                [token, new.get(token, 0)] for token in tokens[len(model["vocab"]) :]
            ]
        else:
            model["vocab"] = {token: id for id, token in enumerate(tokens)}
            model["merges"] += [piece.parts for piece in pieces if len(piece.parts) == 2]
        return FastTokenizer(tokenizers.Tokenizer.from_str(json.dumps(recipe)), self._specials)

    def with_tags(self, tags: Sequence[str], typed: bool) -> "FastTokenizer":
        """With a token for each tag. Only a `typed` one is found in text."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        added = [AddedToken(tag, normalized=False, rstrip=typed, special=not typed) for tag in tags]
        backend.add_tokens(added)
        return FastTokenizer(backend, self._specials, self.output_vocab_size)

    def _composed(self, texts: Sequence[str]) -> Sequence[str]:
        """SentencePiece's rules, as `tokenizers` applies them, drop marks that are not composed."""
        return [unicodedata.normalize("NFC", it) for it in texts] if self._has_rules else texts

    def _encode_by_word(self, texts: Sequence[str], known: dict[str, list[int]]) -> list[list[int]]:
        """The same ids, sooner, since most words have been seen before."""
        split = [
            text.replace(" ", "\0 ").split("\0")
            if text.isprintable() and "  " not in text
            else [text]
            for text in texts
        ]
        new = [word for word in dict.fromkeys(chain.from_iterable(split)) if word not in known]
        encoded = self._encode_whole(new, with_specials=False) if new else []
        fresh = dict(zip(new, encoded, strict=True))
        if len(known) < REMEMBERED_WORDS:  # a longer "word" is a whole sentence with no spaces
            known |= {word: ids for word, ids in fresh.items() if 0 < len(word.encode()) < 30}
        return [
            [*chain.from_iterable([known.get(word) or fresh[word] for word in words]), self.eos_id]
            for words in split
        ]

    def _encode_whole(self, texts: Sequence[str], with_specials: bool) -> list[list[int]]:
        try:
            encodings = self._backend.encode_batch_fast(
                list(texts), add_special_tokens=with_specials
            )
        except TypeError as error:
            raise InputError("the text is not valid Unicode; save or send it as UTF-8") from error
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        spoken = [id for id in checked_ids(ids, self.vocab_size) if id not in self._silent]
        if self.is_byte_level:
            return b"".join(self.token_bytes(spoken)).decode(errors="ignore")
        return self._backend.decode(spoken).replace("\ufffd", "")

    def token_bytes(self, ids: Sequence[int], target: bool = False) -> list[bytes]:
        known = self._bytes
        return [known.get(id) or known.setdefault(id, self._bytes_of(id)) for id in map(int, ids)]

    def _bytes_of(self, id: int) -> bytes:
        token = self._backend.id_to_token(id) or ""  # a model's table may have spare rows
        if id in self._added:
            return token.encode()
        if self.is_byte_level and all(character in BYTE_OF for character in token):
            return bytes(BYTE_OF[character] for character in token)
        if re.fullmatch("<0x[0-9A-F]{2}>", token):  # SentencePiece's spelling of a lone byte
            return bytes.fromhex(token[3:5])
        return token.replace("▁", " ").encode()

    def save(self, folder: Path) -> None:
        settings = {
            # The generic class, since RobertaTokenizer would put its own pre-split back.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            **self._specials,
            **({OUTPUT_SIZE: self.output_vocab_size} if self.output_vocab_size else {}),
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer.json").write_text(self._backend.to_str(), encoding="utf-8")
        write_json(folder / "tokenizer_config.json", settings)


def pre_split(single_digits: bool) -> pre_tokenizers.PreTokenizer:
    """RoBERTa's, except that marks count as letters: its own cuts हिन्दी at every vowel sign."""
    number = r"\p{N}" if single_digits else r" ?\p{N}+"
    endings, letters, signs = "'s|'t|'re|'ve|'m|'ll|'d", r"\p{L}\p{M}", r"^\s\p{L}\p{M}\p{N}"
    word = rf"{endings}| ?[{letters}]+|{number}| ?[{signs}]+|\s+(?!\S)|\s+"
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(word), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )


def keep_as_text(backend: tokenizers.Tokenizer, specials: Iterable[str]) -> None:
    """Some models would find a literal </s> among their pieces, so cut it after its first sign."""
    if isinstance(backend.model, models.Unigram | models.WordLevel):
        first_signs = (f"{re.escape(it[0])}(?={re.escape(it[1:])})" for it in specials)
        cut = pre_tokenizers.Split(Regex("|".join(first_signs)), "isolated")
        before = backend.pre_tokenizer
        backend.pre_tokenizer = cut if before is None else pre_tokenizers.Sequence([before, cut])


def ending_in_eos(backend: tokenizers.Tokenizer, specials: Mapping[str, str]) -> FastTokenizer:
    eos = specials["eos_token"]
    backend.post_processor = processors.TemplateProcessing(
        single=["$A", eos],
        pair=["$A", eos, "$B", eos],
        special_tokens=[(eos, backend.token_to_id(eos))],
    )
    return FastTokenizer(backend, specials)


def check_texts(texts: Sequence[str]) -> None:
    if isinstance(texts, str):
        raise InputError(f"encode takes a list of texts, such as [{excerpt(texts)}]")


def checked_ids(ids: Sequence[int], vocab_size: int) -> list[int]:
    try:
        listed = list(map(index, ids.tolist() if hasattr(ids, "tolist") else ids))
    except TypeError:
        raise InputError(
            f"decode takes the ids of one text, in one row; not {excerpt(ids)}"
        ) from None
    if outside := [id for id in listed if not 0 <= id < vocab_size]:
        raise InputError(f"the vocabulary's ids are 0 to {vocab_size - 1}, not {outside[0]}")
    return listed
