"""Text to ids and back: our byte-level BPE, or any fast Hugging Face tokenizer."""

import hashlib
import json
import random
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Protocol

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, pre_tokenizers, processors, trainers

from flax_transformer.config import DataConfig
from flax_transformer.data.cache import cache_key, cached
from flax_transformer.data.json_objects import write_json
from flax_transformer.data.tokenizing.checks import check_texts, checked_ids
from flax_transformer.data.tokenizing.output_vocabulary import respelt, targets_first
from flax_transformer.errors import InputError, require

# In the order of RoBERTa's ids.
SPECIALS = {
    "bos_token": "<s>",
    "pad_token": "<pad>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "mask_token": "<mask>",
}
# RoBERTa's pre-split, except that marks count as letters: its own cuts हिन्दी at every vowel sign.
WORD = r"'s|'t|'re|'ve|'m|'ll|'d| ?[\p{L}\p{M}]+| ?\p{N}+| ?[^\s\p{L}\p{M}\p{N}]+|\s+(?!\S)|\s+"

OUTPUT_SIZE = "output_vocab_size"  # in tokenizer_config.json
TASK_FILE = "tokenizer_task.json"  # see tasks.py
MOST_RESPELLING = 1.02  # by which leaving out the sources' tokens may lengthen new targets

REMEMBERED_WORDS = 300_000
SAMPLE_PAIRS = 200_000  # the most that callers need pass to `build_tokenizer`
SAMPLE_BYTES = 12_000_000  # the most text that a vocabulary is learnt from
SAMPLE_TEXT_CHARACTERS = 4000  # of each text; learning slows with the length of an unspaced run

# Byte-level BPE writes a visible byte as itself, and the others as the characters from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


class NewPiece(NamedTuple):
    """A token to add: a character, or the two tokens that it joins."""

    parts: tuple[str, ...]
    score: float  # its log-probability, for a unigram model


class Tokenizer(Protocol):
    vocab_size: int
    output_vocab_size: int | None  # if set, a target is spelt with the ids below it
    pad_id: int
    start_id: int
    eos_id: int
    is_byte_level: bool  # and so can spell any text

    def encode(self, texts: Sequence[str], target: bool = False) -> list[list[int]]:
        """Each text's ids with its special tokens; never truncated. A target's end in `eos_id`."""

    def decode(self, ids: Sequence[int]) -> str:
        """The text, without special tokens or unfinished characters."""

    def token_bytes(self, ids: Sequence[int], target: bool = False) -> list[bytes]:
        """Each token's raw bytes, which may be part of a character."""

    def vocabulary(self, target: bool = False) -> Mapping[str, int]:
        """Each token's id."""

    def unknown_id(self, target: bool) -> int | None: ...

    def save(self, folder: Path) -> None:
        """Write files that `load_tokenizer` and `transformers.AutoTokenizer` load."""


class Extensible(Tokenizer, Protocol):
    """A tokenizer with no task, to which fine-tuning can add tokens."""

    def missing(self, texts: Sequence[str], target: bool) -> set[str]: ...

    def with_pieces(self, pieces: Sequence[NewPiece], target: bool) -> "Extensible": ...

    def with_tags(self, tags: Sequence[str], typed: bool) -> "Extensible": ...


