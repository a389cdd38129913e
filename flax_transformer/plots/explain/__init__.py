"""The page of `explain`: its numbers as JSON, and the scripts beside this file that draw them."""

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from heapq import nlargest
from operator import itemgetter
from typing import Any

import numpy as np

from flax_transformer.errors import InputError
from flax_transformer.plots.page import Html, asset, page_of, tag
from flax_transformer.plots.tokens import alone, each_readable

SCRIPTS = ("elements", "choice", "attention", "stages", "beam", "main")
MAX_BYTES = 20_000_000
RANKED = 5  # the table lists this many finished translations


def explain_page(facts: Mapping[str, Any], token_bytes: Callable[..., Sequence[bytes]]) -> str:
    # Only the tokens that the page mentions get a name, since the vocabulary may be large.
    named = {*facts["stages"][-1]["columns"]}
    for choice in facts["choices"]:
        named |= {each["id"] for listed in (choice["logits"], *choice["layers"]) for each in listed}
    steps = facts["search"]["steps"]
    named |= {each["ids"][-1] for step in steps for listed in step.values() for each in listed}
    endings = (each for step in steps for each in step["ended"])
    for each in nlargest(RANKED, endings, itemgetter("score")):
        each["labels"] = each_readable(token_bytes(each["ids"], True))
    labels = {
        "names": {id: alone(*token_bytes([id], True)) for id in named},
        "labels": {
            side: each_readable(token_bytes(ids, side != "source"))
            for side, ids in facts["ids"].items()
        },
    }
    script = Html("\n".join(asset(f"explain/{name}.js") for name in SCRIPTS))
    for dtype in "<f4", "<f2":  # half precision only if the page needs it to fit
        stored = _as_json({**facts, **labels, "halved": dtype == "<f2"}, dtype)
        data = tag("script", stored, id="facts", type="text/json")
        blocks = [tag("style", asset("explain/style.css")), data, tag("script", script)]
        page = page_of("Why this translation?", blocks)
        if (size := len(page.encode(errors="replace"))) < MAX_BYTES:
            return page
    raise InputError(
        f"with this model, {len(facts['ids']['source'])} + {len(facts['ids']['read'])} tokens make "
        f"a page of {size / 1e6:.0f} MB, and the limit is {MAX_BYTES / 1e6:.0f} MB; "
        "give a shorter sentence"
    )


def _as_json(value: Any, dtype: str) -> Html:
    """Each array is stored once, although one stage's result is the next one's input."""
    arrays: dict[bytes, int] = {}

    def place(array: Any) -> dict[str, Any]:
        index = arrays.setdefault(np.asarray(array, dtype).tobytes(), len(arrays))
        return {"shape": array.shape, "index": index}

    facts = json.dumps(value, default=place)
    packed = json.dumps([base64.b64encode(raw).decode() for raw in arrays])
    return Html(f"[{facts}, {packed}]".replace("<", "\\u003c"))  # so no text can end the script
