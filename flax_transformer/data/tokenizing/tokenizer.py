"""What a tokenizer offers, and how one is loaded, or made for a new run."""

import hashlib
import json
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

import tokenizers

from flax_transformer.config import DataConfig
from flax_transformer.data.cache import cache_key, cached
from flax_transformer.data.tokenizing.bpe import train_bpe
from flax_transformer.data.tokenizing.fast import (
    OUTPUT_SIZE,
    SPECIALS,
    FastTokenizer,
    NewPiece,
    ending_in_eos,
    keep_as_text,
)
from flax_transformer.errors import InputError, require

TASK_FILE = "tokenizer_task.json"  # see tasks.py
SAMPLE_PAIRS = 200_000  # the most that callers need pass to `build_tokenizer`
SAMPLE_BYTES = 12_000_000  # the most text that a vocabulary is learnt from
SAMPLE_TEXT_CHARACTERS = 4000  # of each text; learning slows with the length of an unspaced run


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

    def sparing(self, characters: set[str]) -> "Extensible":
        """With a normalizer that leaves these characters of a target as they are."""

    def with_pieces(self, pieces: Sequence[NewPiece], target: bool) -> "Extensible": ...

    def with_tags(self, tags: Sequence[str], typed: bool) -> "Extensible": ...


def written(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """The text of a model's output. Its table may have spare rows, which stand for no text."""
    return tokenizer.decode([id for id in ids if id < tokenizer.vocab_size])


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
    texts: Sequence[str], config: DataConfig, targets: Sequence[str] = (), for_copying: bool = False
) -> Tokenizer:
    """The tokenizer that `config` asks for, learnt from a bounded sample of `texts` if need be.

    Given those of them that are `targets`, our own BPE puts the tokens of those first. It is
    made `for_copying` if the run will vary its pairs.
    """
    if config.tokenizer:
        return _adapted(_pretrained(config.tokenizer, "--tokenizer"))
    sample, targets = _bounded(texts), _bounded(targets)
    name = config.retrain_tokenizer
    base = _pretrained(name, "--retrain-tokenizer") if name else None

    def learn(folder: Path) -> None:
        if base is None:
            learnt = train_bpe(sample, config.vocab_size, for_copying)
            (learnt.with_targets_first(targets) if targets else learnt).save(folder)
        else:
            retrained = base.train_new_from_iterator(
                [sample], config.vocab_size, show_progress=False
            )
            _adapted(retrained).save(folder)

    text_digest = hashlib.sha256(json.dumps([sample, targets]).encode()).hexdigest()
    recipe = None if base is None else base.backend_tokenizer.to_str()
    key = cache_key(text_digest, config.vocab_size, for_copying, recipe, tokenizers.__version__)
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
