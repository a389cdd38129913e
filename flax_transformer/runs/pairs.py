"""Which pairs a run trained on: their fingerprint, and a hash of each sentence."""

import hashlib
import io
import json
from pathlib import Path

import numpy as np

from flax_transformer.config import DataConfig, Request
from flax_transformer.data.corpus import Corpus, open_corpus
from flax_transformer.data.splitting import Sentences, Split
from flax_transformer.errors import InputError
from flax_transformer.runs.files import SENTENCES, replace


def open_corpora(request: Request, config: DataConfig) -> tuple[Corpus, Corpus | None]:
    """The pairs to train on, and those of --valid."""
    config.check_corpora(len(request.data) + len(request.train_only))
    whole = open_corpus(request.data, config, train_only=request.train_only)
    return whole, open_corpus(request.valid, config, held_out=True) if request.valid else None


def fingerprint(split: Split) -> str:
    pairs = json.dumps([*(part.fingerprint for part in split.training.parts), split.valid])
    return hashlib.sha256(pairs.encode()).hexdigest()


def checked(split: Split, expected: str) -> Split:
    if fingerprint(split) != expected:
        raise InputError(
            "the training or validation data has changed since this run began; restore what "
            "changed, or start a new run from this one with --init-from"
        )
    return split


def write_sentences(run: Path, hashes: Sentences) -> None:
    np.save(content := io.BytesIO(), hashes)
    replace(run / SENTENCES, content.getvalue())


def read_sentences(run: Path) -> Sentences | None:
    """Those that the model or its base has trained on; None if the run has no sound list."""
    try:
        return np.load(run / SENTENCES)
    except (OSError, ValueError, EOFError):
        return None
