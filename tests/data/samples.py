"""A few pairs, and ways to write them down."""

import csv
import io

PAIRS = [
    ("Der Zug ist weg.", "Le train est parti."),
    ("Ja, es schneit.", "Oui, il neige."),
    ('Sie sagte "nein".', 'Elle a dit "non".'),
    ("Wo wohnst du?", "Où habites-tu ?"),
    ("Wir warten; er nicht.", "Nous attendons, lui non."),
]
REVERSED = [pair[::-1] for pair in PAIRS]


def raw(rows, separator="\t", end="\n"):
    return "".join(separator.join(map(str, row)) + end for row in rows)


def saved(rows, separator=",", **dialect):
    """As a spreadsheet saves it."""
    text = io.StringIO()
    csv.writer(text, delimiter=separator, **dialect).writerows(rows)
    return text.getvalue()


def first_numbers(corpus):
    return {why: [at.number for at in it.first] for why, it in corpus.summary.drops.items()}


def account(corpus):
    return "\n".join(corpus.summary.lines())
