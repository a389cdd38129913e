from types import SimpleNamespace

import pytest

from benchmarks import recipe
from flax_transformer import runs
from flax_transformer.data.synthetic.corpora import builtin_pairs


def test_the_report_gives_each_seed_and_the_change_of_the_mean():
    def scores(*values):
        return [SimpleNamespace(bleu=value, chrf=2 * value) for value in values]

    text = recipe.report({"defaults": scores(20, 22), "other": scores(19, 20)})
    assert "| defaults | 20.0, 22.0 |  | 40.0, 44.0 |  |" in text
    assert "| other | 19.0, 20.0 | -1.5 | 38.0, 40.0 | -3.0 |" in text


@pytest.mark.slow
def test_only_choices_that_the_defaults_make_are_undone_and_runs_are_reused(tmp_path):
    pairs = builtin_pairs("en-zh")
    for name, part in {"train": pairs[:200], "valid": pairs[200:210]}.items():
        lines = "".join(f"{source}\t{target}\n" for source, target in part)
        (tmp_path / f"{name}.tsv").write_text(lines, encoding="utf-8")
    arguments = str(tmp_path / "train.tsv"), str(tmp_path / "valid.tsv"), tmp_path / "runs", 1

    scores = recipe.measure(*arguments, epochs=1, keep_by="bleu")
    assert list(scores) == ["defaults", "length penalty not fitted", "classic layers"]
    classic = tmp_path / "runs/classic-layers-0"
    assert runs.read_settings(classic)["positions"] == "sinusoidal"
    before = runs.read_metrics(classic)
    assert recipe.measure(*arguments, epochs=1, keep_by="bleu") == scores
    assert runs.read_metrics(classic) == before
