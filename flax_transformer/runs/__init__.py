"""A run's folder: the only code that knows its layout. docs/training.md describes the format."""

# ruff: noqa: F401  (for the rest of the package; none of these is public)
from flax_transformer.runs.files import (
    CONFIG,
    RECORD,
    REPORT,
    STATE,
    TENSORBOARD,
    WEIGHTS,
    find_run,
)
from flax_transformer.runs.folder import claimed, create_run, describing_files, own_paths
from flax_transformer.runs.metrics import append_metrics, has_begun, read_metrics, rewind_metrics
from flax_transformer.runs.pairs import fingerprint, open_corpora, read_sentences, write_sentences
from flax_transformer.runs.record import (
    Record,
    Resolved,
    read_record,
    read_settings,
    read_split,
    write_record,
)
from flax_transformer.runs.saved_model import (
    SavedModel,
    architecture_checksums,
    has_frozen,
    has_weights,
    load_model,
    read_config,
    read_frozen,
    read_tokenizer,
    verify_architecture,
    write_architecture,
    write_frozen,
    write_length_penalty,
    write_weights,
)
from flax_transformer.runs.score import Score, final_score, has_score, read_history, write_score
