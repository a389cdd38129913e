"""Threads run the model. Whatever arrives while they are busy makes up the next batch."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, groupby

from flax_transformer.translator.pipeline import Pipeline, Translation

# A long request takes turns of about this many characters, so that short ones get in between.
TURN = 4000
GATHER_SECONDS = 0.001  # in which other requests can join a batch, even if a thread is free

Batch = dict[asyncio.Future, list[str]]  # each request's texts, under the promise of its answer


class Batcher:
    """Requests for the same pipeline share a batch. Hold `threads` to use the model otherwise."""

    def __init__(self, threads: int) -> None:
        self.threads = asyncio.Semaphore(threads)
        self.waiting: dict[Pipeline, Batch] = defaultdict(dict)

    async def translate(self, pipeline: Pipeline, texts: Sequence[str]) -> list[list[Translation]]:
        results = []
        ends = accumulate(len(text) + 1 for text in texts)
        for _, turn in groupby(texts, lambda _: next(ends) // TURN):
            answer = asyncio.get_running_loop().create_future()
            self.waiting[pipeline][answer] = list(turn)
            if len(self.waiting[pipeline]) == 1:  # the first of a batch runs it for all
                await asyncio.sleep(GATHER_SECONDS)
                async with self.threads:
                    await _answer(pipeline, self.waiting.pop(pipeline))
            results += await answer
        return results


async def _answer(pipeline: Pipeline, batch: Batch) -> None:
    try:
        found = iter(
            await asyncio.to_thread(pipeline, [it for its in batch.values() for it in its])
        )
    except Exception as error:
        for answer, texts in batch.items():  # each alone, so that only the one at fault fails
            if len(batch) == 1:
                answer.set_exception(error)
            else:
                await _answer(pipeline, {answer: texts})
    else:
        for answer, texts in batch.items():
            answer.set_result([next(found) for _ in texts])
