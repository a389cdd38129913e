import math
import re

import numpy as np
import pytest

from flax_transformer import InputError
from flax_transformer.plots import training_figure
from flax_transformer.plots.page import write_page
from flax_transformer.plots.report import RunHistory, report_page


def body(path):
    return path.read_text(encoding="utf-8").rsplit("<main>", 1)[1]


def curve(figure, what):
    (trace,) = [trace for trace in figure.data if trace.hovertemplate.startswith(what)]
    return trace


def test_the_curves_hold_the_runs_numbers(make_history):
    figure = training_figure({"run": make_history(steps=4).metrics})
    assert curve(figure, "training loss").y == pytest.approx((8, 4, 8 / 3, 2))
    assert (curve(figure, "BLEU").x, curve(figure, "BLEU").y) == ((2, 4), (10, 20))
    assert curve(figure, "validation loss").y == (5, 2.5)
    assert curve(figure, "learning rate").y == (1e-6, 2e-6, 3e-6, 4e-6)
    assert set(curve(figure, "tokens a second").y) == {200}


def words(run, tmp_path):
    page = body(report_page([run], tmp_path / "report.html"))
    return " ".join(re.sub("<.*?>", " ", page).split())


def test_the_summary_scores_the_kept_weights_and_the_list_marks_them(tmp_path):
    rows = [
        {"step": 1, "loss": 5.0},
        {"step": 2, "loss": 3.0, "valid_loss": 3.5, "bleu": 2.0, "chrf": 11.0, "best": True},
        {"step": 3, "loss": 2.0, "valid_loss": 2.5, "bleu": 4.0, "chrf": 15.0, "best": True},
        {"step": 4, "loss": 1.0, "valid_loss": 2.4, "bleu": 9.0, "chrf": 14.0, "best": False},
    ]
    score = {"bleu": 4.5, "chrf": 15.5, "step": 3, "search": "beam 4"}
    text = words(RunHistory("run", {}, rows, score=score), tmp_path)
    assert "BLEU of the kept weights 4.5 chrF of the kept weights 15.5" in text
    assert "2 4.000 3.500 2.0 11.0 3 kept 2.000 2.500 4.0 15.0 4 1.000 2.400 9.0 14.0" in text


@pytest.mark.parametrize(
    ("training", "valid", "expected"),
    [
        ([3, 2, 1], [3, 2.5, 2.4], "No sign of overfitting: the validation loss ends at"),
        ([3, 2, 1], [3, 2.5, 2.51], "No sign of overfitting: the validation loss ends within 1%"),
        (
            [3, 2, 1],
            [3, 2.5, 2.9],
            "overfitted: the validation loss rose from 2.500 at step 2 to 2.9",
        ),
        ([3, 2, 4], [3, 2.5, 4.5], "Training was unstable"),
        ([3, 2, math.nan], [3, 2.5, None], "Training diverged"),
        ([3], [3], "too few to tell"),
    ],
)
def test_the_page_says_whether_the_run_overfitted(training, valid, expected, tmp_path):
    rows = [
        {"step": step, "loss": loss, "valid_loss": valid_loss}
        for step, (loss, valid_loss) in enumerate(zip(training, valid, strict=True), 1)
    ]
    assert expected in words(RunHistory("run", {}, rows), tmp_path)


def test_a_fine_tuning_that_only_got_worse_overfitted(tmp_path):
    rows = [{"step": 0, "loss": 1, "valid_loss": 1}, {"step": 9, "loss": 1.5, "valid_loss": 2}]
    assert "The run overfitted" in words(RunHistory("run", {}, rows), tmp_path)


def test_a_long_list_of_validations_keeps_the_lowest_loss_and_the_kept_weights(tmp_path):
    rows = [
        {"step": n, "loss": 1, "valid_loss": 2 + abs(n - 502), "best": n <= 7}
        for n in range(1, 999)
    ]
    text = words(RunHistory("run", {}, rows), tmp_path)
    assert " 7 kept 1.000 " in text and " 502 1.000 2.000 " in text
    assert text.count(" 1.000 ") < 30


def test_validation_dots_differ_in_colour_from_the_training_line(make_history):
    for names in "a", "ab":
        figure = training_figure(dict.fromkeys(names, make_history().metrics))
        line, dots = figure.data[:2]
        assert dots.hovertemplate.startswith("validation loss")
        assert dots.marker.color != line.line.color


def test_a_long_run_is_averaged_into_a_small_page(make_history, tmp_path):
    run = make_history(steps=100_000, translations=[str(n) for n in range(1000)])
    losses = curve(training_figure({"run": run.metrics}), "training loss").y
    assert np.mean(losses) == pytest.approx(np.mean([row["loss"] for row in run.metrics]))
    page = body(report_page([run], tmp_path / "report.html"))
    assert len(page) < 150_000
    assert "step 100,000" in page


def test_samples_appear_when_they_change_with_the_change_marked(make_history, tmp_path):
    run = make_history(steps=30, translations=["我爱狗", "我爱狗", "我爱猫"])
    page = body(report_page([run], tmp_path / "report.html"))
    assert re.findall(r">step (\d+)<", page) == ["10", "30"]
    assert "我爱<mark>猫</mark>" in page


def test_the_settings_that_differ_come_first(make_history, tmp_path):
    runs = [make_history("fast", lr=0.5), make_history("slow", lr=0.25)]
    page = body(report_page(runs, tmp_path / "report.html"))
    differing, shared = page.split("Where the runs differ")[1].split("The same in every run")
    assert all(text in differing for text in ("fast", "slow", "0.5", "0.25"))
    assert "embed_dim" in shared and "embed_dim" not in differing


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([], "No training steps"),
        ([{"step": 1, "loss": 3.0, "lr": 0, "tokens": 9, "seconds": 0}], "3.000"),
        ([{"step": n, "loss": bad} for n, bad in enumerate([None, math.nan, math.inf])], "Steps"),
    ],
)
def test_a_run_that_has_just_begun_or_diverged_has_a_page(rows, expected, tmp_path):
    assert expected in body(report_page([RunHistory("run", {}, rows)], tmp_path / "report.html"))


def test_a_page_replaces_only_a_page(tmp_path):
    page, corpus = tmp_path / "new" / "page.html", tmp_path / "pairs.tsv"
    corpus.write_text("kept")
    write_page(page, "Old", [])
    assert body(write_page(page, "<i>", ["a & b"])).startswith("<h1>&lt;i&gt;</h1><p>a &amp; b</p>")
    for path, message in [(corpus, "not a page"), (tmp_path, "folder"), (corpus / "x", "cannot")]:
        with pytest.raises(InputError, match=message):
            write_page(path, "Title", [])
    assert corpus.read_text() == "kept"
    assert {each.name for each in tmp_path.rglob("*")} == {"new", "page.html", "pairs.tsv"}
