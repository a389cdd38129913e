"""Export and import. A result is checked before it takes its name, so a failure leaves nothing."""

from contextlib import suppress
from pathlib import Path

from flax_transformer import runs
from flax_transformer.config import ModelConfig
from flax_transformer.data.directions import Direction
from flax_transformer.data.json_objects import read_json
from flax_transformer.data.tokenizing import tasks
from flax_transformer.errors import InputError, note, require
from flax_transformer.interop import ctranslate2_format as ctranslate2
from flax_transformer.interop import from_transformers, model_card, to_transformers, torch_format
from flax_transformer.interop.families import family_of
from flax_transformer.interop.folders import drafting, locate
from flax_transformer.interop.self_check import Verdict, self_check
from flax_transformer.model.weights import check_shapes, parameter_shapes

EXTRAS = {"torch": "torch", "transformers": "torch", "ctranslate2": "ctranslate2"}  # by format


def fitting_exports(config: ModelConfig) -> list[str]:
    """The formats that can hold this architecture. The twin's always can."""
    formats = ["torch"]
    for name, check in ("transformers", family_of), ("ctranslate2", ctranslate2.check_fits):
        with suppress(InputError):
            check(config)
            formats.append(name)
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

    with drafting(Path(out)) as (folder, publish):
        saved = runs.load_model(run)
        saved.tokenizer.save(folder)
        model_card.write(saved, to, runs.final_score(Path(run)), folder)
        if to == "ctranslate2":
            ctranslate2.write(saved, folder, quantization)
            verdict = self_check(saved, ctranslate2.open_copy(folder, saved, quantization))
        elif to == "transformers":
            to_transformers.write(saved, folder)
            verdict = self_check(saved, to_transformers.open_copy(folder, saved.config))
        else:
            torch_format.write(saved, folder)
            verdict = self_check(saved, torch_format.open_copy(folder))
        if verdict.ok:
            publish()
    return verdict


def import_model(source: str, out: Path, direction: Direction, prefix: str | None) -> Verdict:
    """Make the run `out` from a folder or a Hub id, unless it fails its check."""
    with drafting(out) as (run, publish):
        saved, verdict = _read(source)
        tokenizer = tasks.directed(saved.tokenizer, *direction, saved.text.language_pair)
        if prefix is not None:
            tokenizer = tasks.prefixed(tokenizer, prefix)
        if verdict.ok:
            if description := tasks.describe(tokenizer):
                note(f"unless --from and --to say otherwise, {description}")
            settings = tasks.steered(saved.settings, tokenizer)
            runs.create_run(run, runs.SavedModel.of(settings, saved.params, tokenizer))
            publish()
    return verdict


def open_pretrained(name: str | Path) -> runs.SavedModel:
    """The model of a run, or of anything that `import` takes, checked as an import is."""
    if _is_run(Path(name)):
        saved = runs.load_model(name)
        check_shapes(saved.params, parameter_shapes(saved.config), f"the weights in {name}")
        return saved
    saved, verdict = _read(str(name))
    if not verdict.ok:
        found = "; ".join(verdict.lines)
        raise InputError(f"our copy of {name} differs from it ({found}); start from another model")
    return saved


def _is_run(path: Path) -> bool:
    """Whether `path` is meant as a run, even if it is damaged or unfinished."""
    if not (path / "config.json").exists():
        return path.is_dir()
    return path.name == "model" and "format_version" in read_json(path / "config.json")


def _read(source: str) -> tuple[runs.SavedModel, Verdict]:
    folder = locate(source)
    if (folder / runs.CONFIG).exists():
        raise InputError(f"{source} is a run already; use it as it is, or copy it")
    if not (folder / "config.json").exists():
        raise InputError(f"{source} has no config.json; give the folder of a checkpoint or export")
    if (folder / "model.bin").exists():  # our own weights under other names: nothing to compare
        return ctranslate2.read(folder), Verdict(True, [])
    is_ours = "format_version" in read_json(folder / "config.json")
    for package in ["torch"] if is_ours else ["torch", "transformers"]:
        require(package, f"importing {source}", "torch")
    saved, original = (torch_format if is_ours else from_transformers).read(source, folder)
    return saved, self_check(saved, original)
