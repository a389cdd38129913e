"""Resuming a run of format 1, whose release misread a few files and left `auto` unresolved."""

import re
from dataclasses import replace
from pathlib import Path

from flax_transformer import runs
from flax_transformer.data.readers.sources import local_paths
from flax_transformer.devices.hardware import detect
from flax_transformer.errors import warn
from flax_transformer.jobs.prepare import read_split
from flax_transformer.jobs.request import GIVEN_IN_PYTHON, Request


def upgraded(run: Path, request: Request) -> Request:
    if request.settings and request.settings["precision"] == "auto":
        precision = "float32" if detect().on_cpu else detect().precision("auto")
        request = replace(request, settings=request.settings | {"precision": precision})
    return _as_read_today(run, request)


def _as_read_today(run: Path, request: Request) -> Request:
    """The request for the pairs as they read today, in the direction that the run began with."""
    if request.checksums or not request.settings or not _is_untouched(run, request):
        return request
    split, today = read_split(replace(request, fingerprint=None))
    if today.fingerprint == request.fingerprint:
        return request
    logged = {it["source"] for row in runs.read_metrics(run) for it in row.get("samples", [])}
    if sum((target in logged) - (source in logged) for source, target in split.whole) > 0:
        source, target = re.findall(r"(?:^|→ )(\d+)", split.whole.stores[0].layout.columns or "")
        turned = request.settings | {"columns": f"{target},{source}"}
        _, today = read_split(replace(request, settings=turned, fingerprint=None))
    if today.fingerprint != request.fingerprint:
        warn(
            "the release that began this run read its corpus differently; training goes on with "
            "the pairs as they read now, so the model may have seen some validation pairs"
        )
    return today


def _is_untouched(run: Path, request: Request) -> bool:
    """Format 1 has a fingerprint of the pairs and none of the files, so their times must tell."""
    now, saved = request.record(), runs.read_record(run)
    sources = now["data"] + now["valid"]
    if GIVEN_IN_PYTHON in sources or sources != saved["data"] + saved["valid"]:
        return False
    saved_at = (run / runs.RECORD).stat().st_mtime
    paths = (path for source in sources for path in local_paths(source))
    return not any(path.is_fifo() or path.stat().st_mtime > saved_at for path in paths)
