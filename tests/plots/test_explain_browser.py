"""The page of `explain`, used as a learner would use it. These need `chromium` on PATH."""

import re
import shutil

import jax
import numpy as np
import pytest
from playwright.sync_api import expect
from scipy.special import softmax

import flax_transformer as ft
from flax_transformer import runs
from flax_transformer.plots import explain as page_module
from tests.plots.formulas import evaluate, number
from tests.plots.using import DESKTOP, PHONE, layout_faults, missed_by_tab, swipe_down

pytestmark = pytest.mark.slow

TEXT, TARGET = "My friend wants to sell six cars.", "他想喝茶。"


@pytest.fixture(scope="module")
def translator(tiny_run, tmp_path_factory):
    """It has relative positions, and a length penalty other than 1."""
    run = shutil.copytree(tiny_run, tmp_path_factory.mktemp("runs") / "run")
    runs.write_length_penalty(run, 1.5)
    return ft.load(run)


@pytest.fixture(scope="module")
def own(translator, tmp_path_factory):
    return ft.explain(translator, TEXT).save(tmp_path_factory.mktemp("pages") / "own.html")


@pytest.fixture(scope="module")
def given(translator, own):
    return ft.explain(translator, TEXT, TARGET).save(own.with_name("given.html"))


@pytest.fixture(scope="module")
def forced(translator):
    """The ids of `TARGET`, and the logits before each of them."""
    source, written = translator.tokenizer.encode([TEXT, TARGET])
    read = [translator.tokenizer.start_id, *written[:-1]]
    apply = jax.jit(translator.model.apply)
    logits = apply({"params": translator.params}, np.array([source]), np.array([read]))
    return written, np.asarray(logits[0], float)


def numbers(locator):
    return list(map(number, locator.all_text_contents()))


def test_a_chosen_token_shows_its_rivals_at_any_temperature(visit, given, forced):
    page, (written, logits) = visit(given, size=PHONE), forced
    chosen = page.locator(".written button").nth(2)
    chosen.click()
    label = chosen.locator(".token").text_content()
    expect(page.locator("h2").first).to_have_text(f"Why {label}?")
    expect(page.locator(".answer").first).to_contain_text(f"{softmax(logits[2])[written[2]]:.1%}")
    for place, temperature in (9, 1), (4, 0.5), (29, 3):
        page.get_by_label("Temperature").fill(str(place))
        shown = numbers(page.locator(".rivals .bar"))
        expected = 100 * np.sort(softmax(logits[2] / temperature))[:-7:-1]
        assert shown[:6] == pytest.approx(expected, abs=0.101)
        assert sum(shown) == pytest.approx(100, abs=0.7)
    page.get_by_label("Next token").click()
    expect(page.locator(".written button").nth(3)).to_have_attribute("aria-pressed", "true")
    expect(page.get_by_label("Next token")).to_be_focused()
    expect(page.locator("output")).to_have_text("3.0")
    assert numbers(page.locator(".rivals .bar"))[0] == pytest.approx(
        100 * softmax(logits[3] / 3).max(), abs=0.101
    )


def test_a_target_is_marked_where_the_model_disagrees(visit, given, forced):
    page, (written, logits) = visit(given), forced
    differs = (logits.argmax(-1) != written).tolist()
    marked = [chip.get_attribute("class") for chip in page.locator(".written button").all()]
    assert ["disputed" in each for each in marked] == differs and any(differs)
    expect(page.locator(".answer").first).to_contain_text("and preferred")


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_every_stage_opens_within_the_screen(visit, own, size):
    page = visit(own, size=size)
    expect(page.locator(".stage")).to_have_count(12)
    expect(page.locator(".diagram path")).to_have_count(1)
    for stage in page.locator(".stage").all():
        stage.click()
        title = page.locator(".panel h3").first
        expect(title).to_contain_text(stage.text_content())
        expect(title).to_be_in_viewport()
        expect(title).to_be_focused()
        assert layout_faults(page) == []
        assert not {"NaN", "undefined", "null"} & set(page.inner_text("main").split())
        if stage.text_content() != "Tokens":
            expect(page.locator(".twin")).to_contain_text("PyTorch agrees")
            expect(page.locator("details[open] pre")).to_contain_text(["return", "return"])
            expect(page.locator(".tensor h4").first).to_contain_text(", 32]")
    expect(page.locator(".column-names .token", has_text="</s>")).to_have_count(1)


def test_the_page_works_by_keyboard_and_by_touch(visit, given):
    page = visit(given, size=PHONE)
    assert missed_by_tab(page) == []
    page.get_by_role("button", name="Search").press("Enter")
    page.keyboard.press("Tab")
    expect(page.locator(".node").first).to_be_focused()

    page.locator("canvas").first.press("ArrowRight")
    expect(page.locator(".readout").first).to_contain_text("column 1:")
    assert swipe_down(page, page.locator("canvas").first) > 50

    for head in "1", "2":
        page.get_by_label("Head").select_option(head)
        for stage in ".Encoder .self_attention", ".Decoder .self_attention", ".cross_attention":
            page.locator(stage).press("Enter")
            expect(page.get_by_label("Head")).to_have_value(head)


