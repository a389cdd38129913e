"""Read a checkpoint's tokenizer, with the prefixes and language tags that its model expects."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from flax_transformer.config import SavedConfig
from flax_transformer.data.tokenizing import tasks
from flax_transformer.data.tokenizing.fast import (
    OUTPUT_SIZE,
    FastTokenizer,
    ending_in_eos,
    keep_as_text,
)
from flax_transformer.data.tokenizing.marian import MarianTokenizer
from flax_transformer.data.tokenizing.tokenizer import TASK_FILE, Tokenizer, load_tokenizer
from flax_transformer.errors import InputError, warn
from flax_transformer.interop.stock import quietly

LAYOUTS: dict[str, Any] = {
    **dict.fromkeys(["NllbTokenizer", "M2M100Tokenizer", "MBart50Tokenizer"], "first"),
    "MBartTokenizer": "last",
}
TAG = re.compile(r"__([a-z]\w+)__|([a-z]{2,3}_[A-Z][A-Za-z]+)")
T5_TASK = re.compile(r"translation_(\w+)_to_(\w+)")
FILES = ("tokenizer.json", "vocab.json merges.txt", "spiece.model", "sentencepiece.bpe.model")


def read_tokenizer(folder: Path, own: SavedConfig, settings: Mapping[str, Any]) -> Tokenizer:
    """The checkpoint's own tokenizer, which must fit the model. `settings` is its config.json."""
    config = own.model
    optional: set[str] = set()
    tokenizer: Tokenizer
    if (folder / TASK_FILE).exists():  # `export` wrote it
        tokenizer = load_tokenizer(folder)
    elif (folder / "source.spm").exists():
        tokenizer = marian = MarianTokenizer(folder)
        if marian.added_tokens:
            warn(f"the run does not keep the added tokens {', '.join(marian.added_tokens)}")
    else:
        loaded = _loaded(folder)
        task = _task(loaded, own, settings.get("task_specific_params") or {})
        task = replace(task, tidy=_tidies(loaded))
        tokenizer = tasks.with_task(_fast(loaded, folder, task), task, folder)
        # A special token may lack a row: bart-large-cnn has none for <mask>.
        optional = {each.content for each in loaded.added_tokens_decoder.values() if each.special}
        optional -= {*task.tags.values()}

    (padding,) = tokenizer.token_bytes([tokenizer.pad_id])
    for target, rows in (False, config.src_vocab_size), (True, config.tgt_vocab_size):
        ids = (id for token, id in tokenizer.vocabulary(target).items() if token not in optional)
        if (needed := max(ids, default=0) + 1) > rows:
            raise InputError(
                f"the tokenizer in {folder} needs {needed} embeddings but the model has {rows}; "
                "put the model's own tokenizer there"
            )
        (token,) = tokenizer.token_bytes([config.pad_id], target)
        if token != padding:
            warn(
                f"pad_token_id {config.pad_id} is the {('source', 'target')[target]} token "
                f"{token.decode(errors='replace')!r}, which the run will treat as padding"
            )
    if tokenizer.encode(["a"], target=True)[0][-1:] != [config.eos_id]:
        raise InputError(
            f"the tokenizer in {folder} does not end a sentence with the model's eos_token_id, "
            f"{config.eos_id}; put the model's own tokenizer there"
        )
    return tokenizer


def _loaded(folder: Path) -> Any:
    from transformers import AutoTokenizer

    # Given no files, AutoTokenizer makes an empty tokenizer without complaint.
    if not any(all((folder / name).exists() for name in names.split()) for names in FILES):
        raise InputError(
            f"{folder} has no tokenizer; add its tokenizer.json, or its SentencePiece model, or "
            "vocab.json and merges.txt, or for Marian source.spm, target.spm and vocab.json"
        )
    try:
        with quietly():
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each parser has its own kinds
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"cannot read the tokenizer in {folder}: {reason}; fetch it again"
        ) from error


def _task(loaded: Any, config: SavedConfig, t5_tasks: Mapping[str, Any]) -> tasks.Task:
    """The prefixes that a T5 lists, or the language tags of a multilingual tokenizer."""
    kind = type(loaded).__name__
    if kind not in LAYOUTS:
        found = ((T5_TASK.fullmatch(name), task.get("prefix")) for name, task in t5_tasks.items())
        return tasks.Task(
            directions={":".join(it.groups()): text for it, text in found if it and text}
        )
    named = [
        *getattr(loaded, "lang_token_to_id", ()),
        *map(str, loaded.added_tokens_decoder.values()),
    ]
    tags = {tag[1] or tag[2]: tag[0] for tag in map(TAG.fullmatch, named) if tag}
    if not tags:
        raise InputError(f"{loaded.name_or_path} names no languages; add its tokenizer.json")
    code_of = {code: code for code in tags} | {tag: code for code, tag in tags.items()}
    tag_id = config.model.start_id if LAYOUTS[kind] == "last" else config.search.forced_first_id
    target_tag = loaded.convert_ids_to_tokens(tag_id) if tag_id else None
    target = code_of.get(target_tag) or code_of.get(loaded.tgt_lang)
    return tasks.Task(code_of.get(loaded.src_lang), target, "", {}, tags, LAYOUTS[kind], kind)


def _tidies(loaded: Any) -> bool:
    """Whether transformers drops spaces before punctuation, which it never does for a BPE."""
    model = getattr(getattr(loaded, "backend_tokenizer", None), "model", None)
    return bool(loaded.clean_up_tokenization_spaces) and isinstance(model, models.Unigram)


def _fast(loaded: Any, folder: Path, task: tasks.Task) -> FastTokenizer:
    named = {role: it for role, it in loaded.special_tokens_map.items() if isinstance(it, str)}
    if missing := sorted({"pad_token", "eos_token"} - named.keys()):
        raise InputError(
            f"the tokenizer in {folder} has no {missing[0]}; name it in tokenizer_config.json"
        )
    specials = {"bos_token": named["pad_token"]} | named
    is_m2m100 = task.stock_class == "M2M100Tokenizer"
    backend = _from_m2m100(loaded) if is_m2m100 else getattr(loaded, "backend_tokenizer", None)
    if backend is None:
        raise InputError(f"{folder} has no fast tokenizer; add its tokenizer.json")
    marks = [*specials.values(), *task.tags.values()]
    if task.tags:
        backend.add_special_tokens([AddedToken(it, normalized=False) for it in marks])
    fast = FastTokenizer(backend, specials, loaded.init_kwargs.get(OUTPUT_SIZE))
    if fast.encode([f"a{named['eos_token']}"])[0].count(fast.eos_id) > 1:
        keep_as_text(backend, marks)
    return ending_in_eos(backend, specials) if task.tags else fast


def _from_m2m100(loaded: Any) -> tokenizers.Tokenizer:
    """Its SentencePiece BPE, which joins the two neighbours that make the likeliest piece."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto = ModelProto.FromString(loaded.sp_model.serialized_model_proto())
    vocabulary = loaded.encoder | loaded.lang_token_to_id
    scores = {it.piece: it.score for it in proto.pieces if it.piece in vocabulary}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    model = models.BPE(vocabulary, merges, unk_token=loaded.unk_token, fuse_unk=True)
    backend = tokenizers.Tokenizer(model)
    rules = [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    if charsmap := proto.normalizer_spec.precompiled_charsmap:
        # SentencePiece composes a letter with its marks, but `Precompiled` alone would drop some.
        rules = [normalizers.NFC(), normalizers.Precompiled(charsmap), *rules]
    backend.normalizer = normalizers.Sequence(rules)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return backend
