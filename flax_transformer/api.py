"""`train`, `load`, `explain` and `export`, for a program or for the command line."""

import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flax_transformer.config import Request
from flax_transformer.devices.launch import find_launch
from flax_transformer.errors import InputError
from flax_transformer.jobs import start

if TYPE_CHECKING:
    from flax_transformer.explaining.explanation import Explanation
    from flax_transformer.translator import Translator


def train(
    data: str | Path | Iterable[Any] | None = None,
    out: str | Path | None = None,
    *,
    valid: str | Path | Iterable[Any] | None = None,
    train_only: str | Path | Iterable[Any] | None = None,
    preset: str | None = None,
    config: str | Path | None = None,
    resume: bool = False,
    init_from: str | Path | None = None,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    **settings: Any,
) -> Path:
    """Train a translation model, and return its run's folder.

    `data`, `valid` and `train_only` are each a corpus, or a list of them. A corpus is what `--data`
    takes, a `Dataset`, or any iterable of (source, target) pairs. `settings` are the options of
    `train --help`, such as `minutes=5` or `languages=["en:de", "en:fr"]`.
    """
    started = time.monotonic()
    request = Request.of(
        data,
        valid,
        train_only=train_only,
        init_from=init_from,
        preset=preset,
        config=config,
        **settings,
    )
    launch = find_launch(coordinator, num_processes, process_id, os.environ)
    return start.train(request, out, resume, launch, started).run


def load(run: str | Path) -> "Translator":
    """The best model of a run."""
    from flax_transformer.translator import Translator

    return Translator(run)


def explain(translator: "Translator", text: str, target: str | None = None) -> "Explanation":
    """A page on why each token of the translation, or of `target`, was written.

    It shows itself in a notebook, and `.save(path)` writes it.
    """
    from flax_transformer.explaining.explanation import explain_sentence

    return explain_sentence(translator, text, target)


def export(run: str | Path, to: str, out: str | Path, *, quantization: str = "float32") -> Path:
    """Write a run's model for "torch", "transformers" or "ctranslate2", and return its folder.

    The copy is checked against the model. If it differs, nothing is written and this raises.
    """
    from flax_transformer.interop.convert import export_run

    verdict = export_run(Path(run), to, Path(out), quantization)
    if not verdict.ok:
        found = "\n".join(verdict.lines)
        raise InputError(f"the copy differs from the model, so {out} was not written:\n{found}")
    return Path(out)
