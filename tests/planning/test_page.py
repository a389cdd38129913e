import json
import re

import numpy as np
import pytest

from flax_transformer.planning.quantities import format_count


def traces_of(page):
    """Each figure's traces, as Plotly will draw them."""
    text = page.read_text(encoding="utf-8")
    starts = re.finditer(r'Plotly\.newPlot\(\s*"figure-\d+",\s*', text)
    return [json.JSONDecoder().raw_decode(text, start.end())[0] for start in starts]


def budgets_of(page):
    """The cells of the table of budgets, row by row, and the one that is marked."""
    table = page.read_text(encoding="utf-8").split('class="budgets">')[1].split("</table>")[0]
    rows = [re.findall(r">([^<]+)<", row) for row in table.split("</tr>")[:-1]]
    return rows, re.findall("<mark>([^<]+)<", table)


def test_the_curves_mark_the_optimum_and_the_plan(plan, tmp_path):
    page = tmp_path / "plan.html"
    answer = plan(f"--params 7B --tokens 2T --gpu h100 --law parametric --out {page}")
    (lines,) = traces_of(page)
    *curves, optima, ours = lines
    for curve, size, loss in zip(curves, optima["x"], optima["y"], strict=True):
        lowest = np.argmin(curve["y"])
        assert (curve["x"][lowest], curve["y"][lowest]) == pytest.approx((size, loss), rel=0.05)
        assert loss <= curve["y"][lowest] + 1e-12
    assert optima["x"][2] == pytest.approx(answer["optimum_at_equal_flops"]["params"])
    assert (*ours["x"], *ours["y"]) == pytest.approx((7e9, answer["loss"]))


def test_with_no_budget_the_page_shows_the_commands_table(plan, tmp_path):
    answer = plan(f"--table --gpu h100 --out {tmp_path / 'plan.html'}")
    (_, *rows), marked = budgets_of(tmp_path / "plan.html")
    by_gpus = np.transpose(rows)[1:].ravel().tolist()
    assert by_gpus == [cell(each) for each in answer["table"]]
    assert not marked


def cell(run):
    return f"{format_count(run['params'])}\n{format_count(run['tokens'])}"


@pytest.mark.parametrize(
    ("form", "gpus", "days"),
    [
        ("--gpus 8 --days 2", "2 4 8 16 32", "1 2 4 8 16 32 64"),
        ("--gpus 3 --days 2.5", "1 3 6 12", "1 2 2.5 4 8 16 32 64"),
    ],
)
def test_the_table_surrounds_and_marks_the_readers_budget(plan, tmp_path, form, gpus, days):
    answer = plan(f"{form} --gpu a100 --out {tmp_path / 'plan.html'}")
    (header, *rows), marked = budgets_of(tmp_path / "plan.html")
    assert [title.split()[0] for title in header[1:]] == gpus.split()
    assert [row[0] for row in rows] == days.split()
    assert marked == [cell(answer)]
    _, count, _, duration = form.split()
    assert [rows[days.split().index(duration)][1 + gpus.split().index(count)]] == marked


@pytest.mark.parametrize(
    "form",
    [
        "--params 124M",
        "--table --gpu a100 --law 20x",
        "--params 30B --inference-tokens 2T",
        "--data {corpus} --vocab-size 300 --gpu l4",
    ],
)
def test_every_form_has_a_page(plan, tiny_corpus, tmp_path, form):
    plan(f"{form.format(corpus=tiny_corpus)} --out {tmp_path / 'plan.html'}")
    assert len(traces_of(tmp_path / "plan.html")) == 1


def test_a_gpus_name_stays_text(plan, tmp_path):
    plan(f"--params 1B --gpu '<b>mine' --peak-tflops 9 --out {tmp_path / 'plan.html'}")
    text = (tmp_path / "plan.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;mine" in text and "<b>mine" not in text


def test_the_page_overwrites_no_other_file(run_plan, tmp_path):
    corpus = tmp_path / "pairs.tsv"
    corpus.write_text("a\tb\n")
    assert run_plan(f"--params 1B --out {corpus}")[0] == 2
    assert corpus.read_text() == "a\tb\n"
