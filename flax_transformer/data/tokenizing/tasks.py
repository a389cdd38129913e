"""Telling a model which way to translate: by a prefix to the source, or by language tags.

The tokenizer adds both, so training, search and scoring all see the same ids.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, cast

from flax_transformer.config import SavedConfig
from flax_transformer.data.directions import Direction
from flax_transformer.data.json_objects import read_json, write_json
from flax_transformer.data.tokenizing.languages import find_language, known_language, tag_like
from flax_transformer.data.tokenizing.tokenizer import TASK_FILE, Extensible, Tokenizer
from flax_transformer.errors import InputError, note, warn

TYPED_TAG = re.compile(r">>(\S+?)<< *")
INSTRUCTION = re.compile(r"(?:[a-z]|Translate)[\w ]{1,60}:\s")  # such as T5's `summarize: `
CODE = re.compile(r"[a-z]{2,3}([-_]\w+)*")
LOOSE_SPACE = re.compile(r" ([.?!,]|n't|'(?:m|s|ve|re))| (') ")
M2M100_FILES = ("sentencepiece.bpe.model", "vocab.json")  # which its class in transformers reads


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


class TaskTokenizer:
    """A tokenizer that also puts a task's prefix and tags on each text."""

    def __init__(self, bare: Tokenizer, task: Task, files: Mapping[str, bytes]) -> None:
        self.bare, self.task, self.files = bare, task, files
        self.vocab_size, self.output_vocab_size = bare.vocab_size, bare.output_vocab_size
        self.pad_id, self.start_id, self.eos_id = bare.pad_id, bare.start_id, bare.eos_id
        self.is_byte_level = bare.is_byte_level

    def prompted(self, text: str) -> str:
        """The source as the model reads it. A prefix or tag that it has already is not added."""
        task = self.task
        tag = task.layout == "typed" and task.tags.get(task.target or "")
        opening = f"{tag} " if tag else ""
        if tag and (typed := TYPED_TAG.match(text)):
            opening, text = typed[0], text[typed.end() :]
        has_prefix = text.startswith(tuple(filter(None, [task.prefix, *task.directions.values()])))
        return opening + ("" if has_prefix else task.prefix) + text

    def tag_ids(self, target: bool) -> list[int]:
        """One side's tag, if the layout has one and its language is known."""
        language = self.task.target if target else self.task.source
        if self.task.layout == "typed" or not language:
            return []
        return [self.bare.vocabulary()[self.task.tags[language]]]

    def encode(self, texts: Sequence[str], target: bool = False) -> list[list[int]]:
        if not target and not isinstance(texts, str):
            texts = list(map(self.prompted, texts))
        encoded, tag = self.bare.encode(texts, target), self.tag_ids(target)
        if self.task.layout == "first":
            return [tag + ids for ids in encoded]
        return encoded if target else [ids + tag for ids in encoded]

    def decode(self, ids: Sequence[int]) -> str:
        text = self.bare.decode(ids)
        return LOOSE_SPACE.sub(r"\1\2", text) if self.task.tidy else text

    def token_bytes(self, ids: Sequence[int], target: bool = False) -> list[bytes]:
        return self.bare.token_bytes(ids, target)

    def vocabulary(self, target: bool = False) -> Mapping[str, int]:
        return self.bare.vocabulary(target)

    def unknown_id(self, target: bool) -> int | None:
        return self.bare.unknown_id(target)

    def save(self, folder: Path) -> None:
        self.bare.save(folder)
        write_json(folder / TASK_FILE, asdict(self.task))
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        path = folder / "tokenizer_config.json"
        settings = read_json(path) | {"clean_up_tokenization_spaces": self.task.tidy}
        write_json(path, settings | self._stock_settings() if self.task.stock_class else settings)

    def _stock_settings(self) -> dict[str, Any]:
        task = self.task
        languages = {"src_lang": task.source, "tgt_lang": task.target}
        settings: dict[str, Any] = {"tokenizer_class": task.stock_class}
        if task.stock_class == "M2M100Tokenizer":
            if self.files:
                return settings | languages | {"extra_special_tokens": [*task.tags.values()]}
            settings["tokenizer_class"] = "NllbTokenizer"  # the same layout, with any vocabulary
        tags = {side: task.tags.get(language or "") for side, language in languages.items()}
        return settings | tags | {"extra_special_tokens": [*task.tags.values()]}


