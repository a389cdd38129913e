"""What a reader with a keyboard or a phone needs of every page."""

from pathlib import Path

DESKTOP = {"width": 1280, "height": 900}
PHONE = {"width": 360, "height": 740}
# Plotly draws its menus and legends in SVG, which takes no focus by itself.
CONTROLS = (
    "a, button, select, input, summary, canvas, .updatemenu-header, .updatemenu-button, "
    ".legendtoggle"
)


def wait_for_widths(page):
    page.wait_for_function(
        "[...document.querySelectorAll('.plotly-graph-div')]"
        ".every((plot) => plot.dataset.width === String(plot.clientWidth))"
    )


def layout_faults(page):
    """The texts that are cut off or overprinted."""
    wait_for_widths(page)
    page.evaluate("scrollTo(0, 0)")
    return page.evaluate(Path(__file__).with_name("layout_faults.js").read_text(encoding="utf-8"))


def missed_by_tab(page):
    """The visible controls that Tab never reaches, or reaches with nothing to show for it."""
    count = page.evaluate(
        """(selector) => {
            const controls = [...document.querySelectorAll(selector)];
            window.missed = new Set(controls.filter((it) => it.checkVisibility()));
            addEventListener("focusin", ({ target }) => {
                if (getComputedStyle(target).outlineStyle !== "none") missed.delete(target);
            });
            const start = Object.assign(document.querySelector("h1"), { tabIndex: -1 });
            start.focus();
            return missed.size;
        }""",
        CONTROLS,
    )
    assert count
    for _ in range(count + 10):  # a part that scrolls takes a Tab too
        page.keyboard.press("Tab")
    return page.evaluate("[...missed].map((control) => control.outerHTML)")


def swipe_down(page, chart):
    """How far the page scrolls back when a finger lands on `chart` and moves 150 px down."""
    chart.evaluate("chart => chart.scrollIntoView({block: 'center'})")
    box, before = chart.bounding_box(), page.evaluate("scrollY")
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    screen = page.context.new_cdp_session(page)
    for kind, moved in ("touchStart", 0), *(("touchMove", 30 * n) for n in range(1, 6)):
        points = [{"x": x, "y": y + moved}]
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    scrolled = before - page.evaluate("scrollY")
    screen.send("Input.dispatchTouchEvent", {"type": "touchCancel", "touchPoints": []})
    return scrolled


def check_on_a_phone(page, chart):
    assert layout_faults(page) == []
    page.set_viewport_size(PHONE)
    assert layout_faults(page) == []
    assert swipe_down(page, page.locator(chart).last) > 50