@pytest.mark.parametrize("halved", [False, True])
def test_a_weight_opens_into_the_arithmetic_that_made_it(
    visit, translator, given, halved, monkeypatch
):
    if halved:
        monkeypatch.setattr(page_module, "MAX_BYTES", given.stat().st_size - 1)
        given = ft.explain(translator, TEXT, TARGET).save(given.with_name("halved.html"))
    page, weights = visit(given), translator.attention_maps(TEXT, TARGET).weights
    page.get_by_label("Head").select_option("2")
    page.locator(".map tr").nth(1 + 2).locator("td").nth(1 + 3).click()
    expect(page.locator(".arithmetic h4")).to_be_focused()
    query, key, product = np.reshape(numbers(page.locator(".vectors span")), (16, 3)).T
    dot, scaled, weight = numbers(page.locator(".arithmetic b"))
    assert product == pytest.approx(query * key, abs=0.1)
    assert dot == pytest.approx(sum(product), abs=0.1) and scaled == pytest.approx(
        dot / 4, abs=0.01
    )
    assert weight == pytest.approx(100 * weights["cross"][0, 1, 2, 3], abs=0.11)

    page.locator(".Decoder .self_attention").click()
    page.locator(".map tr").nth(1 + 2).locator("td").nth(1 + 1).click()
    _, scaled, bias, score, weight = numbers(page.locator(".arithmetic b"))
    scores = numbers(page.locator(".arithmetic td:nth-child(2)"))
    assert bias != 0 and scores[1] == score == pytest.approx(scaled + bias, abs=0.021)
    assert numbers(page.locator(".arithmetic .bar")) == pytest.approx(
        100 * softmax(scores), abs=0.4
    )
    assert weight == pytest.approx(100 * weights["decoder"][0, 1, 2, 1], abs=0.11)
    page.locator(".map .masked").first.click()
    expect(page.locator(".arithmetic")).to_contain_text("The mask hides this key")
    expect(page.locator(".weight")).to_have_text("0.0%")


def test_the_tree_leads_to_the_winner_and_says_why_another_was_dropped(visit, translator, own):
    page, ((best,),) = visit(own), translator.search([TEXT])
    expect(page.locator(".translated")).to_have_text(f"{TEXT} → {best.text}")
    written = page.locator(".written .token").all_text_contents()
    expect(page.locator(".node.won .token")).to_have_text(written)
    scores = numbers(page.locator(".ranking td:last-child"))
    assert scores[0] == max(scores) == pytest.approx(best.score, abs=1e-4)
    formula = page.locator(".ranking .formula").text_content().removeprefix("score = ")
    sums, counts = (np.array(numbers(page.locator(f".ranking td:nth-child({n})"))) for n in (2, 3))
    assert evaluate(formula, sum=sums, tokens=counts) == pytest.approx(scores, abs=6e-4)
    chances = np.divide(numbers(page.locator(".written small")), 100)
    assert np.log(chances).sum() == pytest.approx(sums[0], abs=(0.0005 / chances).sum() + 0.001)
    expect(page.locator(".numbered small").nth(len(written) - 1)).to_have_text(str(len(written)))

    page.locator(".node.dropped").first.click()
    expect(page.get_by_role("status").last).to_contain_text("It was dropped: its best continuation")
    page.locator(".node.won").last.click()
    expect(page.get_by_role("status").last).to_contain_text("No other ending scores more")
    worked = re.findall(r"(−[\d.]+ / \d+\^[\d.]+) = (−\d+\.\d+)", page.inner_text(".search"))
    assert worked
    for formula, result in worked:
        assert evaluate(formula) == pytest.approx(number(result), abs=6e-4)


def test_a_text_of_two_sentences_says_which_is_followed(visit, translator, tmp_path):
    page = visit(ft.explain(translator, f"{TEXT} {TEXT}").save(tmp_path / "page.html"))
    expect(page.locator(".note")).to_contain_text("as 2 sentences, and this is the first")
    expect(page.locator(".note")).not_to_contain_text("another form")
    page = visit(ft.explain(translator, f"<b>{TEXT}</b> {TEXT}").save(tmp_path / "tagged.html"))
    expect(page.locator(".note")).to_contain_text("give it alone. The model read the text in")


def test_a_notebook_shows_the_page_and_its_text_stays_text(visit, translator, tmp_path):
    text, path = "a </script> \"b\" &amp; <!-- <img src=x> 'c'", tmp_path / "notebook.html"
    frame = ft.explain(translator, text, "<b>x</b>")._repr_html_()
    path.write_text(f'<meta charset="utf-8"><link rel="icon" href="data:,">{frame}', "utf-8")
    inside = visit(path).frame_locator("iframe")
    expect(inside.locator(".translated bdi").first).to_have_text(text)
    expect(inside.locator(".written .token")).to_have_text([*"<b>x</b>", "</s>"])
    inside.get_by_role("button", name="Search").click()
    expect(inside.get_by_text("The search", exact=True)).to_be_in_viewport()
