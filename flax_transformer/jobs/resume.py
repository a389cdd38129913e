"""What `--resume` may change about a run that has begun."""

from dataclasses import replace
from pathlib import Path

from flax_transformer import runs
from flax_transformer.config import BUDGETS, CORPORA, READING, Choices, Request, Settings, flag
from flax_transformer.errors import InputError
from flax_transformer.runs.record import GIVEN_IN_PYTHON

# These change the result by rounding at most. The pairs' fingerprint checks how they are read.
FREE = ("checkpoint_every", "tensorboard", "shard_weights", "remat", "fused_attention", *READING)


def resumed_record(run: Path, asked: Request) -> runs.Record:
    """The run's own record, with the few changes that a resume may ask for."""
    record = runs.read_record(run)
    first, resolved = record.request, record.resolved
    before = {**(resolved.settings.table() if resolved else {}), **first.chosen.values}
    changes = {name: value for name, value in asked.chosen.values.items() if name in FREE}
    changes |= _larger_budget(Choices(before), asked.chosen)

    refused = [
        f"{flag(name)} {value} (was {before.get(name, 'not set')})"
        for name, value in asked.chosen.values.items()
        if name not in changes
        and value != before.get(name)
        and (name, value) != ("precision", "auto")
    ]
    base = asked.init_from
    if base and first.init_from not in (str(base), str(Path(base).absolute())):
        refused.append(f"--init-from {base} (was {first.init_from or 'not set'})")
    if refused:
        raise InputError(
            f"a resumed run keeps its settings, but these changed: {', '.join(refused)}. Leave "
            f"them out, or start a new run with --init-from {run}"
        )

    chosen = {name: it for name, it in {**first.chosen.values, **changes}.items() if it is not None}
    moved = {name: getattr(asked, name) for name in CORPORA if getattr(asked, name)}
    request = replace(first, chosen=Choices(chosen), **moved)
    sources = request.data + request.valid + request.train_only
    if any(isinstance(each, str) and each == GIVEN_IN_PYTHON for each in sources):
        raise InputError(f"{run} was trained on pairs given in Python; give the same ones again")
    if resolved:
        resolved = replace(
            resolved, settings=Settings.from_table(resolved.settings.table() | changes)
        )
    return runs.Record(request, resolved)


def _larger_budget(before: Choices, asked: Choices) -> dict[str, float | None]:
    """A limit that the run has is raised, and its other one stays. A new kind replaces them."""
    old, new = ({it: side.get(it) for it in BUDGETS if side.get(it)} for side in (before, asked))
    for name in new:
        if new[name] < old.get(name, 0):
            raise InputError(
                f"{flag(name)} {new[name]} is less than this run's {old[name]}, and --resume can "
                "only raise a budget; leave it out, or start a new run with --init-from"
            )
    return new if new.keys() <= old.keys() else dict.fromkeys(BUDGETS) | new
