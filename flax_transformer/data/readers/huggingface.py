"""The rows of Hugging Face data sets: on the Hub, on disk or in memory."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from flax_transformer.data.summary import Reading
from flax_transformer.errors import InputError

BATCH = 2000


def saved_rows(folder: Path, split: str | None, reading: Reading) -> Iterator[dict]:
    from datasets import load_from_disk

    yield from dataset_rows(load_from_disk(str(folder)), split, "FOLDER#SPLIT", reading)


def named_rows(source: str, reading: Reading) -> Iterator[dict]:
    from datasets import load_dataset

    name, config, split = split_name(source)
    if Path(name).is_file():
        raise InputError(f"{source}: hf: takes a data set's name or folder; give {name} without it")
    if name.startswith((".", "/")) and not Path(name).is_dir():
        raise InputError(f"{source}: there is no folder {name!r}")
    try:
        # Unless it streams, the library fetches and converts every split to give one.
        dataset = load_dataset(name, config, split=split, streaming=True)
    except (OSError, RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split())[:600].rstrip(".")
        remedy = "check the name and the connection; a gated data set needs `hf auth login`"
        if isinstance(error, ValueError):
            remedy = "the form is hf:NAME:CONFIG:SPLIT, or hf:NAME::SPLIT"
        raise InputError(f"cannot load {source}: {cause}; {remedy}") from error
    sides = (config or "").split("-")
    for row in dataset_rows(dataset, None, "hf:NAME:CONFIG:SPLIT", reading):
        # The configuration `zh-en` gives a direction, but its languages may be stored as en, zh.
        languages = row["translation"] if isinstance(row.get("translation"), dict) else {}
        if not reading.wanted and len(sides) == 2 and set(sides) <= set(languages):
            reading.wanted = sides
        yield row


def split_name(source: str) -> tuple[str, str | None, str | None]:
    """The name, configuration and split in `hf:NAME[:CONFIG[:SPLIT]]`. NAME may begin with C:\\."""
    _, name, config, split, *_ = [*re.split(r":(?!\\)", source), "", "", ""]
    if not name:
        raise InputError(f"{source} names no data set; write hf:NAME[:CONFIG[:SPLIT]]")
    return name, config or None, split or None


def dataset_rows(dataset: Any, split: str | None, form: str, reading: Reading) -> Iterator[dict]:
    """A data set's rows, or those of one of its splits. `form` shows how to name a split."""
    reading.format, reading.unit = "Hugging Face data set", "row"
    if isinstance(dataset, Mapping):
        split = split or (next(iter(dataset)) if len(dataset) == 1 else "train")
        names = ", ".join(dataset)
        if split not in dataset:
            raise InputError(f"{reading.name} has no split {split!r}, only {names}; write {form}")
        reading.notes.append(f"split: {split} (of {names}); {form} picks another")
        dataset = dataset[split]
    elif split:
        raise InputError(f"{reading.name}: this data set has no splits; leave out #{split}")
    for batch in dataset.with_format(None).iter(BATCH):
        yield from (dict(zip(batch, it, strict=True)) for it in zip(*batch.values(), strict=True))
