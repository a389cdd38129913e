"""An export as a translator and as a server, beside bare CTranslate2.

python -m benchmarks.serving EXPORT test.tsv --run RUN
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import psutil

import flax_transformer as ft
from flax_transformer.data import read_pairs
from flax_transformer.text.bleu import evaluate

COMMAND = [sys.executable, "-m", "flax_transformer"]
CLIENTS = 16


def seconds(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def cold_start(export: Path, sentence: str) -> tuple[float, float]:
    """The CPU seconds and megabytes of a new process that translates one sentence."""
    command = [*COMMAND, "translate", str(export), sentence]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def bulk(export: Path, sources: list[str], rounds: int) -> tuple[float, list[float]]:
    """Our sentences a second from text to text, and each round's ratio to tokens to tokens."""
    import ctranslate2

    translator = ft.load(export)
    pipeline = translator.pipeline()
    names = {id: token for token, id in translator.tokenizer.vocabulary().items()}
    tokens = [[names[id] for id in ids] for ids in translator.tokenizer.encode(sources)]
    options = json.loads((export / "translate_options.json").read_bytes())
    cores = len(os.sched_getaffinity(0))
    bare = ctranslate2.Translator(str(export), inter_threads=cores, intra_threads=1)

    def theirs() -> None:
        bare.translate_batch(tokens, max_batch_size=64, **options)

    times = [(seconds(lambda: pipeline(sources)), seconds(theirs)) for _ in range(rounds + 1)][1:]
    speed = len(sources) / median(ours for ours, _ in times)
    return speed, [other / ours for ours, other in times]


async def ask(port: int, texts: list[str], clients: int) -> list[tuple[str, float]]:
    """Each text's translation and delay. Plain sockets leave the processor to the server."""
    answers: dict[int, tuple[str, float]] = {}

    async def client(queue: Iterator[tuple[int, str]]) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for index, text in queue:
            body = json.dumps({"q": text, "source": "en", "target": "zh"})
            began = time.perf_counter()
            writer.write(
                "POST /translate HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
                f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            head = await reader.readuntil(b"\r\n\r\n")
            length = int(head.partition(b"content-length:")[2].split()[0])
            answer = json.loads(await reader.readexactly(length))
            answers[index] = answer["translatedText"], time.perf_counter() - began
        writer.close()

    queue = enumerate(texts)
    await asyncio.gather(*(client(queue) for _ in range(clients)))
    return [answers[index] for index in range(len(texts))]


def served(export: Path, sources: list[str], expected: list[str], speed: float, count: int) -> None:
    command = [*COMMAND, "serve", str(export), "--port", "0", "--from", "en", "--to", "zh"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            port = int(server.stderr.readline().rpartition(":")[2])
            delays = sorted(1000 * delay for _, delay in asyncio.run(ask(port, sources[:200], 1)))
            print(f"a lone sentence: median {median(delays):.1f} ms, slowest {delays[-1]:.1f} ms")

            memory, rates, same = [], [], 0
            for _ in range(count // len(sources)):
                began = time.perf_counter()
                answers = asyncio.run(ask(port, sources, CLIENTS))
                rates.append(len(sources) / (time.perf_counter() - began))
                same += sum(text == it for (text, _), it in zip(answers, expected, strict=True))
                memory.append(psutil.Process(server.pid).memory_info().rss / 1e6)
            rate, total = median(rates), len(rates) * len(sources)
            print(f"{CLIENTS} clients: {rate:,.0f} sentences a second, {rate / speed:.2f}× bulk")
            print(f"the text of `translate`: {same:,} of {total:,} requests")
            steps = ", ".join(f"{size:.0f}" for size in memory[:: max(len(memory) // 5, 1)])
            print(f"memory along the way: {steps}, and {memory[-1]:.0f} MB at the end")
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path, help="of a model from English to Chinese")
    parser.add_argument("pairs", help="the test set")
    parser.add_argument("--run", help="the export's run, to compare their BLEU")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--requests", type=int, default=50_000)
    options = parser.parse_args()

    # First, since a new process starts out with its parent's peak of memory.
    starts = [cold_start(options.export, "Good morning.") for _ in range(options.rounds)]
    cpu, megabytes = map(median, zip(*starts, strict=True))
    print(f"a cold translate: {cpu:.2f} CPU seconds, {megabytes:.0f} MB")

    pairs = list(read_pairs(options.pairs))
    sources, references = [source for source, _ in pairs], [target for _, target in pairs]
    speed, ratios = bulk(options.export, sources, options.rounds)
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"bulk: {speed:,.0f} sentences a second, {median(ratios):.2f}× bare ({spread})")

    def translations(folder: Path | str) -> list[str]:
        found = [best.text for best, *_ in ft.load(folder).pipeline()(sources)]
        print(f"BLEU of {folder}: {evaluate(found, references, None).bleu:.2f}")
        return found

    served(options.export, sources, translations(options.export), speed, options.requests)
    if options.run:
        translations(options.run)


if __name__ == "__main__":
    main()
