"""The second engine: an export, searched by CTranslate2. It needs neither JAX nor PyTorch."""

import json
import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Self

from flax_transformer.config import ModelConfig, SavedConfig, SearchConfig
from flax_transformer.data.json_objects import read_json
from flax_transformer.data.tokenizing.loading import load_tokenizer
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.decoding.hypothesis import Cut, Hypothesis
from flax_transformer.decoding.widths import next_power_of_2
from flax_transformer.errors import InputError, require
from flax_transformer.translator.engine import Ids

BATCH_SIZE = 64
SHORTEST_LIMIT = 64
MOST_THREADS = 8
WIDE = 512  # from this width on, one matrix product is worth sharing among threads


def load(folder: Path) -> tuple["CTranslate2Engine", Tokenizer, SavedConfig]:
    require("ctranslate2", "translating with an export", "ctranslate2")
    table = read_json(folder / "config.json").get("flax_transformer")
    if table is None:
        raise InputError(f"{folder} is a CTranslate2 model that `export` did not write")
    try:
        settings = SavedConfig.from_table(table)
        engine = CTranslate2Engine(folder, settings.model)
    except (TypeError, ValueError, RuntimeError, MemoryError) as error:
        raise InputError(
            f"{folder} is damaged or from a newer release ({error}); export the run again"
        ) from error
    return engine, load_tokenizer(folder), settings


class CTranslate2Engine:
    """CTranslate2 takes and gives tokens by name, so this converts them from and to ids."""

    runs_in_background = True  # so another thread can prepare text meanwhile

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        import ctranslate2

        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        threads = min(cores or 1, MOST_THREADS)
        batches = threads if config.embed_dim < WIDE else 1
        self.config = config
        self._translator = ctranslate2.Translator(
            str(folder), inter_threads=batches, intra_threads=threads // batches
        )
        self._source_tokens = _vocabulary(folder, "source")
        self._target_tokens = _vocabulary(folder, "target")
        self._target_ids = {token: id for id, token in enumerate(self._target_tokens)}

    def starting_with(self, start_id: int) -> Self:
        if start_id != self.config.start_id:
            raise InputError(
                "an export of mBART writes one language; import the model with this --to, "
                "and export that run"
            )
        return self

    def search(
        self,
        sources: Sequence[Ids],
        search: SearchConfig,
        banned: Sequence[Collection[int]] = (),
        seeds: Sequence[int] = (),
    ) -> list[list[Hypothesis]]:
        if search.sampling:
            raise InputError(
                "an export cannot seed each sentence's sample; use its run for --sample"
            )
        # A call has one limit and one set of bans. Grouping by both keeps a translation
        # independent of the sentences beside it.
        groups = defaultdict(list)
        for index, source in sorted(enumerate(sources), key=lambda each: -len(each[1])):
            bans = frozenset(banned[index] if banned else ())
            groups[self._limit(len(source), search), bans].append(index)
        pending: dict[int, Any] = {}
        for (limit, bans), indices in groups.items():
            results = self._start([sources[i] for i in indices], search, limit, bans)
            pending.update(zip(indices, results, strict=True))
        # The longest finish first, and are converted while the others are still being searched.
        found = {index: self._hypotheses(result.result()) for index, result in pending.items()}
        return [found[index] for index in range(len(sources))]

    def score(self, pairs: Sequence[tuple[Ids, Ids]], search: SearchConfig) -> list[float]:
        results = self._translator.score_batch(
            [[self._source_tokens[id] for id in source] for source, _ in pairs],
            # CTranslate2 adds the end token itself.
            [[self._target_tokens[id] for id in target[:-1]] for _, target in pairs],
            max_batch_size=BATCH_SIZE,
            max_input_length=0,
        )
        return [sum(result.log_probs) for result in results]

    def _limit(self, source_length: int, search: SearchConfig) -> int:
        """Our own search's limit. That of a beam is rounded up, so that most sentences share it."""
        if search.has_one_limit:
            return search.greedy_limit(self.config)
        limit = next_power_of_2(search.output_limit(self.config, source_length))
        return min(max(limit, SHORTEST_LIMIT), self.config.max_length)

    def _start(self, sources: list[Ids], search: SearchConfig, limit: int, bans: frozenset) -> list:
        tokens, first = self._target_tokens, search.forced_first_id
        return self._translator.translate_batch(
            [[self._source_tokens[id] for id in source] for source in sources],
            None if first is None else [[tokens[first]]] * len(sources),
            asynchronous=True,
            max_batch_size=search.batch_size or BATCH_SIZE,
            beam_size=search.beam,
            num_hypotheses=search.n_best,
            length_penalty=search.length_penalty,
            no_repeat_ngram_size=search.no_repeat_ngram or 0,
            suppress_sequences=[[tokens[id]] for id in bans if id < len(tokens)],
            max_input_length=0,
            min_decoding_length=0,
            max_decoding_length=limit,
            return_end_token=True,
            return_scores=True,
        )

    def _hypotheses(self, result: Any) -> list[Hypothesis]:
        found = []
        for tokens, score in zip(result.hypotheses, result.scores, strict=True):
            ids = [self._target_ids[token] for token in tokens]
            found.append((Hypothesis if ids[-1] == self.config.eos_id else Cut)(ids, score))
        return found


def _vocabulary(folder: Path, side: str) -> list[str]:
    shared = folder / "shared_vocabulary.json"
    path = shared if shared.exists() else folder / f"{side}_vocabulary.json"
    return json.loads(path.read_bytes())
