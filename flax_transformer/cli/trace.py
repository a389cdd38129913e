import json
from pathlib import Path
from typing import Annotated, Any

import typer

from flax_transformer.cli.options import AsJson
from flax_transformer.errors import note, require

SOURCES = {"flax": "Flax", "torch": "PyTorch", "notebook": "notebook"}


def command(
    as_json: AsJson = False,
    out: Annotated[
        Path | None, typer.Option(metavar="PAGE.html", help="Also write a walk-through page.")
    ] = None,
) -> None:
    """Follow one tiny layer through Flax, PyTorch and a notebook worked by hand."""
    require("torch", "trace", "torch")
    from flax_transformer.parity.trace import trace

    steps = trace()
    first = next((step.name for step in steps if not step.ok), None)
    if out is not None:
        from flax_transformer.plots.trace import trace_page

        note(f"wrote {trace_page(steps, out)}")
    if as_json:
        tensors = {key: {it.name: _as_lists(getattr(it, key)) for it in steps} for key in SOURCES}
        print(json.dumps({"ok": not first, "first_difference": first, **tensors}))
    else:
        notebook, frameworks = (max(step.checks[i].error for step in steps) for i in (0, 1))
        print(*map(_side_by_side, steps), sep="\n\n", end="\n\n")
        print("The notebook is the worked example in flax_transformer/parity/notebook_trace.json.")
        print(f"Largest difference from it: {notebook:.4f}; between frameworks: {frameworks:.1e}.")
        print(f"First difference: {first}." if first else f"All {len(steps)} tensors agree.")
    if first:
        raise typer.Exit(1)


def _as_lists(tensor: Any) -> Any:
    """JSON has no infinity, so a masked cell is the string "-inf"."""
    if tensor.ndim:
        return [_as_lists(part) for part in tensor]
    return float(tensor) if abs(tensor) < float("inf") else str(tensor)


def _side_by_side(step: Any) -> str:
    blocks = []
    for key, title in SOURCES.items():
        rows = getattr(step, key).reshape(-1, getattr(step, key).shape[-1])
        lines = [" ".join(f"{value:z5.2f}" for value in row) for row in rows]
        blocks.append([line.ljust(max(map(len, lines))) for line in (title, *lines)])
    shape = "×".join(map(str, step.notebook.shape))
    heading = f"{step.name} [{shape}]: {step.formula}" + ("" if step.ok else "  DIFFERS")
    return "\n".join([heading, *("  |  ".join(row).rstrip() for row in zip(*blocks, strict=False))])
