"""Where a training step or a search spends its time on a CPU.

    python -m benchmarks.profiling train CORPUS [SIZE]    # with no size, the defaults of 5 minutes
    python -m benchmarks.profiling search CORPUS RUN

It keeps to one core: on more, XLA's trace shows when an operation is handed over, not its work.
"""

import argparse
import gzip
import json
import math
import os
import re
import statistics
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

import jax
from flax_transformer.jobs.prepare import prepare
from flax_transformer.jobs.request import Request

from benchmarks.harness import SIZES, Splits, table
from benchmarks.training import settings_for
from flax_transformer import runs, tune_process
from flax_transformer.config import Precision, SearchConfig
from flax_transformer.data.batches import Position
from flax_transformer.decoding.widths import bucket_width
from flax_transformer.devices.hardware import detect
from flax_transformer.devices.speed import training_rate
from flax_transformer.errors import InputError
from flax_transformer.fast.model import transposed_weights
from flax_transformer.fast.search.buckets import USUAL_ROOM, search_model, search_shape
from flax_transformer.fast.search.continuous import (
    admit_and_search,
    search_continuously,
)
from flax_transformer.fast.training.stepper import Stepper
from flax_transformer.model import Transformer, init_params
from flax_transformer.training.state import init_state

# The first pattern that a product's name matches gives its kind.
PRODUCTS = {
    "attention's products": r"bhq|^\w+\[(\d+,){3}",  # or a result of four axes
    "the layers' products": r"layers_|\.project",
    "the output layer's products": r"while/body",
    "other products": r"",  # in training, Muon's
}


def kinds_of(program: str) -> dict[str, str]:
    """The kind of each operation in a compiled program's text. Loops only hold others."""
    bodies = dict(re.findall(r"^%?(\S+) \(.*\{\n((?:.+\n)*?)\}", program, re.M))
    kinds = {}
    for name, text in re.findall(r"^\s+(?:ROOT )?%?(\S+) = (.*)", program, re.M):
        called = re.search(r"calls=%?([\w.-]+)", text)
        product = re.search(r"\S+ dot\(.*", bodies.get(called[1], "") if called else text)
        if product:
            kinds[name] = next(k for k, sign in PRODUCTS.items() if re.search(sign, product[0]))
        elif not re.search(r" (while|call|conditional)\(", text):
            kinds[name] = "all else"
    return kinds


def shares(work: Callable[[], Any], program: str) -> dict[str, float]:
    kinds = kinds_of(program)
    with TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, create_perfetto_trace=True):
            jax.block_until_ready(work())
        (trace,) = Path(folder).rglob("perfetto_trace.json.gz")
        events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    took: Counter[str] = Counter()
    for event in events:
        if event.get("ph") == "X" and event["name"] in kinds:
            took[kinds[event["name"]]] += event["dur"]
    return {kind: each / took.total() for kind, each in took.most_common()}


def of_training(
    splits: Splits, size: str | None, precision: Precision, rate: float
) -> dict[str, float]:
    chosen: dict[str, Any] = settings_for(size) if size else {"minutes": 5}
    prepared = prepare(
        Request([splits.train], [splits.valid], chosen | {"precision": precision}), rate
    )
    state = init_state(init_params(Transformer(prepared.model)), prepared.train)
    stepper = Stepper(prepared.model, prepared.train, detect(), state)
    with closing(stepper.feed(prepared.pairs, prepared.batches, Position())) as feed:
        ready = next(feed)
    stepper.step(ready, 0.5)
    return shares(lambda: stepper.step(ready, 0.5), stepper.compiled[ready.shape].as_text() or "")


def of_search(splits: Splits, run: str, precision: Precision) -> dict[str, float]:
    """Beam 4 in the bucket that most sentences go to, on the first that fit it."""
    saved, hardware = runs.load_model(run), detect()
    config, params, tokenizer = saved.config, saved.params, saved.tokenizer
    settings = SearchConfig(precision=precision)
    compiled: list[Any] = []
    encoded = tokenizer.encode([source for source, _ in splits.test_pairs()])
    width = bucket_width(statistics.median_high(map(len, encoded)), config)
    room = math.ceil(USUAL_ROOM * saved.search.output_ratio * width)
    shape = search_shape(hardware, config, settings, len(encoded), width, room)
    sources = [ids for ids in encoded if len(ids) <= width][: 5 * shape.rows]

    def program(*arguments: Any) -> Any:
        if not compiled:
            compiled.append(admit_and_search.lower(*arguments).compile())
        return compiled[0](*arguments[2:])

    def search(some: list[list[int]]) -> None:
        search_continuously(model, params, some, [shape.room] * len(some), shape, 1.0, program)

    model = search_model(hardware, Transformer(config), settings, len(sources), params)
    params = transposed_weights(model, params) if model.fast.transposed else params
    search(sources[:1])
    return shares(lambda: search(sources), compiled[0].as_text() or "")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", choices=("train", "search"))
    parser.add_argument("corpus")
    parser.add_argument("model", nargs="?", metavar="SIZE or RUN")
    parser.add_argument("--precision", choices=get_args(Precision), default="auto")
    options = parser.parse_args()
    if options.model not in (None, *SIZES) if options.work == "train" else not options.model:
        parser.error(f"train takes no size, or one of {', '.join(SIZES)}; search takes a run")
    cores = len(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    tune_process()
    rate = cores * training_rate(detect())
    try:
        splits = Splits.of(options.corpus)
        if options.work == "train":
            found = of_training(splits, options.model, options.precision, rate)
        else:
            found = of_search(splits, options.model, options.precision)
    except InputError as error:
        parser.error(str(error))
    print(table(["work", "share"], [[kind, f"{share:.0%}"] for kind, share in found.items()]))


if __name__ == "__main__":
    main()
