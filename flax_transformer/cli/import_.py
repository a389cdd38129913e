from pathlib import Path
from typing import Annotated

import typer

from flax_transformer.cli.languages import From, To
from flax_transformer.errors import note


def command(
    source: Annotated[
        str,
        typer.Argument(metavar="FOLDER_OR_HUB_ID", help="A checkpoint, or what `export` wrote."),
    ],
    out: Annotated[Path, typer.Option(metavar="RUN", help="A new or empty folder for the run.")],
    source_language: From = None,
    target_language: To = None,
    prefix: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Text that goes before every source.")
    ] = None,
) -> None:
    """Turn a checkpoint of transformers, or an export, into a run."""
    from flax_transformer.data.directions import Direction
    from flax_transformer.interop.convert import import_model

    verdict = import_model(source, out, Direction(source_language, target_language), prefix)
    for line in verdict.lines:
        note(line)
    if not verdict.ok:
        note(f"error: the imported model differs from {source}, so {out} was not written")
        raise typer.Exit(1)
    print(out)
