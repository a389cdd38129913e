"""Markdown. Each paragraph, heading and cell is a segment, whose inline markup becomes spans."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, groupby, pairwise
from types import SimpleNamespace
from typing import Any

import regex
import yaml
from markdown_it import MarkdownIt, helpers
from markdown_it.common.utils import unescapeAll
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.footnote import footnote_plugin

from flax_transformer.text.documents import html, prose
from flax_transformer.text.documents.prose import Edit, Part, Prose, edits_for
from flax_transformer.text.spans import (
    CLOSE,
    MARK,
    OPEN,
    SLOT,
    URL,
    WORD,
    Span,
    Spans,
    kind_of,
    word_or_mark,
)

FRONT_MATTER = re.compile(
    r"(?:---|\+\+\+) *\n"
    # With no key, the dashes are a horizontal rule.
    r"(?=(?:#.*\n|\n)*[\w\"'.\[-]+ *[:=\]]|(?:#.*\n)*[\w\"'].*:\s)"
    r"((?:.*\n)*?)(?:---|\+\+\+|\.\.\.) *$",
    re.M,
)
PROSE_KEYS = ("title", "subtitle", "description", "summary")
# Site generators read these lines, which CommonMark takes for part of a paragraph.
DIRECTIVE = re.compile(r"(:::|!!!|\?\?\?|=== \").*|\[!\w+\]|\[TOC\]|\{[%:].*\}|\{\{[<%].*\}\}")
MARKER = re.compile(r"(?:\[[ xX]\]|:) +")  # a checkbox, or the colon that begins a definition
ANCHOR = re.compile(r" ?\{[#.:][^{}]*\}$")
# LaTeX's \(x + y\) and \[x + y\]. Around plain words, these are only escaped brackets.
MATH = r"\\[(\[](?!(?:[^\W_]|[\s,.']){3,}+\\[)\]])(?:[^\\]|\\[^()\[\]])*+\\[)\]]"
# Autolinks, templates, wiki links, citations, emoji by name, and files such as __init__.py.
VERBATIM = re.compile(
    rf"<[\w+.-]+[:@][^\s<>]*>|{prose.TEMPLATE_TAG}|{prose.SERVER_CODE}|{MATH}"
    r"|(?:\[\[[^\[\]\n]+\]\]|\[@[^\[\]\n]+\])(?![(\[])"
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
TEMPLATED_DESTINATION = re.compile(rf"(?:[^\s(){{<]*+(?:{prose.TEMPLATE_TAG}))++[^\s()]*+")
TITLE = re.compile(r"""(?<=\s)(?:"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)')(?=\s*\)?\s*\Z)""")
EMPHASIS = {"*": "em", "_": "em", "**": "strong", "__": "strong", "~~": "s"}
SIGNS = re.compile(
    r"[\\`*\[\]<~|]|(?<![^\W_])_|_(?![^\W_])|&(?=#?\w+;)|(?<!\d)\$(?!\d)|(?<!\S)#(?!\w)"
)
ESCAPED = r"\\\g<0>"  # a match, with a backslash before it
BLOCK_START = re.compile(r"^(\d+(?=[.)](?:\s|$))|(?=[-+=>:#]))")


def md(text: str) -> Iterator[Edit]:
    if front := FRONT_MATTER.match(text):
        yield from _front_matter(front)
        text = re.sub(".", " ", front[0]) + text[front.end() :]
    yield from _blocks(text)


def _front_matter(front: re.Match) -> Iterator[Edit]:
    try:
        root = yaml.compose(front[1], yaml.SafeLoader)
    except yaml.YAMLError:
        return
    for key, value in root.value if isinstance(root, yaml.MappingNode) else []:
        if key.value in PROSE_KEYS and isinstance(value, yaml.ScalarNode):
            source = front[1][value.start_mark.index : value.end_mark.index].rstrip()
            if not source.startswith(("&", "!")):  # an anchor or a type
                start = front.start(1) + value.start_mark.index
                segment = Prose(value.value.strip(), Spans(), partial(_as_yaml, bool(value.style)))
                yield from edits_for(start, start + len(source), [segment])


def _as_yaml(was_quoted: bool, text: str) -> str:
    is_plain = yaml.safe_dump([text], allow_unicode=True, width=2**30) == f"- {text}\n"
    return text if is_plain and not was_quoted else json.dumps(text, ensure_ascii=False)


