"""The training loop: step, record, validate, save."""

import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import jax

from flax_transformer import runs
from flax_transformer.data.batches import Batches, Position
from flax_transformer.data.packing import Shape
from flax_transformer.data.tokenizing.tokens import TokenizedPairs
from flax_transformer.errors import InputError, note, warn
from flax_transformer.fast.training.stepper import Ready, Stepper
from flax_transformer.model.weights import Params
from flax_transformer.training.budget import Budget, LoopState
from flax_transformer.training.checkpoints import save_checkpoint
from flax_transformer.training.display import Display
from flax_transformer.training.length_penalty import FEWEST_PAIRS, MOST_PAIRS, fit_length_penalty
from flax_transformer.training.metrics import MetricsWriter
from flax_transformer.training.state import TrainState
from flax_transformer.training.step import StepMetrics
from flax_transformer.training.validation import Validator

EXIT_SECONDS = 4  # for the report and the interpreter's exit


class Loop:
    """Takes the stepper's weights to the end of the budget, and keeps the run's folder current."""

    def __init__(
        self, run: Path, stepper: Stepper, state: LoopState, budget: Budget, validator: Validator
    ) -> None:
        self.run, self.stepper, self.config = run, stepper, stepper.config
        self.state, self.budget, self.validator = state, budget, validator
        self._at_start = not (state.step or state.best_rank)  # or step 0 has its row already
        self.metrics = MetricsWriter(run, state.step - self._at_start, self.config.tensorboard)
        self.display = Display()
        self.took: dict[str, float] = {}  # seconds, the last time that each kind of work was done
        self._running: StepMetrics | None = None  # of the step that `state` counted last
        self._saved_at = budget.seconds()

    def train(self, pairs: TokenizedPairs, batches: Batches, concatenation: Any = None) -> None:
        """Run until the budget is spent, patience runs out, or a signal asks for a stop."""
        state, budget, stepper = self.state, self.budget, self.stepper
        feed = stepper.feed(pairs, batches, Position(state.epoch, state.batch), concatenation)
        with self.display, closing(self.metrics), closing(feed):
            for ready in feed:
                if not self._compiled(ready.shape):
                    continue
                if budget.fine_tuning and self._at_start:
                    self._score_start()
                self._step(ready)
                budget.advance(state, self._reserve())

                validate, stop = budget.validation_due(state), bool(stepper.stop)
                if validate or stop or budget.checkpoint_due(state, self._saved_at):
                    self._pause(self._await_step(), validate)
                    if state.finished or stop:
                        break
        stepper.finish()

    def _score_start(self) -> None:
        """The weights to beat. In their row, which has no batch, `loss` is `valid_loss`."""
        self._at_start = False
        if self.validator.pairs:
            row = dict.fromkeys(("step", "lr", "grad_norm", "pairs", "tokens"), 0)
            self._pause(row | {"seconds": round(self.budget.seconds(), 3)}, validate=True)

    def _pause(self, row: dict[str, Any], validate: bool) -> None:
        """Record `row`, with a validation's scores if one is due, and save."""
        arrays, weights = self.stepper.fetch()
        if validate:
            scores = self._validate(weights)
            row = {"loss": scores.get("valid_loss")} | row | scores
        self.metrics.add(row)
        if self.state.finished and self._fits_length:
            self._fit_length(weights)
        self._save(arrays, weights)

    @property
    def _fits_length(self) -> bool:
        """A fine-tuning keeps its base's penalty, since its search is slow for its budget."""
        return len(self.validator.pairs) >= FEWEST_PAIRS and not self.budget.fine_tuning

    def _fit_length(self, latest: Params) -> None:
        best = runs.load_model(self.run).params if self.state.was_better_before else latest
        penalty = fit_length_penalty(partial(self.validator.length_ratio, jax.device_put(best)))
        runs.write_length_penalty(self.run, penalty)
        note(
            f"length penalty for beam search: {runs.read_config(self.run).search.length_penalty:g}"
        )

    def _compiled(self, shape: Shape) -> bool:
        """Compile the step for `shape`, unless the clock has no time left for that."""
        compiled = self.stepper.compiled
        if shape in compiled:
            return True
        if compiled and self.budget.seconds_left() < self.took["compile"] + self._reserve():
            return False
        with self._timed("compile"):
            self.stepper.compile(shape)
        return True

    def _step(self, ready: Ready) -> None:
        state, first = self.state, "step" not in self.took
        with self._timed("step"):
            metrics = self.stepper.step(ready, state.progress)
            # Wait for the step before, not for this one, so that a GPU always has work queued.
            if self._running is not None:
                self.metrics.add(self._await_step())
            if first:
                jax.block_until_ready(metrics)
        self._running = metrics
        state.step += 1
        state.pairs += ready.pairs
        state.tokens += ready.tokens
        state.epoch, state.batch = ready.after

    def _await_step(self) -> dict[str, Any]:
        """The row of metrics for the step that is running."""
        state = self.state
        loss, lr, grad_norm = map(float, jax.device_get(self._running))
        self._running = None
        self._check_finite(loss + lr + grad_norm)
        state.seconds = round(self.budget.seconds(), 3)
        totals = {"pairs": state.pairs, "tokens": state.tokens, "seconds": state.seconds}
        row = {"step": state.step, "loss": loss, "lr": lr, "grad_norm": grad_norm, **totals}
        self.display.step(row, state.progress)
        return row

    def _validate(self, params: Params) -> dict[str, Any]:
        """Score the weights. With no pairs to score them on, the latest count as the best."""
        state, scores, rank, best = self.state, None, None, True
        if self.validator.pairs:
            with self._timed("validation"):
                scores = self.validator(params)
            self._check_finite(scores.valid_loss)
            rank = scores.rank(self.config.keep_by)
            best = state.is_beaten_by(rank)
            self.display.validation(state.step, scores, best)
        state.validated_step, state.validated_progress = state.step, state.progress
        state.validations_since_best += 1
        if best:
            state.record_best(rank, scores.bleu if scores else None)
        stale = state.validations_since_best >= (self.config.patience or math.inf)
        if stale:
            note(f"stopping early: no gain since step {state.best_step:,} (--patience)")
        out_of_time = state.step > 0 and self.budget.seconds_left() < self._reserve()
        state.finished = state.progress >= 1 or stale or out_of_time
        if state.finished and not state.best_step:
            warn(
                "no step validated better than the starting weights, so those are kept; try a "
                f"larger budget with --resume, or a new run with an --lr below {self.config.lr:g}"
            )
        return scores.as_row() | {"best": best} if scores else {}

    def _save(self, arrays: TrainState, weights: Params) -> None:
        """Save a checkpoint, and the weights if they are the best or none has been scored yet.

        A run's first weights come after its first checkpoint, so weights with no checkpoint
        mean that it was deleted. Later ones come before, so that a crash cannot lose the best.
        """
        with self._timed("save"):
            self.metrics.flush()  # first, so that a checkpoint never runs ahead of the metrics
            state = self.state
            state.seconds = self._saved_at = round(self.budget.seconds(), 3)
            if runs.has_weights(self.run) and not state.was_better_before:
                runs.write_weights(self.run, weights)
            save_checkpoint(self.run / runs.STATE, arrays, asdict(state))
            if not runs.has_weights(self.run):
                runs.write_weights(self.run, weights)

    def _reserve(self) -> float:
        """Seconds to keep for the steps under way, the last validation, the fit and the save."""
        took = self.took
        steps_worth = self.validator.size * self.state.step / self.state.tokens
        first_validation = took["compile"] + 8 + 3 * steps_worth * took["step"]
        ending = took.get("validation", first_validation) + took.get("save", 1)
        if self._fits_length:  # a beam search compiles, and runs a few times
            searched = steps_worth * min(MOST_PAIRS / len(self.validator.pairs), 1)
            ending += took["compile"] / 2 + 12 * searched * took["step"]
        return 2 * took["step"] + 1.25 * ending + EXIT_SECONDS

    def _check_finite(self, value: float) -> None:
        if not math.isfinite(value):
            saved = runs.has_weights(self.run)
            kept = "The best model so far is kept" if saved else "No model was saved"
            raise InputError(
                f"the loss is not finite at step {self.state.step}. {kept}; start a run with an "
                f"--lr below {self.config.lr:g}, a longer --warmup, or --precision float32"
            )

    @contextmanager
    def _timed(self, work: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.took[work] = time.monotonic() - began
