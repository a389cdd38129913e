import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from flax_transformer.cli.options import AsJson, with_settings
from flax_transformer.config import (
    READING,
    SETTINGS,
    ModelConfig,
    flag,
    gather_settings,
    settings_of,
)
from flax_transformer.errors import InputError, note, require

MODEL_SETTINGS = [name for name in settings_of(ModelConfig, SETTINGS) if name != "embed_init"]
SPEED_SETTINGS = ["vocab_size", "batch_tokens", "optimizer", "precision", "languages"]


@with_settings([*MODEL_SETTINGS, *READING, *SPEED_SETTINGS, "seed"])
def command(
    run: Annotated[
        Path | None, typer.Argument(metavar="[RUN]", help="By default, a small random model.")
    ] = None,
    speed: Annotated[
        bool,
        typer.Option("--speed", help="Time both frameworks instead, in about three minutes."),
    ] = False,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Train both side by side for this many steps.")
    ] = None,
    data: Annotated[
        list[str] | None, typer.Option(metavar="SRC", help="Use these pairs, not synthetic ones.")
    ] = None,
    as_json: AsJson = False,
    out: Annotated[
        Path | None, typer.Option(metavar="PAGE.html", help="Also draw the results on a page.")
    ] = None,
    **settings: Any,
) -> None:
    """Check that the Flax model and its PyTorch twin compute the same, or time them.

    With --speed and no RUN, the model is the one that `train` would pick for --data.
    """
    require("torch", "compare", "torch")
    chosen = gather_settings(settings)
    own = [name for name in MODEL_SETTINGS if not (speed and name.endswith("dropout"))]
    if run and (fixed := _flags(chosen, [*own, "vocab_size"])):
        raise InputError(f"a RUN has its own settings; leave out {fixed}")
    if not speed and (unused := _flags(chosen, SPEED_SETTINGS)):
        raise InputError(f"only --speed uses {unused}; add --speed, or leave that out")
    if out is not None:
        from flax_transformer.plots.page import check_destination

        check_destination(out)
    # JAX would otherwise take most of a GPU's memory at once, and leave none to PyTorch.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    from flax_transformer.devices.process import tune_process

    tune_process()
    compare: Any
    if speed:
        from flax_transformer.parity.speed.comparison import compare_speed as compare
    else:
        from flax_transformer.parity.twin.stages import compare_twins as compare

    found = compare(run, data or [], chosen, steps)
    # JSON has no NaN or infinity, so they become null.
    fields = json.loads(json.dumps(found.to_dict()), parse_constant=lambda _: None)
    print(json.dumps(fields) if as_json else found)
    if as_json and speed and found.doubt:
        note(found.doubt)
    if out is not None:
        note(f"wrote {found.write_page(out)}")
    if not found.ok:
        raise typer.Exit(1)


def _flags(chosen: dict[str, Any], names: list[str]) -> str:
    return ", ".join(flag(name) for name in names if name in chosen)
