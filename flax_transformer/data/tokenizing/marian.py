"""The tokenizer of Marian (opus-mt) models, which gives the ids that transformers' class gives.

SentencePiece cuts the text, with one model for each language. The ids come from a vocabulary file,
not from SentencePiece: one file for both languages, or one for each.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from flax_transformer.data.json_objects import read_json, write_json
from flax_transformer.data.tokenizing.tokenizer import NewPieces, Tokenizer
from flax_transformer.errors import InputError, warn

UNKNOWN, END, PAD = "<unk>", "</s>", "<pad>"
SPECIALS = {"bos_token": PAD, "pad_token": PAD, "eos_token": END, "unk_token": UNKNOWN}
LANGUAGE = re.compile(r">>.*?<<", re.DOTALL)
MODELS, VOCABULARIES = ("source.spm", "target.spm"), ("vocab.json", "target_vocab.json")
KEPT_SETTINGS = ("separate_vocabs", "source_lang", "target_lang", "model_max_length")


class MarianTokenizer(Tokenizer):
    def __init__(
        self, models: list[Any], vocabularies: list[dict[str, int]], settings: dict[str, Any]
    ) -> None:
        super().__init__(vocabularies[0], vocabularies[-1], SPECIALS)
        self._models, self._vocabularies, self._settings = models, vocabularies, settings

    def _encode(self, texts: Sequence[str], target: bool) -> list[list[int]]:
        ids, encoded = self.vocabulary(target), []
        for text in texts:
            tag = [found[0]] if (found := LANGUAGE.match(text)) else []
            pieces = self._models[target].encode(text.removeprefix("".join(tag)), out_type=str)
            encoded.append([ids.get(piece, ids[UNKNOWN]) for piece in [*tag, *pieces, END]])
        return encoded

    def _decode(self, ids: list[int]) -> str:
        spoken = [id for id in ids if self._tokens[True].get(id) not in (UNKNOWN, END, PAD)]
        return b"".join(self.token_bytes(spoken, target=True)).decode(errors="ignore").strip()

    def _save(self, folder: Path) -> dict[str, Any]:
        for name, model in zip(MODELS, self._models, strict=True):
            (folder / name).write_bytes(model.serialized_model_proto())
        for name, ids in zip(VOCABULARIES, self._vocabularies, strict=False):
            write_json(folder / name, ids)
        return {"tokenizer_class": "MarianTokenizer", **self._settings}

    def missing(self, texts: Sequence[str], target: bool) -> set[str]:
        """The pieces that the vocabulary lacks, and the characters that SentencePiece does."""
        model, missing = self._models[target], set()
        cut = model.encode([LANGUAGE.sub("", text) for text in texts], out_type=str)
        for piece in {piece for pieces in cut for piece in pieces} - self.vocabulary(target).keys():
            missing |= set(piece) if model.piece_to_id(piece) == model.unk_id() else {piece}
        return missing

    def with_pieces(self, pieces: NewPieces, target: bool) -> Tokenizer:
        scores = {"".join(parts): score for parts, score in pieces.items()}
        proto = self._proto(target)
        known = {it.piece for it in proto.pieces}
        for piece, score in scores.items():
            if piece not in known:
                proto.pieces.add(piece=piece, score=score)
        return self._changed(target, proto, list(scores))

    def with_tags(self, tags: Sequence[str]) -> Tokenizer:
        return self._changed(False, self._proto(False), tags)

    def with_rules(self, edit: Callable[[bytes], bytes]) -> Tokenizer:
        proto = self._proto(True)
        rules = proto.normalizer_spec.precompiled_charsmap
        if (edited := edit(rules)) == rules:
            return self
        proto.normalizer_spec.precompiled_charsmap = edited
        return self._changed(True, proto, [])

    def _proto(self, target: bool) -> ModelProto:
        return ModelProto.FromString(self._models[target].serialized_model_proto())

    def _changed(self, target: bool, proto: ModelProto, tokens: Sequence[str]) -> Tokenizer:
        """With another SentencePiece model for one side, and these tokens in its vocabulary."""
        models, vocabularies = list(self._models), list(map(dict, self._vocabularies))
        models[target] = SentencePieceProcessor(model_proto=proto.SerializeToString())
        ids = vocabularies[-1 if target else 0]
        new = [token for token in tokens if token not in ids]
        ids |= {token: id for id, token in enumerate(new, max(ids.values()) + 1)}
        return MarianTokenizer(models, vocabularies, self._settings)


def load_marian(folder: Path, settings: dict[str, Any]) -> MarianTokenizer:
    """`settings` is the content of tokenizer_config.json."""
    models, vocabularies = [SentencePieceProcessor() for _ in MODELS], []
    for name, model in zip(MODELS, models, strict=True):
        try:
            model.LoadFromSerializedProto((folder / name).read_bytes())
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(f"cannot read {folder / name}: {error}; fetch it again") from error
    for name in VOCABULARIES if settings.get("separate_vocabs") else VOCABULARIES[:1]:
        ids = read_json(folder / name)
        if {UNKNOWN, END, PAD} - ids.keys() or not all(isinstance(it, int) for it in ids.values()):
            raise InputError(f"{folder / name} must give an id to {UNKNOWN}, {END}, {PAD} and more")
        vocabularies.append(ids)
    listed = settings.get("added_tokens_decoder", {}).values()
    if added := [token["content"] for token in listed if not token.get("special")]:
        warn(f"the run does not keep the added tokens {', '.join(added)}")
    kept = {name: settings[name] for name in KEPT_SETTINGS if name in settings}
    return MarianTokenizer(models, vocabularies, kept)