def _blocks(text: str) -> Iterator[Edit]:
    """The parser gives each block's first line and its content, which is then found from there."""
    line_starts = [0, *(match.end() for match in re.finditer("\n", text)), len(text)]
    references: dict = {}
    elements: html.Elements = []
    done = 0
    for previous, token in pairwise([Token("", "", 0), *PARSER.parse(text, references)]):
        if not token.map:
            continue
        start, end = max(done, line_starts[token.map[0]]), line_starts[token.map[1]]
        if token.type == "definition" and token.meta["title"]:
            yield from edits_for(start, end, _with_title(text[start:end]))
        elif token.type == "html_block":
            start = text.index("<", start)
            if text[start:end].split() == token.content.split():  # no quotation's > lies inside
                edits = html.html(text[start:end], elements)
                yield from (Edit(start + it.start, start + it.end, it.parts) for it in edits)
        elif token.type == "inline" and html.in_prose(elements):
            is_cell = previous.type in ("th_open", "td_open")
            lines = list(_located(token.content, text, start, is_cell))
            for group in _paragraphs(lines):
                yield from _paragraph(group, text, references, is_cell)
            done = lines[-1].end() if lines else done


def _located(content: str, text: str, start: int, is_cell: bool) -> Iterator[re.Match]:
    """Each line of `content` in `text`, without the indentation and markers before it."""
    content = content.replace("|", r"\|") if is_cell else content
    # Unless it is a cell, nothing but a heading's closing marks follows it on its line.
    ending = "" if is_cell else r"(?=[^\S\n]*#*[^\S\n]*$)"
    for line in filter(None, map(str.strip, content.split("\n"))):
        if match := re.compile(re.escape(line) + ending, re.M).search(text, start):
            yield match
            start = match.end()


def _paragraphs(lines: list[re.Match]) -> Iterator[list[re.Match]]:
    """A directive is left out and ends a paragraph, and a definition begins one."""
    numbers = accumulate(bool(DIRECTIVE.fullmatch(it[0])) or it[0][:2] == ": " for it in lines)
    for _, group in groupby(zip(numbers, lines, strict=True), lambda each: each[0]):
        if kept := [line for _, line in group if not DIRECTIVE.fullmatch(line[0])]:
            yield kept


def _paragraph(lines: list[re.Match], text: str, references: dict, is_cell: bool) -> list[Edit]:
    start, end = lines[0].start(), lines[-1].end()
    if marker := MARKER.match(text, start, end):
        start = marker.end()
    if anchor := ANCHOR.search(text, start, end):
        end = anchor.start()
    # Drop what each later line begins with, such as a quotation's >, but keep a hard break.
    source, margin, done = "", "", start
    for before, after in pairwise(lines):
        line_end, _, margin = text[before.end() : after.start()].rpartition("\n")
        source += text[done : before.end()] + line_end + "\n"
        done = after.start()
    return edits_for(start, end, [_inline(source + text[done:end], references, margin, is_cell)])


def _inline(source: str, references: dict, margin: str = "", is_cell: bool = False) -> Prose:
    """`margin` begins each line after a hard break."""
    elements: html.Elements = []
    tokens: list[html.Token] = []
    for token in PARSER.inline.parse(source, PARSER, references, []):
        if token.type == "html_inline":
            tokens += html.Tokenizer(token.content.replace("\n", " "), elements).tokens()
        else:
            tokens.append(_as_html(token, references)._replace(is_prose=html.in_prose(elements)))
    spans = Spans()

    def read(text: str) -> str:
        return unescapeAll(spans.hide_matches(URL, text))

    segment = prose.message(html.masked(tokens, spans), spans, read, partial(SIGNS.sub, ESCAPED))
    hard_break = "\\" if "\\\n" in source else "  "
    segment.join = partial(_join, f"{hard_break}\n{margin}", is_cell)
    return segment


def _as_html(token: Token, references: dict) -> html.Token:
    """A span, or text as the source has it."""
    source = token.meta.get("source", token.markup).replace("\n", " ")
    match token.type:
        case "text":
            return html.Token(token.content)
        case "text_special" | "softbreak":
            return html.Token(source or " ")
        case "hardbreak" | "footnote_ref":
            return html.Token(source or "\n", MARK)
        case "verbatim":
            is_code = re.match(prose.SERVER_CODE, source)
            return html.Token(source, MARK if is_code else word_or_mark(source))
        case "link_open":
            return html.Token("[", OPEN, "[")
        case "link_close":
            return html.Token(token.meta["tail"], CLOSE, "[", _destination(token))
        case "image":
            alt = _inline(token.content.replace("\n", " "), references)
            return html.Token(source, WORD, "", ["![", alt, *_destination(token)])
    return html.Token(source, {1: OPEN, -1: CLOSE, 0: WORD}[token.nesting], source)


