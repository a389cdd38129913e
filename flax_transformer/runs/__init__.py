"""A run's folder: the only code that knows its layout. docs/training.md describes the format."""

# ruff: noqa: F401  (for the rest of the package; none of these is public)
from flax_transformer.runs.files import CONFIG, RECORD, REPORT, SCORE, STATE, WEIGHTS, find_run
from flax_transformer.runs.folder import claimed, create_run, own_paths
from flax_transformer.runs.metrics import MetricsWriter, has_begun, read_metrics
from flax_transformer.runs.pairs import fingerprint, open_corpora, write_sentences
from flax_transformer.runs.record import (
    Record,
    Score,
    final_score,
    read_history,
    read_record,
    read_settings,
    read_split,
    sentences_seen,
    write_record,
)
from flax_transformer.runs.saved_model import (
    SavedModel,
    architecture_checksums,
    has_weights,
    load_model,
    read_config,
    read_tokenizer,
    verify_architecture,
    write_architecture,
    write_length_penalty,
    write_weights,
)
