"""Choosing a direction for a model that knows several."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import flax_transformer as ft
from flax_transformer.errors import InputError, note, warn

if TYPE_CHECKING:
    from flax_transformer.data.corpus import Corpus
    from flax_transformer.translator import Translator

From = Annotated[
    str | None, typer.Option("--from", metavar="LANG", help="The source's language, such as en.")
]
To = Annotated[str | None, typer.Option("--to", metavar="LANG", help="The language to write.")]


def load_directed(
    run: Path, source: str | None, target: str | None, corpus: "Corpus | None" = None
) -> "Translator":
    """The run's model for these languages, or else for those that the corpus names."""
    from flax_transformer.data.directions import directions_of
    from flax_transformer.data.tokenizing import tasks

    translator = ft.load(run)
    task = (
        translator.tokenizer.task if isinstance(translator.tokenizer, tasks.TaskTokenizer) else None
    )
    # A prefix that was given with no languages stays, since it may be for these very ones.
    if corpus and task and not (source or target) and (task.target or not task.prefix):
        try:
            translator = translator._directed(*directions_of(corpus)[0])
        except InputError as error:
            warn(f"the corpus's own languages are not used: {error}")
    translator = translator._directed(source, target)
    if corpus and (told := tasks.describe(translator.tokenizer)):
        note(told)
    return translator
