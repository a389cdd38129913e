"""`train`, `load`, `explain` and `export`, for a program or for the command line."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flax_transformer.errors import InputError
from flax_transformer.jobs import start

if TYPE_CHECKING:
    from flax_transformer.explaining.explanation import Explanation
    from flax_transformer.translator import Translator


def train(
    data: str | Path | Iterable[Any] | None = None, out: str | Path | None = None, **options: Any
) -> Path:
    """Train a translation model, and return its run's folder.

    `options` are those of `train --help`, such as `minutes=5`, `resume=True` or
    `languages=["en:de", "en:fr"]`. `data`, `valid` and `train_only` are each a corpus, or a list of
    them. A corpus is what `--data` takes, a `Dataset`, or any iterable of (source, target) pairs.
    """
    run, _ = start.train(time.monotonic(), out, data=data, **options)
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
