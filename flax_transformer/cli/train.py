import logging
import time
from contextlib import suppress
from typing import Any

import typer

import flax_transformer as ft
from flax_transformer.cli.options import OPTIONS, with_settings

LAUNCH_SECONDS = 0.5  # of --minutes, gone before the command runs: Python's start and the imports


@with_settings(OPTIONS)
def command(**options: Any) -> None:
    """Train a translation model.

    \b
      train --out runs/demo                        a built-in synthetic corpus
      train --data pairs.tsv --minutes 5           your own pairs
      train --data pairs.tsv --init-from runs/old  fine-tune a model

    Automatic defaults follow from the corpus and the budget, and are printed at the start. With no
    budget, a run takes 20 epochs, or a few minutes' worth of steps on a built-in corpus.
    """
    started = time.monotonic() - LAUNCH_SECONDS
    from flax_transformer.jobs.start import train

    ft.tune_process()
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs each error that it raises
    run, has_learnt = train(started, **options)
    with suppress(OSError):  # the run is saved, even if nobody reads stdout any more
        print(run, flush=True)
    if not has_learnt:
        raise typer.Exit(1)
