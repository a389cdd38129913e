import json

import pytest

from benchmarks import side_by_side
from flax_transformer.data.synthetic.corpora import builtin_pairs
from flax_transformer.errors import InputError


@pytest.mark.parametrize("option", ["--rounds", "--minutes"])
def test_a_count_of_zero_is_refused(option, capsys):
    with pytest.raises(SystemExit):
        side_by_side.parse([option, "0"])
    assert f"{option} must be above 0" in capsys.readouterr().err


def test_results_that_would_mix_are_refused(tmp_path):
    options = ["--out", str(tmp_path), "--corpus", "builtin:en-zh"]
    with pytest.raises(InputError, match="two share one"):
        side_by_side.measure(side_by_side.parse([*options, "builtin:en-zh"]))
    (tmp_path / "results.json").write_text('{"machine": "another"}')
    with pytest.raises(InputError, match="is from another"):
        side_by_side.measure(side_by_side.parse(options))


def test_the_report_joins_the_long_run_to_our_curve(tmp_path):
    curves = {"flax-transformer": [{"seconds": 60, "bleu": 3}], "peer": [{"seconds": 9, "bleu": 4}]}
    results = {
        "quality": {"corpus": {"curves": curves, "time_share": {"peer": None}}},
        "long": {"corpus": {"seconds": 120, "bleu": 5}},
    }
    text = side_by_side.report(results, tmp_path)
    assert "| flax-transformer | 3.0 at 60 s, 5.0 at 120 s |  |" in text
    assert "| peer | 4.0 at 9 s | not reached |" in text
    assert (tmp_path / "corpus-bleu.html").exists()


@pytest.mark.slow
def test_decoding_trains_a_model_and_keeps_the_results_of_other_parts(tmp_path):
    corpus, out = tmp_path / "corpus", tmp_path / "out"
    corpus.mkdir()
    out.mkdir()
    pairs = builtin_pairs("en-zh")
    for split, some in {"train": pairs[40:400], "valid": pairs[:20], "test": pairs[20:40]}.items():
        lines = "".join(f"{source}\t{target}\n" for source, target in some)
        (corpus / f"{split}.tsv").write_text(lines, encoding="utf-8")
    (out / "results.json").write_text('{"earlier": 1}')
    options = ["--parts", "decoding", "--sizes", "tiny", "--steps", "300", "--rounds", "1"]
    side_by_side.measure(side_by_side.parse([*options, "--corpus", str(corpus), "--out", str(out)]))
    results = json.loads((out / "results.json").read_text())
    assert results["earlier"] == 1
    greedy = results["decoding"]["corpus, tiny"]["beam 1"]
    assert greedy["agreement"] == {"generate": 1, "ctranslate2": 1}
    assert set(greedy["against"]) == {"generate", "ctranslate2", "int8"}