def with_saved_task(tokenizer: Tokenizer, folder: Path) -> Tokenizer:
    try:
        task = Task(**read_json(folder / TASK_FILE))
    except TypeError as error:
        raise InputError(f"{folder / TASK_FILE} is damaged ({error}); restore it") from error
    return with_task(tokenizer, task, folder)


def with_task(tokenizer: Tokenizer, task: Task, folder: Path) -> Tokenizer:
    paths = [folder / name for name in M2M100_FILES if task.stock_class == "M2M100Tokenizer"]
    files = {path.name: path.read_bytes() for path in paths if path.exists()}
    return tokenizer if task == Task() else TaskTokenizer(tokenizer, task, files)


def bare(tokenizer: Tokenizer) -> Tokenizer:
    """Without its prefix and tags."""
    return tokenizer.bare if isinstance(tokenizer, TaskTokenizer) else tokenizer


def rewrapped(tokenizer: Tokenizer, new_bare: Tokenizer, task: Task | None = None) -> Tokenizer:
    """`new_bare` with the task of `tokenizer`, or with this one."""
    if not isinstance(tokenizer, TaskTokenizer):
        return TaskTokenizer(new_bare, task, {}) if task else new_bare
    unchanged = new_bare.vocab_size == tokenizer.vocab_size
    return TaskTokenizer(new_bare, task or tokenizer.task, tokenizer.files if unchanged else {})


def prompted(tokenizer: Tokenizer, text: str) -> str:
    """What another library's tokenizer must be given for the source `text`."""
    return tokenizer.prompted(text) if isinstance(tokenizer, TaskTokenizer) else text


def task_of(tokenizer: Tokenizer) -> Task:
    """A Marian model's tags are found in its vocabulary."""
    if isinstance(tokenizer, TaskTokenizer):
        return tokenizer.task
    found = map(TYPED_TAG.fullmatch, tokenizer.vocabulary())
    return Task(tags={tag[1]: tag[0] for tag in found if tag})


def directed(
    tokenizer: Tokenizer, source: str | None, target: str | None, trained: str | None = None
) -> Tokenizer:
    """For this direction; a language left out follows from the other, or stays as it is.

    `trained` is the direction, such as en:zh, of a model that is told none.
    """
    if source is None and target is None:
        return tokenizer
    task = task_of(tokenizer)
    if task.prefix and not (task.source or target):  # its prefix is for languages left unnamed
        return tokenizer
    directions = task.directions or ({trained: task.prefix} if trained else {})
    known = list(map(_direction, directions))
    sources = [one for one, _ in known if one]
    if task.layout != "typed":
        sources = [*task.tags, *sources]
    targets = [*task.tags] or [other for _, other in known if other]
    if target and not targets:
        raise InputError("this model has no languages to choose from; leave out --to")
    source = source and (known_language(source, sources, "--from") if sources else source)
    target = target and known_language(target, targets, "--to")

    for one, other in [(task.source, task.target), *known]:
        if source in (None, one) and target in (None, other):
            source, target = one, other
            break
    else:
        if known and not task.tags:
            raise InputError(f"this model translates only {', '.join(directions)}")
        source, target = source or task.source, target or task.target
    prefix = directions.get(_key(source, target), task.prefix)
    task = replace(task, source=source, target=target, prefix=prefix)
    return rewrapped(tokenizer, bare(tokenizer), task)


def prefixed(tokenizer: Tokenizer, prefix: str) -> Tokenizer:
    """With this prefix for its present direction."""
    task = task_of(tokenizer)
    directions = {**task.directions, _key(task.source, task.target): prefix}
    return rewrapped(
        tokenizer, bare(tokenizer), replace(task, prefix=prefix, directions=directions)
    )


def describe(tokenizer: Tokenizer) -> str:
    """How a source and a target reach the model; empty if they get no prefix and no tag."""
    if not isinstance(tokenizer, TaskTokenizer):
        return ""
    task = tokenizer.task
    if task.layout == "typed":
        return f"each source begins with {it!r}" if (it := tokenizer.prompted("")) else ""
    source, target = (task.tags.get(it or "", "none") for it in (task.source, task.target))
    return f"the source's tag is {source}, and the target's is {target}"


