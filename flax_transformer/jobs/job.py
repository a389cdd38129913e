"""All that a training needs, whether it is new, a fine-tuning or resumed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path

from flax_transformer import runs
from flax_transformer.config import ModelConfig, Request, Settings, TrainConfig
from flax_transformer.data.batches import Batches, PaddedBatches, make_batches
from flax_transformer.data.concatenation import Concatenation, concatenation_for
from flax_transformer.data.mixture import Sampler
from flax_transformer.data.packing import Lengths
from flax_transformer.data.splitting import Sentences
from flax_transformer.data.tokenizing.tokens import TokenizedPairs, joined
from flax_transformer.data.variation import vary
from flax_transformer.jobs.corpus import EncodedCorpus
from flax_transformer.model.counts import training_flops
from flax_transformer.model.weights import Params

NARROW_FROM = 192  # the width from which narrower rows repay a second compile
COUNTED_BATCHES = 50


@dataclass(frozen=True)
class Job:
    request: Request
    settings: Settings
    corpus: EncodedCorpus
    initial_weights: Callable[[], Params]  # made only if there is no checkpoint to go on from
    seen_before: Sentences | None = None  # what those weights have trained on
    frozen: Callable[[], Params] | None = None  # loads any weights that are not trained

    def __post_init__(self) -> None:
        # Computing these raises an error now if a weight or --concatenation cannot be met.
        _ = self.corpus.draws, self.concatenation

    def record(self, run: Path) -> runs.Record:
        """All that `resolve` needs to make this job again."""
        split, checksums = self.corpus.split, runs.architecture_checksums(run)
        fingerprint, held_out = runs.fingerprint(split), split.held.tolist()
        return runs.Record(self.request, self.settings, fingerprint, held_out, checksums)

    @property
    def model(self) -> ModelConfig:
        return self.settings.model

    @cached_property
    def train(self) -> TrainConfig:
        """Padded batches make epochs a known number of steps, which the schedule then counts."""
        config = self.settings.train
        if config.epochs and isinstance(self.batches, PaddedBatches):
            return replace(config, epochs=None, steps=config.epochs * self.batches.steps_per_epoch)
        return config

    @cached_property
    def pairs(self) -> TokenizedPairs:
        """The pairs of all parts, some of them varied."""
        corpus, config = self.corpus, self.settings.train
        varied = [
            vary(pairs, corpus.tokenizers[part.direction], config.variation, config.seed + number)
            for number, (part, pairs) in enumerate(zip(corpus.parts, corpus.encoded, strict=True))
        ]
        return joined(varied)

    @cached_property
    def batches(self) -> Batches:
        corpus, config, draw = self.corpus, self.settings.train, None
        if self.settings.data.weight:
            draw = Sampler(list(map(len, corpus.encoded)), corpus.draws, config.seed)
        return make_batches(self.pairs.lengths, config, self.model.embed_dim >= NARROW_FROM, draw)

    @cached_property
    def concatenation(self) -> Concatenation | None:
        return concatenation_for(self.corpus.tokenizer, self.model, self.settings.train)

    @property
    def epoch_lengths(self) -> Lengths:
        """Those of the pairs of one epoch, as the corpora's weights draw them."""
        draw, lengths = self.batches.draw, self.pairs.lengths
        return lengths if draw is None else lengths[draw(0)]

    def epoch_flops(self) -> float:
        """Concatenated pairs attend further. The first batches show by how much."""
        flops = partial(training_flops, self.model)
        if not self.concatenation:
            return flops(self.epoch_lengths)
        plain, longer = 0.0, 0.0
        for number, layout in enumerate(islice(self.batches.epoch(0), COUNTED_BATCHES), 1):
            pairs, _ = self.concatenation(self.pairs, layout, [self.train.seed, 0, number])
            plain += flops(self.pairs.lengths[list(chain(*layout.rows))])
            longer += flops(pairs.lengths)
        return flops(self.epoch_lengths) * longer / plain
