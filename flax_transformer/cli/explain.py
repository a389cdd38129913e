from pathlib import Path
from typing import Annotated

import typer

import flax_transformer as ft
from flax_transformer.cli.languages import From, To, load_directed
from flax_transformer.cli.options import Run
from flax_transformer.errors import note


def command(
    run: Run,
    text: Annotated[str, typer.Argument(help="The sentence to translate.")],
    target: Annotated[
        str | None, typer.Option(help="Follow this translation, and see where the model disagrees.")
    ] = None,
    source_language: From = None,
    target_language: To = None,
    out: Annotated[Path, typer.Option(help="The page to write.", metavar="PAGE.html")] = Path(
        "explain.html"
    ),
) -> None:
    """Show why each word of a translation was written, down to the numbers."""
    from flax_transformer.plots.page import check_destination

    check_destination(out)
    ft.tune_process()
    from flax_transformer.explaining.explanation import explain_sentence

    translator = load_directed(run, source_language, target_language)
    print(explain_sentence(translator, text, target, progress=note).save(out))
