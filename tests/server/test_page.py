"""The page at /, in a browser."""

import shutil
from pathlib import Path

import pytest
import requests
from playwright.sync_api import expect, sync_playwright

import flax_transformer as ft

pytestmark = pytest.mark.slow


@pytest.fixture
def visit():
    """Opens a page at a phone's width. The test fails on any error or outside request."""
    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)))
    expect.set_options(timeout=20_000)
    faults = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])

        def open_page(url):
            page = browser.new_page(viewport={"width": 320, "height": 640})
            page.set_default_timeout(90_000)
            page.on("pageerror", faults.append)
            page.on("request", lambda to: to.url.startswith(url) or faults.append(to.url))
            page.goto(url)
            expect(page.locator("#target option")).to_have_text(["Chinese"])
            expect(page.locator("#q")).to_be_focused()
            return page

        yield open_page
    assert not faults


def test_text_and_files_are_translated_by_keyboard_on_a_phone(serve, visit):
    page = visit(serve(key="secret")[0])
    page.keyboard.type("i like <b>tea</b>")
    expect(page.get_by_role("status").last).to_have_text("Invalid API key")
    for _ in range(3):
        page.keyboard.press("Tab")
    page.keyboard.type("secret\n")
    expect(page.locator("#status")).to_be_empty()
    expect(page.locator("#result")).to_have_text("I LIKE <b>TEA</b>")
    expect(page.locator("#explain")).to_be_hidden()
    page.locator("#q").fill("a %s " * 11)
    expect(page.locator("#status")).to_contain_text("too many spans")

    files = page.evaluate_handle(
        "const it = new DataTransfer(); it.items.add(new File(['# hi'], 'a.md')); it"
    )
    page.dispatch_event("body", "drop", {"dataTransfer": files})
    expect(page.locator("#download")).to_be_focused()
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    assert download.value.suggested_filename == "a_zh.md"
    assert download.value.path().read_text() == "# HI"
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_a_run_links_to_the_explanation_of_its_translation(serve, visit):
    url, _ = serve(ft.load(Path(__file__).parents[1] / "compatibility/format_2/finished"))
    for route in ("translate", "explain"):  # so that the browser waits for no compile
        assert requests.post(f"{url}/{route}", {"q": "I read.", "source": "en", "target": "zh"}).ok
    page = visit(url)
    page.keyboard.type("I read.")
    with page.expect_popup() as popup:
        page.get_by_text("Explain this translation").click()
    expect(popup.value.locator("body")).to_contain_text("I read.")
    assert popup.value.locator("script").count() > 0
