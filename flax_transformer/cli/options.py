"""Command-line options that commands share, and those made from the settings in `config`."""

from collections.abc import Callable, Iterable
from dataclasses import Field, dataclass, fields
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from typer.core import TyperCommand

from flax_transformer import config
from flax_transformer.config import SETTINGS, DataConfig, ModelConfig, flag, option, settings_of
from flax_transformer.planning.quantities import parse_count

Command = Callable[..., None]

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
LengthPenalty = Annotated[
    float | None,
    typer.Option(
        help="A hypothesis's log-probability is divided by its length to this power. "
        "[default: the model's]"
    ),
]
Beam = Annotated[int, typer.Option(help="Hypotheses kept at each step; 1 is greedy.")]
Split = Annotated[
    bool | None,
    typer.Option(
        "--split/--no-split",
        help="Translate a line sentence by sentence. [default: on, but for imported BART, Pegasus]",
    ),
]
Precision = Annotated[
    config.Precision,
    typer.Option(help="Precision of products; auto is bf16 on a processor that has it."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@dataclass
class TrainOptions:
    """What `train` takes beside the settings. Other commands borrow some of these."""

    data: list[str] = option("SRC", "A corpus; may be repeated. [default: builtin:en-zh]")
    valid: list[str] = option("SRC", "Validation pairs; may be repeated. [default: held out]")
    train_only: list[str] = option("SRC", "More pairs, never held out; may be repeated.")
    out: Path = option("RUN", "The run's folder. [default: a new one in runs/]")
    preset: str = option("NAME", f"Start from a recipe: {', '.join(config.PRESETS)}.")
    config: Path = option("FILE.toml", "Settings, as in embed_dim = 256.")
    resume: bool = option("", "Continue the run in --out.")
    init_from: str = option("MODEL", "Fine-tune this model: a run, a folder or a Hub id.")
    coordinator: str = option("HOST:PORT", "Where process 0 listens, in a run of several.")
    num_processes: int = option("N", "Processes in the run, on all hosts. [default: 1, or srun's]")
    process_id: int = option("N", "This process's number, from 0.")


OPTIONS = {each.name: each for each in fields(TrainOptions)} | SETTINGS

SAVING = ("eval_every", "valid_pairs", "keep_by", "patience", "checkpoint_every", "tensorboard")
DEVICES = ("precision", "fused_attention", "remat", "shard_weights", "accumulate")
# The panels of a long --help. An option stands in the first that names it.
PANELS: dict[str, Iterable[str]] = {
    "Usual options": (
        *("data", "out", "minutes", "epochs", "steps"),
        *("valid", "columns", "resume", "init_from", "preset", "config", "seed"),
    ),
    "Several corpora and languages": ("train_only", *config.MIXING),
    "Reading and tokenizing": (*settings_of(DataConfig, SETTINGS), "max_length"),
    "Model": settings_of(ModelConfig, SETTINGS),
    "Batches and optimizer": [name for name in SETTINGS if name not in SAVING + DEVICES],
    "Validation and saving": SAVING,
    "Devices and hosts": (*DEVICES, "coordinator", "num_processes", "process_id"),
}
LONG_HELP = 25  # options


class CommandWithPanels(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        options = {each.name: each for each in self.params if each.param_type_name == "option"}
        if len(options) < LONG_HELP or len(options) < len(self.params):
            return super().format_options(ctx, formatter)
        placed = {name for names in PANELS.values() for name in names}
        own = {"Options": [name for name in options if name not in placed]}
        for title, names in (own | PANELS).items():
            if rows := [
                options.pop(name).get_help_record(ctx) for name in names if name in options
            ]:
                with formatter.section(title):
                    formatter.write_dl(rows)


def with_settings(names: Iterable[str | Field]) -> Callable[[Command], Command]:
    """Give a command an option for each of these. Its `**settings` gets None if not given."""

    def decorate(command: Command) -> Command:
        own = [
            each for each in signature(command).parameters.values() if each.kind != each.VAR_KEYWORD
        ]
        parameters = [*own, *(_option(OPTIONS[it] if isinstance(it, str) else it) for it in names)]
        command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


def _option(declared: Field) -> Parameter:
    name, metavar = declared.name, declared.metadata.get("metavar")
    default = "automatic" if name in config.BY_RULE else declared.default
    if isinstance(default, bool):
        default = "on" if default else "off"
    text = declared.metadata["help"] + ("" if default is None else f" [default: {default}]")
    made = typer.Option(*[flag(name)] * (metavar == ""), help=text, metavar=metavar or None)
    kind: Any = declared.type
    if get_origin(kind) is Literal:
        kind, made.metavar = str, "|".join(get_args(kind))
    elif metavar == "COUNT":  # such as 7B
        kind, made.callback = str, lambda it: it if it is None else parse_count(it, flag(name))
    annotation = Annotated[kind | None, made]  # type: ignore[valid-type]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
