"""Opening a model, and the pairs to score it on, in the right direction."""

import gc
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import flax_transformer as ft
from flax_transformer.config import DataConfig, gather_settings
from flax_transformer.errors import InputError, note, warn

if TYPE_CHECKING:
    from flax_transformer.data.corpus import Corpus
    from flax_transformer.translator import Translator

From = Annotated[
    str | None, typer.Option("--from", metavar="LANG", help="The source's language, such as en.")
]
To = Annotated[str | None, typer.Option("--to", metavar="LANG", help="The language to write.")]


def load_directed(run: Path, source: str | None, target: str | None) -> "Translator":
    """The model of a run or an export, for these languages."""
    from flax_transformer.translator.translator import uses_jax

    # The collector would search JAX's modules for garbage again and again, and once more at exit.
    gc.disable()
    try:
        if uses_jax(run):
            ft.tune_process()
        translator = ft.load(run)
        gc.freeze()
    finally:
        gc.enable()
    return translator.directed(source, target)


def model_paths(run: Path) -> list[Path]:
    """The files of a run or an export that no output may replace."""
    from flax_transformer import runs
    from flax_transformer.translator.translator import uses_jax

    return runs.own_paths(run) if uses_jax(run) else [run / "model.bin", *run.glob("*.json")]


def load_with_pairs(
    run: Path, pairs: str, source: str | None, target: str | None, settings: dict[str, Any]
) -> tuple["Translator", "Corpus"]:
    """If the options name no direction, the corpus's names choose one of the model's."""
    from flax_transformer import runs
    from flax_transformer.data.directions import Direction, directions_of, open_test_set
    from flax_transformer.data.tokenizing import tasks
    from flax_transformer.translator.translator import uses_jax

    translator = load_directed(run, source, target)
    config = DataConfig(**gather_settings(settings))
    known = translator.directions
    if source or target or len(known) == 1 or Direction() in known:
        corpus = open_test_set(pairs, config, translator.direction)
    else:
        corpus = open_test_set(pairs, config, Direction())
        named = directions_of(corpus)[0]
        if named.name and not _knows(translator, *named) and _knows(translator, *named.back):
            named = named.back
            corpus = open_test_set(pairs, config, named)
        translator = translator.directed(*named)

    note("\n".join(corpus.summary.lines()))
    if told := tasks.describe(translator.tokenizer):
        note(told)
    columns = uses_jax(run) and runs.read_settings(run).get("columns")
    if columns and not config.columns:
        warn(f"the model was trained with --columns {columns}; add that if {pairs} is alike")
    return translator, corpus


def _knows(translator: "Translator", source: str | None, target: str | None) -> bool:
    try:
        translator.directed(source, target)
    except InputError:
        return False
    return True
