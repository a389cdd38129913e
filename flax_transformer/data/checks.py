"""What stops a new job: corpora that disagree on their direction, or that lose most pairs."""

from collections import Counter
from itertools import combinations

from flax_transformer.data.corpus import Corpus
from flax_transformer.data.readers.header import script_of
from flax_transformer.data.store import Store, hashes_of
from flax_transformer.data.summary import Drop, excerpt
from flax_transformer.errors import InputError, warn

SPELL_OUT = "give --languages SRC:TGT, such as en:de, once for every --data"


def check_enough_left(kept: Corpus) -> None:
    """A source that loses most of its pairs is more likely misread than noisy."""
    for index, store in enumerate(kept.stores):
        summary = kept.only(index).summary
        lost = summary.dropped
        lost.pop(Drop.DUPLICATE, None)  # their first occurrences are still there
        if store.layout.format == "TMX" and kept.config.columns:
            lost.pop(Drop.MISSING_COLUMN, None)  # units in languages that were not asked for
        if sum(lost.values()) > summary.kept + summary.dropped.get(Drop.DUPLICATE, 0):
            advice = (
                f"{store.layout.name} loses {sum(lost.values()):,} of its {summary.read:,} pairs; "
                f"{summary.remedy()}. To train on only the rest, save them with "
                "`flax-transformer data SRC --dump > rest.jsonl`"
            )
            raise InputError("\n".join([advice, *summary.lines()]))


def check_directions(corpus: Corpus, valid: Corpus | None) -> None:
    """Corpora that are joined into one, and their validation sets, must all run the same way."""
    config = corpus.config
    for one, other in combinations(corpus.stores, 2):
        targets = one.layout.direction.target, other.layout.direction.target
        if not config.is_mixture and all(targets) and targets[0] != targets[1]:
            raise _disagreement(one, other, f"to train both directions, {SPELL_OUT}")
        if not config.languages and _seems_reversed(one, other):
            raise _disagreement(one, other, f"to train both directions, {SPELL_OUT}")

    for store in valid.stores if valid else ():
        # In a mixture, each validation set that names its languages finds its own corpus.
        if all(
            _seems_reversed(own, store) or (not config.is_mixture and _names_differ(own, store))
            for own in corpus.stores
        ):
            raise _disagreement(corpus.stores[0], store, "or else give another --valid")


def warn_of_markers(corpus: Corpus) -> None:
    """A side that is the same in over a tenth of all pairs, as `__NULL__` may be."""
    sample = corpus.sample(2000)
    for side, name in enumerate(["source", "target"]):
        text, seen = Counter(pair[side] for pair in sample).most_common(1)[0]
        if seen < max(2, len(sample) / 20):
            continue
        count = (corpus.whole_column("hashes")[:, side] == hashes_of([text.encode()])).sum()
        if count > len(corpus) / 10:
            warn(
                f"the {name} is {excerpt(text)} in {count:,} of {len(corpus):,} pairs; if "
                "that marks a missing side, remove those pairs, or the model will learn it"
            )


def _names_differ(one: Store, other: Store) -> bool:
    return one.layout.direction.contradicts(other.layout.direction)


def _seems_reversed(one: Store, other: Store) -> bool:
    """Where a source does not name its languages, the scripts of its two sides may tell."""
    if one.layout.direction.name and other.layout.direction.name:
        return False
    ours, theirs = _scripts(one), _scripts(other)
    return all(ours) and ours != theirs and ours == theirs[::-1]


def _scripts(store: Store) -> list[str | None]:
    pairs = store.pairs(store.records(0, 100))
    return [script_of(pair[side] for pair in pairs) for side in (0, 1)]


def _disagreement(one: Store, other: Store, otherwise: str) -> InputError:
    ours, theirs = one.layout.direction, other.layout.direction
    if ours.name and ours == theirs.back:
        problem = f"{other.layout.name} is {theirs.name}, but {one.layout.name} is {ours.name}"
        remedy = f"give --columns {ours.source},{ours.target} to read both the same way"
    elif ours.contradicts(theirs):
        problem = f"{other.layout.name} is {theirs}, but {one.layout.name} is {ours}"
        remedy = "leave one of them out"
    else:
        problem = f"by its scripts, {other.layout.name} runs the other way from {one.layout.name}"
        remedy = "swap the sides in one of them"
    return InputError(f"{problem}; {remedy}; {otherwise}")
