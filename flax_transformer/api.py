"""`train`, `load`, `explain` and `export`, for a program or for the command line."""

import os
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flax_transformer import runs
from flax_transformer.config import corpora_in, gather_settings
from flax_transformer.devices.launch import find_launch
from flax_transformer.errors import InputError, note
from flax_transformer.jobs.request import Request, begun, resumed

if TYPE_CHECKING:
    from flax_transformer.explaining.explanation import Explanation
    from flax_transformer.translator import Translator


def train(
    data: str | Path | Iterable[Any] | None = None,
    out: str | Path | None = None,
    *,
    valid: str | Path | Iterable[Any] | None = None,
    preset: str | None = None,
    config: str | Path | None = None,
    resume: bool = False,
    init_from: str | Path | None = None,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    _started: float | None = None,  # when the command line began, by `time.monotonic`
    **settings: Any,
) -> Path:
    """Train a translation model, and return its run's folder.

    `data` and `valid` are each a corpus, or a list of them. A corpus is what `--data` takes, a
    `Dataset`, or any iterable of (source, target) pairs. `settings` are the options of
    `train --help`, such as `minutes=5` or `languages=["en:de", "en:fr"]`.
    """
    started = _started or time.monotonic()
    chosen = gather_settings(settings, preset, config)
    data = _sources(data) or corpora_in(config, "data")
    valid = _sources(valid) or corpora_in(config, "valid")
    request = Request(data, valid, chosen, init_from)
    launch = find_launch(coordinator, num_processes, process_id, os.environ)
    if launch is None:
        return _lead(request, out, resume, started)

    from flax_transformer.devices.hosts import joined
    from flax_transformer.jobs.workers import work
    from flax_transformer.training.signals import deferred_stop

    with joined(launch):
        if launch.process_id == 0:
            return _lead(request, out, resume, started)
        with deferred_stop() as stop:
            return work(request.data, request.valid, stop)


def _lead(request: Request, out: str | Path | None, resume: bool, started: float) -> Path:
    with runs.claimed(out, resume) as run:
        request = resumed(run, request) if resume else begun(run, request)
        try:
            from flax_transformer.jobs.train import train_in  # seconds, so only once it is recorded

            train_in(run, request, started)
        except (KeyboardInterrupt, SystemExit):
            folder = shlex.quote(str(run))
            note(f"interrupted; continue with: flax-transformer train --out {folder} --resume")
            raise
    return run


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


def _sources(given: Any) -> list[Any]:
    if given is None:
        return []
    if isinstance(given, list | tuple) and given and all(map(_is_corpus, given)):
        return list(given)
    return [given]


def _is_corpus(item: Any) -> bool:
    """Whether an item of a list is a corpus of its own, and not one pair."""
    if isinstance(item, list | tuple):
        return bool(item) and isinstance(item[0], list | tuple | Mapping)
    is_table = hasattr(item, "with_format") or hasattr(item, "itertuples")
    return is_table or isinstance(item, str | Path | Iterator)
