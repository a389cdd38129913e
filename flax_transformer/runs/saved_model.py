"""A run's `model/` folder: its settings, tokenizer and weights, checked against each other.

The checksums of all three lie in the header of the weights' file, so one rename updates both.
"""

import json
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors

from flax_transformer.config import ModelConfig, SavedConfig, SearchConfig, TextConfig
from flax_transformer.data.tokenizing.loading import load_tokenizer
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.errors import InputError
from flax_transformer.runs import files, migrate
from flax_transformer.runs.files import CONFIG, FROZEN, WEIGHTS

Tensors = dict[str, np.ndarray]

UNREADABLE = (safetensors.SafetensorError, TypeError, ValueError)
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
    _write_tensors(run / WEIGHTS, params, architecture_checksums(run))


def write_frozen(run: Path, params: Mapping[str, Any]) -> None:
    """The weights that LoRA's checkpoints are updates to. They are written once."""
    (run / files.STATE).mkdir(exist_ok=True)
    _write_tensors(run / FROZEN, params, {})


def has_frozen(run: Path) -> bool:
    return (run / FROZEN).is_file()


def read_frozen(run: Path) -> dict[str, Any]:
    from flax.traverse_util import unflatten_dict

    with suppress(OSError, *UNREADABLE):
        tensors, saved = _read_tensors(run / FROZEN)
        if _checksum(tensors) == saved.get(WEIGHTS):
            return unflatten_dict(tensors, sep=".")
    raise InputError(
        f"{run / FROZEN} is missing or damaged, and a LoRA run cannot go on without it; restore "
        f"it from a copy, or start a new run with --init-from {run}"
    )


def _write_tensors(path: Path, params: Mapping[str, Any], checksums: dict[str, int]) -> None:
    """As safetensors: the header's length, the header, and each tensor's memory in turn.

    That library's `save` would first build the whole file in memory, twice.
    """
    from flax.traverse_util import flatten_dict

    flat = flatten_dict(params, sep=".")
    tensors = {name: np.ascontiguousarray(flat[name], "<f4") for name in sorted(flat)}
    notes = {"checksums": json.dumps({WEIGHTS: _checksum(tensors)} | checksums)}
    header: dict[str, Any] = {"__metadata__": notes}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    memory = (tensor.data for tensor in tensors.values())
    files.replace(path, len(text).to_bytes(8, "little"), text, *memory)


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
    if (run / CONFIG).is_file():
        files.read_json(run / CONFIG)  # first, since a newer format may keep its weights elsewhere
    if not has_weights(run):
        remedy = _rebuilding(run) or "restore the model folder from a copy"
        raise InputError(f"{run} has no weights: {WEIGHTS} is missing; {remedy}")
    config, (tensors, saved) = read_config(run), _read_weights(run)
    if saved:
        if _checksum(tensors) != saved.get(WEIGHTS):
            raise _damaged(run, "its checksum is wrong")
        verify_architecture(run, saved)
    tokenizer = read_tokenizer(run)
    if not saved and (
        cause := migrate.check_without_checksums(run, config.model, tensors, tokenizer)
    ):
        raise _damaged(run, cause)
    return SavedModel.of(config, unflatten_dict(tensors, sep="."), tokenizer)


def _read_weights(run: Path) -> tuple[Tensors, dict[str, int]]:
    try:
        return _read_tensors(run / WEIGHTS)
    except UNREADABLE as error:
        raise _damaged(run, str(error)) from error


def _read_tensors(path: Path) -> tuple[Tensors, dict[str, int]]:
    with safetensors.safe_open(path, "numpy") as file:
        saved = dict(json.loads((file.metadata() or {}).get("checksums", "{}")))
        return {name: file.get_tensor(name) for name in file.offset_keys()}, saved


def _checksum(tensors: Tensors) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].data, zlib.crc32(name.encode(), checksum))
    return checksum


def architecture_checksums(run: Path) -> dict[str, int]:
    """CRC-32 of the config and of each of the tokenizer's files, whatever its line ends."""
    settings, _ = files.read_json(run / CONFIG)
    fixed = sorted((name, value) for name, value in settings.items() if name not in EDITABLE)
    checksums = {CONFIG: zlib.crc32(json.dumps(fixed).encode())}
    for path in sorted(path for names in TOKENIZER_FILES for path in run.glob(f"model/{names}")):
        checksums[f"model/{path.name}"] = zlib.crc32(path.read_bytes().replace(b"\r\n", b"\n"))
    return checksums


def verify_architecture(run: Path, saved: Mapping[str, int]) -> None:
    found = architecture_checksums(run) | {WEIGHTS: saved.get(WEIGHTS)}
    if changed := [str(run / name) for name in saved if found.get(name) != saved[name]]:
        raise InputError(
            f"the model was trained with another {' and '.join(changed)}; a file is damaged or "
            "comes from another run, so restore the model folder from a copy"
        )


def _damaged(run: Path, cause: str) -> InputError:
    way = _rebuilding(run)
    other = f", or delete it, and {way}" if way else ""
    return InputError(f"{run / WEIGHTS} is damaged ({cause}); restore it from a copy{other}")


def _rebuilding(run: Path) -> str:
    """How to get the weights back, if there is a way."""
    has_checkpoint = any(path.name.isdigit() for path in (run / files.STATE).glob("*"))
    if not _can_resume(run) or (has_checkpoint and not (run / CONFIG).is_file()):
        return ""
    way = "writes it from the last checkpoint" if has_checkpoint else "trains from step 0"
    return f"`train --out {run} --resume` {way}"


def _can_resume(run: Path) -> bool:
    return (run / files.RECORD).is_file()
