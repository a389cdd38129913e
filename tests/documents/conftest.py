import random

import pytest

from flax_transformer.text.documents import Document
from flax_transformer.text.spans import SLOT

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

    def run(text, format, translate=str.upper):
        document = Document(text, format)
        return document.write(map(translate, document.segments))

    return run


@pytest.fixture
def segments():
    """What a model is given for a document, with · for each span."""

    def read(text, format):
        return [SLOT.sub("·", segment) for segment in Document(text, format).segments]

    return read


@pytest.fixture
def hostile():
    """Makes a model that keeps the spans in order, and writes random signs between them."""

    def make(seed):
        chance = random.Random(seed)

        def noise():
            return "".join(chance.choices(SIGNS, k=chance.randrange(4)))

        def translate(segment):
            return noise() + "".join(it + noise() for it in [*SLOT.findall(segment), "z"])

        return translate

    return make
