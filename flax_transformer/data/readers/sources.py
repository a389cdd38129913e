"""What a SRC argument names, and the way from there into the readers."""

import difflib
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from flax_transformer.data.readers import huggingface
from flax_transformer.data.readers.archives import choose_members, unpack
from flax_transformer.data.readers.formats import read_files
from flax_transformer.data.readers.tables import read_records
from flax_transformer.data.readers.text import File
from flax_transformer.data.readers.urls import download, is_url, lacks_secrets, without_secrets
from flax_transformer.data.summary import Entry, Reading
from flax_transformer.data.synthetic.corpora import builtin_pairs
from flax_transformer.errors import InputError

Location = tuple[str, str | None]  # a path or URL, and what follows its #
_FORMS = "a corpus is a file, two files as a.en,a.zh, a URL, hf:NAME or builtin:en-zh"


def read_source(
    source: str | Path, held_out: bool, scratch: Path, reading: Reading
) -> tuple[list[Path], Iterator[Entry]]:
    """The files behind SRC, and its entries. Those are read only if the cache lacks them."""
    name = str(source)
    if has_scheme(source, "builtin"):
        return [], read_records(enumerate(_builtin_records(name, held_out, reading), 1), reading)
    if has_scheme(source, "hf"):
        paths = [file for folder in local_paths(name) for file in _files_in(folder)]
        return paths, read_records(enumerate(huggingface.named_rows(name, reading), 1), reading)
    if lacks_secrets(name):
        raise InputError(
            f"a run keeps no password or token, so it knows only {name}; give the whole URL again "
            "with --data, --valid or --train-only, as when the run began"
        )
    place, part = (locations := _locate(name))[0]
    if len(locations) == 1 and not is_url(place) and (root := Path(place).expanduser()).is_dir():
        if (root / "dataset_dict.json").exists() or (root / "state.json").exists():
            rows = huggingface.saved_rows(root, part, reading)
            return _files_in(root), read_records(enumerate(rows, 1), reading)
        members = [file.relative_to(root).as_posix() for file in _files_in(root)]
        locations = [(str(root / it), None) for it in choose_members(place, members, part, reading)]
    files = [_fetched(*at, scratch / f"pipe{index}") for index, at in enumerate(locations)]
    unpacked = (inner for file in files for inner in unpack(file, scratch, reading))
    return [file.path for file in files], read_files(unpacked, reading)


def read_object(source: Any, reading: Reading) -> Iterator[Entry]:
    """The entries of a data set, a `DataFrame` or any iterable of pairs or records."""
    reading.format, reading.unit = "Python objects", "item"
    if hasattr(source, "with_format"):
        source = huggingface.dataset_rows(source, None, "dataset[SPLIT]", reading)
    elif hasattr(source, "itertuples"):
        source = source.to_dict("records")
    elif isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise InputError(
            f"a {type(source).__name__} is not a corpus; pass a path, or pairs of texts such as "
            "zip(sources, targets) or a dict's .items()"
        )
    return read_records(enumerate(source, 1), reading)


def has_scheme(source: object, scheme: str) -> bool:
    """Whether SRC is `hf:…` or `builtin:…`. A file of that very name wins."""
    return isinstance(source, str) and source.startswith(f"{scheme}:") and not _exists(source)


def recorded_source(source: str) -> str:
    """SRC as a run may record it: valid from any folder, and with no URL's password or token."""
    if has_scheme(source, "builtin"):
        return source
    if has_scheme(source, "hf"):
        name = huggingface.split_name(source)[0]
        return f"hf:{_absolute(name)}{source[3 + len(name) :]}" if _exists(name) else source
    places = (_absolute(at) + (f"#{part}" if part else "") for at, part in _locate(source))
    return without_secrets(",".join(places))


def local_paths(source: str) -> list[Path]:
    """Every file or folder on this machine that reading SRC opens."""
    if has_scheme(source, "builtin"):
        return []
    locations = [huggingface.split_name(source)] if has_scheme(source, "hf") else _locate(source)
    return [Path(place).expanduser() for place, *_ in locations if _exists(place)]


def _locate(source: str) -> list[Location]:
    """One location, or two around a comma. An existing path wins, commas and # included."""
    if _exists(source):
        return [(source, None)]
    for comma in re.finditer(",", source):
        first = _location(source[: comma.start()])
        second = _location(source[comma.end() :].lstrip())
        if first and second and (not first[1] or second[1]):
            return [first, second]
    if whole := _location(source):
        return [whole]
    source = without_secrets(source)
    missing = [part for part in source.split(",") if not _location(part.strip())]
    if not missing:
        raise InputError(f"{source}: a comma joins two aligned files; for more, repeat --data")
    path = Path(name := missing[0] if source.count(",") == 1 else source)
    nearby = [it.name for it in path.parent.glob("*")] if _exists(str(path.parent)) else []
    close = difflib.get_close_matches(path.name, nearby, n=1, cutoff=0.8)
    hint = f"did you mean {str(path.with_name(close[0]))!r}?" if close else _FORMS
    raise InputError(f"there is no file {name!r}; {hint}")


def _location(text: str) -> Location | None:
    for mark in reversed([found.start() for found in re.finditer(r"#|\Z", text)]):
        place = text[:mark]
        if _exists(place) or (is_url(place) and "#" not in without_secrets(place)):
            return place, text[mark + 1 :] or None
    return None


def _exists(name: str) -> bool:
    try:
        return bool(name) and Path(name).expanduser().exists()
    except (OSError, RuntimeError, ValueError):
        return False


def _absolute(place: str) -> str:
    return place if is_url(place) else str(Path(place).expanduser().absolute())


def _builtin_records(source: str, held_out: bool, reading: Reading) -> Iterator[dict[str, str]]:
    reading.format, reading.unit = "synthetic, held-out pairs" if held_out else "synthetic", "item"
    name = source.removeprefix("builtin:")
    keys = name.split("-") if "-" in name else ["source", "target"]
    yield from (dict(zip(keys, pair, strict=True)) for pair in builtin_pairs(name, held_out))


def _fetched(place: str, part: str | None, spare: Path) -> File:
    if is_url(place):
        return download(place)._replace(part=part)
    path = Path(place).expanduser()
    if path.is_file():
        return File(path, place, part)
    if path.is_dir() or path.is_char_device():
        raise InputError(f"{place} is a folder or a device; here it takes a file or a pipe")
    with path.open("rb") as pipe, spare.open("wb") as copy:  # a pipe can be read only once
        shutil.copyfileobj(pipe, copy)
    return File(spare, place, part)


def _files_in(folder: Path) -> list[Path]:
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    return [it for it in files if "/." not in f"/{it.relative_to(folder).as_posix()}"]
