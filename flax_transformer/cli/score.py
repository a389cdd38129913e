"""`flax-transformer score`"""

import json
import math
from itertools import islice
from typing import Annotated, Any

import typer

from flax_transformer.cli.languages import From, To, load_with_pairs
from flax_transformer.cli.options import Run, with_settings
from flax_transformer.config import READING

BLOCK = 4096  # pairs


@with_settings(READING)
def command(
    run: Run,
    source: Annotated[str, typer.Argument(metavar="SRC", help="The pairs to score.")],
    source_language: From = None,
    target_language: To = None,
    **settings: Any,
) -> None:
    """Print each pair's log-probability as a JSON line, in order."""
    translator, corpus = load_with_pairs(run, source, source_language, target_language, settings)
    pairs, kept = iter(corpus), set(corpus.whole_column("number").tolist())
    numbers = iter(corpus.stores[0].numbers().tolist())
    while block := list(islice(numbers, BLOCK)):
        usable = [number for number in block if number in kept]
        scored = translator.score_and_count(islice(pairs, len(usable)), usable)
        found = dict(zip(usable, scored, strict=True))
        for number in block:
            log_prob, tokens = found.get(number, (-math.inf, 0))
            record = {"log_prob": log_prob if log_prob > -math.inf else None, "tokens": tokens}
            print(json.dumps(record | {"line": number}))