def _destination(token: Token) -> list[Part]:
    tail = token.meta["tail"].replace("\n", " ")
    if tail in ("]", "][]"):  # its text is the reference's name, which must outlast the translation
        return ["][" + token.meta["label"].replace("\n", " ") + "]"]
    return _with_title(tail)


def _with_title(source: str) -> list[Part]:
    """A link's destination or definition, with the title at its end to translate."""
    if not (match := TITLE.search(source)):
        return [source]
    start, end = match.start() + 1, match.end() - 1
    escape = partial(re.sub, rf"\\|{match[0][0]}|&(?=#?\w+;)", ESCAPED)
    return [source[:start], Prose(unescapeAll(source[start:end]), Spans(), escape), source[end:]]


def _join(hard_break: str, is_cell: bool, spans: Spans, masked: str) -> str:
    """Emphasis depends on what touches its marks. Where they would not work, tags always do."""
    text = _revealed(spans, masked)
    if emphasis := [slot for slot in SLOT.findall(masked) if spans[slot].text in EMPHASIS]:
        parsed = [token.markup for token in PARSER.inline.parse(text, PARSER, {}, [])]
        if [it for it in parsed if it in EMPHASIS] != [spans[slot].text for slot in emphasis]:
            for slot in emphasis:
                slash = "/" if kind_of(slot) == CLOSE else ""
                spans[slot] = Span(f"<{slash}{EMPHASIS[spans[slot].text]}>")
            text = _revealed(spans, masked)
    lines = [BLOCK_START.sub(r"\1\\", line.strip(" \t")) for line in text.split("\n")]
    text = hard_break.join(filter(None, lines))
    return re.sub(r"(?<!\\)\|", ESCAPED, text) if is_cell else text


def _revealed(spans: Spans, masked: str) -> str:
    """With a space or a backslash wherever two neighbours would together mean something else."""
    written = []
    for left, own, right in zip(f" {masked}", masked, f"{masked[1:]} ", strict=False):
        before, text, after = spans[left].text[-1:], spans[own].text, spans[right].text[:1]
        if not (kind := kind_of(own)):
            makes_link = own + after == "![" or (kind_of(left) and before + own in ("](", "]:"))
            text = "\\" + own if makes_link else own
        elif text in EMPHASIS and kind == OPEN:
            text = " " + text if _needs_space(text, before, after) else text
        elif text in EMPHASIS:
            text += " " if _needs_space(text, after, before) else ""
        elif text[-1:] == after == "`":
            text += " "
        elif regex.fullmatch(URL, text, regex.V1):  # it would take in whatever touches it
            text = " " + text if before.isalnum() else text
            text += " " if after.isalnum() or not after.isascii() else ""
        written.append(text)
    return "".join(written)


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


def _link_destination(source: str, start: int, end: int) -> Any:
    """Jekyll and Hugo fill in {{ site.url }} first, so its spaces do not end a destination."""
    if match := TEMPLATED_DESTINATION.match(source, start, end):
        return SimpleNamespace(ok=True, pos=match.end(), str=match[0], lines=0)
    return helpers.parseLinkDestination(source, start, end)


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
    """GitHub's Markdown. `parse` finds only the blocks, and leaves their content to `_inline`."""
    parser = MarkdownIt("commonmark", {"inline_definitions": True, "maxNesting": 100})
    parser.enable(["table", "strikethrough"]).disable(["inline", "text_join", "autolink"])
    parser.use(footnote_plugin, inline=False, move_to_end=False, always_match_refs=True)
    parser.use(dollarmath_plugin, allow_space=False, allow_digits=False, double_inline=True)
    parser.validateLink = lambda url: True  # type: ignore[method-assign]
    own_helpers = vars(helpers) | {"parseLinkDestination": _link_destination}
    parser.helpers = SimpleNamespace(**own_helpers)  # type: ignore[assignment]
    ruler = parser.inline.ruler
    rules: dict[str, Any] = dict(zip(ruler.get_active_rules(), ruler.getRules(""), strict=True))
    for name in ("backticks", "link", "image", "footnote_ref", "math_inline"):
        ruler.at(name, partial(_keeping_source, rules[name]))
    ruler.before("escape", "verbatim", _verbatim)
    parser.block.ruler.before("fence", "site_code", _code_block, {"alt": ["paragraph"]})
    for chain in parser.core.ruler, parser.block.ruler, ruler, parser.inline.ruler2:
        chain.getRules("")  # its first use builds a table, which two threads must not do at once
    return parser


PARSER = _parser()
