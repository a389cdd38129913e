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
    count = len(request.data) + len(request.train_only)
    for option, given in ("--languages", config.languages), ("--weight", config.weight):
        if given is not None and len(given) != count:
            raise InputError(
                f"found {len(given)} {option} for {count} --data; give one for every --data, in "
                "their order, or none"
            )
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


def sentences_of(training: Corpus, seen: Sentences | None) -> Sentences:
    """What a model has trained on, if it had `seen` these before."""
    blocks = [block.ravel() for block in training.column("sentences")]
    sentences = np.concatenate(blocks if seen is None else [seen, *blocks])
    sentences.sort()
    return sentences


def write_sentences(run: Path, training: Corpus, seen: Sentences | None) -> None:
    np.save(content := io.BytesIO(), sentences_of(training, seen))
    replace(run / SENTENCES, content.getvalue())


def read_sentences(run: Path) -> Sentences | None:
    """Those that the model or its base has trained on; None if the run has no sound list."""
    try:
        return np.load(run / SENTENCES)
    except (OSError, ValueError, EOFError):
        return None
