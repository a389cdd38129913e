"""Real tokens a second in fine-tuning, beside transformers' Seq2SeqTrainer.

    python -m benchmarks.fine_tuning train.en,train.de --prefix "translate English to German: "

All get the token ids, batch size and precision of `train --minutes 10`. The stock trainer keeps the
checkpoint's dropout and glibc's defaults. The tuned one gets our dropout and our settings of glibc,
and is also timed with peft's LoRA.
"""

import argparse
import statistics
from contextlib import ExitStack, closing
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

from flax_transformer.jobs.prepare import on_top_of, prepare
from flax_transformer.jobs.request import Request
from flax_transformer.jobs.setup import make_stepper, new_state

from benchmarks import stepping
from benchmarks.harness import ROOT, for_peers, peer, ratio, table_of, take_turns
from flax_transformer import tune_process
from flax_transformer.data.batches import Position
from flax_transformer.data.tokenizing.extension import grown
from flax_transformer.devices.hardware import detect
from flax_transformer.devices.speed import training_rate
from flax_transformer.errors import InputError
from flax_transformer.interop.convert import open_pretrained
from flax_transformer.jobs.defaults import fine_tuning_settings

RANKS = {"all weights": None, "LoRA, rank 16": 16}


def compare(
    data: str, name: str, prefix: str | None, python: str, rounds: int, seconds: float
) -> dict[str, list[float]]:
    """Each round's speed, by who trains and what."""
    base, bf16, turns = open_pretrained(name), detect().precision("auto") == "bf16", {}
    with TemporaryDirectory() as folder, ExitStack() as stack:
        for what, rank in RANKS.items():
            chosen: dict[str, Any] = {"minutes": 10, "prefix": prefix, "lora": rank}
            chosen = fine_tuning_settings(base.params, None, on_top_of(base.config, chosen))
            request = Request([data], [], chosen, name)
            prepared = prepare(request, training_rate(detect()), base.tokenizer)
            params = grown(base.params, base.tokenizer, prepared.tokenizer, prepared.model)
            stepper = make_stepper(prepared, new_state(prepared, params))
            if rank:
                stepper.freeze(params)
            shape = prepared.batches.shapes[0]  # a second one is for under 1% of the pairs
            feed = stepper.feed(prepared.pairs, prepared.batches, Position())
            usual = (it for it in stack.enter_context(closing(feed)) if it.shape == shape)
            stepping.warm_up(stepper, usual, [shape])
            stepping.speed(stepper, usual, 0)  # the heap is still growing in a second step
            turns[f"ours/{what}"] = partial(stepping.speed, stepper, usual, seconds)

            alike = for_peers(prepared) | {"name": name, "folder": folder, "bf16": bf16}
            alike |= {"slots": prepared.train.batch_tokens, "lora": rank}
            for tuned in (True,) if rank else (True, False):
                start = peer(python, "seq2seq", "Seq2Seq", tuned, tuned=tuned, **alike)
                contender = f"tuned/{what}" if tuned else "stock"
                turns[contender] = partial(stack.enter_context(start), "turn", seconds)
        return take_turns(turns, rounds)


def report(speeds: dict[str, list[float]]) -> str:
    def row(what: str) -> dict[str, str]:
        ours, tuned = speeds[f"ours/{what}"], speeds[f"tuned/{what}"]
        return {
            "trained": what,
            "our tokens/s": f"{statistics.median(ours):,.0f}",
            "tuned Seq2SeqTrainer": ratio(ours, tuned).show(),
            "tuned, all weights": ratio(ours, speeds["tuned/all weights"]).show(),
            "stock, all weights": ratio(ours, speeds["stock"]).show(),
        }

    return table_of([row(what) for what in RANKS])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", help="a corpus, as --data takes it")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--prefix")
    parser.add_argument("--peers", default=str(ROOT / ".venv-peers/bin/python"), metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="of each turn")
    given = parser.parse_args()
    tune_process()
    try:
        speeds = compare(
            given.data, given.model, given.prefix, given.peers, given.rounds, given.seconds
        )
    except InputError as error:
        parser.error(str(error))
    print(report(speeds))


if __name__ == "__main__":
    main()
