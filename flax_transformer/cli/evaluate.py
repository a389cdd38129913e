"""`flax-transformer evaluate`"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from flax_transformer.cli.languages import From, To, load_directed, load_with_pairs, model_paths
from flax_transformer.cli.options import (
    AsJson,
    Beam,
    LengthPenalty,
    Precision,
    Run,
    Split,
    with_settings,
)
from flax_transformer.cli.translate import GlossaryFile
from flax_transformer.config import BEAM, READING
from flax_transformer.errors import InputError
from flax_transformer.outputs import check_output, replacing

PLAIN = (
    "BLEU {bleu:.2f} (95% interval {bleu_interval[0]:.2f} to {bleu_interval[1]:.2f})  "
    "chrF {chrf:.2f}  chrF++ {chrf_plus_plus:.2f}  exact {exact:.1%}  on {pairs:,} pairs"
)
AGAINST = "BLEU {against_bleu:.2f} for the other run; p = {p_value:.3f} by the paired bootstrap"


@with_settings(READING)
def command(
    run: Run,
    source: Annotated[str, typer.Argument(metavar="SRC", help="The pairs to score on.")],
    source_language: From = None,
    target_language: To = None,
    beam: Beam = BEAM,
    length_penalty: LengthPenalty = None,
    split: Split = None,
    glossary: GlossaryFile = None,
    precision: Precision = "float32",
    against: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Test whether this run's BLEU differs.")
    ] = None,
    hypotheses: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the translations here.")
    ] = None,
    as_json: AsJson = False,
    **settings: Any,
) -> None:
    """Translate a corpus, and score the result with sacreBLEU's BLEU and chrF."""
    from flax_transformer.data.readers.sources import local_paths
    from flax_transformer.text.bleu import evaluate

    if hypotheses:
        models = [path for each in (run, against) if each for path in model_paths(each)]
        check_output(hypotheses, "--hypotheses", [*local_paths(source), glossary, *models])
    translator, corpus = load_with_pairs(run, source, source_language, target_language, settings)
    translators = [translator]
    if against:
        translators.append(load_directed(against, None, None).directed_as(translator))
    # Line n here is line n of the corpus, so warnings name it; one with no usable pair is blank.
    places, lines = corpus.whole_column("number") - 1, [""] * corpus.stores[0].numbers().max()
    for place, (text, _) in zip(places, corpus, strict=True):
        lines[place] = text
    options: dict[str, Any] = {"beam": beam, "length_penalty": length_penalty, "split": split}
    options |= {"glossary": glossary, "precision": precision}
    written = [each.translate(lines, **options) for each in translators]
    ours, *other = ([each[place] for place in places] for each in written)
    found = evaluate(ours, [reference for _, reference in corpus], *other)

    result = {name: value for name, value in vars(found).items() if value is not None}
    del result["translations"]
    result["pairs"] = len(corpus)
    plain = "\n".join([PLAIN, AGAINST, "{signature}"] if against else [PLAIN, "{signature}"])
    print(json.dumps(result) if as_json else plain.format(**result), flush=True)
    if hypotheses:
        try:
            with replacing(hypotheses, local_paths(source)) as draft:
                draft.write_text("".join(f"{line}\n" for line in written[0]), "utf-8")
        except OSError as error:
            raise InputError(
                f"cannot write the translations to {hypotheses}: {error.strerror}; mend that, or "
                "give --hypotheses another file"
            ) from error
