"""Decoding beside transformers' `generate` and CTranslate2, and the wait for one sentence."""

import io
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stderr
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import flax_transformer as ft
from benchmarks.harness import ROOT, Spread, peer, ratio, table_of, take_turns
from flax_transformer import runs
from flax_transformer.data.tokenizing.tokenizer import written
from flax_transformer.devices.hardware import detect
from flax_transformer.fast.search.buckets import search_all
from flax_transformer.interop import ctranslate2_format, to_transformers
from flax_transformer.model import Transformer
from flax_transformer.text.bleu import bleu

BEAMS = (1, 4)
PEERS = ("generate", "ctranslate2", "int8")  # the last is CTranslate2 too
# Greedy outputs part only at ties within rounding. Each library ends a beam search by its own rule.
LEAST_AGREEMENT = {1: 0.98, 4: 0.5}
MOST_BLEU_LOST = 0.3  # to our lower precision


def compare(
    run: Path, pairs: Sequence[tuple[str, str]], python: str, rounds: int, peers: Sequence[str]
) -> dict[str, Any]:
    """`Translator.translate` from text to text, beside peers that go from ids to ids.

    Our float32 meets the peers' float32, and our fastest precision meets int8. A peer takes one
    limit on length for all sentences: in beam search, ours for a source of median length.
    """
    translator, saved = ft.load(run), runs.load_model(run)
    config, tokenizer = saved.config, saved.tokenizer
    pairs = [pair for pair in pairs if len(tokenizer.encode(pair[:1])[0]) <= config.max_length]
    texts, references = zip(*pairs, strict=True)
    sources = tokenizer.encode(texts)
    usual = saved.search.output_limit(config, statistics.median_low(map(len, sources)))
    fastest = detect().precision("auto") if "int8" in peers else "float32"

    def ours(beam: int, precision: str) -> tuple[float, list[str]]:
        with redirect_stderr(io.StringIO()):  # a briefly trained model earns many warnings
            began = time.perf_counter()
            found = translator.translate(texts, beam, precision=precision)
            return time.perf_counter() - began, found

    results = {}
    with TemporaryDirectory() as folder, ExitStack() as stack:
        calls = {
            name: stack.enter_context(_start(name, saved, Path(folder, name), python, sources))
            for name in peers
        }
        for beam in BEAMS:
            limit = saved.search.greedy_limit(config) if beam == 1 else usual
            settings = {name: call("tune", beam, limit) for name, call in calls.items()}
            turns: dict[str, Any] = {it: partial(ours, beam, it) for it in ("float32", fastest)}
            first = {precision: turn()[0] for precision, turn in turns.items()}
            turns |= {name: partial(call, "turn", beam) for name, call in calls.items()}
            taken = take_turns(turns, rounds)
            seconds = {name: [took for took, _ in each] for name, each in taken.items()}
            outputs = {name: each[-1][1] for name, each in taken.items()}
            search = replace(saved.search, beam=beam)
            found = search_all(Transformer(config), saved.params, sources, search)
            ids = [[token for token in best.ids if token != config.eos_id] for (best,) in found]
            agreement = {it: _agreement(ids, outputs[it], limit) for it in peers if it != "int8"}
            outputs |= {name: [written(tokenizer, it) for it in outputs[name]] for name in peers}
            rival = {name: seconds[fastest if name == "int8" else "float32"] for name in peers}
            scores = {name: bleu(each, references)[0] for name, each in outputs.items()}
            agrees = all(share >= LEAST_AGREEMENT[beam] for share in agreement.values())
            results[f"beam {beam}"] = {
                "ok": agrees and scores[fastest] >= scores["float32"] - MOST_BLEU_LOST,
                "limit": limit,
                "sentences": len(sources),
                "mean_output_tokens": statistics.fmean(map(len, ids)),
                "seconds": seconds,
                "compile_seconds": max(first["float32"] - statistics.median(seconds["float32"]), 0),
                "settings": settings,
                "agreement": agreement,
                "bleu": scores,
                "against": {name: ratio(seconds[name], rival[name]) for name in peers},
            }
    return results


def one_sentence(run: Path, text: str, rounds: int) -> dict[str, Any]:
    """The whole `translate` command against a bare import, with XLA's and Python's caches warm."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}

    def timed(*arguments: str) -> float:
        command, began = [sys.executable, *arguments], time.perf_counter()
        subprocess.run(command, cwd=ROOT, env=environment, check=True, capture_output=True)
        return time.perf_counter() - began

    turns = {
        "translate": partial(timed, "-m", "flax_transformer", "translate", str(run), "--", text),
        "import": partial(timed, "-c", "import jax, flax.linen"),
    }
    take_turns(turns, 1)
    seconds = take_turns(turns, rounds)
    return {"seconds": seconds, "ratio": ratio(seconds["translate"], seconds["import"])}


def report(results: dict[str, dict[str, Any]]) -> str:
    def row(name: str, result: dict[str, Any]) -> dict[str, str]:
        seconds = {it: f"{statistics.median(each):.1f} s" for it, each in result["seconds"].items()}
        return {
            "decoding": name,
            "sentences": f"{result['sentences']:,}",
            **{f"ours, {it}": seconds[it] for it in seconds if it not in PEERS},
            **{it: Spread(*spread).show() for it, spread in result["against"].items()},
            "same output": ", ".join(f"{share:.1%}" for share in result["agreement"].values()),
            "BLEU": ", ".join(f"{it} {score:.1f}" for it, score in result["bleu"].items()),
            "our compile": f"{result['compile_seconds']:.0f} s",
        }

    return table_of(
        [row(f"{name}, {b}", it) for name in results for b, it in results[name].items()]
    )


def _start(
    name: str,
    saved: runs.SavedModel,
    folder: Path,
    python: str,
    sources: list[list[int]],
) -> Any:
    folder.mkdir()
    ban = saved.search.no_repeat_ngram or 0
    start = partial(peer, python, "decoders", folder=str(folder), sources=sources, ban=ban)
    if name == "generate":
        to_transformers.write(saved, folder)
        return start("Generate")
    ctranslate2_format.write(saved, folder)
    precision = "int8" if name == "int8" else "float32"
    return start("CTranslate2", precision=precision, cores=detect().cores)


def _agreement(ours: list[list[int]], theirs: list[list[int]], limit: int) -> float:
    """At the limit our beam search writes the end token where the others are simply cut."""
    return statistics.fmean(
        a[: limit - 1] == b[: limit - 1] for a, b in zip(ours, theirs, strict=True)
    )
