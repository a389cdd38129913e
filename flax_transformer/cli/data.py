import json
import re
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from flax_transformer.cli.options import AsJson, with_settings
from flax_transformer.config import SETTINGS, DataConfig, Request, settings_of
from flax_transformer.errors import InputError, note, warn

if TYPE_CHECKING:
    from flax_transformer.jobs.corpus import EncodedCorpus

SAMPLES = 5
PERCENTILES = {"least": 0, "median": 50, "p95": 95, "most": 100}
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


@with_settings([*settings_of(DataConfig, SETTINGS), "max_length", "train_only", "preset", "config"])
def command(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SRC...", help="A file, a.en,a.zh, a URL, hf:NAME or builtin:en-zh."
        ),
    ],
    as_json: AsJson = False,
    dump: Annotated[
        bool, typer.Option("--dump", help="Print each kept pair as a line of JSON.")
    ] = False,
    valid: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SRC", help="Validation pairs, which training leaves out; may be repeated."
        ),
    ] = None,
    **options: Any,
) -> None:
    """Show a corpus as training would see it: how it is read, what is dropped, and why."""
    from flax_transformer.data.corpus import check_enough_left
    from flax_transformer.jobs.corpus import new_corpus

    if as_json and dump:
        raise InputError("give only one of --json, --dump")
    request = Request.of(sources, valid, **options)
    corpus = new_corpus(request)
    try:
        check_enough_left(corpus.usable)
    except InputError as error:
        warn(f"`train` will refuse this: {str(error).splitlines()[0]}")
    facts = _facts(corpus) | {"max_length": request.settings.model.max_length}
    account = corpus.usable.summary.lines()
    if dump:
        note("\n".join(account))
        for pair in corpus.usable:
            print(_json(pair))
    elif as_json:
        print(_json(facts))
    else:
        print(*account, *_description(facts, corpus.mixture_lines()), sep="\n")


def _facts(corpus: "EncodedCorpus") -> dict[str, Any]:
    import numpy as np

    split, summary = corpus.split, corpus.usable.summary
    held_out = len(corpus.usable) - (len(split.training) - len(corpus.too_long))
    lengths = {
        side: {"mean": round(float(counts.mean()), 1)}
        | {name: int(np.percentile(counts, rank)) for name, rank in PERCENTILES.items()}
        for side, counts in zip(("source", "target"), corpus.pairs.lengths.T, strict=True)
        if len(counts)
    }
    return {
        "read": summary.read,
        "kept": summary.kept,
        "dropped": summary.dropped,
        "first_dropped": {why: [it._asdict() for it in at] for why, at in summary.first.items()},
        "sources": [asdict(layout) for layout in summary.layouts],
        "lengths": lengths,
        "samples": corpus.usable.sample(SAMPLES),
        "training": len(corpus.pairs),
        "validation": len(split.valid) if split.given else min(len(split.valid), held_out),
        "parts": [
            {"corpus": it.name, "languages": it.direction.name, "pairs": len(ids), "draws": draws}
            for it, ids, draws in zip(corpus.parts, corpus.encoded, corpus.draws, strict=True)
        ],
        "validation_sets": {each.name: len(each.pairs) for each in corpus.valid_sets},
        "vocab_size": corpus.tokenizer.vocab_size,
    }


def _description(facts: dict[str, Any], mixture: list[str]) -> list[str]:
    from flax_transformer.data.summary import printable

    lines = [
        f"{facts['training']:,} to train on, {facts['validation']:,} to validate on",
        *mixture,
        "",
        f"lengths in tokens (vocabulary {facts['vocab_size']:,}, limit {facts['max_length']}):",
    ]
    for side, figures in facts["lengths"].items():
        lines.append(f"  {side}: " + ", ".join(f"{name} {it}" for name, it in figures.items()))
    lines += ["", "samples:"]
    for source, target in facts["samples"]:
        lines += [f"  {printable(source)}", f"    → {printable(target)}"]
    return lines


def _json(value: object) -> str:
    """One line, readable where stdout can show it, and with no character that splits lines."""
    readable = (sys.stdout.encoding or "").lower() in ("utf-8", "utf8")
    text = json.dumps(value, ensure_ascii=not readable)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
