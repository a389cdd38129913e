"""Markdown's inline content: emphasis, links and code become spans of one segment."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import regex
from markdown_it import MarkdownIt
from markdown_it.common.utils import unescapeAll
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.footnote import footnote_plugin

from flax_transformer.text.documents import html, icu
from flax_transformer.text.documents.parts import (
    SERVER_CODE,
    TEMPLATE_TAG,
    Markup,
    Part,
    Piece,
    Prose,
    all_prose,
    concatenate,
    paired,
    split_spans,
)
from flax_transformer.text.spans import URL, Span

# LaTeX's \(x + y\) and \[x + y\]. Around plain words, these are only escaped brackets.
MATH = r"\\[(\[](?!(?:[^\W_]|[\s,.']){3,}+\\[)\]])(?:[^\\]|\\[^()\[\]])*+\\[)\]]"
# Autolinks, templates, wiki links, emoji by name, and files such as __init__.py.
VERBATIM = re.compile(
    rf"<[\w+.-]+[:@][^\s<>]*>|{TEMPLATE_TAG}|{SERVER_CODE}|{MATH}|\[\[[^\[\]\n]+\]\](?![(\[])"
    r"|(?<!\w):[a-z][\w+-]*:(?!\w)|(?<!\w)__[a-z]+__\.[a-z]+"
)
# Jekyll's and Hugo's blocks of code, and MDX's imports and exports, which end at a blank line.
CODE_BLOCK = re.compile(
    r"\{(?:%-?|\{[<%]) *(highlight|comment)\b"
    r"(?s:(?!\{(?:%-?|\{[<%]) *\1\b).)*?\{(?:%-? *end|\{[<%] */)\1"
    r"""|(?:import (?:(?:[\w*, ]|\{[^{}]*\})+ from )?["'][^\s"']+["'];?$"""
    r"|export (?:(?:const|let|var) \w+ *=|(?:default )?function \w*\(|default \w+;)).*(?:\n.+)*",
    re.M,
)
TITLE = re.compile(r"""(?<=\s)(?:"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)')(?=\s*\)?\s*\Z)""")
EMPHASIS = {"*": "em", "_": "em", "**": "strong", "__": "strong", "~~": "s"}
SIGNS = re.compile(
    r"[\\`*\[\]<~|]|(?<![^\W_])_|_(?![^\W_])|&(?=#?\w+;)|(?<!\d)\$(?!\d)|(?<!\S)#(?!\w)"
)
BLOCK_START = re.compile(r"^(\d+(?=[.)](?:\s|$))|(?=[-+=>:]))")


def inline(source: str, references: dict, margin: str = "", is_cell: bool = False) -> Prose | None:
    """A paragraph's segment, if it has any prose. `margin` begins each line after a break."""
    tokens = PARSER.inline.parse(
        source.replace(r"\|", "|") if is_cell else source, PARSER, references, []
    )
    pieces = paired(_pieces(tokens, references))
    hard_break = "\\" if "\\\n" in source else "  "
    join = partial(_join, f"{hard_break}\n{margin}", is_cell)
    segment = replace(icu.prose(pieces, _escape), join=join)
    return segment if any(all_prose([segment])) else None


def with_title(source: str) -> list[Part]:
    """A link's destination or definition, with the title at its end to translate."""
    if not (match := TITLE.search(source)):
        return [source]
    start, end = match.start() + 1, match.end() - 1
    escape = partial(re.sub, rf"\\|{match[0][0]}|&(?=#?\w+;)", r"\\\g<0>")
    return [source[:start], Prose([unescapeAll(source[start:end])], escape), source[end:]]


def _pieces(tokens: list[Token], references: dict) -> Iterator[Piece]:
    elements: html.Elements = []
    found: list[tuple[Piece, bool]] = []  # each with whether it lies in prose
    for token in tokens:
        if token.type == "html_inline":
            tags = html.tokenize(token.content.replace("\n", " "), elements)
            found += [(html.span_of(tag), tag.is_prose) for tag in tags]
        else:
            found.append((_piece(token, references), html.in_prose(elements)))
    for is_prose, group in groupby(found, lambda each: each[1]):
        pieces = [piece for piece, _ in group]
        if not is_prose:
            yield Span(concatenate(pieces))
            continue
        for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
            if is_text:
                yield from split_spans(URL, concatenate(run), unescapeAll)
            else:
                yield from run


def _piece(token: Token, references: dict) -> Piece:
    """A span, or text as the source has it."""
    source = token.meta.get("source", token.markup).replace("\n", " ")
    match token.type:
        case "text":
            return token.content
        case "text_special":
            return token.markup
        case "softbreak":
            return " "
        case "hardbreak":
            return Span("\n", "mark")
        case "link_open":
            return Markup("[", "open", name="[")
        case "link_close":
            return Markup(token.meta["tail"], "close", _destination(token), "[")
        case "image":
            alt = inline(token.content.replace("\n", " "), references) or token.content
            return Markup(source, "word", ["![", alt, *_destination(token)])
        case "footnote_ref":
            return Span(source, "mark")
    if token.nesting:
        return Markup(source, "open" if token.nesting > 0 else "close", name=source)
    return Span(source)


def _destination(token: Token) -> list[Part]:
    tail = token.meta["tail"].replace("\n", " ")
    if tail in ("]", "][]"):  # its text is the reference's name, which must outlast the translation
        return ["][" + token.meta["label"].replace("\n", " ") + "]"]
    return with_title(tail)


def _escape(text: str) -> str:
    return SIGNS.sub(r"\\\g<0>", text)


def _join(hard_break: str, is_cell: bool, pieces: list[Piece]) -> str:
    """Emphasis depends on what touches its marks. Where they would not work, tags always do."""
    text = _joined(pieces)
    if marks := [it.text for it in pieces if isinstance(it, Span) and it.text in EMPHASIS]:
        tokens = PARSER.inline.parse(text, PARSER, {}, [])
        if [token.markup for token in tokens if token.markup in EMPHASIS] != marks:
            text = _joined(list(map(_as_tag, pieces)))
    lines = [BLOCK_START.sub(r"\1\\", line.strip(" \t")) for line in text.split("\n")]
    text = hard_break.join(filter(None, lines))
    return re.sub(r"(?<!\\)\|", r"\\|", text) if is_cell else text


def _as_tag(piece: Piece) -> Piece:
    if isinstance(piece, str) or piece.text not in EMPHASIS:
        return piece
    slash = "/" if piece.kind == "close" else ""
    return Span(f"<{slash}{EMPHASIS[piece.text]}>", piece.kind)


def _joined(pieces: list[Piece]) -> str:
    """With a space or a backslash wherever two pieces would together mean something else."""
    texts = ["", *(concatenate([piece]) for piece in pieces), ""]
    result = ""
    for piece, left, text, right in zip(pieces, texts, texts[1:], texts[2:], strict=False):
        before, after = left[-1:], right[:1]
        if isinstance(piece, str):
            text = re.sub("!$", r"\\!", text) if after == "[" else text
            text = re.sub("^[(:]", r"\\\g<0>", text) if before == "]" else text
        elif text in EMPHASIS and piece.kind == "open":
            text = " " + text if _needs_space(text, before, after) else text
        elif text in EMPHASIS:
            text += " " if _needs_space(text, after, before) else ""
        elif text[-1:] == after == "`":
            text += " "
        elif regex.fullmatch(URL, text, regex.V1):  # it would take in whatever touches it
            text = " " + text if before.isalnum() else text
            text += " " if after.isalnum() or not after.isascii() else ""
        result += text
    return result


def _needs_space(mark: str, outside: str, inside: str) -> bool:
    """Beside a letter, `_` never works, and `*` does not if punctuation is on its other side."""
    return outside.isalnum() and ("_" in mark or unicodedata.category(inside or " ")[0] in "PS")


def _verbatim(state: StateInline, silent: bool) -> bool:
    if not (match := VERBATIM.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("verbatim", "", 0).meta["source"] = match[0]
    state.pos = match.end()
    return True


def _code_block(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    match = CODE_BLOCK.match(state.src, state.bMarks[line] + state.tShift[line])
    if match and not silent:
        state.line = min(line + match[0].count("\n") + 1, end)
    return bool(match)


def _keeping_source(rule: Callable, state: StateInline, silent: bool) -> bool:
    """Tokens do not say how they were spelt, so note the text that `rule` takes in."""
    start, count = state.pos, len(state.tokens)
    matched = rule(state, silent)
    if matched and len(state.tokens) > count:
        token = state.tokens[-1]
        token.meta["source"] = state.src[start : state.pos]
        if token.type in ("link_close", "image"):
            bracket = state.src.index("[", start)
            label_end = state.md.helpers.parseLinkLabel(state, bracket)
            token.meta["label"] = state.src[bracket + 1 : label_end]
            token.meta["tail"] = state.src[label_end : state.pos]
    return matched


def _parser() -> MarkdownIt:
    """GitHub's Markdown. `parse` finds only the blocks, and leaves their content to `inline`."""
    parser = MarkdownIt("commonmark", {"inline_definitions": True, "maxNesting": 100})
    parser.enable(["table", "strikethrough"]).disable(["inline", "text_join", "autolink"])
    parser.use(footnote_plugin, inline=False, move_to_end=False, always_match_refs=True)
    parser.use(dollarmath_plugin, allow_space=False, allow_digits=False, double_inline=True)
    parser.validateLink = lambda url: True  # type: ignore[method-assign]
    ruler = parser.inline.ruler
    rules: dict[str, Any] = dict(zip(ruler.get_active_rules(), ruler.getRules(""), strict=True))
    for name in ("backticks", "link", "image", "footnote_ref", "math_inline"):
        ruler.at(name, partial(_keeping_source, rules[name]))
    ruler.before("escape", "verbatim", _verbatim)
    parser.block.ruler.before("fence", "site_code", _code_block, {"alt": ["paragraph"]})
    return parser


PARSER = _parser()
