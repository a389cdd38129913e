"""What the user asked of `train`, or what a resumed run was asked when it began."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flax_transformer import runs
from flax_transformer.config import flag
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

        origin = self.init_from and str(Path(self.init_from).absolute())
        places = {"data": named(self.data), "valid": named(self.valid), "init_from": origin}
        return vars(self) | places


def begun(run: Path, request: Request) -> Request:
    """Record a new run. From here on, --resume works after a crash."""
    request = replace(request, data=request.data or [DEFAULT_CORPUS])
    runs.write_record(run, request.record())
    return request


def resumed(run: Path, request: Request) -> Request:
    """The run's own request. Data may have moved, since its fingerprint is checked later."""
    saved = Request(**runs.read_record(run))
    before = (saved.settings or {}) | saved.chosen
    free = {name: value for name, value in request.chosen.items() if name in FREE_ON_RESUME}
    changes = [
        f"{flag(name)} {value} (was {before.get(name) if name in before else 'not set'})"
        for name, value in request.chosen.items()
        if name not in free and value != before.get(name) and (name, value) != ("precision", "auto")
    ]
    if request.init_from and str(Path(request.init_from).absolute()) != saved.init_from:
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
    return replace(saved, data=data, valid=valid, chosen=saved.chosen | free, settings=settings)
