"""Decoding on a CPU, beside transformers' `generate` and CTranslate2.

    python -m benchmarks.decoding RUN test.tsv [--beam 4]

All get the same weights, token ids, ban on repeats and limit on length, and they take turns.
Each peer runs with its fastest batch size and threads. Loading and compiling are not timed.
"""

import argparse
import statistics
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import flax_transformer as ft
from benchmarks.harness import speeds_in_turns, table
from flax_transformer.config import BEAM, DataConfig
from flax_transformer.data.corpus import open_corpus
from flax_transformer.devices.hardware import detect
from flax_transformer.parity.speed.comparison import DECODING_SECONDS, ROUNDS, TORCH_ENVIRONMENT
from flax_transformer.parity.speed.process import Remote
from flax_transformer.parity.speed.turns import Spread, ratio

OURS = "flax-transformer"


def compare(run: Path, test: str, beam: int, sentences: int) -> str:
    translator = ft.load(run)
    config, search = translator.engine.config, translator.search_config
    pairs = open_corpus([test], DataConfig(), held_out=True).sample(sentences)
    encoded = translator.tokenizer.encode([source for source, _ in pairs])
    sources = [ids for ids in encoded if len(ids) <= config.max_length]
    # The peers take one limit for all sentences, so they get ours for a source of median length.
    limit = search.output_limit(config, statistics.median_low(map(len, sources)))
    limit = search.greedy_limit(config) if beam == 1 else limit

    def ours() -> list[list[int]]:
        found = translator.engine.search(sources, replace(search, beam=beam))
        return [[token for token in best.ids if token != config.eos_id] for (best,) in found]

    decoders: dict[str, Callable[[], list[list[int]]]] = {OURS: ours}
    with TemporaryDirectory() as folder, ExitStack() as stack:
        formats = ("transformers", "ctranslate2")
        exports = {to: str(ft.export(run, to, Path(folder, to))) for to in formats}
        ban, cores = search.no_repeat_ngram or 0, detect().cores
        peers = {
            "transformers' generate": ("Generate", exports["transformers"], ban),
            "CTranslate2, float32": ("CTranslate2", exports["ctranslate2"], ban, "float32", cores),
            "CTranslate2, int8": ("CTranslate2", exports["ctranslate2"], ban, "int8", cores),
        }
        for name, (kind, *arguments) in peers.items():
            factory = f"benchmarks.decoding_peers:{kind}"
            peer = stack.enter_context(
                closing(Remote(name, factory, TORCH_ENVIRONMENT, *arguments))
            )
            peer.call("tune", sources, beam, limit)
            decoders[name] = partial(peer.call, "decode")
        outputs = {name: decode() for name, decode in decoders.items()}

        speeds = speeds_in_turns(decoders, len(sources), ROUNDS, DECODING_SECONDS)

    def row(name: str) -> list[str]:
        same = statistics.fmean(a == b for a, b in zip(outputs[OURS], outputs[name], strict=True))
        lead = ratio(speeds[OURS], speeds[name]).show("{:.2f}")
        return [name, Spread.of(speeds[name]).show(), lead, f"{same:.0%}"]

    header = ["decoder", "sentences a second", "our speed over its", "same output"]
    return table(header, list(map(row, decoders)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", type=Path)
    parser.add_argument("test", help="pairs whose sources are decoded, as --data takes them")
    parser.add_argument("--beam", type=int, default=BEAM)
    parser.add_argument("--sentences", type=int, default=1000)
    given = parser.parse_args()
    ft.tune_process()
    try:
        print(compare(**vars(given)))
    except ft.InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
