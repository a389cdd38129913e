"""The one set-up of a training process: the leader's, a worker's, and that of `plan`'s trial."""

from pathlib import Path

from flax_transformer.config import STATE_BYTES
from flax_transformer.devices import hardware
from flax_transformer.devices.memory import (
    check_fits,
)
from flax_transformer.jobs.prepare import Prepared
from flax_transformer.model import Transformer, init_params
from flax_transformer.model.counts import count_parameters
from flax_transformer.model.weights import Params
from flax_transformer.training.budget import Budget, LoopState
from flax_transformer.training.loop import Loop
from flax_transformer.training.step import TrainState, init_state
from flax_transformer.training.stepper import LESS_MEMORY, Stepper, training_model

LORA_BYTES = 8  # for each parameter: the frozen weight and the merged one


def new_state(prepared: Prepared, params: Params | None = None) -> TrainState:
    """Step 0, with these weights or with new ones."""
    config = prepared.train
    if hardware.on_cpu():
        each = LORA_BYTES if config.lora else STATE_BYTES
        with_lora = "train with --lora 16, or " * bool(params and not config.lora)
        check_fits(each * count_parameters(prepared.model), with_lora + LESS_MEMORY)
    if params is None:
        params = init_params(Transformer(prepared.model), config.seed, config.branch_init)
    return init_state(params, config)


def make_stepper(prepared: Prepared, arrays: TrainState, stop: list[int] | None = None) -> Stepper:
    """Every process calls this at the same time. All get process 0's `arrays`."""
    config = prepared.schedule
    model = training_model(prepared.model, config)
    return Stepper(model, config, arrays, stop, concatenation=prepared.concatenation)


def make_loop(
    run: Path, prepared: Prepared, stepper: Stepper, state: LoopState, started: float
) -> Loop:
    """`started` is when the command began, by `time.monotonic`."""
    fine_tuning = bool(prepared.request.init_from)
    budget = Budget(stepper.config, len(prepared.pairs), started - state.seconds, fine_tuning)
    return Loop(run, stepper, state, budget, prepared.validator(stepper.model))
