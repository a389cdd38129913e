"""Each page, in headless Chromium with no network. These need `chromium` on PATH."""

import re
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

from flax_transformer import plots
from flax_transformer.parity.report import Check, Report
from flax_transformer.plots.attention import attention_page
from flax_transformer.plots.page import Html, write_page
from flax_transformer.plots.parity import parity_page
from flax_transformer.plots.report import report_page
from flax_transformer.plots.trace import trace_page
from tests.plots.formulas import evaluate, number
from tests.plots.using import PHONE, check_on_a_phone, layout_faults, missed_by_tab, swipe_down

pytestmark = pytest.mark.slow

CHART = ".nsewdrag"  # the area of a plot that takes the pointer
AWKWARD = ["<b>", "&amp;", "</script>", "%{z}", "$x$", "<br>", "<!--", "007", "007"]


def point_at(figure, across, down):
    """Move the mouse to a point of the plot, given as shares of its width and height."""
    area = figure.locator(CHART).first
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    figure.page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"])


def test_attention_selectors_combine_and_hover_gives_the_weight(visit, make_maps, tmp_path):
    maps = make_maps(AWKWARD, [b"\xe7\x8c", b"\xab", "看见", "</s>"])
    page = visit(attention_page(maps, tmp_path / "page.html"), figures=4)
    large = page.locator("#figure-1")
    expect(page.locator(".sentences td").nth(1)).to_have_text("".join(AWKWARD))
    expect(large.locator(".xtick")).to_have_text(AWKWARD)
    expect(large.locator(".ytick")).to_have_text(["猫", "看见", "</s>"])
    assert missed_by_tab(page) == []

    page.get_by_label("Head").focus()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowDown")
    page.get_by_label("Map").select_option("Encoder self-attention, layer 1")
    expect(large.locator(".ytick")).to_have_text(AWKWARD)
    point_at(large, 0.5 / 9, 3.5 / 9)
    weight = maps[3]["encoder"][0, 1, 3, 0]
    expect(large.locator(".hovertext")).to_have_text(f"%{{z}} attends to <b>weight {weight:.3f}")
    page.mouse.move(0, 0)
    expect(large.locator(".hovertext")).to_have_count(0)
    check_on_a_phone(page, CHART)
    assert swipe_down(page, large.locator(CHART)) > 50


def test_a_click_in_a_big_models_grid_opens_that_head(visit, make_maps, tmp_path):
    words = [f" word{i}" for i in range(40)]
    maps = make_maps(words, words, layers=6, heads=8)
    page = visit(attention_page(maps, tmp_path / "page.html"), figures=4)
    large, decoder = page.locator("#figure-1"), page.locator("#figure-4")
    expect(decoder.locator(".hm image")).to_have_count(6 * 9)
    point_at(decoder, 7.5 / 9, 4.5 / 6)
    expect(decoder.locator(".hovertext")).to_contain_text("weight")
    page.mouse.down()
    page.mouse.up()
    expect(page.get_by_label("Map")).to_have_value("Decoder self-attention, layer 5")
    expect(page.get_by_label("Map")).to_be_focused()
    expect(page.get_by_label("Head")).to_have_value("Head 7")
    shown = large.evaluate("plot => Array.from(plot.calcdata[7][0].z[39])")
    np.testing.assert_allclose(shown, maps[3]["decoder"][4, 6, 39], atol=1e-6)

    # Forty tokens cannot fit a phone, so that map scrolls sideways and its labels stay apart.
    page.mouse.move(0, 0)
    page.set_viewport_size(PHONE)
    assert all(fault.startswith("cut off") for fault in layout_faults(page))
    large.locator(".xtick").last.scroll_into_view_if_needed()
    expect(large.locator(".xtick").last).to_be_in_viewport()


def test_the_report_overlays_runs_and_changes_its_clock(visit, make_history, tmp_path):
    name = " ".join(AWKWARD)
    runs = [make_history(name, translations=["", name], source=name, data=name), make_history("b")]
    page = visit(report_page(runs, tmp_path / "page.html"), figures=1)
    expect(page.locator(".legendtext")).to_have_text([name, "b"])
    expect(page.locator("th", has_text=name).first).to_have_text(name)
    expect(page.locator("td", has_text=name)).to_have_count(3)
    page.get_by_label("Plot against").select_option("Tokens")
    expect(page.locator(".x4title")).to_have_text("Tokens")
    assert page.locator("#figure-1").evaluate("plot => plot.data[0].x.at(-1)") == 2000
    assert missed_by_tab(page) == []
    page.get_by_role("button", name="Show or hide b").press("Enter")
    page.wait_for_function(
        "document.getElementById('figure-1').data.at(-1).visible === 'legendonly'"
    )


def test_a_report_with_two_validation_sets_fits_a_phone(visit, make_history, tmp_path):
    run = make_history(steps=12_000)
    for row in run.metrics[5999::6000]:
        row.update(chrf=100.0, best=True)
        for key in "valid_loss", "bleu", "chrf":
            row.update({f"{key}/en:zh": row[key], f"{key}/zh:en": row[key] / 2})
    page = visit(report_page([run], tmp_path / "page.html"), figures=1)
    expect(page.locator(".cards h3")).to_have_text(["en:zh", "zh:en"])
    expect(page.locator(".numbers tr").last).to_have_text("12,000 kept1.25010.050.0")
    check_on_a_phone(page, CHART)


