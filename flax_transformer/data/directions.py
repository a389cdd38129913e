"""From which language into which each corpus is trained, and each validation set is scored."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from flax_transformer.config import DataConfig
from flax_transformer.data.checks import SPELL_OUT
from flax_transformer.data.corpus import Corpus, Source, open_corpus
from flax_transformer.data.splitting import Split
from flax_transformer.data.store import Store
from flax_transformer.data.summary import Direction, Pair
from flax_transformer.errors import InputError, warn


class ValidationSet(NamedTuple):
    name: str
    direction: Direction
    pairs: list[Pair]


def turned(pairs: Iterable[Pair]) -> list[Pair]:
    return [(target, source) for source, target in pairs]


def open_test_set(source: Source, config: DataConfig, model: Direction) -> Corpus:
    """Pairs to score a model on, in the model's direction if the source names its languages."""
    model = model.standard()
    corpus = open_corpus([source], config, held_out=True, direction=model)
    layout = corpus.stores[0].layout
    if layout.direction.contradicts(model):
        problem = f"{layout.name} is read as {layout.direction}, but the model translates {model}"
        if not config.columns:
            raise InputError(f"{problem}; to score it all the same, pick its sides with --columns")
        warn(problem)
    return corpus


def directions_of(corpus: Corpus) -> list[Direction]:
    """One for each of `corpus.parts`, as it is read: from --languages, or else from its names."""
    config, named = corpus.config, [store.layout.direction for store in corpus.stores]
    if not config.is_mixture:
        # A corpus that names no language runs the same way as those that it is joined to.
        sides = (set(side) - {None} for side in zip(*named, strict=True))
        return [Direction(*(side.pop() if len(side) == 1 else None for side in sides))]
    directions = [Direction(*each.split(":")) for each in config.languages or ()] or named
    several = config.both_ways or len({each for each in directions if each.name}) > 1
    for store, direction in zip(corpus.stores, directions, strict=True):
        name = store.layout.name
        if several and not direction.name:
            raise InputError(
                f"{name} does not name its two languages, and a model of several directions "
                f"needs them; {SPELL_OUT}"
            )
        if config.both_ways and direction == direction.back:
            raise InputError(
                f"--both-ways needs two different languages, but {name} is {direction.name}; "
                f"{SPELL_OUT}"
            )
        if direction.standard() == (own := store.layout.direction).back != own:
            raise InputError(
                f"{name} is read as {own}, but --languages says {direction.name}, "
                "and it does not turn a corpus round; swap the two files, or give --columns"
            )
    common = next((each for each in directions if each.name), directions[0])
    return [each if each.name else common for each in directions]


def validation_sets(split: Split) -> list[ValidationSet]:
    """One for each --valid, or else for each corpus; with --both-ways, two."""
    whole = split.whole.validated
    directions = directions_of(split.whole)[: len(whole.parts)]
    if split.given:
        stores = split.given.stores
        found = [
            (store, _scored_as(stores, at, whole, directions), list(split.given.only(at)))
            for at, store in enumerate(stores)
        ]
    elif len(directions) == 1:
        found = [(whole.stores[0], directions[0], split.valid)]
    else:
        held = (
            part.take(at) for part, at in zip(whole.parts, whole.in_parts(split.held), strict=True)
        )
        distinct = (list(dict.fromkeys(pairs)) for pairs in held)
        found = list(zip(whole.stores, directions, distinct, strict=True))

    sets = []
    for store, direction, pairs in found:
        # Without its folders, since a run may be resumed from anywhere.
        name = re.sub(r"[^,]*[/\\](?=[^,])", "", store.layout.name)
        sets.append(ValidationSet(name, direction, pairs))
        if whole.config.both_ways:
            sets.append(ValidationSet(name, direction.back, turned(pairs)))
    return _named_apart([each for each in sets if each.pairs])


def _scored_as(
    valid: Sequence[Store], place: int, corpus: Corpus, directions: Sequence[Direction]
) -> Direction:
    """The direction of one --valid: by the languages that it names, or else by its place."""
    if not corpus.config.is_mixture:
        return directions[0]
    store, named = valid[place], valid[place].layout.direction
    fitting: dict[int, Direction] = {}  # by the number of the corpus
    for number, (own, direction) in enumerate(zip(corpus.stores, directions, strict=True)):
        spellings = own.layout.direction, direction.standard()
        if not named.name or not direction.name or named in spellings:
            fitting[number] = direction
        elif corpus.config.both_ways and named.back in spellings:
            fitting[number] = direction.back

    trained = ", ".join(dict.fromkeys(str(each.name) for each in directions))
    if not fitting:
        raise InputError(
            f"--valid {store.layout.name} is {named.name}, but the corpora are {trained}; swap "
            "its sides, correct --languages, or leave it out"
        )
    in_order = len(valid) == len(directions) and place in fitting
    if len(set(fitting.values())) > 1 and not in_order:
        raise InputError(
            f"--valid {store.layout.name} could be for more than one of {trained}; name its "
            "languages, as in valid.en,valid.de, or give one --valid for every --data, in order"
        )
    return fitting[place if in_order else min(fitting)]


def _named_apart(sets: Sequence[ValidationSet]) -> list[ValidationSet]:
    """By its direction if that is enough; or else also by its file, and then by its number."""
    directions = Counter(each.direction for each in sets)
    names = [
        " ".join(filter(None, [direction.name, name]))
        if directions[direction] > 1
        else direction.name or name
        for name, direction, _ in sets
    ]
    return [
        each._replace(name=f"{name} ({number})" if names.count(name) > 1 else name)
        for number, (each, name) in enumerate(zip(sets, names, strict=True), 1)
    ]
