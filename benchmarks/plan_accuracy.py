"""Compare what `plan --data` predicts with what the command that it prints then costs.

    python benchmarks/plan_accuracy.py [--data SRC] [--size NAME ...]

Exits with 1 if a time is off by more than 15%, or a peak memory by more than 30%.
Run it on an idle machine.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SIZES = {
    "small": "--embed-dim 64 --num-layers 1 --steps 600 --batch-tokens 1024",
    "medium": "--embed-dim 128 --num-layers 2 --steps 150 --batch-tokens 2048",
    "large": "--embed-dim 384 --num-layers 3 --steps 20 --batch-tokens 2048",
}
TIME_TOLERANCE, MEMORY_TOLERANCE = 0.15, 0.30


def measure(command: str, out: str) -> tuple[float, int]:
    """The seconds and the peak resident bytes of a `python train.py …` command."""
    _, script, *options = shlex.split(command)
    arguments = [sys.executable, str(ROOT / script), *options, "--out", out]
    began = time.monotonic()
    process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    return time.monotonic() - began, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description="Predicted against measured cost of training.")
    parser.add_argument("--data", default="builtin:en-zh", metavar="SRC")
    parser.add_argument("--size", action="append", choices=SIZES, help="by default, all")
    arguments = parser.parse_args()

    lines = [
        "| size | parameters | steps | planned time | real | error | planned peak | real | error |",
        "| --- |" + " ---: |" * 8,
    ]
    ok = True
    for size in arguments.size or SIZES:
        ask = ["plan", "--json", "--data", arguments.data, *SIZES[size].split()]
        plan = json.loads(subprocess.check_output([sys.executable, "-m", "flax_transformer", *ask]))
        print(size, "predicted:", plan["seconds_by_kind"], file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            seconds, peak = measure(plan["command"], folder)
        late, over = plan["seconds"] / seconds - 1, plan["peak_bytes"] / peak - 1
        ok &= abs(late) <= TIME_TOLERANCE and abs(over) <= MEMORY_TOLERANCE
        lines.append(
            f"| {size} | {plan['params']:,} | {plan['steps']} "
            f"| {plan['seconds']:.1f} s | {seconds:.1f} s | {late:+.0%} "
            f"| {plan['peak_bytes'] / 1e6:,.0f} MB | {peak / 1e6:,.0f} MB | {over:+.0%} |"
        )
    print(*lines, sep="\n")
    sys.exit(0 if ok else 1)


if __name__ == "__main__":
    main()
