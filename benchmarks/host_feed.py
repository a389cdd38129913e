"""Tokens a second that one core packs into batches, by CPU time.

    python -m benchmarks.host_feed [SRC] [--batch-tokens 32768] [--batches 200]

The pairs are varied and concatenated as in training. The copy to a device is left out.
"""

import argparse
import time
from itertools import islice

from flax_transformer.config import Request
from flax_transformer.data.batches import Position, fill_batch, read_from
from flax_transformer.devices.hardware import detect
from flax_transformer.jobs.resolve import new_job


def tokens_per_second(source: str, batch_tokens: int, batches: int) -> float:
    request = Request.of(source, steps=batches, batch_tokens=batch_tokens, concatenation=0.5)
    job = new_job(request, detect(), 1e12)
    pairs, layouts, concatenation = job.pairs, read_from(job.batches, Position()), job.concatenation
    assert concatenation
    tokens, started = 0, time.process_time()
    for layout, after in islice(layouts, batches):
        own = concatenation(pairs.in_epoch(after.epoch), layout, [job.train.seed, *after])
        tokens += fill_batch(*own, job.model).count_tokens()
    return tokens / (time.process_time() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", nargs="?", default="builtin:en-zh", metavar="SRC")
    parser.add_argument("--batch-tokens", type=int, default=32768)
    parser.add_argument("--batches", type=int, default=200)
    print(f"{tokens_per_second(**vars(parser.parse_args())):,.0f} tokens a second")


if __name__ == "__main__":
    main()
