"""How far a run has come, by its steps, its epochs or the clock."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median_low

from flax_transformer.config import TrainConfig
from flax_transformer.errors import InputError, note

FEWEST_STEPS_BETWEEN, MOST_STEPS_BETWEEN = 50, 5000  # from one validation to the next
CHECKPOINT_SECONDS = 300
TRAINING_SHARE = 0.5  # of --minutes, at least, even if the run must overrun
VALIDATION_SHARE = 0.1  # of --minutes; once validations have taken this, only the last is left
EXIT_SECONDS = 4  # for the report and the interpreter's exit
RECENT_STEPS = 9


@dataclass
class LoopState:
    """All that the loop must remember besides the arrays. It is saved with each checkpoint."""

    step: int = 0
    pairs: int = 0
    tokens: int = 0
    seconds: float = 0.0
    epoch: int = 0  # with `batch`, the place of the next batch
    batch: int = 0
    progress: float = 0.0  # of the schedule, for the next step; 1 ends the run
    clock: float = 0.0  # the progress by `minutes` alone
    budget: dict[str, float] = field(default_factory=dict)  # of which the progress is a share
    first_update: int | None = None  # the first step whose rate was above 0
    validated_step: int = 0
    validated_progress: float = 0.0
    best_step: int = 0
    best_rank: list[float] | None = None  # see `Scores.rank`
    only_copies: bool = False  # the best are starting weights that cannot translate these pairs
    validations_since_best: int = 0
    finished: bool = False

    @property
    def was_better_before(self) -> bool:
        return self.best_rank is not None and self.best_step != self.step

    @property
    def keeps_start(self) -> bool:
        """Whether the best weights are still those that the run started with."""
        return self.first_update is None or self.best_step < self.first_update


def closing_seconds(minutes: float) -> float:
    """The share of a budget that is kept for the last validation, the score and the report."""
    seconds = 60 * minutes
    return min(12 + seconds / 30, seconds / 4, 600)


class Budget:
    """Moves the schedule on after each step: by steps or epochs, or by the clock if that is ahead.

    The clock spreads what is left of the schedule over what is left of the time. It never runs
    the schedule faster than `TRAINING_SHARE` allows, and it counts a pause as an ordinary step.
    """

    def __init__(self, config: TrainConfig, epoch_pairs: int, seconds: Callable[[], float]) -> None:
        """`seconds` tells how long the run has taken so far."""
        self.config, self.epoch_pairs, self.seconds = config, epoch_pairs, seconds
        self.limit = 60 * config.minutes if config.minutes else math.inf
        self.validations: list[float] = []  # the seconds that each one took
        self._stepped_at = self.saved_at = seconds()
        # A short first entry, so that the step which also compiles does not pass for a usual one.
        self._recent = deque([self.limit / 1000], maxlen=RECENT_STEPS)
        self._overruns = False

    def advance(self, state: LoopState) -> None:
        if self.config.minutes:
            state.clock = self._by_the_clock(state.clock, self.config.minutes)
        state.progress = max(_counted(state, self.config, self.epoch_pairs), state.clock)

    def _by_the_clock(self, progress: float, minutes: float) -> float:
        if progress >= 1:
            return 1.0
        now = self.seconds()
        self._recent.append(now - self._stepped_at)
        self._stepped_at = now
        step = min(self._recent[-1], 2 * median_low(self._recent))

        left = self.limit - closing_seconds(minutes) - now
        shortest = TRAINING_SHARE * self.limit
        whole_schedule = max((step + left) / (1 - progress), shortest)
        progress = min(progress + step / whole_schedule, 1.0)
        if now + (1 - progress) * shortest > self.limit and not self._overruns:
            self._overruns = True
            note(
                "start-up or a pause has left too little time, so the run will overrun "
                f"--minutes {minutes:g}"
            )
        return progress

    def is_spent(self) -> bool:
        return self.seconds() > self.limit - EXIT_SECONDS

    def validation_due(self, state: LoopState) -> bool:
        if state.progress >= 1:
            return True
        if self.config.eval_every:
            return state.step % self.config.eval_every == 0
        # The longest validation does not count, since it may hold a pause or a compile.
        spent = sum(sorted(self.validations)[:-1])
        if spent > VALIDATION_SHARE * self.limit and not self.config.patience:
            return False
        parts = self.config.validations
        in_new_part = int(state.progress * parts) > int(state.validated_progress * parts)
        steps = state.step - state.validated_step
        return steps >= (FEWEST_STEPS_BETWEEN if in_new_part else MOST_STEPS_BETWEEN)

    def checkpoint_due(self, state: LoopState) -> bool:
        if self.config.checkpoint_every:
            return state.step % self.config.checkpoint_every == 0
        return self.seconds() - self.saved_at >= CHECKPOINT_SECONDS


def extend(state: LoopState, config: TrainConfig, epoch_pairs: int) -> None:
    """Go on under a new budget, from where a run that always had it would be in its schedule."""
    counted = _counted(state, config, epoch_pairs)
    clock = state.seconds / (60 * config.minutes) if config.minutes else 0.0
    out_of_time = state.clock >= 1 and config.minutes == state.budget.get("minutes", 0)
    if counted >= 1 or clock >= 1 or out_of_time:
        limit = "minutes" if counted < 1 else "steps" if config.steps else "epochs"
        raise InputError(
            f"this run has had {state.step:,} steps, {state.pairs / epoch_pairs:.1f} epochs and "
            f"{state.seconds / 60:.1f} minutes, so that budget leaves it nothing; raise --{limit}"
        )
    state.clock, state.progress = clock, max(counted, clock)
    state.validated_progress, state.validations_since_best = state.progress, 0
    state.finished = False


def _counted(state: LoopState, config: TrainConfig, epoch_pairs: int) -> float:
    """The share of the steps or epochs that is done; 0 if the budget has neither."""
    if config.steps:
        return state.step / config.steps
    return state.pairs / (config.epochs * epoch_pairs) if config.epochs else 0.0
