import random

import pytest

from flax_transformer.text.documents import Document

# What a model could write that means something in one format or another.
SIGNS = [
    *"*_`[]<>&|#!\\\"'(){}%~$:-+=\n\t ",
    "<b>",
    "-->",
    "1. ",
    "&amp;",
    "{\\an8}",
    "字",
    "。",
    "a",
]


@pytest.fixture
def rewrite():
    """Passes each segment of a document through `translate`, by default to upper case."""

    def upper(pieces):
        return [piece.upper() if isinstance(piece, str) else piece for piece in pieces]

    def run(text, format, translate=upper):
        document = Document(text, format)
        return document.write(map(translate, document.segments))

    return run


@pytest.fixture
def segments():
    """What a model is given for a document, with · for each span."""

    def read(text, format):
        found = Document(text, format).segments
        return ["".join(it if isinstance(it, str) else "·" for it in each) for each in found]

    return read


@pytest.fixture
def hostile():
    """Makes a model that keeps the spans in order, and writes random signs between them."""

    def make(seed):
        chance = random.Random(seed)

        def noise():
            return "".join(chance.choices(SIGNS, k=chance.randrange(4)))

        def translate(pieces):
            written = [noise()]
            for span in (piece for piece in pieces if not isinstance(piece, str)):
                written += [span, noise()]
            return [*written, "z", noise()]

        return translate

    return make
