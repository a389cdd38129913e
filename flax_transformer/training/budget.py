"""How far a run has come, by its steps, its epochs or the clock."""

import time
from dataclasses import dataclass

from flax_transformer.config import TrainConfig
from flax_transformer.errors import InputError

FEWEST_STEPS_BETWEEN = 50
MOST_STEPS_BETWEEN = 5000
CHECKPOINT_SECONDS = 300
COPYING_BLEU = 5  # a model that only copies its source may score this, by the names and numbers


def validations_in(config: TrainConfig, fine_tuning: bool = False) -> int:
    """Unless --eval-every says otherwise. A run of a few minutes cannot spare the time for all.

    Nor can a fine-tuning, whose model is large for its budget.
    """
    if config.patience:
        return 8
    usual = min(max(round(config.minutes / 2), 3), 8) if config.minutes else 8
    return max(usual // 2, 2) if fine_tuning else usual


@dataclass
class LoopState:
    """All that the loop must remember besides the arrays. It is saved with each checkpoint."""

    step: int = 0
    pairs: int = 0
    tokens: int = 0
    seconds: float = 0.0
    progress: float = 0.0  # of the schedule, for the next step; 1 ends the run
    epoch: int = 0
    batch: int = 0
    validated_step: int = 0
    validated_progress: float = 0.0
    best_rank: list[float] | None = None
    best_step: int = 0
    only_copies: bool = False  # the best are starting weights that cannot translate these pairs
    validations_since_best: int = 0
    finished: bool = False
    clock: float = 0.0  # the progress by `minutes` alone
    budget: dict[str, float] | None = None  # of which the progress is a share

    def record_best(self, rank: list[float] | None, bleu: float | None) -> None:
        """This step's weights are the best. With no validation pairs they have no scores."""
        self.best_rank, self.best_step, self.validations_since_best = rank, self.step, 0
        self.only_copies = not self.step and bleu is not None and bleu < COPYING_BLEU

    def is_beaten_by(self, rank: list[float]) -> bool:
        """A rank is a score, then minus the loss."""
        if self.best_rank is None or rank > self.best_rank:
            return True
        return self.only_copies and rank[1] > self.best_rank[1]

    @property
    def was_better_before(self) -> bool:
        return self.best_rank is not None and self.best_step != self.step


class Budget:
    """Moves the schedule's progress, by steps or epochs, or by `minutes` if that is ahead."""

    def __init__(
        self, config: TrainConfig, corpus_pairs: int, started: float, fine_tuning: bool = False
    ) -> None:
        """`started` is when, by `time.monotonic`, the run would have begun had it never paused."""
        self.config, self.corpus_pairs, self.started = config, corpus_pairs, started
        self.fine_tuning = fine_tuning
        self._last_advance: float | None = None

    def seconds(self) -> float:
        return time.monotonic() - self.started

    def advance(self, state: LoopState, reserve: float) -> None:
        """After a step. `reserve` is the seconds that the run will need once it stops stepping."""
        counted, now = _counted(state, self.config, self.corpus_pairs), self.seconds()
        clock = state.clock if counted else state.progress  # older checkpoints have only the latter
        if (left := self.seconds_left() - reserve) <= 0:
            clock = 1.0
        elif self._last_advance is not None:
            # What is left of the schedule is spread over what is left of the time, so a pause or
            # a better guess of the reserve never moves it back.
            spent = now - self._last_advance
            clock += (1 - clock) * spent / (spent + left)
        state.clock, state.progress, self._last_advance = clock, max(counted, clock), now

    def seconds_left(self) -> float:
        return 60 * (self.config.minutes or float("inf")) - self.seconds()

    def validation_due(self, state: LoopState) -> bool:
        if state.progress >= 1:
            return True
        if self.config.eval_every:
            return state.step % self.config.eval_every == 0
        steps = state.step - state.validated_step
        parts = validations_in(self.config, self.fine_tuning)
        new_part = int(state.progress * parts) > int(state.validated_progress * parts)
        return steps >= (FEWEST_STEPS_BETWEEN if new_part else MOST_STEPS_BETWEEN)

    def checkpoint_due(self, state: LoopState, saved_at: float) -> bool:
        if self.config.checkpoint_every:
            return state.step % self.config.checkpoint_every == 0
        return self.seconds() - saved_at >= CHECKPOINT_SECONDS


def extend(state: LoopState, config: TrainConfig, corpus_pairs: int) -> None:
    """Go on under a new budget, from where a run that always had it would be in its schedule."""
    counted = _counted(state, config, corpus_pairs)
    clock = state.seconds / (60 * config.minutes) if config.minutes else 0.0
    out_of_time = state.clock >= 1 and config.minutes == (state.budget or {}).get("minutes", 0)
    if counted >= 1 or clock >= 1 or out_of_time:
        limit = "minutes" if counted < 1 else "steps" if config.steps else "epochs"
        raise InputError(
            f"this run has had {state.step:,} steps, {state.pairs / corpus_pairs:.1f} epochs and "
            f"{state.seconds / 60:.1f} minutes, so that budget leaves it nothing; raise --{limit}"
        )
    state.clock, state.progress = clock, max(counted, clock)
    state.validated_progress, state.validations_since_best = state.progress, 0
    state.finished = False


def _counted(state: LoopState, config: TrainConfig, corpus_pairs: int) -> float:
    """The share of the steps or epochs that is done; 0 if the budget has neither."""
    if config.steps:
        return state.step / config.steps
    return state.pairs / (config.epochs * corpus_pairs) if config.epochs else 0.0