def written(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """The text of a model's output. Its table may have spare rows, which stand for no text."""
    return tokenizer.decode([id for id in ids if id < tokenizer.vocab_size])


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
        # SentencePiece's rules, as `tokenizers` applies them, drop marks from decomposed letters.
        self._composes = "Precompiled" in repr(backend.normalizer)
        self._bytes: dict[int, bytes] = {}
        self._words: dict[str, list[int]] | None = {} if self._is_ours() else None

    def _is_ours(self) -> bool:
        recipe = json.loads(self._backend.to_str())
        return (
            recipe["normalizer"] is None
            and recipe["pre_tokenizer"] == json.loads(_pre_split().__getstate__())
            and all(token.special for token in self._added.values())
            and self._encode_whole([""], with_specials=True) == [[self.eos_id]]
        )

    def encode(self, texts: Sequence[str], target: bool = False) -> list[list[int]]:
        check_texts(texts)
        if self._composes:
            texts = [unicodedata.normalize("NFC", text) for text in texts]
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
        found = [*{*"".join(map(normalizer.normalize_str, texts) if normalizer else texts)}]
        lacking = zip(found, self.encode(found), strict=True)
        return {it for it, ids in lacking if unknown in ids and it not in self._vocabulary}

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

    def _encode_by_word(self, texts: Sequence[str], known: dict[str, list[int]]) -> list[list[int]]:
        """The same ids, faster: no token of ours crosses a lone space, and most words recur."""
        split = [
            text.replace(" ", "\0 ").split("\0")
            if text.isprintable() and "  " not in text
            else [text]
            for text in texts
        ]
        new = [word for word in dict.fromkeys(chain.from_iterable(split)) if word not in known]
        fresh = dict(zip(new, self._encode_whole(new, with_specials=False), strict=True))
        if len(known) < REMEMBERED_WORDS:  # a text with no spaces is unlikely to come again
            known |= {word: ids for word, ids in fresh.items() if len(word) < 30 and " " in word}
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
        if self.is_byte_level and all(character in _BYTE_OF for character in token):
            return bytes(_BYTE_OF[character] for character in token)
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


def load_tokenizer(folder: Path) -> Tokenizer:
    """The tokenizer saved in `folder`, just as it is. Only data is read from there."""
    from flax_transformer.data.tokenizing.tasks import with_saved_task

    bare = _load_bare(folder)
    return with_saved_task(bare, folder) if (folder / TASK_FILE).exists() else bare


def _load_bare(folder: Path) -> Tokenizer:
    if (folder / "source.spm").exists():
        from flax_transformer.data.tokenizing.marian import MarianTokenizer

        return MarianTokenizer(folder)
    file, settings_file = folder / "tokenizer.json", folder / "tokenizer_config.json"
    try:
        backend = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8"))
        settings = json.loads(settings_file.read_bytes()) if settings_file.exists() else {}
        named = {role: settings.get(role) or usual for role, usual in SPECIALS.items()}
        named = {role: it["content"] if isinstance(it, dict) else it for role, it in named.items()}
        specials = {role: it for role, it in named.items() if backend.token_to_id(it) is not None}
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise InputError(
            f"cannot read the tokenizer in {folder} ({error}); restore its tokenizer.json "
            "and tokenizer_config.json"
        ) from error
    for role in ("bos_token", "pad_token", "eos_token"):
        if role not in specials:
            raise InputError(f"the tokenizer in {folder} has no {role}; restore {settings_file}")
    return FastTokenizer(backend, specials, settings.get(OUTPUT_SIZE))


def build_tokenizer(
    texts: Sequence[str], config: DataConfig, targets: Sequence[str] = ()
) -> Tokenizer:
    """The tokenizer that `config` asks for, learnt from a bounded sample of `texts` if need be.

    Given those of them that are `targets`, our own BPE puts the tokens of those first.
    """
    if config.tokenizer:
        return _adapted(_pretrained(config.tokenizer, "--tokenizer"))
    sample, targets = _bounded(texts), _bounded(targets)
    name = config.retrain_tokenizer
    base = _pretrained(name, "--retrain-tokenizer") if name else None

    def learn(folder: Path) -> None:
        if base is None:
            learnt = _train_bpe(sample, config.vocab_size)
            (learnt.with_targets_first(targets) if targets else learnt).save(folder)
        else:
            retrained = base.train_new_from_iterator(
                [sample], config.vocab_size, show_progress=False
            )
            _adapted(retrained).save(folder)

    text_digest = hashlib.sha256(json.dumps([sample, targets]).encode()).hexdigest()
    recipe = None if base is None else base.backend_tokenizer.to_str()
    key = cache_key(text_digest, config.vocab_size, recipe, tokenizers.__version__)
    return load_tokenizer(cached("tokenizers", key, learn))


def files_of(tokenizer: Tokenizer) -> dict[str, str]:
    """What it saves, in hexadecimal: enough to tell it from any other, and to make it again."""
    with TemporaryDirectory() as folder:
        tokenizer.save(Path(folder))
        return {file.name: file.read_bytes().hex() for file in sorted(Path(folder).iterdir())}


def _bounded(texts: Sequence[str]) -> list[str]:
    sample = [text[:SAMPLE_TEXT_CHARACTERS] for text in texts]
    size = sum(len(text.encode()) for text in sample)
    if size <= SAMPLE_BYTES:
        return sample
    chance = random.Random(0)
    return [text for text in sample if chance.random() < SAMPLE_BYTES / size]


def _pre_split() -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORD), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )


def _train_bpe(texts: Sequence[str], vocab_size: int) -> FastTokenizer:
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = _pre_split()
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=min(vocab_size, SAMPLE_BYTES),  # the trainer reserves this much room at once
        special_tokens=list(SPECIALS.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),  # so that no text is unknown
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    backend.model = _with_character_starts(backend, "".join(texts), vocab_size)
    return ending_in_eos(backend, SPECIALS)


def _with_character_starts(backend: tokenizers.Tokenizer, text: str, size: int) -> models.BPE:
    """The last merges give way to ones that join the first two bytes of a longer character.

    A model that spells a rare character in three tokens loses count, and writes no valid UTF-8.
    """
    learnt, sign = json.loads(backend.to_str())["model"], {b: s for s, b in _BYTE_OF.items()}
    long = (each.encode() for each in sorted(set(text)) if each >= "\u0800")
    counts = Counter((sign[each[0]], sign[each[1]]) for each in long)
    starts = [start for start, _ in counts.most_common(len(learnt["merges"]) // 8)]
    tokens, joined = sorted(learnt["vocab"], key=learnt["vocab"].get), list(map("".join, starts))
    while len({*tokens, *joined}) > size:
        tokens.pop()
    vocab = {token: id for id, token in enumerate(dict.fromkeys(tokens + joined))}
    merges = dict.fromkeys([*map(tuple, learnt["merges"]), *starts])
    return models.BPE(vocab, [pair for pair in merges if {*pair, "".join(pair)} <= vocab.keys()])


def _pretrained(name: str, option: str) -> Any:
    require("transformers", option, "torch")
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the Hub, the file system and each parser have their own kinds
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"cannot load the tokenizer {name!r}: {cause}\n"
            f"{option} takes a model's name on the Hugging Face Hub, or a folder such as RUN/model"
        ) from error
    if not hasattr(loaded, "backend_tokenizer"):
        raise InputError(f"{name} has no fast tokenizer; give {option} one with a tokenizer.json")
    return loaded


def _adapted(loaded: Any) -> FastTokenizer:
    """A transformers tokenizer, made to give pieces and then eos, with any role it lacks added."""
    backend = tokenizers.Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    specials = {
        "bos_token": loaded.bos_token or loaded.cls_token or "<s>",
        "eos_token": loaded.eos_token or loaded.sep_token or "</s>",
    }
    own_pad = loaded.pad_token and loaded.pad_token not in specials.values()
    specials["pad_token"] = loaded.pad_token if own_pad else "<pad>"
    backend.add_special_tokens(list(specials.values()))
    keep_as_text(backend, specials.values())
    if loaded.unk_token and loaded.unk_token not in specials.values():
        specials["unk_token"] = loaded.unk_token
    return ending_in_eos(backend, specials)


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
