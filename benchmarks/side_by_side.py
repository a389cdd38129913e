"""`make bench`: us and the peers in one run, on the same data, sizes and threads.

Run it on an idle machine; all parts take hours. Tables go to stdout, and every measurement to
results.json in --out.
"""

import argparse
import json
import os
import shutil
import sys
import time
from datetime import datetime
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax

import flax_transformer as ft
from benchmarks import decoding, quality, training
from benchmarks.growing import grown
from benchmarks.harness import SIZES, Splits, Spread, uncached
from flax_transformer import runs, tune_process
from flax_transformer.config import CLASSIC_FORM
from flax_transformer.devices.cuda import warn_of_unused_gpu
from flax_transformer.devices.hardware import detect
from flax_transformer.errors import InputError, note

PARTS = ("training", "decoding", "quality", "long")


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add(
        "--corpus",
        nargs="+",
        default=["builtin:en-zh"],
        help="folders of train.*, valid.* and test.*; quality takes the first",
    )
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="what to measure")
    add("--sizes", nargs="+", choices=SIZES, default=["128", "256", "tutorial"], help="model sizes")
    everyone = (*training.PEERS, *decoding.PEERS)
    add("--against", nargs="+", choices=everyone, default=everyone, help="the peers in speed")
    add("--rounds", type=int, default=3, help="turns that each contender takes")
    add("--seconds", type=float, default=5, help="length of a turn at training")
    add("--sentences", type=int, default=1000, help="test sentences to decode")
    add("--steps", type=int, default=1000, help="training steps for each model that decodes")
    add(
        "--minutes",
        type=float,
        default=10,
        help="length of the peers' quality runs; the long run takes 3 times as long",
    )
    add("--peers", default=sys.executable, metavar="PYTHON", help="the peers' interpreter")
    folder = Path("benchmarks/results", datetime.now().strftime("%Y%m%d-%H%M%S"))
    add("--out", type=Path, default=folder, help="a folder; what it holds of other parts is kept")
    options = parser.parse_args(arguments)
    for name in ("rounds", "seconds", "sentences", "steps", "minutes"):
        if getattr(options, name) <= 0:
            parser.error(f"--{name} must be above 0")
    if not shutil.which(options.peers):
        parser.error(f"there is no {options.peers}; `make bench` installs the peers")
    options.peers = str(Path(shutil.which(options.peers) or "").absolute())
    options.out = options.out.absolute()
    if options.out.is_file():
        parser.error(f"--out must be a folder, but {options.out} is a file")
    return options


def measure(options: argparse.Namespace) -> dict[str, Any]:
    corpora, path = [Splits.of(each) for each in options.corpus], options.out / "results.json"
    if len({each.name for each in corpora}) < len(corpora):
        raise InputError("results go by a corpus's folder name, and two share one; rename one")
    results = json.loads(path.read_text()) if path.exists() else {}
    machine = {"device": detect().name, "jax": jax.__version__}
    if results.setdefault("machine", machine) != machine:
        raise InputError(f"{path} is from {results['machine']}, not {machine}; give another --out")
    options.out.mkdir(parents=True, exist_ok=True)

    def keep(part: str, name: str, result: dict[str, Any]) -> None:
        results.setdefault(part, {})[name] = result
        path.write_text(json.dumps(results, indent=1) + "\n")

    def wanted(part: str, name: str) -> bool:
        if part in options.parts:
            note(f"{time.strftime('%X')} {part}: {name}")
        return part in options.parts

    python, rounds, first = options.peers, options.rounds, corpora[0]
    trainers = [name for name in training.PEERS if name in options.against]
    decoders = [name for name in decoding.PEERS if name in options.against]
    for size, splits in product(options.sizes, corpora):
        name = f"{splits.name}, {size}"
        if wanted("training", name):
            with uncached():
                keep(
                    "training",
                    name,
                    training.compare(splits.train, size, python, rounds, options.seconds, trainers),
                )
        if wanted("decoding", name):
            run, pairs = trained(splits, size, options.steps, options.out), splits.test_pairs()
            with uncached():
                keep(
                    "decoding",
                    name,
                    decoding.compare(run, pairs[: options.sentences], python, rounds, decoders),
                )
            keep("one_sentence", name, decoding.one_sentence(run, pairs[0][0], rounds))
    if wanted("quality", first.name):
        keep("quality", first.name, quality.compare(first, python, options.minutes, options.out))
    if wanted("long", first.name):
        keep("long", first.name, quality.our_run(first, 3 * options.minutes, options.out))
    return results


def trained(splits: Splits, size: str, steps: int, folder: Path) -> Path:
    """A model to decode with. What the folder holds already is used again."""
    sizes = SIZES[size]
    head_dim = sizes["embed_dim"] // sizes["num_heads"]
    small = folder / f"{splits.name}-one-head-of-{head_dim}-{steps}-steps"
    if not small.exists():
        settings: dict[str, Any] = {
            "embed_dim": head_dim,
            "num_heads": 1,
            "ff_dim": sizes["ff_dim"] // sizes["num_heads"],
            "num_layers": min(sizes["num_layers"], 2),
            "vocab_size": sizes["vocab_size"],
            "max_length": 128,
            "valid_pairs": 16,
            **CLASSIC_FORM,
        }
        with TemporaryDirectory(dir=folder) as scratch:  # so that only a finished run is kept
            settings |= {"valid": splits.valid, "steps": steps, "eval_every": steps}
            Path(ft.train(splits.train, Path(scratch, "run"), **settings)).rename(small)
    run = small.with_name(f"{small.name}-grown-to-{size}")
    if not runs.has_weights(run):
        saved = runs.load_model(small)
        config, params = grown(saved.config, saved.params, sizes["embed_dim"], sizes["num_layers"])
        runs.create_run(run, saved._replace(config=config, params=params))
    return run


def report(results: dict[str, Any], folder: Path) -> str:
    parts = []
    if "training" in results:
        parts.append(training.report(results["training"]))
    if "decoding" in results:
        parts.append(decoding.report(results["decoding"]))
    for name, each in results.get("one_sentence", {}).items():
        took, times = Spread.of(each["seconds"]["translate"]), Spread(*each["ratio"])
        parts.append(f"one sentence, {name}: {took.median:.1f} s, {times.show()} the import")
    for name in results.get("quality", {}) | results.get("long", {}):
        compared = results.get("quality", {}).get(name, {"curves": {}, "time_share": {}})
        curves = dict(compared["curves"])
        if long := results.get("long", {}).get(name):
            curves[quality.OURS] = [*curves.get(quality.OURS, []), long]
        parts.append(quality.report(name, curves, compared["time_share"]))
        quality.draw(name, curves, folder / f"{name}-bleu.html")
    return "\n\n".join(parts)


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the peers need the GPU too
    tune_process()
    warn_of_unused_gpu()
    try:
        results = measure(options)
    except InputError as error:
        note(f"error: {error}")
        return 2
    print(report(results, options.out))
    note(f"wrote {options.out}")
    decoded = [each for beams in results.get("decoding", {}).values() for each in beams.values()]
    if not all(each["ok"] for each in decoded):
        note("error: a peer's translations or our own in bf16 differ, so times are not comparable")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
