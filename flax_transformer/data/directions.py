"""From which language into which each corpus is trained, and each validation set is scored."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from flax_transformer.data.checks import warn_if_reversed
from flax_transformer.data.corpus import Corpus
from flax_transformer.data.readers.labels import label_of
from flax_transformer.data.splitting import Split
from flax_transformer.data.store import Store
from flax_transformer.data.summary import Pair
from flax_transformer.errors import InputError, warn

SPELL_OUT = "give --languages SRC:TGT, such as en:de, once for every --data"


class Direction(NamedTuple):
    source: str | None = None
    target: str | None = None

    @property
    def back(self) -> "Direction":
        return Direction(self.target, self.source)

    @property
    def name(self) -> str | None:
        """Such as en:de, if both languages are known."""
        return f"{self.source}:{self.target}" if all(self) else None


class ValidationSet(NamedTuple):
    name: str
    direction: Direction
    pairs: list[Pair]


def turned(pairs: Iterable[Pair]) -> list[Pair]:
    return [(target, source) for source, target in pairs]


def directions_of(corpus: Corpus) -> list[Direction]:
    """One for each of `corpus.parts`, as it is read: from --languages, or else from its names."""
    config, named = corpus.config, list(map(_named, corpus.stores))
    if not config.is_mixture:
        return named[:1] if len(set(named)) == 1 else [Direction()]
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
        if _plain(direction) == _named(store).back != _named(store):
            raise InputError(
                f"{name} is read as {_named(store).name}, but --languages says {direction.name}, "
                "and it does not turn a corpus round; swap the two files, or give --columns"
            )
    common = next((each for each in directions if each.name), directions[0])
    return [each if each.name else common for each in directions]


def warn_of_joined_targets(corpus: Corpus) -> None:
    targets = sorted({target for _, target in map(_named, corpus.stores) if target})
    if len(targets) > 1 and not corpus.config.is_mixture:
        warn(
            f"the corpora's targets are in {', '.join(targets)}, and nothing tells the model which "
            f"to write; unless their sources carry tags, {SPELL_OUT}"
        )


def validation_sets(split: Split) -> list[ValidationSet]:
    """One for each --valid, or else for each corpus; with --both-ways, two."""
    whole, directions = split.whole, directions_of(split.whole)
    if split.given:
        stores = split.given.stores
        found = [
            (store, direction, list(split.given.only(place)))
            for place, store in enumerate(stores)
            for direction in [_scored_as(stores, place, whole, directions)]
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
    store, named = valid[place], _named(valid[place])
    fitting: dict[int, Direction] = {}  # by the number of the corpus
    for number, (own, direction) in enumerate(zip(corpus.stores, directions, strict=True)):
        spellings = _named(own), _plain(direction)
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
    number = place if in_order else min(fitting)
    if not named.name:
        warn_if_reversed(corpus.stores[number], store)
    return fitting[number]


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


def _named(store: Store) -> Direction:
    return Direction(*store.layout.languages)


def _plain(direction: Direction) -> Direction:
    """As the readers spell languages: `deu_Latn` and `German` are both `de`."""
    return Direction(*(code and (label_of(code).language or code) for code in direction))
