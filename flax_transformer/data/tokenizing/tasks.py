"""Choosing the task of a tokenizer: which way its model translates, and how it is told so."""

import re
from collections.abc import Sequence
from dataclasses import replace

from flax_transformer.config import SavedConfig
from flax_transformer.data.directions import Direction
from flax_transformer.data.tokenizing.languages import find_language, known_language, tag_like
from flax_transformer.data.tokenizing.tokenizer import TYPED_TAG, Task, Tokenizer
from flax_transformer.errors import InputError, note, warn

INSTRUCTION = re.compile(r"(?:[a-z]|Translate)[\w ]{1,60}:\s")  # such as T5's `summarize: `
CODE = re.compile(r"[a-z]{2,3}([-_]\w+)*")


def directed(
    tokenizer: Tokenizer, source: str | None, target: str | None, trained: str | None = None
) -> Tokenizer:
    """For this direction; a language left out follows from the other, or stays as it is.

    `trained` is the direction, such as en:zh, of a model that is told none.
    """
    task = tokenizer.task
    is_unnamed = task.prefix and not (task.source or task.target)  # a prefix for any languages
    if is_unnamed or (source is None and target is None):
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

    # The first direction that agrees with what was named fills in the rest.
    for one, other in [(task.source, task.target), *known]:
        if source in (None, one) and target in (None, other):
            source, target = one, other
            break
    else:
        if known and not task.tags:
            raise InputError(f"this model translates only {', '.join(directions)}")
        source, target = source or task.source, target or task.target
    prefix = directions.get(_key(source, target), task.prefix)
    return tokenizer.with_task(replace(task, source=source, target=target, prefix=prefix))


def prefixed(tokenizer: Tokenizer, prefix: str) -> Tokenizer:
    """With this prefix for its present direction."""
    task = tokenizer.task
    directions = {**task.directions, _key(task.source, task.target): prefix}
    return tokenizer.with_task(replace(task, prefix=prefix, directions=directions))


def describe(tokenizer: Tokenizer) -> str:
    """How a source and a target reach the model; empty if they get no prefix and no tag."""
    task = tokenizer.task
    if task.layout == "typed":
        return f"each source begins with {start!r}" if (start := task.prompted("")) else ""
    source, target = (task.tags.get(it or "", "none") for it in (task.source, task.target))
    return f"the source's tag is {source}, and the target's is {target}"


def for_directions(
    tokenizer: Tokenizer, directions: Sequence[Direction], prefix: str | None
) -> Tokenizer:
    """For training these directions, with a tag for each language that needs one and has none."""
    task = tokenizer.task
    targets = {target for _, target in directions}
    if task == Task() and len(set(directions)) == 1 and not prefix:
        return tokenizer
    tags = dict(task.tags)

    def tagged(name: str) -> str:
        """The model's code for a language, which gets a tag if it is new."""
        if known := (name if name in tags else find_language(name, task.tags)):
            return known
        if task.tags and not CODE.fullmatch(name):  # a misspelt name, not a new language
            known_language(name, task.tags, "--languages")
        tags[name] = tag_like(name, next(iter(tags.values()), ">>en<<"))
        if task.tags:
            note(f"the model has no tag for {name}, so it gets a new one: {tags[name]}")
        return name

    def code(name: str | None, side: int, needs_tag: bool) -> str | None:
        if not name:
            return (task.source, task.target)[side]
        if needs_tag:
            return tagged(name)
        return find_language(name, [key.split(":")[side] for key in task.directions]) or name

    tag_sources, tag_targets = task.layout != "typed", bool(tags) or len(targets) > 1
    resolved = [(code(src, 0, tag_sources), code(tgt, 1, tag_targets)) for src, tgt in directions]
    if task.layout != "typed" and not all(map(all, resolved)):
        raise InputError("this model needs its languages named; add --languages SRC:TGT")
    if task.layout == "last" and len({target for _, target in resolved}) > 1:
        raise InputError("mBART is fine-tuned into one language at a time; mBART-50 takes several")
    if prefix and len(targets) > 1:
        warn(f"every direction gets the prefix {prefix!r}; leave it out if it names a language")
    inherited = "" if task.target else task.prefix  # a named direction keeps its own
    keys = [_key(*direction) for direction in resolved]
    trained = {it: task.directions.get(it, inherited) if prefix is None else prefix for it in keys}

    if new := [tag for tag in tags.values() if tag not in task.tags.values()]:
        tokenizer = tokenizer.with_tags(new)
    others = {key: text for key, text in task.directions.items() if key not in trained}
    source, target = resolved[0]
    task = replace(task, source=source, target=target, prefix=trained[keys[0]])
    return tokenizer.with_task(replace(task, directions=trained | others, tags=tags, tidy=False))


def steered(config: SavedConfig, tokenizer: Tokenizer) -> SavedConfig:
    """With the start token or the forced first token that names the tokenizer's target."""
    if not (tag := tokenizer.tag_ids(target=True)):
        return config
    if tokenizer.task.layout == "last":
        return config._replace(model=replace(config.model, start_id=tag[0]))
    return config._replace(search=replace(config.search, forced_first_id=tag[0]))


def check_directed(tokenizer: Tokenizer) -> None:
    """Such a model cannot begin a translation without the tag of its language."""
    task = tokenizer.task
    if task.layout != "typed" and not task.target:
        raise InputError(f"this model writes {len(task.tags)} languages; name one with --to")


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
