"""Check a GPU machine from the checkout, with no network: `make gpu-check`.

On a CPU the same checks run at a small size. Each result is written as soon as it is known.
"""

import argparse
import json
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np
import optax

import flax_transformer as ft
from flax_transformer import tune_process
from flax_transformer.config import T5_FORM, ModelConfig
from flax_transformer.data.batches import Batch, Layout, fill_batch
from flax_transformer.data.packing import Shape
from flax_transformer.data.synthetic.corpora import builtin_pairs
from flax_transformer.data.tokenizing.tokens import TokenizedPairs
from flax_transformer.devices.cards import CARDS
from flax_transformer.devices.cuda import unused_gpu
from flax_transformer.devices.hardware import detect
from flax_transformer.fast.attention import Kernel
from flax_transformer.fast.model import FastPaths, FastTransformer
from flax_transformer.fast.training.loss import batch_loss
from flax_transformer.model import init_params
from flax_transformer.runs import read_metrics

CHECKS = ("learning", "attention", "parity", "speed")
SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"embed_dim": 32, "num_layers": 1, "num_heads": 2, "vocab_size": 500},
    "base": {"embed_dim": 512, "num_layers": 6, "num_heads": 8, "vocab_size": 10_000},
}
KERNEL_TOLERANCE = 5e-2  # of the gradient's norm; bf16 keeps 8 bits


def synthetic_pairs(count: int) -> list[tuple[str, str]]:
    """Random words, about 35 tokens to a sentence, with the two sides' lengths related."""
    rng = np.random.default_rng(0)
    words = np.array(["".join(word) for word in rng.choice(list("abcdefghijklmnop"), (5000, 4))])
    source = rng.lognormal(np.log(30), 0.5, count)
    lengths = np.stack([source, source * rng.lognormal(0, 0.15, count)], 1).clip(2, 120).astype(int)
    sides = (" ".join(rng.choice(words, length)) for length in lengths.ravel())
    return list(zip(sides, sides, strict=True))


def check_learning(run: Path, size: str) -> dict[str, Any]:
    """The whole of `train`, on the synthetic English-Chinese corpus."""
    pairs = builtin_pairs("en-zh")
    settings: dict[str, Any] = {"steps": 2000, "batch_tokens": 4096}
    if size == "tiny":
        pairs, settings = pairs[:900], {"steps": 500, "batch_tokens": 256, "lr": 0.01}
    settings |= SIZES[size]
    rows = read_metrics(ft.train(pairs, run, eval_every=settings["steps"], **settings))
    first, last, bleu = rows[0]["loss"], rows[-1]["loss"], rows[-1]["bleu"]
    learnt = last < 0.6 * first and (size == "tiny" or bleu > 80)
    return {"ok": learnt, "first_loss": first, "last_loss": last, "bleu": bleu}


def check_attention() -> dict[str, Any]:
    """On each path, a sentence changes not one bit of its neighbour, and the gradients agree."""
    dtype = detect().dtype("auto")
    sizes = ft.create_model(20, 20, embed_dim=128, num_layers=1, num_heads=2, **T5_FORM).config
    plain = FastTransformer(sizes, dtype)
    kernel: Kernel = "cudnn" if detect().has_cudnn("auto", 64) else "xla"
    params, kept = init_params(plain, 0), ([5, 6, 7, 2], [8, 9, 2])
    pairs = TokenizedPairs.from_ids([([10, 2], [11, 2]), ([12, 2], [13, 2]), kept])
    batches = [fill_batch(pairs, Layout([[i, 2]], Shape(2, 15, 17)), plain.config) for i in (0, 1)]

    @jax.jit(static_argnums=0)
    def run(model: Any, params: Any, batch: Batch) -> tuple[jax.Array, Any]:
        segments = batch.src_segments, batch.tgt_segments
        logits = model.apply({"params": params}, batch.src, batch.tgt, False, *segments)
        return logits[0], jax.grad(batch_loss, 1)(model, params, batch, 0.1)

    leaks, gradients, own_changes = {}, [], []
    for name, model in {"own": plain, kernel: plain.clone(fast=FastPaths(kernel))}.items():
        (first, gradient), (second, _) = (run(model, params, batch) for batch in batches)
        change = np.abs(first - second)
        leaks[name] = float(change[2:5].max())
        own_changes.append(change[:2].max())
        gradients.append(gradient)
    error = float(optax.tree.norm(optax.tree.sub(*gradients)) / optax.tree.norm(gradients[0]))
    ok = all(own_changes) and not any(leaks.values()) and error < KERNEL_TOLERANCE
    return {"ok": ok, "leak": leaks, "gradient_error": error}


def check_parity() -> dict[str, Any]:
    from flax_transformer.parity.twin.stages import run_stages
    from flax_transformer.parity.twin.subject import SMALL_MODEL, fresh_subject

    report = run_stages(fresh_subject(ModelConfig(**SMALL_MODEL))).to_dict()
    return report | {"checks": len(report["checks"])}


def measure_speed(size: str) -> dict[str, Any]:
    """Training and decoding beside PyTorch, as `compare --speed` measures them."""
    from flax_transformer.parity.speed.comparison import compare_speed

    pairs, tokens, steps = (500, 512, 10) if size == "tiny" else (60_000, 32_768, None)
    settings = SIZES[size] | {"batch_tokens": tokens}
    result = compare_speed(None, [synthetic_pairs(pairs)], settings, steps).to_dict()
    kind = jax.local_devices()[0].device_kind.lower()
    if names := [name for name in CARDS if all(part in kind for part in name.split("-"))]:
        rate = result["flops_per_token"] * result["flax"]["tokens_per_second"]
        result["share_of_peak"] = rate / (CARDS[max(names, key=len)].peak_tflops * 1e12)
    return result


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/gpu_check.json"))
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=CHECKS)
    options = parser.parse_args(arguments)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch needs the GPU too
    tune_process()
    if problem := unused_gpu():
        parser.error(f"{problem}. To check the CPU, set JAX_PLATFORMS=cpu")
    size = "tiny" if jax.default_backend() == "cpu" else "base"
    result: dict[str, Any] = {
        "ok": True,
        "device": detect().name,
        "precision": detect().precision("auto"),
        "jax": jax.__version__,
        "sizes": SIZES[size],
    }
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as folder:
        checks: dict[str, Callable[[], dict[str, Any]]] = {
            "learning": lambda: check_learning(Path(folder, "run"), size),
            "attention": check_attention,
            "parity": check_parity,
            "speed": lambda: measure_speed(size),
        }
        for name in options.only:
            try:
                result[name] = checks[name]()
            except Exception as error:  # time on a GPU is dear, so the other checks still run
                traceback.print_exc()
                result[name] = {"ok": False, "error": repr(error)}
            result["ok"] &= result[name].get("ok", True)
            options.out.write_text(json.dumps(result, indent=2) + "\n")
    print(options.out.read_text(), end="")
    return 0 if result["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
