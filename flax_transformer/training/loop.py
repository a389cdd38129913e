"""The training loop: step, record, validate, save."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np

from flax_transformer import runs
from flax_transformer.config import TrainConfig
from flax_transformer.data.batches import Batch, Batches, Position, fill_batch, read_from
from flax_transformer.data.packing import Shape
from flax_transformer.data.tokens import TokenizedPairs
from flax_transformer.device import check_fits
from flax_transformer.errors import InputError
from flax_transformer.messages import note
from flax_transformer.model import Transformer
from flax_transformer.training.budget import Budget, Tally
from flax_transformer.training.checkpoints import save_checkpoint
from flax_transformer.training.display import Display
from flax_transformer.training.journal import Journal
from flax_transformer.training.step import StepMetrics, TrainState, train_step
from flax_transformer.training.validation import Validator

EXIT_SECONDS = 4  # for the report and the interpreter's exit
LESS_MEMORY = (
    "start a run with a lower --batch-tokens or a higher --accumulate, or else a lower "
    "--embed-dim, --num-layers or --max-length"
)


class Loop:
    """Takes `state` to the end of its budget, and keeps the run's folder up to date."""

    def __init__(
        self,
        run: Path,
        model: Transformer,
        config: TrainConfig,
        state: TrainState,
        tally: Tally,
        budget: Budget,
        validator: Validator,
    ) -> None:
        self.run, self.model, self.config, self.validator = run, model, config, validator
        self.state, self.tally, self.budget = state, tally, budget
        self.journal = Journal(run, tally.step, config.tensorboard)
        self.display = Display()
        self._compiled: dict[Shape, Callable[..., tuple[TrainState, StepMetrics]]] = {}
        self._running: StepMetrics | None = None  # of the step that the tally counted last
        self._saved_at = budget.seconds()
        self._took: dict[str, float] = {}  # seconds, the last time that each kind of work was done

    def train(self, pairs: TokenizedPairs, batches: Batches, stop: list[int]) -> None:
        """Run until the budget is spent, patience runs out, or something is put in `stop`."""
        tally, budget = self.tally, self.budget
        with self.display, closing(self.journal):
            for layout, position in read_from(batches, Position(tally.epoch, tally.batch)):
                if not self._ready(layout.shape):
                    continue
                self._step(fill_batch(pairs, layout, self.model.config), layout.shape)
                tally.epoch, tally.batch = position
                budget.advance(tally, self._reserve())

                validate = budget.validation_due(tally)
                if validate or stop or budget.checkpoint_due(tally, self._saved_at):
                    row = self._await_step()
                    self.journal.add(row | self._validate() if validate else row)
                    self._save()
                    if tally.finished or stop:
                        break
            if not tally.best_step:  # stopped before the first validation
                runs.write_weights(self.run, self.state.params)

    def _ready(self, shape: Shape) -> bool:
        """Compile the step for `shape`, unless the clock has no time left for that."""
        if shape in self._compiled:
            return True
        if self._compiled and self.budget.seconds_left() < self._took["compile"] + self._reserve():
            return False
        rows, source, target = shape
        widths = source, target, target, source, target
        batch = Batch(*(jax.ShapeDtypeStruct((rows, width), np.int32) for width in widths))
        with self._timed("compile"):
            lowered = train_step.lower(self.model, self.config, self.state, batch, np.float32(0))
            self._compiled[shape] = compiled = lowered.compile()
        if memory := compiled.memory_analysis():
            check_fits(memory.argument_size_in_bytes + memory.temp_size_in_bytes, LESS_MEMORY)
        return True

    def _step(self, batch: Batch, shape: Shape) -> None:
        tally, first = self.tally, "step" not in self._took
        with self._timed("step"):
            progress = np.float32(tally.progress)
            self.state, metrics = self._compiled[shape](self.state, batch, progress)
            # Wait for the step before, not for this one, so that a GPU always has work queued.
            if self._running is not None:
                self.journal.add(self._await_step())
            if first:
                jax.block_until_ready(metrics)
        self._running = metrics
        tally.step += 1
        tally.pairs += batch.count_pairs()
        tally.tokens += batch.count_tokens()

    def _await_step(self) -> dict[str, Any]:
        """The row of metrics for the step that is running."""
        tally = self.tally
        loss, lr, grad_norm = map(float, jax.device_get(self._running))
        self._running = None
        self._check_finite(loss + lr + grad_norm)
        tally.seconds = round(self.budget.seconds(), 3)
        totals = {"pairs": tally.pairs, "tokens": tally.tokens, "seconds": tally.seconds}
        row = {"step": tally.step, "loss": loss, "lr": lr, "grad_norm": grad_norm, **totals}
        self.display.step(row, tally.progress)
        return row

    def _validate(self) -> dict[str, Any]:
        """Score the weights and keep them if they are the best, or if no pair can score them."""
        tally, scores, best = self.tally, None, True
        if self.validator.pairs:
            with self._timed("validation"):
                scores = self.validator(self.state.params)
            self._check_finite(scores.valid_loss)
            best = tally.best_rank is None or scores.rank > tally.best_rank
            self.display.validation(tally.step, scores, best)
        tally.validated_step, tally.validated_progress = tally.step, tally.progress
        tally.validations_since_best += 1
        if best:
            runs.write_weights(self.run, self.state.params)
            tally.best_rank = scores.rank if scores else None
            tally.best_step, tally.validations_since_best = tally.step, 0
        stale = tally.validations_since_best >= (self.config.patience or math.inf)
        if stale:
            note(f"stopping early: no gain since step {tally.best_step:,} (--patience)")
        out_of_time = self.budget.seconds_left() < self._reserve()
        tally.finished = tally.progress >= 1 or stale or out_of_time
        return scores._asdict() if scores else {}

    def _save(self) -> None:
        with self._timed("save"):
            self.journal.flush()  # first, so that a checkpoint never runs ahead of the metrics
            self.tally.seconds = self._saved_at = round(self.budget.seconds(), 3)
            save_checkpoint(runs.state_folder(self.run), self.state, asdict(self.tally))

    def _reserve(self) -> float:
        """Seconds to keep for the steps under way, the last validation and the last save."""
        took = self._took
        steps_worth = self.validator.size * self.tally.step / self.tally.tokens
        first_validation = took["compile"] + 8 + 3 * steps_worth * took["step"]
        ending = took.get("validation", first_validation) + took.get("save", 1)
        return 2 * took["step"] + 1.25 * ending + EXIT_SECONDS

    def _check_finite(self, value: float) -> None:
        if not math.isfinite(value):
            kept = (
                "The best model so far is kept"
                if runs.has_weights(self.run)
                else "No model was saved"
            )
            raise InputError(
                f"the loss is not finite at step {self.tally.step}. {kept}; start a run with an "
                f"--lr below {self.config.lr:g}, a longer --warmup, or --precision float32"
            )

    @contextmanager
    def _timed(self, work: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._took[work] = time.monotonic() - began
