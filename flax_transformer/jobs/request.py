"""What the user asked of `train`, or what a resumed run was asked when it began."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flax_transformer import runs
from flax_transformer.config import BUDGETS, SETTINGS, flag
from flax_transformer.data.readers.sources import absolute_source
from flax_transformer.errors import InputError

DEFAULT_CORPUS = "builtin:en-zh"
GIVEN_IN_PYTHON = "(pairs given in Python)"
# These change the result by rounding at most.
FREE_ON_RESUME = ("checkpoint_every", "tensorboard", "shard_weights", "remat", "fused_attention")


@dataclass(frozen=True)
class Request:
    """What the user asked for. The last four fields are filled in once the corpus is read."""

    data: list[Any]
    valid: list[Any]
    chosen: dict[str, Any]
    init_from: str | Path | None = None
    settings: dict[str, Any] | None = None
    fingerprint: str | None = None  # of the training and validation pairs
    held_out: str | None = None  # the latter's positions; format 1 recorded none
    checksums: dict[str, int] | None = None  # of the config and tokenizer, should the weights go

    def record(self) -> dict[str, Any]:
        """As JSON, with paths that hold from any working directory."""

        def named(sources: list[Any]) -> list[str]:
            return [
                absolute_source(str(each)) if isinstance(each, str | Path) else GIVEN_IN_PYTHON
                for each in sources
            ]

        origin = self.init_from and _place_of(self.init_from)
        places = {"data": named(self.data), "valid": named(self.valid), "init_from": origin}
        return vars(self) | places


def begun(run: Path, request: Request) -> Request:
    """Record a new run. From here on, --resume works after a crash."""
    check_has_base(request.chosen, bool(request.init_from))
    request = replace(request, data=request.data or [DEFAULT_CORPUS])
    runs.write_record(run, request.record())
    return request


def resumed(run: Path, request: Request) -> Request:
    """The run's own request. Data may have moved, since its fingerprint is checked later."""
    saved = Request(**runs.read_record(run))
    before = saved.chosen
    if saved.settings:  # a run from before a setting existed has that setting's default
        before = {name: field.default for name, field in SETTINGS.items()} | saved.settings | before
    free = {name: value for name, value in request.chosen.items() if name in FREE_ON_RESUME}
    free |= _larger_budget(before, request.chosen)
    changes = [
        f"{flag(name)} {value} (was {before.get(name) if name in before else 'not set'})"
        for name, value in request.chosen.items()
        if name not in free and value != before.get(name) and (name, value) != ("precision", "auto")
    ]
    base = request.init_from
    if base and saved.init_from not in (str(base), str(Path(base).absolute())):
        changes.append(f"--init-from {request.init_from} (was {saved.init_from or 'not set'})")
    if changes:
        raise InputError(
            f"a resumed run keeps its settings, but these changed: {', '.join(changes)}. Leave "
            f"them out, or start a new run with --init-from {run}"
        )
    data, valid = request.data or saved.data, request.valid or saved.valid
    if any(isinstance(each, str) and each == GIVEN_IN_PYTHON for each in data + valid):
        raise InputError(f"{run} was trained on pairs given in Python; give the same ones again")
    settings = saved.settings and saved.settings | free
    chosen = {name: value for name, value in (saved.chosen | free).items() if value is not None}
    return replace(saved, data=data, valid=valid, chosen=chosen, settings=settings)


def request_behind(model: str | Path) -> Request | None:
    """What was asked of the run that made `model`; None if it was not trained here."""
    try:
        return Request(**runs.read_record(runs.find_run(model)))
    except InputError:
        return None


def budget_of(settings: Mapping[str, Any]) -> dict[str, float]:
    return {name: settings[name] for name in BUDGETS if settings.get(name)}


def check_has_base(chosen: Mapping[str, Any], has_base: bool) -> None:
    if chosen.get("lora") and not has_base:
        raise InputError(
            "--lora trains updates to a model that exists; name that with `train --init-from`, "
            "or leave out --lora"
        )


def _larger_budget(before: Mapping[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """A limit that the run has is raised, and its other one stays. A new kind replaces them."""
    old, new = budget_of(before), budget_of(chosen)
    for name in new:
        if new[name] < old.get(name, 0):
            raise InputError(
                f"{flag(name)} {new[name]} is less than this run's {old[name]}, and --resume can "
                "only raise a budget; leave it out, or start a new run with --init-from"
            )
    return new if new.keys() <= old.keys() else dict.fromkeys(BUDGETS) | new


def _place_of(model: str | Path) -> str:
    """A folder's whole path, or a Hub id as it is."""
    return str(Path(model).absolute() if Path(model).exists() else model)
