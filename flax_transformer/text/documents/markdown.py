"""Markdown's blocks: where each paragraph, heading and cell lies in the source."""

import json
import re
from collections.abc import Iterator
from itertools import accumulate, groupby, pairwise

import yaml
from markdown_it.token import Token

from flax_transformer.text.documents.html import Elements, html, in_prose
from flax_transformer.text.documents.markdown_inline import PARSER, inline, with_title
from flax_transformer.text.documents.parts import Part, Piece, Prose, concatenate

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

Edit = tuple[int, int, list[Part]]  # the parts that take the place of text[start:end]


def md(text: str) -> list[Part]:
    front = FRONT_MATTER.match(text)
    start = front.end() if front else 0
    head = _edited(text[:start], _front_matter(front)) if front else []
    return head + _moved(_edited(text[start:], _blocks(text[start:])), start)


def _moved(parts: list[Part], start: int) -> list[Part]:
    """The parts of a text that begins at `start` in a longer one."""
    return [start, *(start + part if isinstance(part, int) else part for part in parts)]


def _edited(text: str, edits: Iterator[Edit]) -> list[Part]:
    parts: list[Part] = []
    done = 0
    for start, end, replacement in edits:
        parts += [text[done:start], *_moved(replacement, start), end]
        done = end
    return [*parts, text[done:]]


def _front_matter(front: re.Match) -> Iterator[Edit]:
    try:
        root = yaml.compose(front[1], yaml.SafeLoader)
    except yaml.YAMLError:
        return
    for key, value in root.value if isinstance(root, yaml.MappingNode) else []:
        if key.value in PROSE_KEYS and isinstance(value, yaml.ScalarNode):
            source = front[1][value.start_mark.index : value.end_mark.index].rstrip()
            if any(map(str.isalpha, value.value)) and source[0] not in "&!":  # an anchor or a type
                start = front.start(1) + value.start_mark.index
                join = _quoted if value.style else _quoted_if_need_be
                yield start, start + len(source), [Prose([value.value.strip()], str, join)]


def _quoted(pieces: list[Piece]) -> str:
    return json.dumps(concatenate(pieces), ensure_ascii=False)


def _quoted_if_need_be(pieces: list[Piece]) -> str:
    text = concatenate(pieces)
    is_plain = yaml.safe_dump([text], allow_unicode=True, width=2**30) == f"- {text}\n"
    return text if is_plain else _quoted(pieces)


def _blocks(text: str) -> Iterator[Edit]:
    """The parser gives each block's first line and its content, which is then found from there."""
    line_starts = [0, *(match.end() for match in re.finditer("\n", text)), len(text)]
    references: dict = {}
    tokens = PARSER.parse(text, references)
    elements: Elements = []
    done = 0
    for previous, token in pairwise([Token("", "", 0), *tokens]):
        if not token.map:
            continue
        start, end = max(done, line_starts[token.map[0]]), line_starts[token.map[1]]
        if token.type == "definition" and token.meta["title"]:
            yield start, end, with_title(text[start:end])
        elif token.type == "html_block":
            start = text.index("<", start)
            if text[start:end].split() == token.content.split():  # no quotation's > lies inside
                yield start, end, html(text[start:end], elements)
        elif token.type == "inline" and in_prose(elements):
            is_cell = previous.type in ("th_open", "td_open")
            content = token.content.replace("|", r"\|") if is_cell else token.content
            lines = list(_located(content, text, start, is_cell))
            for group in _paragraphs(lines):
                yield from _paragraph(group, text, references, is_cell)
            done = lines[-1].end() if lines else done


def _paragraphs(lines: list[re.Match]) -> Iterator[list[re.Match]]:
    """A directive is left out and ends a paragraph, and a definition begins one."""
    numbers = accumulate(bool(DIRECTIVE.fullmatch(it[0])) or it[0][:2] == ": " for it in lines)
    for _, group in groupby(zip(numbers, lines, strict=True), lambda each: each[0]):
        if prose := [line for _, line in group if not DIRECTIVE.fullmatch(line[0])]:
            yield prose


def _located(content: str, text: str, start: int, is_cell: bool) -> Iterator[re.Match]:
    """Each line of `content` in `text`, without the indentation and markers before it."""
    for line in filter(None, map(str.strip, content.split("\n"))):
        # Unless it is a cell, nothing but a heading's closing marks follows it on its line.
        ending = "" if is_cell else r"(?=[^\S\n]*#*[^\S\n]*$)"
        if match := re.compile(re.escape(line) + ending, re.M).search(text, start):
            yield match
            start = match.end()


def _paragraph(lines: list[re.Match], text: str, references: dict, is_cell: bool) -> Iterator[Edit]:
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
    if segment := inline(source + text[done:end], references, margin, is_cell):
        yield start, end, [segment]
