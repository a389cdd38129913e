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
from flax_transformer.data.tokenizing.tokenizer import Tokenizer, load_tokenizer
from flax_transformer.errors import InputError
from flax_transformer.runs import files
from flax_transformer.runs.files import CONFIG, FROZEN, WEIGHTS

Tensors = dict[str, np.ndarray]

UNREADABLE = (safetensors.SafetensorError, TypeError, ValueError)
TOKENIZER_FILES = ("tokenizer*.json", "*vocab.json", "*.spm")
# The weights mean the same under any value of these, so a user may edit them in config.json.
EDITABLE = (
    *("max_length", "output_ratio", "longest_output", "dropout", "inner_dropout"),
    *("length_penalty", "no_repeat_ngram", "language_pair", "translates"),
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
    """A config from before this setting has none, and stays as it is."""
    settings, _ = files.read_json(run / CONFIG)
    if "length_penalty" in settings:
        files.write_json(run / CONFIG, settings | {"length_penalty": penalty})


def write_weights(run: Path, params: Mapping[str, Any]) -> None:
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
    files.check_keys(settings, files.MODEL_KEYS, run / CONFIG)
    if version == 1 and not (_can_resume(run) or settings["longest_output"]):  # it was imported
        settings.setdefault("translates", (run / "model/source.spm").exists())
    try:
        return SavedConfig.from_table(settings)
    except (TypeError, InputError) as error:
        raise InputError(f"{run / CONFIG} is damaged: {error}") from error


def read_tokenizer(run: Path) -> Tokenizer:
    return load_tokenizer(run / "model")


def load_model(run: str | Path) -> SavedModel:
    """Read the best model. Only JSON, safetensors and tokenizer data are read: no code runs."""
    from flax.traverse_util import unflatten_dict

    run = files.find_run(run)
    # First, since a newer format may keep its weights elsewhere.
    version = files.read_json(run / CONFIG)[1] if (run / CONFIG).is_file() else 0
    if not has_weights(run):
        remedy = _rebuilding(run) or "restore the model folder from a copy"
        raise InputError(f"{run} has no weights: {WEIGHTS} is missing; {remedy}")
    config, (tensors, saved) = read_config(run), _read_weights(run)
    if saved or version > 1:
        _verify(run, tensors, saved)
    tokenizer = read_tokenizer(run)
    if not saved:
        _inspect(run, config.model, tensors, tokenizer)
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


def _verify(run: Path, tensors: Tensors, saved: Mapping[str, int]) -> None:
    if not saved:
        hint = "weights of your own are saved by Translator.from_weights(...).save"
        raise _damaged(run, f"it has no checksums; {hint}")
    if _checksum(tensors) != saved.get(WEIGHTS):
        raise _damaged(run, "its checksum is wrong")
    verify_architecture(run, saved)


def verify_architecture(run: Path, saved: Mapping[str, int]) -> None:
    found = architecture_checksums(run) | {WEIGHTS: saved.get(WEIGHTS)}
    if changed := [str(run / name) for name in saved if found.get(name) != saved[name]]:
        raise InputError(
            f"the model was trained with another {' and '.join(changed)}; a file is damaged or "
            "comes from another run, so restore the model folder from a copy"
        )


def _inspect(run: Path, config: ModelConfig, tensors: Tensors, tokenizer: Tokenizer) -> None:
    """Format 1 has no checksums, so look for what no sound model has."""
    for name, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise _damaged(run, f"{name} holds values that are not finite")
        # A token's vector or a norm's scale is all zeros only now and then, as Marian's <pad> is.
        if name.endswith(("_embedding.embedding", ".scale")) and np.mean(~tensor.any(-1)) > 0.1:
            raise _damaged(run, f"{name} is filled with zeros")
    spare = config.tgt_vocab_size - tokenizer.vocab_size  # others' models may have spare rows
    record = files.read_json(run / files.RECORD)[0] if _can_resume(run) else {"init_from": True}
    ids = (config.pad_id, config.eos_id) == (tokenizer.pad_id, tokenizer.eos_id)
    if not ids or spare < 0 or (spare and not record.get("init_from", True)):
        raise InputError(
            f"{run / 'model/tokenizer.json'} is not this model's tokenizer: its "
            f"{tokenizer.vocab_size:,} entries do not fit {CONFIG}; restore it from a copy"
        )


def _damaged(run: Path, cause: str) -> InputError:
    other = (way := _rebuilding(run)) and f", or delete it, and {way}"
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
