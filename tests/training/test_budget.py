"""The real loop and budget, on a clock that the tests move."""

import itertools
from contextlib import redirect_stderr
from io import StringIO
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flax_transformer.config import TrainConfig
from flax_transformer.errors import InputError
from flax_transformer.training import loop
from flax_transformer.training.budget import Budget, LoopState, closing_seconds, extend
from flax_transformer.training.scores import Scores

EPOCH = 100  # pairs


def simulate(
    config, start_up=0.0, step=1.0, pauses=(), validation=0.0, state=None, pairs=10, scores=None
):
    """`pauses` adds seconds to some steps, and `validation` may list the seconds of each in turn.

    Gives each step's progress, and how the run ended.
    """
    run = SimpleNamespace(now=start_up, progress=[], state=state or LoopState(), validations=0)
    pauses = dict(pauses)

    def take_step(batch, progress):
        run.progress.append(progress)
        run.now += step + pauses.get(len(run.progress), 0)
        return 1.0, float(0 < progress < 1 or not config.warmup), 1.0  # the loss, rate and norm

    def validate(weights):
        run.now += validation[run.validations] if isinstance(validation, list) else validation
        run.validations += 1
        return Scores(*next(scores), []) if scores else Scores(1 / run.validations, 0, 0, [])

    stepper = SimpleNamespace(step=take_step, fetch=lambda: (None, None), stop=[])
    batches = itertools.repeat(SimpleNamespace(pairs=pairs, tokens=1, after=(0, 0)))
    metrics = SimpleNamespace(add=lambda row, sync=False: None, close=list)
    with (
        mock.patch.object(loop.runs, "MetricsWriter", lambda *_: metrics),
        mock.patch.object(loop.Loop, "_save", lambda *_: None),
        redirect_stderr(StringIO()) as said,
    ):
        budget = Budget(config, EPOCH, lambda: run.now)
        loop.Loop(None, stepper, validate, run.state, budget).train(batches)
    run.warnings = said.getvalue().count("will overrun")
    return run


def test_the_clock_spreads_the_schedule_over_the_time_that_start_up_and_the_end_leave():
    run = simulate(TrainConfig(minutes=5), start_up=20)
    assert run.now == pytest.approx(300 - closing_seconds(5), abs=1) and not run.warnings
    np.testing.assert_allclose(run.progress, np.linspace(0, 1, len(run.progress)), atol=0.01)


def test_a_resumed_run_has_the_time_that_it_had_left():
    state = LoopState(step=9, progress=0.6, clock=0.6, first_update=2)
    run = simulate(TrainConfig(minutes=5), start_up=180, state=state)
    assert run.now == pytest.approx(300 - closing_seconds(5), abs=1)
    np.testing.assert_allclose(run.progress, np.linspace(0.6, 1, len(run.progress)), atol=0.01)


@pytest.mark.parametrize("compiling", [45, 80, 1000])
def test_a_slow_start_leaves_training_half_of_the_budget_and_says_so_once(compiling):
    run = simulate(TrainConfig(minutes=1), step=0.1, pauses={1: compiling})
    assert len(run.progress) == pytest.approx(300, abs=2) and run.warnings == 1


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    minutes=st.floats(0.5, 60),
    steps=st.integers(100, 400),
    start_up=st.floats(0, 1.5),
    pauses=st.dictionaries(st.integers(1, 200), st.floats(0, 1.5), max_size=3),
    validation=st.floats(0, 0.5),
)
def test_no_timing_costs_more_than_its_length_or_moves_the_schedule_far(
    minutes, steps, start_up, pauses, validation
):
    """Times are drawn as shares of the budget, which would hold `steps` if all went on them."""
    limit, config = 60 * minutes, TrainConfig(minutes=minutes)
    seconds = {at: share * limit for at, share in pauses.items()}
    calm = simulate(config, step=limit / steps)
    run = simulate(config, start_up * limit, limit / steps, seconds, validation * limit)

    lost = start_up + sum(pauses.values()) + validation * (run.validations - 1)
    assert len(run.progress) >= max(len(calm.progress) - lost * steps, steps / 2) - 5
    moves = np.diff([*run.progress, 1])
    assert (moves > 0).all() and moves.max() <= 4.01 / steps
    assert run.now - validation * limit <= calm.now + (lost + 3 / steps) * limit
    assert run.now - validation * limit <= limit or run.warnings
    # The longest is not counted, one may cross the share, and one ends the run.
    assert validation * (run.validations - 3) <= 0.1
    assert run.warnings <= 1 and run.state.finished


@pytest.mark.parametrize("paused", [0, 1])
def test_a_pause_inside_a_validation_cancels_no_later_one(paused):
    seconds = [2 + 90 * (number == paused) for number in range(5)]
    assert simulate(TrainConfig(minutes=10), validation=seconds).validations == 5


@pytest.mark.parametrize("budget", [{"steps": 30}, {"epochs": 3}])
def test_a_counted_budget_ignores_the_clock(budget):
    run = simulate(TrainConfig(**budget), start_up=1e4, pauses={3: 1e6}, validation=1e5)
    np.testing.assert_allclose(run.progress, np.arange(30) / 30)


@pytest.mark.parametrize(("steps", "taken"), [(20, 20), (1000, 46)])
def test_minutes_cap_the_steps_and_the_schedule_ends_either_way(steps, taken):
    run = simulate(TrainConfig(steps=steps, minutes=1))
    assert len(run.progress) == pytest.approx(taken, abs=1) and run.progress[-1] > 0.94


@pytest.mark.parametrize(
    "config",
    [
        TrainConfig(epochs=1),
        TrainConfig(minutes=1e-6),
        TrainConfig(epochs=9, eval_every=1, patience=1, validate_start=True),
    ],
)
def test_no_run_ends_before_a_step_at_a_rate_above_0(config):
    run = simulate(config, pairs=EPOCH, scores=itertools.repeat((1, 1, 1)))
    assert len(run.progress) == run.state.first_update == 2


@pytest.mark.parametrize(
    ("bleu", "loss", "beaten"), [(1.3, 3.0, True), (1.3, 6.0, False), (20, 3.0, False)]
)
def test_only_a_start_that_cannot_translate_yields_to_a_lower_loss(bleu, loss, beaten):
    scores = iter([(5.0, bleu, 0), (loss, 0, 0)])
    run = simulate(TrainConfig(steps=9, validate_start=True), scores=scores)
    assert run.state.keeps_start != beaten


def test_trained_weights_do_not_yield_to_a_lower_loss():
    run = simulate(TrainConfig(steps=9, eval_every=5), scores=iter([(5.0, 1.3, 0), (3.0, 0, 0)]))
    assert run.state.best_step == 5


def test_more_minutes_reopen_a_run_at_its_share_of_them():
    ended = {"seconds": 57, "progress": 1, "clock": 1, "finished": True, "budget": {"minutes": 1}}
    extend(state := LoopState(step=9, **ended), TrainConfig(minutes=2), 100)
    assert (state.progress, state.finished) == (57 / 120, False)
    with pytest.raises(InputError, match="raise --minutes"):
        extend(LoopState(step=9, **ended), TrainConfig(steps=99, minutes=1), 100)
