"""The checks in order, from single operations to decoding.

Each stage relies on those before it, so the first check that fails is where the fault is.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from flax_transformer.parity.report import Check, Report
from flax_transformer.parity.twin import decoding, steps, third_party, values
from flax_transformer.parity.twin.lockstep import GENTLE_RECIPE, RECIPE, STEPS, Lockstep, long_run
from flax_transformer.parity.twin.precision import threads_for
from flax_transformer.parity.twin.subject import SMALL, Subject, miniature

# Above this many parameters, two float64 optimizers no longer fit an ordinary machine's memory.
LARGE = 100_000_000


class Stage(NamedTuple):
    title: str
    checks: list[Check]  # none, if the stage does not apply; the note then says why
    note: str = ""
    run: Lockstep | None = None


def run_stages(subject: Subject, finished: Callable[[Stage], None] = lambda stage: None) -> Report:
    """Go on until a stage fails. `finished` hears of each one as it ends."""
    checks: list[Check] = []
    notes: list[str] = []
    with threads_for(subject.size):
        for stage in stages(subject):
            finished(stage)
            checks += stage.checks
            notes += [stage.note] if stage.note else []
            if not all(check.ok for check in stage.checks):
                notes.append(f'The stage "{stage.title}" failed, so no later one was run.')
                break
    return Report(checks, notes)


def stages(subject: Subject) -> Iterator[Stage]:
    """They run as they are asked for, so that a failure spares the later ones."""
    both = ("float64", "float32")
    yield Stage("weights", values.check_transfer(subject))
    for precision in both:
        yield Stage(f"values in {precision}", values.check_values(subject, precision))
    yield Stage("logits in bf16", values.check_bf16(subject))
    for precision in both:
        yield Stage(f"gradients in {precision}", values.check_gradients(subject, precision))

    # This stage is reported last, but whether it applies tells if the layers are the classic ones.
    stock = _if_it_applies("torch.nn.Transformer", lambda: third_party.check_torch_layers(subject))
    small = miniature(subject)
    run = long_run(small, RECIPE if stock.checks else GENTLE_RECIPE)
    start = "fresh weights" if subject.size <= SMALL else "a small model with the same options"
    note = (
        f"AdamW trained {start}: the loss went from {run.flax_losses[0]:.2f} to "
        f"{run.flax_losses[-1]:.2f}, and {run.clipped_steps} of {len(run.flax_losses)} steps "
        "were clipped."
    )
    yield Stage(f"{STEPS} AdamW steps", run.checks, note, run)

    stepped, note = subject, ""
    if subject.size > LARGE:
        stepped, note = small, "The single steps used that small model too, to save memory."
    yield Stage("a step with dropout", steps.check_dropout(stepped), note)
    for precision in both:
        yield Stage(f"the packed step in {precision}", steps.check_packed(stepped, precision))
    yield Stage("fused attention and remat", steps.check_fast_paths(stepped))

    # Random weights seldom end a sentence, so those that have just learned to are used instead.
    learned = not subject.trained and subject.size <= SMALL
    writer = replace(subject, params=run.params, pairs=small.pairs) if learned else subject
    yield Stage("decoding in float64", decoding.check_decoding(writer))
    yield Stage("decoding in float32", decoding.check_translating(writer))

    yield stock
    yield _if_it_applies("transformers' schedule", third_party.check_schedule)


def _if_it_applies(other: str, check: Callable[[], list[Check]]) -> Stage:
    try:
        return Stage(other, check())
    except third_party.NotApplicable as reason:
        return Stage(other, [], f"The comparison with {other} does not apply: {reason}.")
