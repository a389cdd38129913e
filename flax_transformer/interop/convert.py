"""Export and import. A result is checked before it takes its name, so a failure leaves nothing."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from flax_transformer import runs
from flax_transformer.config import ModelConfig
from flax_transformer.data.directions import Direction
from flax_transformer.data.json_objects import read_json
from flax_transformer.data.tokenizing import tasks
from flax_transformer.errors import InputError, note, require
from flax_transformer.interop import (
    ctranslate2_format,
    from_transformers,
    model_card,
    stock,
    stock_tokenizers,
    to_transformers,
    torch_format,
)
from flax_transformer.interop.checkpoint import download_weights, locate
from flax_transformer.interop.self_check import Verdict, self_check
from flax_transformer.model.weights import check_shapes, parameter_shapes

EXTRAS = {"torch": "torch", "transformers": "torch", "ctranslate2": "ctranslate2"}  # by format
DRAFT = ".unfinished"


def fitting_exports(config: ModelConfig) -> list[str]:
    """The formats that can hold this architecture. The twin's always can."""
    formats = ["torch"]
    with suppress(InputError):
        stock.family_of(config)
        formats.append("transformers")
    if not ctranslate2_format.unsupported(config):
        formats.append("ctranslate2")
    return formats


def export_run(run: str | Path, to: str, out: str | Path, quantization: str = "float32") -> Verdict:
    """Write the model of `run` to `out`, unless the copy fails its check."""
    if to not in EXTRAS:
        raise InputError(f"to must be one of {', '.join(EXTRAS)}, not {to!r}")
    if quantization not in ("float32", "int8"):
        raise InputError(f"quantization must be one of float32, int8, not {quantization!r}")
    if quantization != "float32" and to != "ctranslate2":
        raise InputError(f"--quantization {quantization} needs --to ctranslate2")
    for package in EXTRAS[to], to:
        require(package, f"export --to {to}", EXTRAS[to])
    return _fill_folder(Path(out), partial(_export, Path(run), to, quantization))


def import_model(source: str, out: Path, direction: Direction, prefix: str | None) -> Verdict:
    """Make the run `out` from a folder or a Hub id, unless it fails its check."""

    def write(run: Path) -> Verdict:
        saved, verdict = _read(source)
        tokenizer = tasks.directed(saved.tokenizer, *direction, saved.text.language_pair)
        if prefix is not None:
            tokenizer = tasks.prefixed(tokenizer, prefix)
        if verdict.ok:
            if description := tasks.describe(tokenizer):
                note(f"unless --from and --to say otherwise, {description}")
            settings = tasks.steered(saved.settings, tokenizer)
            runs.create_run(run, runs.SavedModel.of(settings, saved.params, tokenizer))
        return verdict

    return _fill_folder(out, write)


def open_pretrained(name: str | Path) -> runs.SavedModel:
    """The model of a run, or of anything that `import` takes, checked as an import is."""
    if is_run(Path(name)):
        saved = runs.load_model(name)
        check_shapes(saved.params, parameter_shapes(saved.config), f"the weights in {name}")
        return saved
    saved, verdict = _read(str(name))
    if not verdict.ok:
        found = "; ".join(verdict.lines)
        raise InputError(f"our copy of {name} differs from it ({found}); start from another model")
    return saved


def is_run(path: Path) -> bool:
    """Whether `path` is meant as a run, even if it is damaged or unfinished."""
    if not (path / "config.json").exists():
        return path.is_dir()
    return path.name == "model" and "format_version" in read_json(path / "config.json")


def _export(run: Path, to: str, quantization: str, folder: Path) -> Verdict:
    saved = runs.load_model(run)
    if to == "ctranslate2":
        ctranslate2_format.write(saved, folder, quantization)
        copy = ctranslate2_format.open_copy(folder, saved.settings, quantization)
    else:
        form = to_transformers if to == "transformers" else torch_format
        form.write(saved, folder)
        copy = form.open_copy(folder)
    model_card.write(saved, to, runs.final_score(run), folder)
    return self_check(saved, copy)


def _read(source: str) -> tuple[runs.SavedModel, Verdict]:
    folder = locate(source)
    if (folder / runs.CONFIG).exists():
        raise InputError(f"{source} is a run already; use it as it is, or copy it")
    if not (folder / "config.json").exists():
        raise InputError(f"{source} has no config.json; give the folder of a checkpoint or export")
    if (folder / "model.bin").exists():
        saved = ctranslate2_format.read(folder)
        verdict = Verdict(True, [])  # our own weights under other names: nothing to compare
    elif "format_version" in read_json(folder / "config.json"):
        require("torch", "importing PyTorch weights", "torch")
        download_weights(source, folder)
        saved = torch_format.read(folder)
        verdict = self_check(saved, torch_format.open_copy(folder))
    else:
        for package in "torch", "transformers":
            require(package, "importing a transformers checkpoint", "torch")
        checkpoint = from_transformers.Checkpoint(folder)
        config = from_transformers.read_config(checkpoint)
        with stock.quietly():
            tokenizer = stock_tokenizers.read_tokenizer(folder, config)
        download_weights(source, folder)
        saved = from_transformers.read(checkpoint, tasks.steered(config, tokenizer), tokenizer)
        verdict = self_check(saved, from_transformers.open_original(checkpoint))
    return saved, verdict


def _fill_folder(out: Path, write: Callable[[Path], Verdict]) -> Verdict:
    """Have `write` fill a draft, and move its files to `out` if they pass their check."""
    is_new = not out.exists()
    _check_unused(out)
    out.mkdir(parents=True, exist_ok=True)
    try:
        # The draft lies inside `out`, which may be a mount point or the only writable folder.
        with TemporaryDirectory(prefix=DRAFT, dir=out) as draft:
            verdict = write(Path(draft))
            if verdict.ok:
                _check_unused(out)  # another process may have filled it meanwhile
                for path in list(Path(draft).iterdir()):
                    path.rename(out / path.name)
                for leftover in out.glob(f"{DRAFT}*"):  # a killed process leaves its draft
                    shutil.rmtree(leftover)
    finally:
        if is_new and not any(out.iterdir()):
            out.rmdir()
    return verdict


def _check_unused(out: Path) -> None:
    if out.is_file() or any(not path.name.startswith(DRAFT) for path in out.glob("*")):
        found = "is a file" if out.is_file() else "already holds files"
        raise InputError(f"{out} {found}; choose an empty or new folder for --out")
