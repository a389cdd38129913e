"""The options that choose a direction for a model that knows several."""

from typing import Annotated

import typer

From = Annotated[
    str | None, typer.Option("--from", metavar="LANG", help="The source's language, such as en.")
]
To = Annotated[str | None, typer.Option("--to", metavar="LANG", help="The language to write.")]
