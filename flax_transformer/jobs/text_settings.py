"""What a corpus shows about the way to prepare text for its model, and to stop it looping."""

from collections.abc import Sequence
from statistics import fmean, median

import numpy as np
import regex

from flax_transformer.config import TextConfig
from flax_transformer.data.corpus import spread
from flax_transformer.data.summary import Pair
from flax_transformer.data.variation import LEAST_PAIRS, Numbers, is_language
from flax_transformer.jobs.corpus import EncodedCorpus
from flax_transformer.text.spans import find_invented, find_spans
from flax_transformer.translator.sentences import repeated_ngrams

SAMPLE, NUMBERS_SAMPLE = 300, 5000  # pairs


def text_config(corpus: EncodedCorpus, base: TextConfig | None = None) -> TextConfig:
    """`base` belongs to the model that is fine-tuned, if there is one."""
    first, *others = directions = list(corpus.tokenizers)
    training = corpus.split.training
    pairs = training.sample(SAMPLE)
    named = [each for each in directions if each.name]
    two_languages = any(each != each.back for each in named) if named else is_translation(pairs)
    is_translator = not base or base.translates or two_languages
    # A base may have learnt to convert numbers, and a small corpus cannot show that it never does.
    may_convert = not base.copies_numbers if base else len(training) < LEAST_PAIRS
    return TextConfig(
        language_pair=None if others else first.name,
        translates=is_language(pairs) and is_translator,
        copies_spans=copies_spans(pairs),
        copies_numbers=not (may_convert or Numbers(training.sample(NUMBERS_SAMPLE)).converted),
    )


def is_translation(pairs: Sequence[Pair]) -> bool:
    """Whether the targets say about as much as their sources, in other words.

    A summary or a label is much shorter than its source, and a correction has the same words.
    """

    def shared(source: str, target: str) -> float:
        given, written = (set(regex.findall(r"\p{L}+", it.lower())) for it in (source, target))
        return len(given & written) / max(len(written), 1)

    ratio = median(len(target.encode()) / max(len(source.encode()), 1) for source, target in pairs)
    return 0.3 < ratio < 4 and median(shared(*pair) for pair in pairs) < 0.5


def copies_spans(pairs: Sequence[Pair]) -> bool:
    """Whether the targets hold their sources' spans, and no others.

    They do not if they are code, say, or if a language writes its tones as digits, as in ni3hao3.
    """

    def differs(source: str, target: str) -> bool:
        is_lost = any(found.text not in target for found in find_spans(source))
        return is_lost or bool(find_invented(target, source))

    return fmean(differs(*pair) for pair in pairs) < 0.25


def ban_on_repeats(corpus: EncodedCorpus, least: int | None = None) -> int | None:
    """A task that is not language, such as copying digits, may rightly repeat anything."""
    if not is_language(corpus.split.training.sample(SAMPLE)):
        return None
    pairs = corpus.pairs
    ngram = no_repeat_ngram([pairs[i][1].tolist() for i in spread(len(pairs), 5000)], len(pairs))
    return None if ngram is None else max(ngram, least or 0)


def no_repeat_ngram(targets: Sequence[Sequence[int]], corpus_pairs: int) -> int | None:
    """The shortest run of tokens that few of a sample of targets hold twice, as any loop does.

    The model of a small corpus loops more, so there the ban may rule out more true targets.
    """
    allowed = np.clip(250 / corpus_pairs, 0.001, 0.03) * len(targets)
    for n in range(4, 33):
        targets = [ids for ids in targets if repeated_ngrams(ids, n)]
        if len(targets) <= allowed:
            return n
    return None
