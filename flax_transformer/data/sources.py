"""What a SRC argument names, and its pairs in the cache."""

import json
from collections.abc import Iterable
from pathlib import Path

from flax_transformer.config import DataConfig
from flax_transformer.data.cache import file_digest, publish, scratch
from flax_transformer.data.store import Store, write_store
from flax_transformer.data.summary import Layout
from flax_transformer.errors import InputError


def builtin_name(source: object) -> str | None:
    if isinstance(source, str) and source.startswith("builtin:"):
        return source.removeprefix("builtin:")
    return None


def absolute_source(source: str) -> str:
    if builtin_name(source):
        return source
    names = [source] if Path(source).exists() else source.split(",")
    return ",".join(str(Path(name).absolute()) for name in names)


def open_source(source: str | Path | Iterable, config: DataConfig, held_out: bool) -> Store:
    name = str(source) if isinstance(source, str | Path) else "the given pairs"
    pairs: Iterable
    if builtin := builtin_name(source):
        from flax_transformer.data.builtin import builtin_pairs

        pairs = builtin_pairs(builtin, held_out)
    elif not isinstance(source, str | Path):
        pairs = source
    elif Path(name).exists():
        text = Path(name).read_text("utf-8")
        rows = (line.split("\t") for line in text.split("\n") if line)
        pairs = json.loads(text) if name.endswith(".json") else rows
    elif "," in name:
        pairs = zip(
            *(Path(it).read_text("utf-8").split("\n") for it in name.split(",")), strict=True
        )
    else:
        raise InputError(f"there is no file {name}")
    with scratch() as folder:
        entries = ((number, (pair[0], pair[1])) for number, pair in enumerate(pairs, 1))
        write_store(folder, entries, Layout(name, "synthetic" if builtin else "text"))
        return Store(publish(folder, "corpora", file_digest(folder / "records.bin")[:32]), name)
