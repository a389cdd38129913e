"""A run's `model/` folder: its settings, tokenizer and weights, checked against each other.

The checksums of all three lie in the header of the weights' file, so one rename updates both.
"""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from flax_transformer.config import ModelConfig, SavedConfig, SearchConfig, TextConfig
from flax_transformer.data.tokenizing.loading import load_tokenizer
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.errors import InputError
from flax_transformer.runs import files, migrate
from flax_transformer.runs.files import CONFIG, WEIGHTS

TOKENIZER_FILES = ("tokenizer*.json", "*vocab.json", "*.spm")
# The weights mean the same under any value of these, so a user may edit them in config.json.
EDITABLE = (
    *("max_length", "output_ratio", "longest_output", "dropout", "inner_dropout"),
    *("length_penalty", "no_repeat_ngram", "language_pair", "translates"),
    *("copies_spans", "copies_numbers"),
)


class SavedModel(NamedTuple):
    config: ModelConfig
    params: dict[str, Any]
    tokenizer: Tokenizer
    search: SearchConfig = SearchConfig()
    text: TextConfig = TextConfig()

    @classmethod
    def of(cls, settings: SavedConfig, params: dict[str, Any], tokenizer: Tokenizer) -> Self:
        return cls(settings.model, params, tokenizer, settings.search, settings.text)

    @property
    def settings(self) -> SavedConfig:
        return SavedConfig(self.config, self.search, self.text)


def write_architecture(run: Path, config: SavedConfig, tokenizer: Tokenizer) -> None:
    (run / "model").mkdir(exist_ok=True)
    with files.saving(run / "model"):
        tokenizer.save(run / "model")
    files.write_json(run / CONFIG, config.table())


def write_length_penalty(run: Path, penalty: float) -> None:
    settings, version = files.read_json(run / CONFIG)
    files.write_json(run / CONFIG, settings | {"length_penalty": penalty}, version)


def write_weights(run: Path, params: Mapping[str, Any]) -> None:
    (run / files.SCORE).unlink(missing_ok=True)  # it was that of other weights
    files.write_tensors(run / WEIGHTS, params, architecture_checksums(run))


def has_weights(run: Path) -> bool:
    return (run / WEIGHTS).is_file()


def read_config(run: Path) -> SavedConfig:
    settings, version = files.read_json(run / CONFIG)
    files.check_keys(settings, migrate.MODEL_KEYS, run / CONFIG)
    try:
        return SavedConfig.from_table(migrate.config(run, settings, version))
    except (TypeError, InputError) as error:
        raise InputError(f"{run / CONFIG} is damaged: {error}") from error


def read_tokenizer(run: Path) -> Tokenizer:
    return load_tokenizer(run / "model")


def load_model(run: str | Path) -> SavedModel:
    """Read the best model. Only JSON, safetensors and tokenizer data are read: no code runs."""
    from flax.traverse_util import unflatten_dict

    run = files.find_run(run)
    if not has_weights(run):
        if (run / CONFIG).is_file():
            read_config(run)  # a newer format may keep its weights elsewhere
        remedy = _rebuilding(run) or "restore the model folder from a copy"
        raise InputError(f"{run} has no weights: {WEIGHTS} is missing; {remedy}")
    config = read_config(run)
    try:
        tensors, checksums = files.read_tensors(run / WEIGHTS)
        if not checksums:
            migrate.check_weights(run, tensors)
    except ValueError as error:
        other = f", or delete it, and {way}" if (way := _rebuilding(run)) else ""
        raise InputError(
            f"{run / WEIGHTS} is damaged ({error}); restore it from a copy{other}"
        ) from error
    verify_architecture(run, checksums)
    tokenizer = read_tokenizer(run)
    if not checksums:
        migrate.check_tokenizer(run, config.model, tokenizer)
    return SavedModel.of(config, unflatten_dict(tensors, sep="."), tokenizer)


def architecture_checksums(run: Path) -> dict[str, int]:
    """CRC-32 of the config and of each of the tokenizer's files, whatever its line ends."""
    settings, _ = files.read_json(run / CONFIG)
    fixed = sorted((name, value) for name, value in settings.items() if name not in EDITABLE)
    checksums = {CONFIG: zlib.crc32(json.dumps(fixed).encode())}
    for path in sorted(path for names in TOKENIZER_FILES for path in run.glob(f"model/{names}")):
        checksums[f"model/{path.name}"] = zlib.crc32(path.read_bytes().replace(b"\r\n", b"\n"))
    return checksums


def verify_architecture(run: Path, saved: Mapping[str, int]) -> None:
    found = architecture_checksums(run)
    if changed := [str(run / name) for name in saved if found.get(name) != saved[name]]:
        raise InputError(
            f"the model was trained with another {' and '.join(changed)}; a file is damaged or "
            "comes from another run, so restore the model folder from a copy"
        )


def _rebuilding(run: Path) -> str:
    """How to get the weights back, if there is a way."""
    has_checkpoint = any(path.name.isdigit() for path in (run / files.STATE).glob("*"))
    if not (run / files.RECORD).is_file() or (has_checkpoint and not (run / CONFIG).is_file()):
        return ""
    way = "writes it from the last checkpoint" if has_checkpoint else "trains from step 0"
    return f"`train --out {run} --resume` {way}"
