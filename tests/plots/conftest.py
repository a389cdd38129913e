import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from flax_transformer.plots.report import RunHistory
from tests.plots.using import DESKTOP, wait_for_widths


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    assert program, "these tests need Chromium on PATH"
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


@pytest.fixture
def visit(browser):
    """Open a page and wait for its figures. The test fails on any error or outside request."""
    page, faults = browser.new_page(offline=True, has_touch=True), []
    page.set_default_timeout(180_000)  # a busy machine is slow to load Plotly
    page.on("pageerror", faults.append)
    page.on("console", lambda line: line.type == "error" and faults.append(line.text))
    page.on("request", lambda to: to.url.startswith(("file:", "data:")) or faults.append(to.url))

    def visit(path, figures=0, size=None):
        page.set_viewport_size(size or DESKTOP)
        page.goto(path.as_uri())
        drawn = page.locator(".hm image, .scatterlayer .trace path")
        expect(page.locator(".js-plotly-plot").filter(has=drawn)).to_have_count(figures)
        wait_for_widths(page)
        return page

    yield visit
    page.close()
    assert faults == []


@pytest.fixture(scope="session")
def make_maps():
    """Random weights for the given tokens, as the four arguments of an attention figure."""

    def make(source, outputs, layers=2, heads=3, decoder_layers=None):
        source, outputs = (
            [token if isinstance(token, bytes) else token.encode() for token in tokens]
            for tokens in (source, outputs)
        )
        random = np.random.default_rng(0)

        def draw(count, queries, keys, keep=np.asarray):
            odds = keep(np.exp(2 * random.normal(size=(count, heads, len(queries), len(keys)))))
            return odds / odds.sum(-1, keepdims=True)

        weights = {
            "encoder": draw(layers, source, source),
            "decoder": draw(decoder_layers or layers, outputs, outputs, np.tril),
            "cross": draw(decoder_layers or layers, outputs, source),
        }
        return source, [b"<s>", *outputs[:-1]], outputs, weights

    return make


@pytest.fixture(scope="session")
def make_history():
    """A run of 100 tokens and half a second a step, validated once for each translation."""

    def make(name="run", steps=20, translations=("猫", "我爱猫"), source="I love cats", **settings):
        rows = [
            {
                "step": n,
                "loss": 8 / n,
                "lr": n / 1e6,
                "pairs": n,
                "tokens": 100 * n,
                "seconds": n / 2,
            }
            for n in range(1, steps + 1)
        ]
        for count, translation in enumerate(translations, 1):
            sample = {"source": source, "reference": "我爱猫。", "translation": translation}
            row = rows[count * steps // len(translations) - 1]
            row.update(valid_loss=5 / count, bleu=10.0 * count, samples=[sample])
        return RunHistory(name, {"embed_dim": 32, **settings}, rows)

    return make
