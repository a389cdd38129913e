"""Check a GPU machine from the checkout, with no network: `make gpu-check`.

On a CPU the same checks run at a small size.
"""

import argparse
import itertools
import json
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import flax_transformer as ft
from flax_transformer import device
from flax_transformer.config import TrainConfig
from flax_transformer.data.batches import Layout, PackedBatches, Position, fill_batch, read_from
from flax_transformer.data.builtin import builtin_pairs
from flax_transformer.data.packing import Shape
from flax_transformer.data.tokens import TokenizedPairs
from flax_transformer.model import Transformer
from flax_transformer.planning.counts import training_flops
from flax_transformer.runs import read_metrics
from flax_transformer.training.step import init_params, init_state, train_step

VOCABULARY = 10_000
TUTORIAL = {"embed_dim": 512, "num_layers": 6, "num_heads": 8}
SMALL = {"embed_dim": 32, "num_layers": 1, "num_heads": 2}


def synthetic_pairs(count: int) -> TokenizedPairs:
    """Random ids, about 35 to a sentence, with the two sides' lengths related."""
    rng = np.random.default_rng(0)
    source = rng.lognormal(np.log(31), 0.5, count)
    lengths = np.stack([source, source * rng.lognormal(0, 0.15, count)], 1).clip(2, 128).astype(int)
    sides = ([*rng.integers(5, VOCABULARY, n - 1).tolist(), 2] for n in lengths.ravel())
    return TokenizedPairs.from_ids(list(zip(sides, sides, strict=True)))


def check_learning(small: bool) -> dict[str, Any]:
    """The whole of `train`, on the synthetic English-Chinese corpus."""
    sizes: dict[str, Any] = {"steps": 2000, "embed_dim": 128, "batch_tokens": 4096}
    pairs = builtin_pairs("en-zh")
    if small:
        sizes, pairs = {"steps": 150, "batch_tokens": 256, "lr": 0.01, **SMALL}, pairs[:200]
    with TemporaryDirectory() as folder:
        run = ft.train(pairs, Path(folder) / "run", eval_every=sizes["steps"], **sizes)
        rows = read_metrics(run)
    first, last, bleu = rows[0]["loss"], rows[-1]["loss"], rows[-1]["bleu"]
    learnt = last < 0.6 * first and (small or bleu > 80)
    return {"ok": learnt, "first_loss": first, "last_loss": last, "bleu": bleu}


def check_isolation(model: Transformer, params: dict[str, Any]) -> dict[str, Any]:
    """Changing one sentence must change its own logits, and not one bit of its neighbour's."""
    kept = ([5, 6, 7, 2], [8, 9, 2])
    pairs = TokenizedPairs.from_ids([([10, 2], [11, 2]), ([12, 2], [13, 2]), kept])
    logits = []
    for neighbour in (0, 1):
        batch = fill_batch(pairs, Layout([[neighbour, 2]], Shape(1, 16, 16)), model.config)
        segments = {"src_segments": batch.src_segments, "tgt_segments": batch.tgt_segments}
        logits.append(jax.jit(model.apply)({"params": params}, batch.src, batch.tgt, **segments)[0])
    change = np.abs(logits[0] - logits[1])
    own, leak = float(change[:2].max()), float(change[2:5].max())
    return {"ok": own > 0 and leak == 0, "own_change": own, "leak": leak}


def measure_speed(model: Transformer, params: dict[str, Any], small: bool) -> dict[str, Any]:
    """Real tokens a second, with packing and the transfer to the device included."""
    steps, config = (5, TrainConfig()) if small else (100, TrainConfig(batch_tokens=32_768))
    pairs = synthetic_pairs(500 if small else 60_000)
    layouts = read_from(PackedBatches(pairs.lengths, config.batch_tokens, 0), Position())
    batches = (fill_batch(pairs, layout, model.config) for layout, _ in layouts)
    state, progress = init_state(params, config), np.float32(0.05)

    def timed(count: int) -> tuple[float, int, float]:
        nonlocal state
        began, tokens = time.perf_counter(), 0
        for batch in itertools.islice(batches, count):
            state, metrics = train_step(model, config, state, batch, progress)
            tokens += batch.count_tokens()
        loss = float(metrics.loss)
        return time.perf_counter() - began, tokens, loss

    compile_seconds = timed(1)[0]
    seconds, tokens, loss = timed(steps)
    flops_per_token = training_flops(model.config, pairs.lengths) / int(pairs.lengths.sum())
    return {
        "ok": bool(np.isfinite(loss)),
        "tokens_per_second": tokens / seconds,
        "model_flops_per_second": flops_per_token * tokens / seconds,
        "mean_sentence_tokens": float(pairs.lengths.mean()),
        "compile_seconds": compile_seconds,
    }


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/gpu_check.json"))
    out = parser.parse_args(arguments).out
    device.keep_freed_memory()
    small = jax.default_backend() == "cpu"
    sizes: dict[str, Any] = SMALL if small else TUTORIAL
    model = ft.create_model(VOCABULARY, VOCABULARY, dtype=device.compute_dtype("auto"), **sizes)
    checks = {"learning": check_learning(small)}
    params = init_params(model, 0)
    checks["isolation"] = check_isolation(model, params)
    checks["speed"] = measure_speed(model, params, small)
    result = {
        "ok": all(check["ok"] for check in checks.values()),
        "device": device.describe_device(),
        "precision": jnp.dtype(model.dtype).name,
        "jax": jax.__version__,
        "sizes": sizes,
        **checks,
    }
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps(result, indent=2) + "\n")
    print(out.read_text(), end="")
    return 0 if result["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
