"""What a model has trained on, so that fine-tuning it holds none of that out for validation."""

from pathlib import Path

import numpy as np

from flax_transformer import runs
from flax_transformer.data.corpus import Corpus
from flax_transformer.data.readers.sources import local_paths
from flax_transformer.data.splitting import UNKNOWN, Sentences
from flax_transformer.errors import InputError


def sentences_after(training: Corpus, seen: Sentences | None) -> Sentences:
    blocks = [block.ravel() for block in training.column("sentences")]
    sentences = np.concatenate(blocks if seen is None else [seen, *blocks])
    sentences.sort()
    return sentences


def sentences_seen(run: str | Path, later_runs: tuple[Path, ...] = ()) -> Sentences:
    """As the run saved them; or else from the corpus that it names, if that is still the same."""
    try:
        run = runs.find_run(run).resolve()
        if (saved := runs.read_sentences(run)) is not None:
            return saved
        record = runs.read_record(run)
        request = record.request
        paths = [path for source in request.data + request.valid for path in local_paths(source)]
        if run in later_runs or not record.resolved or any(path.is_fifo() for path in paths):
            return UNKNOWN
        split = runs.read_split(run, request, record.resolved)
    except InputError:
        return UNKNOWN
    earlier = sentences_seen(request.init_from, (*later_runs, run)) if request.init_from else None
    return sentences_after(split.training, earlier)
