from pathlib import Path
from typing import Annotated

import typer


def command(
    runs: Annotated[list[Path], typer.Argument(help="Runs' folders, finished or in progress.")],
    out: Annotated[Path, typer.Option(help="The page to write.", metavar="PAGE.html")] = Path(
        "report.html"
    ),
) -> None:
    """Draw the loss, BLEU, speed and samples of one run, or overlay several."""
    from flax_transformer.plots.report import RunHistory, report_page
    from flax_transformer.runs import read_metrics, read_settings

    names = [run.resolve().name for run in runs]
    if len(set(names)) < len(names):
        names = [str(run) for run in runs]
    histories = [
        RunHistory(name, read_settings(run), read_metrics(run))
        for name, run in zip(names, runs, strict=True)
    ]
    print(report_page(histories, out))
