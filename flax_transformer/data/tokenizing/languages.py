"""From a language as a user names it (de, deu_Latn, German) to a model's own code for it."""

import difflib
from collections.abc import Iterable
from typing import Any

from flax_transformer.data.readers.labels import LANGUAGE_OF, label_of
from flax_transformer.errors import InputError, require

SHOWN = 8  # codes in a message


def find_language(name: str, codes: Iterable[str]) -> str | None:
    """The code of that language. Of several scripts or regions, it is the one named or usual."""
    codes = list(filter(None, codes))
    if name in codes or not codes:
        return name if codes else None
    require("langcodes", "matching a language to a model's codes")
    from langcodes import tag_distance

    if not (wanted := _language(name)):
        return None
    found = {code: _language(code) for code in codes}
    alike = {code: it for code, it in found.items() if it and it.language == wanted.language}
    if wanted.script:
        alike = {code: it for code, it in alike.items() if it.script in (None, wanted.script)}
    return min(alike, key=lambda code: tag_distance(wanted, alike[code]), default=None)


def known_language(name: str, codes: Iterable[str], option: str) -> str:
    """`find_language`, or an error with the nearest names."""
    codes = list(dict.fromkeys(codes))
    if not isinstance(name, str):
        raise InputError(f"{option} must be a language's code, such as de, not {name!r}")
    if found := find_language(name, codes):
        return found
    meant = difflib.get_close_matches(name.lower(), LANGUAGE_OF, 2, cutoff=0.75)  # such as Germn
    by_name = filter(None, (find_language(each, codes) for each in meant))
    nearest = dict.fromkeys([*by_name, *difflib.get_close_matches(name, codes, SHOWN, cutoff=0)])
    listed = "it has" if len(codes) <= SHOWN else f"the nearest of its {len(codes)} are"
    raise InputError(
        f"the model has no language {name!r} for {option}; {listed} {', '.join(nearest)}"
    )


def tag_like(name: str, example: str) -> str:
    """A new language's token, in the form of a model's others: >>de<<, __de__, de_DE, deu_Latn."""
    if example.startswith((">>", "__")):
        return example[:2] + name + example[-2:]
    if "_" in name:
        return name
    language = _language(name) if len(example.partition("_")[2]) == len("Latn") else None
    return f"{name}_{language.maximize().script if language else 'XX'}"


def _language(name: str) -> Any:
    from langcodes import Language, tag_is_valid

    tag = name if tag_is_valid(name) else label_of(name).language
    return Language.get(tag).prefer_macrolanguage() if tag else None
