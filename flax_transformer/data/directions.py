"""From which language into which each corpus runs, and whether the corpora agree on that."""

from collections.abc import Iterable
from itertools import combinations

from flax_transformer.config import DataConfig
from flax_transformer.data.corpus import Corpus, open_corpus
from flax_transformer.data.scripts import script_of
from flax_transformer.data.store import Source, Store
from flax_transformer.data.summary import Direction, Layout, Pair
from flax_transformer.errors import InputError, warn

SPELL_OUT = "give --languages SRC:TGT, such as en:de, once for every --data"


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


def check_directions(corpus: Corpus, valid: Corpus | None) -> None:
    """Corpora that are joined into one, and their validation sets, must all run the same way."""
    config = corpus.config
    for one, other in combinations(corpus.stores, 2):
        targets = one.layout.direction.target, other.layout.direction.target
        targets_differ = not config.is_mixture and all(targets) and targets[0] != targets[1]
        if targets_differ or (not config.languages and _seems_reversed(one, other)):
            raise _disagreement(one.layout, other.layout, f"to train both directions, {SPELL_OUT}")

    for store in valid.stores if valid else ():
        # In a mixture, each validation set that names its languages finds its own corpus.
        named = Direction() if config.is_mixture else store.layout.direction
        if all(
            named.contradicts(own.layout.direction) or _seems_reversed(own, store)
            for own in corpus.stores
        ):
            raise _disagreement(corpus.stores[0].layout, store.layout, "or give another --valid")


def _seems_reversed(one: Store, other: Store) -> bool:
    """Where a source does not name its languages, the scripts of its two sides may tell."""

    def scripts(store: Store) -> list[str | None]:
        records, _ = next(store.blocks())
        return [script_of(side) for side in zip(*store.pairs(records[:100]), strict=True)]

    if one.layout.direction.name and other.layout.direction.name:
        return False
    ours, theirs = scripts(one), scripts(other)
    return all(ours) and ours != theirs and ours == theirs[::-1]


def _disagreement(one: Layout, other: Layout, otherwise: str) -> InputError:
    ours, theirs = one.direction, other.direction
    problem, remedy = f"{other.name} is {theirs}, but {one.name} is {ours}", "leave one of them out"
    if ours.name and ours == theirs.back:
        remedy = f"give --columns {ours.source},{ours.target} to read both the same way"
    elif not ours.contradicts(theirs):
        problem = f"by its scripts, {other.name} runs the other way from {one.name}"
        remedy = "swap the sides in one of them"
    return InputError(f"{problem}; {remedy}; {otherwise}")
