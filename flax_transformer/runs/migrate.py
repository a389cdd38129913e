"""Runs of older formats, turned into today's as they are read. No other file knows those formats.

Format 2 added the checksums, the positions of the held-out pairs and `sentences.npy`.
Format 3 drops untranslated copies, and added `train_only` and `score.json`.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from flax_transformer.config import BUDGETS, DataConfig, ModelConfig, Request
from flax_transformer.data.readers.sources import local_paths, recorded_source
from flax_transformer.data.readers.urls import without_secrets
from flax_transformer.data.splitting import Split, restore_split, separable
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.errors import InputError, warn
from flax_transformer.runs import files
from flax_transformer.runs.metrics import Row, read_metrics
from flax_transformer.runs.pairs import checked, fingerprint, open_corpora, read_sentences

# Every format has these keys, so one that is missing means damage. Later ones take their defaults.
MODEL_KEYS = """src_vocab_size tgt_vocab_size embed_dim num_layers num_decoder_layers num_heads
    ff_dim dropout inner_dropout pre_norm final_norm embed_norm positions activation tie_embeddings
    scale_embeddings output_bias embed_init max_length pad_id start_id eos_id forced_first_id
    output_ratio longest_output""".split()  # noqa: SIM905
TRAINING_KEYS = """columns encoding separator quoted drop_duplicates max_length_ratio epochs steps
    minutes seed batch_tokens batch_pairs accumulate optimizer lr warmup num_cycles beta1 beta2
    adam_eps weight_decay clip_norm label_smoothing precision eval_every valid_pairs
    patience""".split()  # noqa: SIM905

KNOWN_SHARE = 0.1  # of a corpus's sentences; two unrelated corpora share far fewer


def record(table: dict[str, Any], version: int) -> dict[str, Any]:
    """The content of run.json."""
    if version == files.FORMAT_VERSION:
        return table
    table = {"held_out": None, "checksums": None, "train_only": []} | table
    if isinstance(settings := table.get("settings"), dict):
        fine_tuning = bool(table.get("init_from"))
        added = {
            "as_text": True,  # format 1 refused no markup
            "keep_copies": True,
            "final_pairs": settings.get("valid_pairs"),
            "validate_start": fine_tuning,
            "fit_length_penalty": version > 1 and not fine_tuning,
        }
        table["settings"] = added | settings
        if settings.get("precision") == "auto":  # format 1 left it open, and had no bf16 on a CPU
            table["settings"]["precision"] = "float32"
    return table


def config(run: Path, table: dict[str, Any], version: int) -> dict[str, Any]:
    """The content of config.json. Of the models that format 1 imported, only Marian translates."""
    is_imported = not ((run / files.RECORD).is_file() or table["longest_output"])
    if version == 1 and is_imported:
        return {"translates": (run / "model/source.spm").exists()} | table
    return table


def loop_state(run: Path, table: dict[str, Any]) -> dict[str, Any]:
    """What a checkpoint holds besides its arrays."""
    if "first_update" in table:
        return table
    settings = files.read_json(run / files.RECORD)[0]["settings"]
    budget = {name: settings[name] for name in BUDGETS if settings[name]}
    updates = (row["step"] for row in read_metrics(run) if row.get("lr"))
    first_update = next(updates, 2)  # without its metrics: only the first step has a rate of 0
    added = {
        "first_update": first_update if first_update <= table["step"] else None,
        "budget": table.get("budget") or budget,
    }
    by_the_clock = budget.keys() == {"minutes"}
    return table | added | ({"clock": table["progress"]} if by_the_clock else {})


def mark_best(rows: list[Row]) -> list[Row]:
    """The metrics. Format 1 did not say which validation's weights it kept."""
    best = None
    for row in rows:
        if "bleu" in row and "valid_loss" in row:
            rank = row["bleu"] if row["bleu"] >= 1 else 0, -row["valid_loss"]
            if row.setdefault("best", best is None or rank > best):
                best = rank
    return rows


