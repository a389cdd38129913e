from pathlib import Path
from typing import Annotated

import typer

from flax_transformer.cli.languages import From, To, load_directed
from flax_transformer.cli.options import Run


def command(
    run: Run,
    text: Annotated[str, typer.Argument(help="The sentence to translate.")],
    target: Annotated[
        str | None, typer.Option(help="Show attention for this translation, not the model's own.")
    ] = None,
    source_language: From = None,
    target_language: To = None,
    out: Annotated[Path, typer.Option(help="The page to write.", metavar="PAGE.html")] = Path(
        "attention.html"
    ),
) -> None:
    """Draw the attention of every layer and head."""
    from flax_transformer.plots.attention import attention_page
    from flax_transformer.plots.page import check_destination

    check_destination(out)
    maps = load_directed(run, source_language, target_language).attention_maps(text, target)
    print(attention_page(maps, out, given_target=target is not None))
