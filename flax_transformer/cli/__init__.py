"""The command line. Each command is a module here, with a function `command`.

A command imports JAX, PyTorch and the like inside that function, so `--help` answers at once.
"""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, Any

import typer

from flax_transformer import __version__
from flax_transformer.cli.options import CommandWithPanels
from flax_transformer.errors import InputError, LostContact, note

COMMANDS = (
    "train",
    "translate",
    "evaluate",
    "score",
    "serve",
    "data",
    "clean",
    "trace",
    "compare",
    "explain",
    "attention",
    "report",
    "export",
    "import_",
    "plan",
)

app = typer.Typer(
    help="Train, run, check and inspect Transformer translation models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _name in COMMANDS:
    _command = import_module(f"{__name__}.{_name}").command
    _summary = _command.__doc__.partition("\n")[0]  # or it would be cut to fit one line
    app.command(_name.rstrip("_"), cls=CommandWithPanels, short_help=_summary)(_command)


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        print(f"flax-transformer {__version__}")
        raise typer.Exit


class _TolerantStderr(io.FileIO):
    """A stderr that carries on when its terminal or its reader is gone."""

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError:
            return len(content)


def main(args: Sequence[str] | None = None) -> None:
    """Exit with 0 when done, 1 when a comparison failed, and 2 on bad input or usage."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a code page lacks most characters
    if sys.stderr is sys.__stderr__ and os.name == "posix":
        raw = (
            _TolerantStderr(2, "w", closefd=False)
            if sys.stderr
            else _TolerantStderr(os.devnull, "w")
        )
        sys.stderr = io.TextIOWrapper(raw, errors="backslashreplace", write_through=True)
    try:
        app(args, prog_name="flax-transformer")
    except (InputError, OSError) as error:
        note(f"error: {error}")
        if isinstance(error, LostContact):
            os._exit(2)
        sys.exit(2)
