"""Other libraries decoding our exported weights, from ids to ids. Each has its own process."""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

Ids = list[int]
Search = Callable[[list[Ids], int, int], list[Ids]]

BATCH_SIZES = (32, 128, 512)


class Peer:
    searches: list[Search]  # one for each way to run the library

    def tune(self, sources: list[Ids], beam: int, limit: int) -> None:
        """Keep the way that is fastest on these sources."""

        def seconds(search: Search) -> float:
            search(sources[:1], beam, limit)
            began = time.perf_counter()
            search(sources, beam, limit)
            return time.perf_counter() - began

        self.fastest = partial(min(self.searches, key=seconds), sources, beam, limit)

    def decode(self) -> list[Ids]:
        """Without the end tokens."""
        return self.fastest()


class Generate(Peer):
    def __init__(self, folder: str, no_repeat_ngram: int) -> None:
        from transformers import AutoModelForSeq2SeqLM

        self.model = AutoModelForSeq2SeqLM.from_pretrained(folder)
        self.no_repeat_ngram = no_repeat_ngram
        self.searches = [partial(self._search, size) for size in BATCH_SIZES]

    def _search(self, size: int, sources: list[Ids], beam: int, limit: int) -> list[Ids]:
        from torch_reference.training.batches import pad

        config = self.model.generation_config
        found: dict[int, Ids] = {}
        order = sorted(range(len(sources)), key=lambda i: len(sources[i]))
        options: dict[str, Any] = {"early_stopping": True} if beam > 1 else {}  # its quickest rule
        for chosen in (order[i : i + size] for i in range(0, len(order), size)):
            src = pad([sources[i] for i in chosen], config.pad_token_id)
            rows = self.model.generate(
                src,
                attention_mask=src != config.pad_token_id,
                num_beams=beam,
                max_length=limit + 1,  # it counts the start token
                no_repeat_ngram_size=self.no_repeat_ngram,
                **options,
            )
            found |= dict(zip(chosen, rows[:, 1:].tolist(), strict=True))
        ends = config.pad_token_id, config.eos_token_id
        return [[token for token in found[i] if token not in ends] for i in range(len(sources))]


class CTranslate2(Peer):
    def __init__(self, folder: str, no_repeat_ngram: int, precision: str, cores: int) -> None:
        import ctranslate2

        self.no_repeat_ngram, self.searches = no_repeat_ngram, []
        # The files sort as source and then target, and a shared vocabulary is the only one.
        files = sorted(Path(folder).glob("*_vocabulary.json"))
        self.tokens = json.loads(files[0].read_bytes())
        self.ids = {token: id for id, token in enumerate(json.loads(files[-1].read_bytes()))}
        for workers in {1, cores}:
            threads = {"inter_threads": workers, "intra_threads": cores // workers}
            engine = ctranslate2.Translator(folder, compute_type=precision, **threads)
            self.searches += [partial(self._search, engine, size) for size in BATCH_SIZES]

    def _search(
        self, engine: Any, size: int, sources: list[Ids], beam: int, limit: int
    ) -> list[Ids]:
        results = engine.translate_batch(
            [[self.tokens[each] for each in ids] for ids in sources],
            max_batch_size=size,
            beam_size=beam,
            min_decoding_length=0,
            max_decoding_length=limit,
            no_repeat_ngram_size=self.no_repeat_ngram,
        )
        return [[self.ids[token] for token in result.hypotheses[0]] for result in results]
