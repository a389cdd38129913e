"""Test BLEU against training time, beside tuned PyTorch and JoeyNMT."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from flax.traverse_util import unflatten_dict
from flax_transformer.jobs.prepare import prepare
from flax_transformer.jobs.request import Request
from safetensors.numpy import load_file

import flax_transformer as ft
from benchmarks.harness import ROOT, Splits, for_peers, peer, table
from flax_transformer import runs
from flax_transformer.config import CLASSIC_FORM, SearchConfig
from flax_transformer.devices.hardware import detect
from flax_transformer.devices.speed import training_rate
from flax_transformer.errors import note
from flax_transformer.model import Transformer
from flax_transformer.text.bleu import bleu
from flax_transformer.translator.sentences import translate_lines

OUR_SHARES = (0.25, 0.5)  # of the peers' time; each is a whole run
SNAPSHOTS = (0.25, 0.5, 1.0)  # of a peer's one run
OURS = "flax-transformer"


def compare(splits: Splits, python: str, minutes: float, folder: Path) -> dict[str, Any]:
    """Peers get our tokenizer, and the sizes and rates that we pick for their model and AdamW.

    Their clock starts at their first step; ours covers the whole command, with empty caches.
    """
    chosen = {"minutes": minutes, "optimizer": "adamw", **CLASSIC_FORM}
    prepared = prepare(Request([splits.train], [splits.valid], chosen), training_rate(detect()))
    shared, tokenizer, slots = for_peers(prepared), prepared.tokenizer, prepared.train.batch_tokens
    sources, references = zip(*splits.test_pairs(), strict=True)
    times = [60 * minutes * share for share in SNAPSHOTS]

    def curve(translations: Sequence[Sequence[str]]) -> list[dict[str, float]]:
        scores = [bleu(each, references)[0] for each in translations]
        note("  the peer's BLEU: " + ", ".join(f"{score:.1f}" for score in scores))
        return [{"seconds": at, "bleu": score} for at, score in zip(times, scores, strict=True)]

    def translate(path: str) -> list[str]:
        model, params = Transformer(prepared.model), unflatten_dict(load_file(path), sep=".")
        found = translate_lines(model, params, tokenizer, sources, SearchConfig(), split=False)
        return [best.text for (best,) in found]

    curves = {}
    with TemporaryDirectory() as scratch:
        paths = [f"{scratch}/{share}.safetensors" for share in SNAPSHOTS]
        tuning = {"slots": slots, "branch_init": prepared.train.branch_init}
        bf16 = detect().precision("auto") == "bf16" and _autocast_helps(python, tuning | shared)
        with peer(python, "trainers", "Tuned", bf16=bf16, **tuning, **shared) as call:
            call("train", list(zip(times, paths, strict=True)))
        curves["tuned PyTorch"] = curve([translate(path) for path in paths])
        curves[OURS] = [our_run(splits, minutes * share, folder) for share in OUR_SHARES]
        # Its steps are slow, so it takes batches of half the tokens, and more of them.
        pairs = max(round(slots / prepared.pairs.lengths.sum(1).mean() / 2), 1)
        more = {"folder": scratch, "sources": tokenizer.encode(sources), "batch_pairs": pairs}
        with peer(python, "joey", "Joey", **shared, **more) as call:
            found = call("train", times)
        curves["JoeyNMT"] = curve([[tokenizer.decode(ids) for ids in each] for each in found])

    def time_share(name: str) -> float | None:
        """Our shortest run that is as good as the peer's last; None if none is."""
        last = curves[name][-1]
        enough = [run["seconds"] for run in curves[OURS] if run["bleu"] >= last["bleu"]]
        return min(enough) / last["seconds"] if enough else None

    shares = {name: time_share(name) for name in curves if name != OURS}
    return {"curves": curves, "time_share": shares, "peers": shared["model"] | shared["recipe"]}


def _autocast_helps(python: str, arguments: dict[str, Any]) -> bool:
    """On a CPU, casting may cost a small model more than its faster products save."""

    def speed(bf16: bool) -> float:
        with peer(python, "trainers", "Tuned", bf16=bf16, **arguments) as call:
            call("warm_up")
            return call("turn", 5)

    return speed(True) > speed(False)


def our_run(splits: Splits, minutes: float, folder: Path) -> dict[str, Any]:
    """`train.py` with nothing set but the data and the time."""
    run = folder / f"{splits.name}-{minutes:g}-minutes-{time.strftime('%Y%m%d-%H%M%S')}"
    options = ["--data", splits.train, "--valid", splits.valid, "--minutes", str(minutes)]
    with TemporaryDirectory() as cache:
        environment, began = os.environ | {"FLAX_TRANSFORMER_CACHE": cache}, time.monotonic()
        command = [sys.executable, str(ROOT / "train.py"), *options, "--out", str(run)]
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
        seconds = time.monotonic() - began
    sources, references = zip(*splits.test_pairs(), strict=True)
    score = bleu(ft.load(run).translate(sources, split=False), references)[0]
    tokens = runs.read_metrics(run)[-1]["tokens"]
    return {
        "seconds": seconds,
        "bleu": score,
        "tokens": tokens,
        "settings": runs.read_settings(run),
    }


def report(name: str, curves: dict[str, list[dict[str, Any]]], shares: dict[str, Any]) -> str:
    def share(toolkit: str) -> str:
        if toolkit not in shares:
            return ""
        return "not reached" if shares[toolkit] is None else f"at most {shares[toolkit]:.2f}"

    rows = [
        [
            toolkit,
            ", ".join(f"{p['bleu']:.1f} at {p['seconds']:.0f} s" for p in points),
            share(toolkit),
        ]
        for toolkit, points in curves.items()
    ]
    return table([name, "test BLEU", "share of its time that we need"], rows)


def draw(name: str, curves: dict[str, list[dict[str, Any]]], path: Path) -> None:
    import plotly.graph_objects as go

    from flax_transformer.plots.page import write_page
    from flax_transformer.plots.style import new_figure

    traces = [
        go.Scatter(
            x=[point["seconds"] / 60 for point in points],
            y=[point["bleu"] for point in points],
            text=[f"{point['bleu']:.1f}" for point in points],
            name=f"{toolkit}: {'a run for each budget' if toolkit == OURS else 'during one run'}",
            mode="lines+markers+text",
            textposition="top left",
        )
        for toolkit, points in sorted(curves.items(), key=lambda item: item[0] != OURS)
    ]
    minutes = {"title": {"text": "minutes"}, "type": "log", "tickvals": [1, 2.5, 5, 10, 30, 60]}
    figure = new_figure(
        traces,
        xaxis=minutes,
        yaxis={"title": {"text": "test BLEU"}},
        legend={"x": 1, "y": 0.02, "xanchor": "right"},
    )
    write_page(path, f"BLEU against training time: {name}", [figure])