@pytest.fixture(scope="module")
def steps():
    from flax_transformer.parity.trace import trace

    return trace()


def test_each_formula_of_the_trace_gives_the_matrix_below_it(steps, tmp_path):
    page = trace_page(steps, tmp_path / "page.html").read_text(encoding="utf-8")
    assert "agree on all 45 matrices" in page
    matrices, formulas = {}, {}
    for card in re.findall(r"<section.*?</section>", page.rsplit("<main>")[-1]):
        name, formulas[name] = re.search(r'<h3>(\w+).*?"formula">(.*?)<', card).groups()
        rows = [re.findall(r'(?:title="|"masked">)([^"<]+)', row) for row in card.split("<tr>")[1:]]
        matrices[name] = np.array([list(map(number, row)) for row in rows])

    def layer_norm(x):
        return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)

    # The others are inputs, are put in words, or use Wnext, which the page does not show.
    worked = [
        name for name, it in formulas.items() if re.search("[·+ᵀ(]", it) and "Wnext" not in it
    ]
    assert len(worked) == 26
    for name in worked:
        found = evaluate(formulas[name], LayerNorm=layer_norm, **matrices)
        np.testing.assert_allclose(found, matrices[name], atol=1e-3, err_msg=name)


def test_the_trace_shows_each_matrix_and_opens_on_a_planted_difference(visit, steps, tmp_path):
    steps = [replace(s, torch=s.torch + 1) if s.name == "Scores1_masked" else s for s in steps]
    page = visit(trace_page(steps, tmp_path / "page.html"), figures=2)
    figure = page.locator("#figure-1")
    expect(page.locator(".verdict.bad")).to_contain_text("The first is Scores1_masked")
    expect(page.locator(".matrix")).to_have_count(45)
    expect(figure.locator(".heatmap-label", has_text="−∞")).to_have_count(3 * 10)
    point_at(figure, 0.9, 0.1)
    expect(figure.locator(".hovertext")).to_have_text("Flax, row 0, column 4: −∞")
    page.mouse.move(0, 0)

    page.get_by_label("Matrix").select_option("pos")
    expect(figure.locator(".heatmap-label", has_text="4.00")).to_have_count(3 * 4)
    page.get_by_label("Matrix").select_option("Logits")  # the widest
    assert missed_by_tab(page) == []
    check_on_a_phone(page, CHART)


def test_the_comparison_shows_errors_and_both_loss_curves(visit, tmp_path):
    checks = [Check(name, 1e-7, 1e-5, "value") for name in AWKWARD]
    checks.append(Check("encoder.norm", 0.1, 1e-5, "gradient"))
    page = visit(parity_page(Report(checks), ([3, 2], [3, 2]), tmp_path / "page.html"), figures=2)
    expect(page.locator(".verdict.bad")).to_contain_text("First difference: encoder.norm")
    page.get_by_label("Compared").select_option("value: all agree")
    expect(page.locator("#figure-1 .xtick")).to_have_text(AWKWARD)
    expect(page.locator("#figure-2 .legendtext")).to_have_text(["Flax", "PyTorch"])
    assert missed_by_tab(page) == []
    check_on_a_phone(page, CHART)


def test_the_teaching_figures_draw(visit, tmp_path):
    figures = [
        plots.positions_figure(np.eye(8)),
        plots.masks_figure({"<i>": np.tri(9)}, {"<i>": AWKWARD}),
        plots.schedule_figure({"<i>": [0, 1, 0.5]}),
    ]
    page = visit(write_page(tmp_path / "page.html", "Figures", figures), figures=3)
    expect(page.locator("#figure-2 .ytick")).to_have_text(AWKWARD)
    expect(page.locator("#figure-3 .legendtext")).to_have_text(["<i>"])


def test_the_plan_fits_a_phone(visit, command, tmp_path):
    path = tmp_path / "plan.html"
    assert command("plan", "--table", "--gpu", "h100", "--out", path)[0] == 0  # the widest table
    page = visit(path, figures=1)
    assert missed_by_tab(page) == []
    check_on_a_phone(page, CHART)


def test_the_checks_find_planted_faults(visit, tmp_path):
    blocks = [
        Html('<p style="white-space: nowrap; overflow: hidden; width: 2em">too long</p>'),
        Html('<p style="height: 0; margin: 0">over</p><p style="margin: 0">under</p>'),
        Html('<button tabindex="-1">skipped</button><p style="height: 200vh"></p>'),
        Html('<div id="grabs" style="height: 300px; touch-action: none"></div>'),
    ]
    page = visit(write_page(tmp_path / "page.html", "Faults", blocks), size=PHONE)
    assert layout_faults(page) == ["cut off: too long", "overprinted: over and under"]
    assert missed_by_tab(page) == ['<button tabindex="-1">skipped</button>']
    assert swipe_down(page, page.locator("#grabs")) == 0
