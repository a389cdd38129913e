"""Loading a saved tokenizer, or making one for a new run."""

import hashlib
import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from flax_transformer.config import DataConfig
from flax_transformer.data.cache import cache_key, cached
from flax_transformer.data.json_objects import read_json
from flax_transformer.data.tokenizing.bpe import SPECIALS, train_bpe, with_targets_first
from flax_transformer.data.tokenizing.fast import FastTokenizer, ending_in_eos, keep_as_text
from flax_transformer.data.tokenizing.tokenizer import TASK_FILE, Task, Tokenizer
from flax_transformer.errors import InputError, require

SAMPLE_PAIRS = 200_000  # the most that callers need pass to `build_tokenizer`
SAMPLE_BYTES = 12_000_000  # the most text that a vocabulary is learnt from
SAMPLE_TEXT_CHARACTERS = 4000  # of each text; learning slows with the length of an unspaced run


def load_tokenizer(folder: Path) -> Tokenizer:
    """The tokenizer saved in `folder`, just as it is. Only data is read from there."""
    path = folder / "tokenizer_config.json"
    settings = read_json(path) if path.exists() else {}
    if (folder / "source.spm").exists():
        require("sentencepiece", "a Marian tokenizer")
        from flax_transformer.data.tokenizing.marian import load_marian

        tokenizer: Tokenizer = load_marian(folder, settings)
    else:
        tokenizer = _load_fast(folder, settings)
    if not (folder / TASK_FILE).exists():
        return tokenizer
    try:
        return tokenizer.with_task(Task(**read_json(folder / TASK_FILE)))
    except TypeError as error:
        raise InputError(f"{folder / TASK_FILE} is damaged ({error}); restore it") from error


def _load_fast(folder: Path, settings: dict[str, Any]) -> FastTokenizer:
    try:
        backend = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
        named = {role: settings.get(role) or usual for role, usual in SPECIALS.items()}
        named = {role: it["content"] if isinstance(it, dict) else it for role, it in named.items()}
        specials = {role: it for role, it in named.items() if backend.token_to_id(it) is not None}
        tokenizer = FastTokenizer(backend, specials, settings.get("output_vocab_size"))
    except Exception as error:  # `tokenizers` raises nothing narrower
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"cannot read the tokenizer in {folder} ({cause}); restore its tokenizer.json "
            "and tokenizer_config.json"
        ) from error
    if settings.get("tokenizer_class") == "M2M100Tokenizer":
        tokenizer.m2m100_files = m2m100_files(folder)
    return tokenizer


def m2m100_files(folder: Path) -> dict[str, bytes]:
    paths = folder / "sentencepiece.bpe.model", folder / "vocab.json"
    return {path.name: path.read_bytes() for path in paths if path.exists()}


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
    name, size = config.retrain_tokenizer, config.vocab_size
    base = _pretrained(name, "--retrain-tokenizer") if name else None

    def learn(folder: Path) -> None:
        if base is None:
            learnt = train_bpe(sample, size, for_copying)
            (with_targets_first(learnt, targets) if targets else learnt).save(folder)
        else:
            _adapted(base.train_new_from_iterator([sample], size, show_progress=False)).save(folder)

    text_digest = hashlib.sha256(json.dumps([sample, targets]).encode()).hexdigest()
    recipe = None if base is None else base.backend_tokenizer.to_str()
    key = cache_key(text_digest, size, for_copying, recipe, tokenizers.__version__)
    return load_tokenizer(cached("tokenizers", key, learn))


def _bounded(texts: Sequence[str]) -> list[str]:
    sample = [text[:SAMPLE_TEXT_CHARACTERS] for text in texts]
    size, chance = sum(len(text.encode()) for text in sample), random.Random(0)
    return [text for text in sample if chance.random() < SAMPLE_BYTES / max(size, 1)]


def auto_tokenizer(name: str | Path, remedy: str) -> Any:
    """transformers' tokenizer for a folder or a Hub id."""
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the Hub, the file system and each parser have their own kinds
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(f"cannot load the tokenizer of {name}: {cause}; {remedy}") from error


def _pretrained(name: str, option: str) -> Any:
    require("transformers", option, "torch")
    remedy = f"{option} takes a model's name on the Hugging Face Hub, or a folder such as RUN/model"
    loaded = auto_tokenizer(name, remedy)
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
