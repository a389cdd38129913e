"""One HTML file that holds its figures and scripts, so it opens with no network."""

import html
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeAlias

import plotly.graph_objects as go
from plotly.io import to_html
from plotly.offline import get_plotlyjs

from flax_transformer.errors import InputError
from flax_transformer.outputs import replacing

_CONFIG = {
    "responsive": False,  # page.js resizes the figures
    "modeBarButtons": [["zoom2d", "resetScale2d", "toImage"]],
    "displaylogo": False,
}


class Html(str):
    """Markup. Any other string on a page is text, and is escaped."""


Block: TypeAlias = str | go.Figure
_HEAD = Html(
    '<meta charset="utf-8"><link rel="icon" href="data:,">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
)


def tag(name: str, *children: object, **attributes: str) -> Html:
    """An element. Write the attribute `class` as `class_`."""
    opening = "".join(f' {key.rstrip("_")}="{html.escape(v)}"' for key, v in attributes.items())
    return Html(f"<{name}{opening}>{''.join(map(_markup, children))}</{name}>")


def heading(text: str) -> Html:
    return tag("h2", text)


def verdict(ok: bool, text: str) -> Html:
    return tag("p", text, class_="verdict good" if ok else "verdict bad")


def table(header: Sequence[object], rows: Iterable[Sequence[object]], kind: str = "") -> Html:
    """`kind` is a class of page.css: "numbers" aligns all but the first column to the right."""
    head = tag("tr", *(tag("th", cell) for cell in header)) if header else ""
    body = (tag("tr", *(tag("td", cell, dir="auto") for cell in row)) for row in rows)
    return tag("div", tag("table", head, *body, class_=kind), class_="scroll")


def write_page(path: str | Path, title: str, blocks: Iterable[Block]) -> Path:
    return save_page(path, page_of(title, blocks))


def page_of(title: str, blocks: Iterable[Block]) -> str:
    """`blocks` in order: a string as a paragraph, `Html` as it is, a figure drawn.

    The figures' elements have the ids figure-1, figure-2 and so on.
    """
    body, figures = [tag("h1", title)], 0
    for block in blocks:
        if isinstance(block, str):
            body.append(block if isinstance(block, Html) else tag("p", block))
        else:
            figures += 1
            body.append(_figure(block, f"figure-{figures}"))
    head = [_HEAD, tag("title", title), tag("style", asset("page.css"))]
    if figures:
        head.append(tag("script", Html(get_plotlyjs())))
        body.append(tag("script", asset("page.js")))
    page = tag("html", tag("head", *head), tag("body", tag("main", *body)), lang="en")
    return f"<!DOCTYPE html>\n{page}\n"


def save_page(path: str | Path, page: str) -> Path:
    """Renamed into place, so that a reader never sees half a page."""
    path = check_destination(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another --out") from error
    return path


def check_destination(path: str | Path) -> Path:
    """A page may replace an older page, and nothing else."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder; give --out a file, such as {path / 'page.html'}")
    if path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} exists and is not a page; give --out a name that ends in .html")
    return path


def asset(name: str) -> Html:
    return Html(files("flax_transformer.plots").joinpath(name).read_text(encoding="utf-8"))


def _figure(figure: go.Figure, name: str) -> Html:
    """The figure, under real selectors that stand in for its menus.

    It is as wide as the page, up to its own `width`. Below its `meta["min_width"]` it scrolls.
    """
    plain = figure.to_dict()
    layout = plain["layout"]
    layout["dragmode"] = False  # so that a swipe scrolls the page; the toolbar turns zooming on
    menus = layout.get("updatemenus", [])
    for menu in menus:
        menu["visible"] = False
    limits = f"min-width: {layout.get('meta', {}).get('min_width', 0)}px;"
    if width := layout.pop("width", None):
        limits += f"max-width: {width}px"
    drawn = to_html(
        plain, _CONFIG, include_plotlyjs=False, full_html=False, validate=False, div_id=name
    )
    controls = tag("div", *map(_selector, menus), class_="controls")
    chart = tag("div", Html(drawn), class_="chart", style=limits)
    return tag("figure", controls, tag("div", chart, class_="scroll"))


def _selector(menu: dict[str, Any]) -> Html:
    options = []
    for index, button in enumerate(menu["buttons"]):
        state = {"selected": ""} if index == menu["active"] else {}
        options.append(tag("option", html.unescape(button["label"]), **state))
    # Without autocomplete="off", a reload restores the choice but not the figure.
    return tag("label", menu["name"], tag("select", *options, autocomplete="off"))


def _markup(child: object) -> str:
    return child if isinstance(child, Html) else html.escape(str(child))
