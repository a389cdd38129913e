"""Threads run the model. Whatever arrives while they are busy makes up the next batch."""

import asyncio
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from flax_transformer.text.documents.parts import concatenate
from flax_transformer.translator.pipeline import Pipeline, Translation

# A long request takes turns of about this many characters, so that short ones get in between.
TURN = 4000


class Job(NamedTuple):
    options: Hashable
    segments: list
    result: asyncio.Future


class Batcher:
    """Requests with equal options share a batch. `pipeline_for` gives those options' pipeline."""

    def __init__(self, pipeline_for: Callable[[Any], Pipeline], threads: int) -> None:
        self._pipeline_for = pipeline_for
        self._pool, self._threads = ThreadPoolExecutor(threads), threads
        self._waiting: list[Job] = []
        self._workers: list[asyncio.Task] = []

    async def translate(self, options: Hashable, segments: Sequence) -> list[list[Translation]]:
        results = []
        for turn in _turns(segments):
            job = Job(options, turn, asyncio.get_running_loop().create_future())
            self._waiting.append(job)
            self._workers = [worker for worker in self._workers if not worker.done()]
            if len(self._workers) < self._threads:
                self._workers.append(asyncio.create_task(self._work()))
            results += await job.result
        return results

    async def call(self, function: Callable, *args: Any) -> Any:
        """Run anything else that uses the model, in its turn."""
        return await asyncio.get_running_loop().run_in_executor(self._pool, function, *args)

    async def _work(self) -> None:
        while self._waiting:
            options = self._waiting[0].options
            batch = [job for job in self._waiting if job.options == options]
            self._waiting = [job for job in self._waiting if job.options != options]
            await self._answer(batch)

    async def _answer(self, batch: list[Job]) -> None:
        segments = [segment for job in batch for segment in job.segments]
        try:
            results = iter(await self.call(self._pipeline_for(batch[0].options), segments))
        except Exception as error:
            if len(batch) == 1:
                batch[0].result.set_exception(error)
                return
            for job in batch:  # so that only the request at fault fails
                await self._answer([job])
        else:
            for job in batch:
                job.result.set_result([next(results) for _ in job.segments])


def _turns(segments: Sequence) -> Iterator[list]:
    turn: list = []
    size = 0
    for segment in segments:
        turn.append(segment)
        size += len(concatenate(segment)) + 1
        if size >= TURN:
            yield turn
            turn, size = [], 0
    if turn:
        yield turn
