"""A few pairs, and ways to write them down."""

import csv
import io
import json
import zipfile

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


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def zipped(members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def tmx(*units, header='srclang="de"', start='<?xml version="1.0"?>'):
    variants = (
        "".join(f'<tuv xml:lang="{tag}"><seg>{text}</seg></tuv>' for tag, text in unit.items())
        for unit in units
    )
    body = "".join(f"<tu><note>a note</note>{each}</tu>\n" for each in variants)
    return f'{start}<tmx version="1.4"><header {header}/><body>{body}</body></tmx>'


def first_numbers(corpus):
    return {why: [at.number for at in first] for why, first in corpus.summary.first.items()}


def account(corpus):
    return "\n".join(corpus.summary.lines())


def numbered(count):
    return [(f"Satz {n}", f"Phrase {n}") for n in range(count)]


def sentences(pairs):
    return {text for pair in pairs for text in pair}
