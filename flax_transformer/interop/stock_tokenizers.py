"""Read a checkpoint's tokenizer, with the prefixes and language tags that its model expects."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from flax_transformer.config import SavedConfig
from flax_transformer.data.json_objects import read_json
from flax_transformer.data.tokenizing.fast import FastTokenizer, ending_in_eos, keep_as_text
from flax_transformer.data.tokenizing.loading import auto_tokenizer, load_tokenizer, m2m100_files
from flax_transformer.data.tokenizing.tokenizer import TASK_FILE, Task, Tokenizer
from flax_transformer.errors import InputError, warn

LAYOUTS: dict[str, Any] = {
    **dict.fromkeys(["NllbTokenizer", "M2M100Tokenizer", "MBart50Tokenizer"], "first"),
    "MBartTokenizer": "last",
}
TAG = re.compile(r"__([a-z]\w+)__|([a-z]{2,3}_[A-Z][A-Za-z]+)")
T5_TASK = re.compile(r"translation_(\w+)_to_(\w+)")
FILES = ("tokenizer.json", "vocab.json with merges.txt", "spiece.model", "sentencepiece.bpe.model")


def read_tokenizer(folder: Path, settings: SavedConfig) -> Tokenizer:
    """The checkpoint's own tokenizer, which must fit the model."""
    is_readable = (folder / TASK_FILE).exists() or (folder / "source.spm").exists()
    tokenizer = load_tokenizer(folder) if is_readable else _converted(folder, settings)
    config, remedy = settings.model, "put the model's own tokenizer there"
    # A special token may lack a row: bart-large-cnn has none for <mask>. A language's tag may not.
    tag_ids = {tokenizer.vocabulary()[tag] for tag in tokenizer.task.tags.values()}
    optional = tokenizer.silent_ids - tag_ids
    for target, rows in (False, config.src_vocab_size), (True, config.tgt_vocab_size):
        ids = tokenizer.vocabulary(target)
        if (needed := max(set(ids.values()) - optional) + 1) > rows:
            raise InputError(
                f"the tokenizer in {folder} needs {needed} embeddings but the model has {rows}; "
                f"{remedy}"
            )
        if ids[tokenizer.specials["pad_token"]] != config.pad_id:
            warn(f"the run will treat id {config.pad_id} as padding, though the tokenizer does not")
    if tokenizer.encode(["a"], target=True)[0][-1:] != [config.eos_id]:
        raise InputError(
            f"the tokenizer in {folder} does not end a sentence with the model's eos_token_id, "
            f"{config.eos_id}; {remedy}"
        )
    return tokenizer


def _converted(folder: Path, settings: SavedConfig) -> Tokenizer:
    """Ours, from the one that transformers makes of the folder."""
    # Given no files, AutoTokenizer makes an empty tokenizer without complaint.
    if not any(all((folder / name).exists() for name in it.split(" with ")) for it in FILES):
        raise InputError(f"{folder} has no tokenizer; add its {', or '.join(FILES)}, or source.spm")
    loaded = auto_tokenizer(folder, "fetch it again")
    is_m2m100 = type(loaded).__name__ == "M2M100Tokenizer"
    backend = _from_m2m100(loaded) if is_m2m100 else getattr(loaded, "backend_tokenizer", None)
    named = {role: it for role, it in loaded.special_tokens_map.items() if isinstance(it, str)}
    if backend is None or {"pad_token", "eos_token"} - named.keys():
        raise InputError(f"{folder} needs a tokenizer.json, with a pad_token and an eos_token")

    specials, task = {"bos_token": named["pad_token"]} | named, _task(loaded, folder, settings)
    marks = [*specials.values(), *task.tags.values()]
    if task.stock_class:
        backend.add_special_tokens([AddedToken(it, normalized=False) for it in marks])
    tokenizer = FastTokenizer(backend, specials, loaded.init_kwargs.get("output_vocab_size"))
    if tokenizer.encode([f"a{named['eos_token']}"])[0].count(tokenizer.eos_id) > 1:
        keep_as_text(backend, marks)
    if task.stock_class:  # the task adds the tags, in place of transformers' template
        tokenizer = ending_in_eos(backend, specials)
    tokenizer.m2m100_files = m2m100_files(folder) if is_m2m100 else {}
    # transformers never drops the spaces before punctuation for a BPE.
    tidy = bool(loaded.clean_up_tokenization_spaces) and isinstance(backend.model, models.Unigram)
    return tokenizer.with_task(replace(task, tidy=tidy, tags=task.tags or tokenizer.task.tags))


def _task(loaded: Any, folder: Path, settings: SavedConfig) -> Task:
    """The prefixes that a T5 lists, or the language tags of a multilingual tokenizer."""
    kind = type(loaded).__name__
    if kind not in LAYOUTS:
        listed = read_json(folder / "config.json").get("task_specific_params") or {}
        found = ((T5_TASK.fullmatch(name), task.get("prefix")) for name, task in listed.items())
        return Task(directions={":".join(it.groups()): text for it, text in found if it and text})
    added = map(str, loaded.added_tokens_decoder.values())
    named = [*getattr(loaded, "lang_token_to_id", ()), *added]
    tags = {tag[1] or tag[2]: tag[0] for tag in map(TAG.fullmatch, named) if tag}
    if not tags:
        raise InputError(f"{folder} names no languages; add its tokenizer.json")
    code_of = {code: code for code in tags} | {tag: code for code, tag in tags.items()}
    tag_id = settings.model.start_id if LAYOUTS[kind] == "last" else settings.search.forced_first_id
    target_tag = loaded.convert_ids_to_tokens(tag_id) if tag_id else None
    source = code_of.get(loaded.src_lang)
    target = code_of.get(target_tag) or code_of.get(loaded.tgt_lang)
    return Task(source, target, tags=tags, layout=LAYOUTS[kind], stock_class=kind)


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
