"""`flax-transformer clean`"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from flax_transformer.cli.options import AsJson, with_settings
from flax_transformer.config import READING


@with_settings([*READING, "keep_copies", "max_length_ratio"])
def command(
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="A file, a.en,a.zh, a URL or hf:NAME.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="Write the good pairs here.")],
    rejected: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write each other pair here, with its line and reason."),
    ] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Drop the pairs of a corpus that are misaligned, in a wrong language or otherwise bad."""
    from flax_transformer.data.cleaning.files import clean
    from flax_transformer.data.summary import excerpt

    settings = {name: value for name, value in options.items() if value is not None}
    result = clean(source, out, rejected=rejected, **settings)
    if as_json:
        print(json.dumps(asdict(result)))
        return
    print(
        f"pairs: {result.read:,} read, {result.kept:,} kept, {result.read - result.kept:,} dropped"
    )
    for reason, count in result.dropped.items():
        print(f"  {reason}: {count:,}")
        for each in result.examples[reason]:
            print(
                f"    {each['line']}: {excerpt(each['source'], 60)} → {excerpt(each['target'], 60)}"
            )