def for_directions(
    tokenizer: Tokenizer, directions: Sequence[Direction], prefix: str | None
) -> Tokenizer:
    """For training these directions, with a tag for each language that needs one and has none."""
    task = task_of(tokenizer)
    targets = {target for _, target in directions}
    if task == Task() and len(set(directions)) == 1 and not prefix:
        return tokenizer
    tags, trained = dict(task.tags), {}
    tagged = task.layout != "typed", bool(tags) or len(targets) > 1

    def language(name: str | None, side: int) -> str | None:
        if not name:
            return (task.source, task.target)[side]
        if not tagged[side]:
            return find_language(name, [key.split(":")[side] for key in task.directions]) or name
        if not (found := name if name in tags else find_language(name, task.tags)):
            if task.tags and not CODE.fullmatch(name):  # a misspelt name, not a new language
                known_language(name, task.tags, "--languages")
            tags[found := name] = tag_like(name, next(iter(tags.values()), ">>en<<"))
            if task.tags:
                note(f"the model has no tag for {name}, so it gets a new one: {tags[name]}")
        return found

    resolved = [(language(source, 0), language(target, 1)) for source, target in directions]
    if task.layout != "typed" and not all(map(all, resolved)):
        raise InputError("this model needs its languages named; add --languages SRC:TGT")
    if task.layout == "last" and len({target for _, target in resolved}) > 1:
        raise InputError("mBART is fine-tuned into one language at a time; mBART-50 takes several")
    if prefix and len(targets) > 1:
        warn(f"every direction gets the prefix {prefix!r}; leave it out if it names a language")
    inherited = "" if task.target else task.prefix  # a named direction keeps its own
    for key in (_key(*direction) for direction in resolved):
        trained[key] = task.directions.get(key, inherited) if prefix is None else prefix

    new_bare = cast(Extensible, bare(tokenizer))
    if new := [tag for tag in tags.values() if tag not in task.tags.values()]:
        new_bare = new_bare.with_tags(new, typed=task.layout == "typed")
    others = {key: text for key, text in task.directions.items() if key not in trained}
    (source, target), first = resolved[0], next(iter(trained.values()))
    task = Task(source, target, first, trained | others, tags, task.layout, task.stock_class)
    return rewrapped(tokenizer, new_bare, task)


def steered(config: SavedConfig, tokenizer: Tokenizer) -> SavedConfig:
    """With the start token or the forced first token that names the tokenizer's target."""
    if not isinstance(tokenizer, TaskTokenizer) or not (tag := tokenizer.tag_ids(target=True)):
        return config
    if tokenizer.task.layout == "last":
        return config._replace(model=replace(config.model, start_id=tag[0]))
    return config._replace(search=replace(config.search, forced_first_id=tag[0]))


def check_directed(tokenizer: Tokenizer) -> None:
    """Such a model cannot begin a translation without the tag of its language."""
    task = tokenizer.task if isinstance(tokenizer, TaskTokenizer) else Task()
    if task.layout != "typed" and not task.target:
        raise InputError(
            f"this model writes {len(task.tags)} languages; name one with --to, here or when you "
            "import it"
        )


def check_told(task: Task, text: str) -> None:
    """With no prefix or tag, a model that knows several directions would echo its input."""
    if task.target or task.prefix or _key(task.source, task.target) in task.directions:
        return
    if task.directions and not INSTRUCTION.match(text):
        raise InputError(
            f"this model must be told its task; add --to for one of {', '.join(task.directions)}, "
            "or begin the text with a prefix, such as 'summarize: '; import it with --prefix '' "
            "to give it text as it is"
        )
    if len(task.tags) > 1 and not TYPED_TAG.match(text):
        raise InputError(f"this model writes {len(task.tags)} languages; name one with --to")


def directions_of(task: Task) -> list[Direction]:
    """Those that it has a prefix or was trained for, or else all that its tags can name."""
    if task.directions:
        return list(map(_direction, task.directions))
    sources = [None] if task.layout == "typed" else [*task.tags]
    return [Direction(one, other) for one in sources for other in task.tags if one != other]


def _direction(key: str) -> Direction:
    source, _, target = key.partition(":")
    return Direction(source or None, target or None)


def _key(source: str | None, target: str | None) -> str:
    return f"{source or ''}:{target or ''}"
