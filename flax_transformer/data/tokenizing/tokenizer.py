"""What every tokenizer does, and the prefix or tags that it adds to tell a model its task."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import asdict, dataclass, field
from operator import index
from pathlib import Path
from typing import Any, Literal, Self

from flax_transformer.data.json_objects import write_json
from flax_transformer.data.summary import excerpt
from flax_transformer.errors import InputError

TASK_FILE = "tokenizer_task.json"
TYPED_TAG = re.compile(r">>(\S+?)<< *")
LOOSE_SPACE = re.compile(r" ([.?!,]|n't|'(?:m|s|ve|re))| (') ")

# Tokens to add, each as its one character or the two tokens that it joins, with a log-probability.
NewPieces = Mapping[tuple[str, ...], float]


@dataclass(frozen=True)
class Task:
    """The direction in force, and the others that the model knows. The layouts of its tags are:

    typed, as in Marian:        >>de<< source </s>    →  target </s>
    first, as in NLLB, M2M100:  en source </s>        →  de target </s>
    last, as in mBART:          source </s> en        →  target </s>, with de as the start token
    """

    source: str | None = None
    target: str | None = None
    prefix: str = ""
    directions: Mapping[str, str] = field(default_factory=dict)  # en:de → its prefix
    tags: Mapping[str, str] = field(default_factory=dict)  # a language → its token
    layout: Literal["typed", "first", "last"] = "typed"
    stock_class: str | None = None  # the tokenizer in transformers that writes this layout
    tidy: bool = False  # drop spaces before punctuation, as transformers does until we train it

    def prompted(self, text: str) -> str:
        """The source as the model reads it. A prefix or tag that it has already is not added."""
        tag = ""
        if self.layout == "typed" and self.target and self.target in self.tags:
            typed = TYPED_TAG.match(text)
            tag = typed[0] if typed else f"{self.tags[self.target]} "
            text = text.removeprefix(tag)
        has_prefix = text.startswith(tuple(filter(None, [self.prefix, *self.directions.values()])))
        return tag + text if has_prefix else tag + self.prefix + text


NO_TASK = Task()


class Tokenizer(ABC):
    """Text to ids and back. A subclass cuts the text into pieces, and this adds the task."""

    is_byte_level = False  # if so, it can spell any text
    output_vocab_size: int | None = None  # if set, a target is spelt with the ids below it

    def __init__(
        self, source_ids: dict[str, int], target_ids: dict[str, int], specials: Mapping[str, str]
    ) -> None:
        """`specials` names the `bos_token`, `pad_token` and `eos_token`, and any `unk_token`."""
        self._ids = source_ids, target_ids
        self._tokens = [{id: token for token, id in ids.items()} for ids in self._ids]
        self.specials = dict(specials)
        self.vocab_size = max(map(max, self._tokens)) + 1
        self.pad_id = source_ids[specials["pad_token"]]
        self.start_id = source_ids[specials["bos_token"]]
        self.eos_id = target_ids[specials["eos_token"]]
        self.silent_ids = {self.pad_id, self.start_id, self.eos_id}  # which stand for no text
        tags = filter(None, map(TYPED_TAG.fullmatch, source_ids))
        self.task = Task(tags={tag[1]: tag[0] for tag in tags})

    def encode(self, texts: Sequence[str], target: bool = False) -> list[list[int]]:
        """Each text's ids with its special tokens; never truncated. A target's end in `eos_id`."""
        if isinstance(texts, str):
            raise InputError(f"encode takes a list of texts, such as [{excerpt(texts)}]")
        if not target and (self.task.prefix or self.task.target):
            texts = list(map(self.task.prompted, texts))
        encoded, tag = self._encode(texts, target), self.tag_ids(target)
        if tag and self.task.layout == "first":
            return [tag + ids for ids in encoded]
        return [ids + tag for ids in encoded] if tag and not target else encoded

    def decode(self, ids: Sequence[int]) -> str:
        """The text, without special tokens or unfinished characters."""
        try:
            listed = list(map(index, ids.tolist() if hasattr(ids, "tolist") else ids))
        except TypeError:
            found = excerpt(ids)
            raise InputError(f"decode takes the ids of one text, in one row; not {found}") from None
        if wrong := [id for id in listed if not 0 <= id < self.vocab_size]:
            raise InputError(f"the vocabulary's ids are 0 to {self.vocab_size - 1}, not {wrong[0]}")
        text = self._decode(listed)
        return LOOSE_SPACE.sub(r"\1\2", text) if self.task.tidy else text

    def token_bytes(self, ids: Sequence[int], target: bool = False) -> list[bytes]:
        """Each token's raw bytes, which may be part of a character. A spare row has none."""
        tokens = self._tokens[target]
        return [self._bytes_of(tokens.get(int(id), "")) for id in ids]

    def vocabulary(self, target: bool = False) -> Mapping[str, int]:
        return self._ids[target]

    def unknown_id(self, target: bool) -> int | None:
        return self._ids[target].get(self.specials.get("unk_token", ""))

    def tag_ids(self, target: bool) -> list[int]:
        """One side's tag, if the layout has one and its language is known."""
        language = self.task.target if target else self.task.source
        if self.task.layout == "typed" or not language:
            return []
        return [self.vocabulary()[self.task.tags[language]]]

    def with_task(self, task: Task) -> Self:
        other = copy(self)
        other.task = task
        return other

    @property
    def bare(self) -> Self:
        """Without its prefix and tags."""
        return self if self.task == NO_TASK else self.with_task(NO_TASK)

    def all_writable(self) -> Self:
        """With targets free to use every token."""
        other = copy(self)
        other.output_vocab_size = None
        return other

    def save(self, folder: Path) -> None:
        """Write files that `load_tokenizer` and `transformers.AutoTokenizer` load."""
        folder.mkdir(parents=True, exist_ok=True)
        settings = self._save(folder) | {
            "split_special_tokens": True,  # so that a literal </s> stays text
            "clean_up_tokenization_spaces": self.task.tidy,
        }
        write_json(folder / "tokenizer_config.json", settings)
        if self.task != NO_TASK:
            write_json(folder / TASK_FILE, asdict(self.task))

    def _bytes_of(self, token: str) -> bytes:
        """SentencePiece writes a space as ▁, and a lone byte as <0x41>."""
        if token.startswith("<0x") and re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        return token.replace("▁", " ").encode()

    @abstractmethod
    def _encode(self, texts: Sequence[str], target: bool) -> list[list[int]]: ...

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def _save(self, folder: Path) -> dict[str, Any]:
        """Write the vocabulary, and return the settings for tokenizer_config.json."""

    # Fine-tuning extends a vocabulary with these methods. A new tokenizer from them has no task.

    @abstractmethod
    def missing(self, texts: Sequence[str], target: bool) -> set[str]:
        """The parts of these texts that become the unknown token, and could be added."""

    @abstractmethod
    def with_pieces(self, pieces: NewPieces, target: bool) -> "Tokenizer": ...

    @abstractmethod
    def with_tags(self, tags: Sequence[str]) -> "Tokenizer": ...

    @abstractmethod
    def with_rules(self, edit: Callable[[bytes], bytes]) -> "Tokenizer":
        """With SentencePiece's rules for normalizing a target edited; itself if none changes."""


def written(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """The text of a model's output. Its table may have spare rows, which stand for no text."""
    return tokenizer.decode([id for id in ids if id < tokenizer.vocab_size])
