"""Export and import. A result is checked before it takes its name, so a failure leaves nothing."""

from functools import partial
from pathlib import Path
from typing import Any

from flax_transformer import runs
from flax_transformer.data.directions import Direction
from flax_transformer.data.json_objects import read_json
from flax_transformer.data.tokenizing import tasks
from flax_transformer.errors import InputError, note, require
from flax_transformer.interop import (
    ctranslate2_format,
    from_transformers,
    model_card,
    stock_tokenizers,
    to_transformers,
    torch_format,
)
from flax_transformer.interop.checkpoint import download_weights, locate
from flax_transformer.interop.self_check import SENTENCES, Verdict, self_check
from flax_transformer.interop.staging import fill_folder
from flax_transformer.model.weights import check_shapes, parameter_shapes

EXTRAS = {"torch": "torch", "transformers": "torch", "ctranslate2": "ctranslate2"}  # by format
QUANTIZATIONS = ("float32", "int8")


def export_run(run: str | Path, to: str, out: str | Path, quantization: str = "float32") -> Verdict:
    """Write the model of `run` to `out`, unless the copy fails its check."""
    for name, value, choices in (
        ("to", to, [*EXTRAS]),
        ("quantization", quantization, QUANTIZATIONS),
    ):
        if value not in choices:
            raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    if quantization != "float32" and to != "ctranslate2":
        raise InputError(f"--quantization {quantization} needs --to ctranslate2")
    for package in EXTRAS[to], to:
        require(package, f"export --to {to}", EXTRAS[to])
    return fill_folder(Path(out), partial(_export, Path(run), to, quantization))


def import_model(source: str, out: Path, direction: Direction, prefix: str | None) -> Verdict:
    """Make the run `out` from a folder or a Hub id, unless it fails its check."""

    def write(run: Path) -> Verdict:
        saved, verdict = _read(source)
        tokenizer = tasks.directed(saved.tokenizer, *direction, saved.text.language_pair)
        tokenizer = tokenizer if prefix is None else tasks.prefixed(tokenizer, prefix)
        if verdict.ok:
            if told := tasks.describe(tokenizer):
                note(f"unless --from and --to say otherwise, {told}")
            runs.create_run(
                run,
                runs.SavedModel.of(
                    tasks.steered(saved.settings, tokenizer), saved.params, tokenizer
                ),
            )
        return verdict

    return fill_folder(out, write)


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
    """Whether it is meant as one: `load_model` says what a damaged or unfinished run lacks."""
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
    validation = _kept_validation(run)
    model_card.write(saved, to, validation, folder)
    samples = [sample["source"] for sample in validation.get("samples", [])]
    return self_check(saved, copy, [*samples[:4], *SENTENCES])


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
        tokenizer = stock_tokenizers.read_tokenizer(folder, config, checkpoint.settings)
        download_weights(source, folder)
        saved = from_transformers.read(checkpoint, tasks.steered(config, tokenizer), tokenizer)
        verdict = self_check(saved, from_transformers.open_original(checkpoint))
    return saved, verdict


def _kept_validation(run: Path) -> dict[str, Any]:
    """The scores and samples of the weights that were kept, if they were trained here."""
    rows = [row for row in runs.read_metrics(run) if row.get("samples")]
    if kept := [row for row in rows if row.get("best")]:
        return kept[-1]
    # Format 1 does not mark them.
    return max(
        rows, key=lambda row: (row["bleu"] * (row["bleu"] >= 1), -row["valid_loss"]), default={}
    )
