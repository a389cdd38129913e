"""Decoding our exported weights, from token ids to token ids, each at its best setting."""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

Ids = list[int]
Search = Callable[[list[Ids], int], list[Ids]]

TUNING_SENTENCES = 256


class Decoder:
    """`settings` names each way to run the engine; `tune` keeps the fastest for a beam."""

    settings: dict[str, Search]
    on_gpu = False

    def __init__(self, sources: list[Ids]) -> None:
        self.sources = sources
        self.best: dict[int, Search] = {}

    @property
    def device(self) -> str:
        return "cuda" if self.on_gpu else "cpu"

    @property
    def sizes(self) -> tuple[int, ...]:
        return (256, 1024) if self.on_gpu else (32, 64, 128)

    def tune(self, beam: int, limit: int) -> str:
        self.limit = limit
        # Neighbours in length, as the batches of a whole run would be.
        count = min(TUNING_SENTENCES, max(len(self.sources) // 4, 1))
        if self.on_gpu:  # a sample would not fill the larger batches
            count = len(self.sources)
        sample = sorted(self.sources, key=len)[(len(self.sources) - count) // 2 :][:count]
        took = {}
        for name, search in self.settings.items():
            search(sample[:1], beam)
            took[name] = _timed(search, sample, beam)[0]
        name = min(took, key=took.__getitem__)
        self.best[beam] = self.settings[name]
        return name

    def turn(self, beam: int) -> tuple[float, list[Ids]]:
        return _timed(self.best[beam], self.sources, beam)


class Generate(Decoder):
    def __init__(self, folder: str, sources: list[Ids], ban: int) -> None:
        import torch
        from transformers import AutoModelForSeq2SeqLM

        super().__init__(sources)
        self.on_gpu, self.ban = torch.cuda.is_available(), ban
        self.model = AutoModelForSeq2SeqLM.from_pretrained(folder).to(self.device)
        self.settings = {f"batches of {size}": partial(self._search, size) for size in self.sizes}

    def _search(self, size: int, sources: list[Ids], beam: int) -> list[Ids]:
        import torch

        from torch_reference.training.batches import pad

        config = self.model.generation_config
        found: dict[int, Ids] = {}
        order = sorted(range(len(sources)), key=lambda i: len(sources[i]))
        options: dict[str, Any] = {"early_stopping": True} if beam > 1 else {}  # its quickest rule
        for chosen in (order[i : i + size] for i in range(0, len(order), size)):
            src = pad([sources[i] for i in chosen], config.pad_token_id, self.model.device)
            with torch.inference_mode():
                rows = self.model.generate(
                    src,
                    attention_mask=src != config.pad_token_id,
                    num_beams=beam,
                    max_length=self.limit + 1,  # it counts the start token
                    no_repeat_ngram_size=self.ban,
                    **options,
                )
            found |= dict(zip(chosen, rows[:, 1:].tolist(), strict=True))
        ends = config.pad_token_id, config.eos_token_id
        return [[token for token in found[i] if token not in ends] for i in range(len(sources))]


class CTranslate2(Decoder):
    def __init__(
        self, folder: str, sources: list[Ids], ban: int, precision: str, cores: int
    ) -> None:
        import ctranslate2

        super().__init__(sources)
        self.on_gpu = ctranslate2.get_cuda_device_count() > 0
        self.ban, self.settings = ban, {}
        self.tokens = json.loads(Path(folder, "shared_vocabulary.json").read_bytes())
        self.ids = {token: index for index, token in enumerate(self.tokens)}
        for workers in {1, cores}:
            threads = {"inter_threads": workers, "intra_threads": cores // workers}
            engine = ctranslate2.Translator(folder, self.device, compute_type=precision, **threads)
            for size in self.sizes:
                name = f"{workers} × {cores // workers} threads, batches of {size}"
                self.settings[name] = partial(self._search, engine, size)

    def _search(self, engine: Any, size: int, sources: list[Ids], beam: int) -> list[Ids]:
        results = engine.translate_batch(
            [[self.tokens[each] for each in ids] for ids in sources],
            max_batch_size=size,
            beam_size=beam,
            min_decoding_length=0,
            max_decoding_length=self.limit,
            no_repeat_ngram_size=self.ban,
        )
        return [[self.ids[token] for token in result.hypotheses[0]] for result in results]


def _timed(search: Search, sources: list[Ids], beam: int) -> tuple[float, list[Ids]]:
    began = time.perf_counter()
    found = search(sources, beam)
    return time.perf_counter() - began, found
