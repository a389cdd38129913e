"""The one set-up of a training process: the leader's, a worker's, and that of `plan`'s trial."""

from functools import partial
from pathlib import Path

from flax_transformer import runs
from flax_transformer.devices.hardware import detect
from flax_transformer.fast.training.memory import check_state_fits
from flax_transformer.fast.training.stepper import Stepper
from flax_transformer.jobs.prepare import Prepared
from flax_transformer.model import Transformer, init_params
from flax_transformer.model.weights import Params
from flax_transformer.training.budget import Budget, LoopState
from flax_transformer.training.loop import Loop
from flax_transformer.training.state import TrainState, init_state


def new_state(prepared: Prepared, params: Params | None = None) -> TrainState:
    """Step 0, with these weights or with new ones."""
    config = prepared.train
    check_state_fits(detect(), prepared.model, config, bool(params))
    if params is None:
        params = init_params(Transformer(prepared.model), config.seed, config.branch_init)
    return init_state(params, config)


def make_stepper(
    prepared: Prepared,
    arrays: TrainState | None,
    stop: list[int] | None = None,
    run: Path | None = None,
) -> Stepper:
    """Every process calls this at the same time. All get process 0's `arrays`."""
    frozen = partial(runs.read_frozen, run) if run else None
    return Stepper(prepared.model, prepared.schedule, detect(), arrays, frozen, stop)


def make_loop(
    run: Path, prepared: Prepared, stepper: Stepper, state: LoopState, started: float
) -> Loop:
    """`started` is when the command began, by `time.monotonic`."""
    fine_tuning = bool(prepared.request.init_from)
    budget = Budget(stepper.config, len(prepared.pairs), started - state.seconds, fine_tuning)
    return Loop(run, stepper, state, budget, prepared.validator(stepper.model))
