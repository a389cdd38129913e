"""The training loop: step, record, validate, save."""

import math
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

import jax

from flax_transformer import runs
from flax_transformer.errors import InputError, note
from flax_transformer.model.weights import Params
from flax_transformer.training.budget import Budget, LoopState
from flax_transformer.training.checkpoints import save_checkpoint
from flax_transformer.training.display import Display
from flax_transformer.training.scores import Scores
from flax_transformer.training.state import TrainState
from flax_transformer.training.step import StepMetrics

COPYING_BLEU = 5  # a model that only copies its source may score this, by the names and numbers


class Stepper(Protocol):
    """Holds the training state on its devices, and applies `train_step` to it."""

    stop: list[int]  # signals that ask the run to stop

    def step(self, ready: Any, progress: float) -> StepMetrics: ...

    def fetch(self) -> tuple[TrainState, Params]:
        """The state to checkpoint, and the model's weights."""


class Loop:
    """Takes the stepper's weights to the end of the budget, and keeps the run's folder current."""

    def __init__(
        self,
        run: Path,
        stepper: Stepper,
        validate: Callable[[Params], Scores] | None,
        state: LoopState,
        budget: Budget,
    ) -> None:
        self.run, self.stepper, self.validate = run, stepper, validate
        self.state, self.budget, self.config = state, budget, budget.config
        self.has_begun = state.step > 0 or state.best_rank is not None
        last_row = state.step if self.has_begun else -1
        self.metrics = runs.MetricsWriter(run, last_row, self.config.tensorboard)
        self.display = Display()
        self._running: StepMetrics | None = None  # of the step that `state` counted last

    def train(self, batches: Iterable[Any]) -> None:
        """Run until the budget is spent, patience runs out, or a signal asks for a stop."""
        state, budget = self.state, self.budget
        with self.display.shown(), closing(self.metrics):
            if self.config.validate_start and self.validate and not self.has_begun:
                row = dict.fromkeys(("step", "lr", "grad_norm", "pairs", "tokens"), 0)
                self._checkpoint(row | {"seconds": round(budget.seconds(), 3)}, validate=True)
            for batch in batches:
                self._step(batch)
                budget.advance(state)
                stop = bool(self.stepper.stop)
                if stop or budget.validation_due(state) or budget.checkpoint_due(state):
                    row = self._await_step()
                    if state.progress >= 1 and state.first_update is None:
                        # Warm-up starts at a rate of 0, so one more step is taken, at the peak.
                        state.progress = self.config.warmup
                    self._checkpoint(row, budget.validation_due(state))
                    if state.finished or stop:
                        return

    def _step(self, batch: Any) -> None:
        state = self.state
        metrics = self.stepper.step(batch, state.progress)
        # Wait for the step before, not for this one, so that a GPU always has work queued.
        if self._running is not None:
            self.metrics.add(self._await_step())
        self._running = metrics
        state.step += 1
        state.pairs += batch.pairs
        state.tokens += batch.tokens
        state.epoch, state.batch = batch.after

    def _await_step(self) -> dict[str, Any]:
        """The row of metrics for the step that is running."""
        state = self.state
        loss, lr, grad_norm = map(float, jax.device_get(self._running))
        self._running = None
        self._check_finite(loss + lr + grad_norm)
        if lr > 0 and state.first_update is None:
            state.first_update = state.step
        state.seconds = round(self.budget.seconds(), 3)
        totals = {"pairs": state.pairs, "tokens": state.tokens, "seconds": state.seconds}
        row = {"step": state.step, "loss": loss, "lr": lr, "grad_norm": grad_norm, **totals}
        self.display.step(row, state.progress)
        return row

    def _checkpoint(self, row: dict[str, Any], validate: bool) -> None:
        """Record `row`, with the scores of a validation if one is due, and save."""
        arrays, weights = self.stepper.fetch()
        if validate:
            scores = self._validate(weights)
            row = {"loss": scores.get("valid_loss")} | row | scores  # step 0 has no loss of its own
        self.metrics.add(row, sync=True)  # first, so that no checkpoint runs ahead of the metrics
        self._save(arrays, weights)

    def _validate(self, weights: Params) -> dict[str, Any]:
        """Score the weights, note whether they are the best, and decide whether the run is over."""
        state, row = self.state, {}
        state.validated_step, state.validated_progress = state.step, state.progress
        if self.validate:
            began = self.budget.seconds()
            scores = self.validate(weights)
            self.budget.validations.append(self.budget.seconds() - began)
            self._check_finite(scores.valid_loss)
            is_best = self._keep_if_best(scores)
            note(scores.describe(state.step, is_best))
            row = scores.as_row() | {"best": is_best}
        else:  # with no pairs to score them on, the latest weights count as the best
            state.best_step = state.step

        patience = self.config.patience or math.inf
        is_stale = state.validations_since_best >= patience and state.first_update is not None
        if is_stale:
            note(f"stopping early: no gain since step {state.best_step:,} (--patience)")
        state.finished = state.progress >= 1 or is_stale
        return row

    def _keep_if_best(self, scores: Scores) -> bool:
        state, rank = self.state, scores.rank(self.config.keep_by)
        best = state.best_rank
        # A start that only copies can score by names and numbers, so a lower loss beats it.
        if best is None or rank > best or (state.only_copies and rank[1] > best[1]):
            state.best_rank, state.best_step, state.validations_since_best = rank, state.step, 0
            state.only_copies = state.first_update is None and scores.bleu < COPYING_BLEU
            return True
        state.validations_since_best += 1
        return False

    def _save(self, arrays: TrainState, weights: Params) -> None:
        """Save a checkpoint, and the weights if they are the best or none has been scored yet.

        A run's first weights come after its first checkpoint, so weights with no checkpoint
        mean that it was deleted. Later ones come before, so that a crash cannot lose the best.
        """
        state = self.state
        state.seconds = self.budget.saved_at = round(self.budget.seconds(), 3)
        if runs.has_weights(self.run) and not state.was_better_before:
            runs.write_weights(self.run, weights)
        save_checkpoint(self.run / runs.STATE, arrays, asdict(state))
        if not runs.has_weights(self.run):
            runs.write_weights(self.run, weights)

    def _check_finite(self, value: float) -> None:
        if not math.isfinite(value):
            saved = runs.has_weights(self.run)
            kept = "The best model so far is kept" if saved else "No model was saved"
            raise InputError(
                f"the loss is not finite at step {self.state.step}. {kept}; start a run with an "
                f"--lr below {self.config.lr:g}, a longer --warmup, or --precision float32"
            )
