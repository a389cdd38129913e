"""The tokenizer of Marian (opus-mt) models.

SentencePiece cuts the text, with one model for each language. The ids come from a vocabulary file,
not from SentencePiece: one file for both languages, or one for each.
"""

import re
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, Self

from flax_transformer.data.json_objects import read_json, write_json
from flax_transformer.data.tokenizing.fast import NewPiece, check_texts, checked_ids
from flax_transformer.data.tokenizing.normalization import without_rules_for
from flax_transformer.errors import InputError, require

UNKNOWN, END, PAD = "<unk>", "</s>", "<pad>"
_LANGUAGE = re.compile(r">>.*?<<", re.DOTALL)
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class MarianTokenizer:
    """Gives the ids that transformers' class of the same name gives."""

    output_vocab_size: int | None = None
    is_byte_level = False

    def __init__(self, folder: Path) -> None:
        require("sentencepiece", "a Marian tokenizer")
        folder = Path(folder)
        options = folder / "tokenizer_config.json"
        self._options = read_json(options) if options.exists() else {}
        self._separate = bool(self._options.get("separate_vocabs"))
        self._source = _Side(folder / "source.spm", folder / "vocab.json")
        target_vocab = "target_vocab.json" if self._separate else "vocab.json"
        self._target = _Side(folder / "target.spm", folder / target_vocab)
        self._sides = self._source, self._target
        self.vocab_size = max(*self._source.tokens, *self._target.tokens) + 1
        self.pad_id = self.start_id = self._source.ids[PAD]
        self.eos_id = self._target.ids[END]

    @property
    def added_tokens(self) -> list[str]:
        """What transformers' `add_tokens` put beside the vocabulary; this class ignores them."""
        added = self._options.get("added_tokens_decoder", {}).values()
        return [each["content"] for each in added if not each.get("special")]

    def encode(self, texts: Sequence[str], target: bool = False) -> list[list[int]]:
        check_texts(texts)
        return [self._sides[target].encode(text) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        tokens = (self._target.tokens.get(id, UNKNOWN) for id in checked_ids(ids, self.vocab_size))
        data = b"".join(_bytes_of(token) for token in tokens if token not in (UNKNOWN, END, PAD))
        return data.decode(errors="ignore").strip()

    def token_bytes(self, ids: Sequence[int], target: bool = False) -> list[bytes]:
        return [_bytes_of(self._sides[target].tokens.get(int(each), UNKNOWN)) for each in ids]

    def vocabulary(self, target: bool = False) -> dict[str, int]:
        return self._sides[target].ids

    def unknown_id(self, target: bool) -> int:
        return self._sides[target].ids[UNKNOWN]

    def missing(self, texts: Sequence[str], target: bool) -> set[str]:
        """The pieces that the vocabulary lacks, and the characters that SentencePiece does."""
        side, missing = self._sides[target], set()
        cut = side.model.encode([_LANGUAGE.sub("", text) for text in texts], out_type=str)
        for piece in {piece for pieces in cut for piece in pieces} - side.ids.keys():
            is_known = side.model.piece_to_id(piece) != side.model.unk_id()
            missing |= {piece} if is_known else {*piece}
        return missing

    def sparing(self, characters: set[str]) -> Self:
        proto = self._target.proto()
        rules = without_rules_for(characters, proto.normalizer_spec.precompiled_charsmap)
        if rules == proto.normalizer_spec.precompiled_charsmap:
            return self
        proto.normalizer_spec.precompiled_charsmap = rules
        spared = deepcopy(self)
        spared._target.model.LoadFromSerializedProto(proto.SerializeToString())
        return spared

    def with_pieces(self, pieces: Sequence[NewPiece], target: bool) -> Self:
        scores = {"".join(piece.parts): piece.score for piece in pieces}
        larger = self._with_tokens([*scores], target)
        model, proto = larger._sides[target].model, larger._sides[target].proto()
        for piece, score in scores.items():
            if model.piece_to_id(piece) == model.unk_id():
                proto.pieces.add(piece=piece, score=score)
        model.LoadFromSerializedProto(proto.SerializeToString())
        return larger

    def with_tags(self, tags: Sequence[str], typed: bool) -> Self:
        return self._with_tokens(tags, target=False)

    def _with_tokens(self, tokens: Sequence[str], target: bool) -> Self:
        larger = deepcopy(self)
        for side in [larger._sides[target]] if self._separate else larger._sides:
            new = [token for token in tokens if token not in side.ids]
            side.tokens |= dict(enumerate(new, max(side.tokens) + 1))
            side.ids = {token: id for id, token in side.tokens.items()}
            larger.vocab_size = max(larger.vocab_size, max(side.tokens) + 1)
        return larger

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "source.spm").write_bytes(self._source.model.serialized_model_proto())
        (folder / "target.spm").write_bytes(self._target.model.serialized_model_proto())
        kept = ("source_lang", "target_lang", "model_max_length")
        files: dict[str, dict[str, Any]] = {
            "vocab.json": self._source.ids,
            "tokenizer_config.json": {
                "tokenizer_class": "MarianTokenizer",
                "separate_vocabs": self._separate,
                "split_special_tokens": True,
                **{name: self._options[name] for name in kept if name in self._options},
            },
        }
        if self._separate:
            files["target_vocab.json"] = self._target.ids
        for name, content in files.items():
            write_json(folder / name, content)


class _Side:
    """One language's SentencePiece model and vocabulary."""

    def __init__(self, model_file: Path, vocab_file: Path) -> None:
        from sentencepiece import SentencePieceProcessor

        try:
            self.model = SentencePieceProcessor()
            self.model.LoadFromSerializedProto(model_file.read_bytes())
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(f"cannot read {model_file}: {error}; fetch the file again") from error
        self.ids: dict[str, int] = read_json(vocab_file)
        if not all(isinstance(each, int) for each in self.ids.values()):
            raise InputError(f"{vocab_file} must give each token a whole number as its id")
        if missing := [token for token in (UNKNOWN, END, PAD) if token not in self.ids]:
            raise InputError(f"{vocab_file} lacks {', '.join(missing)}; it is not Marian's")
        self.tokens = {each: token for token, each in self.ids.items()}

    def proto(self) -> Any:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

        return ModelProto.FromString(self.model.serialized_model_proto())

    def encode(self, text: str) -> list[int]:
        # A model with several target languages is told which by a first token such as >>fra<<.
        language = _LANGUAGE.match(text)
        pieces = [language[0]] if language else []
        pieces += self.model.encode(text[language.end() if language else 0 :], out_type=str)
        return [self.ids.get(piece, self.ids[UNKNOWN]) for piece in [*pieces, END]]


def _bytes_of(token: str) -> bytes:
    byte = _BYTE.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()
