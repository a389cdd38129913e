"""Translate a file. Its format's adapter is in text/documents/."""

from pathlib import Path

from flax_transformer.errors import InputError, warn
from flax_transformer.outputs import check_output, replacing
from flax_transformer.text.documents import Document, decode, format_of
from flax_transformer.translator.pipeline import Pipeline

SEGMENTS_AT_ONCE = 4096


def translate_file(
    pipeline: Pipeline, source: str | Path, target: str | Path, format: str | None = None
) -> Path:
    """Write the translation of `source` to `target`, whole or not at all."""
    source, target = Path(source), Path(target)
    check_output(target, "--output", [source])
    with replacing(target, [source]) as draft:
        draft.write_bytes(translated(pipeline, source, format))
    return target


def translated(pipeline: Pipeline, source: Path, format: str | None = None) -> bytes:
    """The translated file's content, in UTF-8."""
    if source.is_dir() or not source.exists():
        raise InputError(f"there is no file {source}; give --input the one to translate")
    format = format or format_of(source)
    try:
        document = Document(decode(source.read_bytes(), format), format)
    except InputError as error:
        raise InputError(f"cannot translate {source} as {format}: {error}") from error
    translations: list[str] = []
    for start in range(0, len(document.segments), SEGMENTS_AT_ONCE):
        for best, *_ in pipeline(document.segments[start : start + SEGMENTS_AT_ONCE]):
            for warning in best.warnings:
                warn(f"{source}, line {document.lines[len(translations)]}: {warning}")
            translations.append(best.text)
    return document.write(translations).encode()
