"""`flax-transformer translate`"""

import codecs
import io
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from select import select
from typing import TYPE_CHECKING, Annotated, Literal, cast

import typer

from flax_transformer.cli.languages import From, To, load_directed, model_paths
from flax_transformer.cli.options import LengthPenalty, Precision, Run, Split
from flax_transformer.config import BEAM
from flax_transformer.errors import InputError, warn
from flax_transformer.outputs import check_output

if TYPE_CHECKING:
    from flax_transformer.translator.pipeline import Pipeline

BLOCK = 4096  # lines that are sorted by length and translated before the next are read
FULL_PIPE = 2**12  # a read of this many bytes may have more behind it
MOST_BYTES = 2**22  # that are read at once
BAD = "\udfff"  # no text holds this; it marks bytes that cannot be decoded

GlossaryFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Terms and the translations to use for them, as TSV or CSV."),
]

codecs.register_error(__name__, lambda error: (BAD, cast(UnicodeDecodeError, error).end))


def command(
    run: Run,
    texts: Annotated[list[str] | None, typer.Argument(metavar="[TEXT]...")] = None,
    file: Annotated[
        Path | None, typer.Option("--input", metavar="FILE", help="Translate this file.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the translated file here.")
    ] = None,
    format: Annotated[
        Literal["text", "md", "html", "srt", "vtt", "po"] | None,
        typer.Option(help="The format of --input. [default: by its suffix]"),
    ] = None,
    source_language: From = None,
    target_language: To = None,
    beam: Annotated[
        int | None,
        typer.Option(help=f"Hypotheses kept at each step; 1 is greedy. [default: {BEAM}]"),
    ] = None,
    batch_size: Annotated[int | None, typer.Option(help="Sentences searched at once.")] = None,
    n_best: Annotated[
        int | None, typer.Option(help="Print this many translations with scores, as JSON lines.")
    ] = None,
    length_penalty: LengthPenalty = None,
    split: Split = None,
    glossary: GlossaryFile = None,
    sample: Annotated[
        bool, typer.Option("--sample", help="Draw each token by its probability; do not search.")
    ] = False,
    temperature: Annotated[float, typer.Option(help="Divide the logits by this to sample.")] = 1.0,
    top_k: Annotated[int | None, typer.Option(help="Sample among this many tokens.")] = None,
    top_p: Annotated[
        float, typer.Option(help="Sample among the likeliest tokens that add up to this.")
    ] = 1.0,
    seed: Annotated[int | None, typer.Option(help="Fixes the samples.")] = None,
    precision: Precision = "float32",
) -> None:
    """Translate each TEXT, each line of stdin, or a file."""
    from flax_transformer.text.documents import format_of
    from flax_transformer.translator import files

    if texts and file:
        raise InputError("give either TEXT or --input, not both")
    if file and (file.is_dir() or not file.exists()):
        raise InputError(f"there is no file {file}; give --input the one to translate")
    is_document = (format or format_of(file or "")) != "text"
    if (output or is_document) and not file:
        raise InputError("--output and --format are for a file; name it with --input")
    if (output or is_document) and n_best is not None:
        raise InputError("--n-best prints lines; leave out --output, and give --format text")
    if output:
        check_output(output, "--output", [file, glossary, *model_paths(run)])
    for text in texts or ():
        if "." in text and os.path.isfile(text):  # noqa: PTH113 (Path fails on a long text)
            warn(f"{text!r} is taken as text; to translate that file, add --input")

    pipeline = load_directed(run, source_language, target_language).pipeline(
        n_best=1 if n_best is None else n_best,
        beam=beam,
        batch_size=batch_size,
        length_penalty=length_penalty,
        split=split,
        glossary=glossary,
        sample=sample,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        precision=precision,
    )
    if file and output:
        files.translate_file(pipeline, file, output, format)
    elif file and is_document:
        sys.stdout.buffer.write(files.translated(pipeline, file, format))
    else:
        _print_lines(pipeline, [texts] if texts else _read_blocks(file), n_best is not None)


def _print_lines(pipeline: "Pipeline", blocks: Iterable[list[str]], as_json: bool) -> None:
    from flax_transformer.translator.pipeline import report

    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale's encoding may lack the script
        sys.stdout.reconfigure(encoding="utf-8")
    number = 1
    for block in blocks:
        results = pipeline(block, number)
        report(results, number)
        for source, found in zip(block, results, strict=True):
            print(_json_line(source, found) if as_json else " ".join(found[0].text.splitlines()))
        sys.stdout.flush()
        number += len(block)


def _json_line(source: str, found: list) -> str:
    record = {"source": source, "translations": list(map(vars, found))}
    # Some readers end a line at these three, which JSON need not escape.
    breaks = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
    return json.dumps(record, ensure_ascii=False).translate(breaks)


def _read_blocks(file: Path | None) -> Iterator[list[str]]:
    """The lines that have arrived. Only a line feed ends one, as for `wc` and `paste`."""
    with file.open("rb") if file else cast(io.BufferedReader, sys.stdin.buffer) as raw:
        content = _arrived(raw)
        wide = content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        decoder = codecs.getincrementaldecoder("utf-16" if wide else "utf-8-sig")(__name__)
        rest, done = "", 0
        while True:
            *lines, rest = (rest + decoder.decode(content, final=not content)).split("\n")
            if rest and not content:  # the last line has no line feed
                lines.append(rest)
            good = [line.rstrip("\r") for line in takewhile(lambda it: BAD not in it, lines)]
            yield from (good[start : start + BLOCK] for start in range(0, len(good), BLOCK))
            done += len(good)
            if len(good) < len(lines):
                cause = "damaged or cut-off UTF-16" if wide else "not UTF-8"
                raise InputError(
                    f"line {done + 1} of {file or 'stdin'} is {cause}; save it as UTF-8"
                )
            if not content:
                return
            content = _arrived(raw)


def _arrived(raw: io.BufferedReader) -> bytes:
    """What can be read without waiting. A pipe that was full has a writer with more to give."""
    content = more = raw.read1(MOST_BYTES)
    with suppress(OSError):  # Windows cannot ask a pipe
        while more and FULL_PIPE <= len(content) < MOST_BYTES and select([raw], [], [], 0.05)[0]:
            content += (more := raw.read1(MOST_BYTES))
    return content
