"""Training with release 0.1, whose package is taken from this clone's history."""

import shutil
import subprocess
import sys
from importlib import import_module
from typing import Any

from benchmarks import stepping

COMMIT = "13f2b44"


class Release:
    def __init__(self, folder: str, data: str, settings: dict[str, Any]) -> None:
        package = f"{folder}/release.zip"
        subprocess.run(["git", "archive", "-o", package, COMMIT, "flax_transformer"], check=True)
        shutil.unpack_archive(package, folder)
        sys.path.insert(0, folder)
        names = "device", "preparation", "training.step", "training.stepper", "data.batches"
        device, preparation, step, stepper, batches = (
            import_module(f"flax_transformer.{name}") for name in names
        )
        device.keep_freed_memory()
        prepared = preparation.prepare([data], [], settings, device.nominal_flops())
        model = stepper.training_model(prepared.model, prepared.train)
        state = step.init_state(step.init_params(model, 0), prepared.train)
        self.stepper = stepper.Stepper(model, prepared.train, state)
        self.feed = self.stepper.feed(prepared.pairs, prepared.batches, batches.Position())
        self.shapes = prepared.batches.shapes

    def warm_up(self) -> float:
        return stepping.warm_up(self.stepper, self.feed, self.shapes)

    def turn(self, seconds: float) -> float:
        return stepping.speed(self.stepper, self.feed, seconds)