def check_weights(run: Path, tensors: files.Tensors) -> None:
    """For weights that have no checksums. Only format 1 wrote such files."""
    if files.read_json(run / files.CONFIG)[1] > 1:
        raise ValueError("it has no checksums; Translator.from_weights(...).save writes them")
    for name, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise ValueError(f"{name} holds values that are not finite")
        # A token's vector or a norm's scale is all zeros only now and then, as Marian's <pad> is.
        if name.endswith(("_embedding.embedding", ".scale")) and np.mean(~tensor.any(-1)) > 0.1:
            raise ValueError(f"{name} is filled with zeros")


def check_tokenizer(run: Path, config: ModelConfig, tokenizer: Tokenizer) -> None:
    """For a model that has no checksums."""
    path = run / files.RECORD
    is_ours = path.is_file() and not files.read_json(path)[0].get("init_from", True)
    spare = config.tgt_vocab_size - tokenizer.vocab_size  # others' models may have spare rows
    same_ids = (config.pad_id, config.eos_id) == (tokenizer.pad_id, tokenizer.eos_id)
    if not same_ids or spare < 0 or (spare and is_ours):
        raise InputError(
            f"{run / 'model/tokenizer.json'} is not this model's tokenizer: its "
            f"{tokenizer.vocab_size:,} entries do not fit {files.CONFIG}; restore it from a copy"
        )


def split(run: Path, request: Request, config: DataConfig, held: np.ndarray) -> Split | None:
    """The pairs of a run of an older format; None for a run of today's.

    An older release misread a few files. Such a run goes on with the pairs as they read today.
    """
    table, version = files.read_json(run / files.RECORD)
    if version == files.FORMAT_VERSION:
        return None

    def read(config: DataConfig) -> tuple[Split, bool]:
        whole, given = open_corpora(request, config)
        if table.get("held_out") is not None or given or whole.builtins:
            found = restore_split(whole, given, held)
            return found, fingerprint(found) == table["fingerprint"]
        found = restore_split(whole, None, separable(whole, "hashes", count_repeats=True))
        with_repeats = found._replace(valid=whole.take(found.held))
        return found, fingerprint(with_repeats) == table["fingerprint"]

    sources = request.data + request.valid
    paths = [path for it in sources if isinstance(it, str | Path) for path in local_paths(str(it))]
    is_stream = any(isinstance(it, Iterator) for it in sources) or any(map(Path.is_fifo, paths))
    if config.encoding and not is_stream:  # a file that was valid UTF-8 overruled this option
        with suppress(InputError):
            found, is_same = read(replace(config, encoding=None))
            if is_same:
                return found
    found, is_same = read(config)
    if is_same:
        return found

    recorded = list(map(without_secrets, table["data"] + table["valid"]))
    is_untouched = version == 1 and not is_stream and _is_untouched(run, sources, recorded, paths)
    if not (is_untouched or _is_same_tmx(run, found)):
        return checked(found, table["fingerprint"])
    if is_untouched and _is_reversed(run, found):
        source, target = re.findall(r"(?:^|→ )(\d+)", found.whole.stores[0].layout.columns or "")
        found, is_same = read(replace(config, columns=f"{target},{source}"))
    if not is_same:
        warn(
            "the release that began this run read its corpus differently; training goes on with "
            "the pairs as they read now, so the model may have seen some validation pairs"
        )
    return found


def _is_untouched(run: Path, sources: list[Any], recorded: list[str], paths: list[Path]) -> bool:
    """Format 1 kept nothing else by which to know its files again, so their times must tell."""
    if [recorded_source(str(it)) for it in sources if isinstance(it, str | Path)] != recorded:
        return False
    return all(path.stat().st_mtime <= (run / files.RECORD).stat().st_mtime for path in paths)


def _is_same_tmx(run: Path, found: Split) -> bool:
    """Format 2 lost a TMX file's placeholders, but its other sentences show that it is the same."""
    corpora = [found.whole, found.given] if found.given else [found.whole]
    is_tmx = any("TMX" in store.layout.format for corpus in corpora for store in corpus.stores)
    if not is_tmx or (trained := read_sentences(run)) is None:
        return False
    return bool(np.isin(found.whole.whole_column("untagged"), trained).mean() >= KNOWN_SHARE)


def _is_reversed(run: Path, found: Split) -> bool:
    """Whether the sources that the run's validations showed are now targets."""
    shown = {sample["source"] for row in read_metrics(run) for sample in row.get("samples", [])}
    return sum((target in shown) - (source in shown) for source, target in found.whole) > 0
