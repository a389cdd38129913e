"""Command-line options that commands share, and those made from the settings in `config`."""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from flax_transformer.config import SETTINGS

Command = Callable[..., None]

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
LengthPenalty = Annotated[
    float,
    typer.Option(help="A hypothesis's log-probability is divided by its length to this power."),
]


def with_settings(names: Iterable[str]) -> Callable[[Command], Command]:
    """Give a command an option for each named setting. Its `**settings` gets None if not given."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        parameters = [*own, *map(_option, names)]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


def _option(name: str) -> inspect.Parameter:
    declared = SETTINGS[name]
    kinds = get_args(declared.type) or (declared.type,)
    kind: Any = kinds[0]
    metavar = None
    if get_origin(declared.type) is Literal:
        kind, metavar = str, "|".join(kinds)
    option = typer.Option(help=declared.metadata["help"], metavar=metavar, show_default=False)
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, option],
    )
