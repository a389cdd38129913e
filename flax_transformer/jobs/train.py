"""Training in a run's folder: prepare the data, restore or start the state, loop, and report."""

from dataclasses import replace
from pathlib import Path

from flax_transformer import runs
from flax_transformer.data.batches import Position
from flax_transformer.data.tokenizing.extension import grown
from flax_transformer.devices.cuda import warn_of_unused_gpu
from flax_transformer.devices.hardware import detect
from flax_transformer.devices.memory import (
    explaining_memory,
)
from flax_transformer.devices.process import check_not_forked
from flax_transformer.devices.speed import training_rate
from flax_transformer.errors import InputError, note, warn
from flax_transformer.fast.training.stepper import LESS_MEMORY
from flax_transformer.interop.convert import open_pretrained
from flax_transformer.jobs import reporting, workers
from flax_transformer.jobs.defaults import fine_tuning_settings
from flax_transformer.jobs.prepare import Prepared, on_top_of, prepare
from flax_transformer.jobs.request import Request, budget_of, request_behind
from flax_transformer.jobs.seen import sentences_after, sentences_seen
from flax_transformer.jobs.setup import make_loop, make_stepper, new_state
from flax_transformer.jobs.upgrade import upgraded
from flax_transformer.training.budget import LoopState, extend
from flax_transformer.training.checkpoints import has_checkpoint, restore_checkpoint
from flax_transformer.training.lora import merged
from flax_transformer.training.signals import deferred_stop
from flax_transformer.training.state import TrainState, blank_state


@explaining_memory(LESS_MEMORY)
def train_in(run: Path, request: Request, started: float) -> None:
    """`started` is when the command began, by `time.monotonic`."""
    check_not_forked()
    warn_of_unused_gpu()
    _check_saved_model(run)
    base = (
        open_pretrained(request.init_from) if request.init_from and not request.settings else None
    )
    request, prepared = _prepare(run, request, base)
    reporting.announce(run, prepared)

    with deferred_stop() as stop:
        arrays, state = _restore(run, prepared) or _start(run, prepared, base)
        del base
        _fit_budget(run, prepared, state)
        runs.write_record(run, request.record())
        position = None if state.finished else Position(state.epoch, state.batch)
        workers.brief(run, request, prepared.tokenizer, position)
        if not state.finished:
            stepper = make_stepper(prepared, arrays, stop, run)
            del arrays
            loop = make_loop(run, prepared, stepper, state, started)
            loop.train(prepared.pairs, prepared.batches, prepared.concatenation)
            reporting.sum_up(run, prepared, state)
        reporting.write_report(run)


def _check_saved_model(run: Path) -> None:
    """Training writes over the model, so that must be sound, and have its checkpoints."""
    if (run / runs.CONFIG).is_file():
        runs.read_config(run)
    if runs.has_weights(run):
        runs.load_model(run)
        if not has_checkpoint(run / runs.STATE):
            raise InputError(
                f"{run / runs.STATE} is missing or empty, and training from step 0 would replace "
                f"the model; restore that folder, or start a new run with --init-from {run}"
            )


def _prepare(run: Path, request: Request, base: runs.SavedModel | None) -> tuple[Request, Prepared]:
    """When a run first starts, also fix its settings, precision and tokenizer for good."""
    precision = detect().precision(request.chosen.get("precision", "auto"))
    chosen, tokenizer, seen = request.chosen | {"precision": precision}, None, None
    if request.settings:
        runs.verify_architecture(run, request.checksums or {})
        tokenizer, request = runs.read_tokenizer(run), upgraded(run, request)
    elif base and request.init_from:
        chosen, tokenizer = on_top_of(base.settings, chosen), base.tokenizer
        chosen = fine_tuning_settings(base.params, request_behind(request.init_from), chosen)
        seen = sentences_seen(request.init_from)
    prepared = prepare(replace(request, chosen=chosen), training_rate(detect()), tokenizer, seen)
    if not request.settings:
        runs.write_architecture(run, prepared.saved, prepared.tokenizer)
        runs.write_sentences(run, sentences_after(prepared.split.training, seen))
    request = replace(prepared.request, chosen=request.chosen, settings=prepared.settings)
    return replace(request, checksums=runs.architecture_checksums(run)), prepared


def _restore(run: Path, prepared: Prepared) -> tuple[TrainState, LoopState] | None:
    model = prepared.model
    restored = restore_checkpoint(run / runs.STATE, lambda: blank_state(model, prepared.train))
    if restored is None:
        return None
    arrays, state = restored[0], LoopState(**restored[1])
    if not runs.has_weights(run):
        lora, trained = prepared.train.lora, arrays.params
        runs.write_weights(run, merged(runs.read_frozen(run), trained) if lora else trained)
        note(f"the model's weights were missing; they are now those of step {state.step:,}")
        if state.was_better_before:
            warn(f"step {state.best_step:,} had validated better, and its weights are gone")
            state.best_step, state.best_rank = state.step, None
    return arrays, state


def _start(
    run: Path, prepared: Prepared, base: runs.SavedModel | None
) -> tuple[TrainState, LoopState]:
    if runs.has_begun(run):
        note("there is no checkpoint yet; starting again from step 0")
    params, lora = None, prepared.train.lora
    if lora and runs.has_frozen(run) and not base:
        params = runs.read_frozen(run)
    elif prepared.request.init_from:
        base = base or open_pretrained(prepared.request.init_from)
        params = grown(base.params, base.tokenizer, prepared.tokenizer, prepared.model)
        if lora:
            runs.write_frozen(run, params)
    return new_state(prepared, params), LoopState(budget=budget_of(prepared.settings))


def _fit_budget(run: Path, prepared: Prepared, state: LoopState) -> None:
    """Take up a budget that --resume has raised. An older checkpoint's is in the run's record."""
    budget = budget_of(prepared.settings)
    state.budget = state.budget or budget_of(runs.read_settings(run))
    if state.budget != budget:
        extend(state, prepared.schedule, len(prepared.pairs))
        state.budget = budget
    if state.finished:
        note(f"already finished at step {state.step:,}; a larger budget would take it further")
    elif state.step:
        note(f"resuming after step {state.step:,}")
