"""The end of a run: fit the length penalty, and score the kept weights as `evaluate` would."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import jax

from flax_transformer import runs
from flax_transformer.config import LENGTH_PENALTY
from flax_transformer.data.summary import Pair
from flax_transformer.decoding.length_penalty import fit_length_penalty
from flax_transformer.errors import note
from flax_transformer.jobs.job import Job
from flax_transformer.jobs.validation import shuffled
from flax_transformer.text.bleu import bleu, chrf, length_ratio
from flax_transformer.training.budget import Budget
from flax_transformer.translator import Translator

BLOCK = 256  # pairs of all sets; the penalty is fitted on the first block
FEWEST_TO_FIT = 64  # the length of fewer pairs says more about them than about the model


@dataclass
class SetToScore:
    translator: Translator
    pairs: list[Pair]
    block: int
    _found: dict[tuple[int, float], list[str]] = field(default_factory=dict)

    def translations(self, blocks: int, penalty: float) -> tuple[list[str], list[str]]:
        """Those of the first few blocks, and their references. Each block is searched once."""
        pairs, translations = self.pairs[: blocks * self.block], []
        for start in range(0, len(pairs), self.block):
            if (start, penalty) not in self._found:
                sources = [source for source, _ in pairs[start : start + self.block]]
                found = self.translator.pipeline(length_penalty=penalty)(sources)
                self._found[start, penalty] = [best.text for best, *_ in found]
            translations += self._found[start, penalty]
        return translations, [reference for _, reference in pairs]


def score_run(run: Path, job: Job, step: int, budget: Budget, refit: bool) -> None:
    """Under --minutes, this scores as many blocks of pairs as the time allows, and at least one."""
    saved = runs.load_model(run)
    if not (sets := _sets(job, saved._replace(params=jax.device_put(saved.params)))):
        return

    penalty = saved.search.length_penalty
    can_fit = job.train.fit_length_penalty and sum(len(it.pairs) for it in sets) >= FEWEST_TO_FIT
    if can_fit and (refit or penalty == LENGTH_PENALTY):
        penalty = fit_length_penalty(
            lambda penalty: fmean(length_ratio(*each.translations(1, penalty)) for each in sets)
        )
        runs.write_length_penalty(run, penalty)
        note(f"length penalty for beam search: {penalty:g}")

    for blocks in range(1, max(math.ceil(len(each.pairs) / each.block) for each in sets) + 1):
        scored = [each.translations(blocks, penalty) for each in sets]
        if budget.is_spent():
            break
    score = runs.Score(
        bleu=fmean(bleu(*each)[0] for each in scored),
        chrf=fmean(chrf(*each) for each in scored),
        pairs=sum(len(references) for _, references in scored),
        step=step,
        search=f"beam {saved.search.beam}",
    )
    runs.write_score(run, score)


def _sets(job: Job, saved: runs.SavedModel) -> list[SetToScore]:
    valid_sets, most = job.corpus.valid_sets, job.train.final_pairs
    chosen = [(job.corpus.tokenizers[it.direction], shuffled(it.pairs)[:most]) for it in valid_sets]
    sources = (tokenizer.encode([source for source, _ in pairs]) for tokenizer, pairs in chosen)
    # With one width for all sources, beam search compiles once.
    width = min(
        max((len(ids) for each in sources for ids in each), default=0), job.model.max_length
    )
    block = min(math.ceil(BLOCK / max(len(chosen), 1)), max(job.train.valid_pairs, FEWEST_TO_FIT))
    return [
        SetToScore(Translator.from_saved(saved._replace(tokenizer=tokenizer), width), pairs, block)
        for tokenizer, pairs in chosen
    ]
