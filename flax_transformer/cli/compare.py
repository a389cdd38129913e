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


@with_settings([*MODEL_SETTINGS, *READING, "seed"])
def command(
    run: Annotated[
        Path | None, typer.Argument(metavar="[RUN]", help="By default, a small random model.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Also train both in lockstep for this many steps.")
    ] = None,
    data: Annotated[
        list[str] | None, typer.Option(metavar="SRC", help="Use these pairs, not synthetic ids.")
    ] = None,
    as_json: AsJson = False,
    out: Annotated[
        Path | None, typer.Option(metavar="PAGE.html", help="Also draw the errors on a page.")
    ] = None,
    **settings: Any,
) -> None:
    """Check that the Flax model and its PyTorch twin compute the same, and name any difference."""
    require("torch", "compare", "torch")
    chosen = gather_settings(settings)
    if run is not None and (fixed := [flag(name) for name in MODEL_SETTINGS if name in chosen]):
        raise InputError(f"a RUN has its own settings; leave out {', '.join(fixed)}")
    if out is not None:
        require("plotly", "compare --out")
        from flax_transformer.plots.page import check_destination

        check_destination(out)
    # JAX would otherwise take most of a GPU's memory at once, and leave none to PyTorch.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    from flax_transformer.devices.process import tune_process
    from flax_transformer.parity.twin.comparison import compare_twins

    tune_process()
    found = compare_twins(run, data or [], steps, chosen)
    print(json.dumps(found.to_dict()) if as_json else found)
    if out is not None:
        from flax_transformer.plots.parity import parity_page

        note(f"wrote {parity_page(found.report.checks, found.lockstep, out)}")
    if not found.report.ok:
        raise typer.Exit(1)
