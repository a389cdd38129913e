"""From a language as a user names it (de, deu_Latn, German) to a model's own code for it."""

import difflib
from collections.abc import Iterable
from typing import Any

from flax_transformer.data.readers.labels import LANGUAGE_OF, label_of
from flax_transformer.errors import InputError, require

SHOWN = 8  # codes in a message
OPUS_CODES = {"pob": "pt-BR"}  # which mean something else in ISO 639


def find_language(name: str, codes: Iterable[str]) -> str | None:
    """The code of that language. Of several scripts or regions, it is the one named or usual.

    A macrolanguage, such as ar or qu, finds its usual member or its only one.
    """
    codes = list(filter(None, codes))
    if name in codes or not codes:
        return name if codes else None
    require("langcodes", "matching a language to a model's codes")
    from langcodes import tag_distance
    from langcodes.data_dicts import MACROLANGUAGES

    if not (wanted := _language(name)):
        return None
    known = {code: language for code in codes if (language := _language(code))}
    if wanted.script:
        known = {code: it for code, it in known.items() if it.script in (None, wanted.script)}
    alike = [code for code in known if _general(known[code]).language == _general(wanted).language]
    if not alike:
        alike = [it for it in known if MACROLANGUAGES.get(known[it].language) == wanted.language]
        if len({known[code].language for code in alike}) > 1:
            raise InputError(
                f"{name} is a group of languages, of which the model has {', '.join(alike)}; "
                "name one of those"
            )

    def distance(code: str) -> tuple[int, ...]:
        found = known[code]
        return (
            tag_distance(_general(wanted), _general(found).update_dict({"language": family})),
            found.language != wanted.language,
            found.territory not in (wanted.territory, None),
            found.territory != wanted.territory,
            not code.lower().startswith(name.lower()),
        )

    family = _general(wanted).language
    return min(alike, key=distance, default=None)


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

    name = OPUS_CODES.get(name.lower(), name)
    tag = name if tag_is_valid(name) else label_of(name).language
    return Language.get(tag) if tag else None


def _general(language: Any) -> Any:
    """The macrolanguage in place of its usual member. langcodes lacks Bokmål for Norwegian."""
    if language.language == "nb":
        return language.update_dict({"language": "no"})
    return language.prefer_macrolanguage()
