"""The languages that a server offers, under the codes that its clients know."""

from collections import defaultdict
from functools import cache

from langcodes import Language, tag_is_valid
from py3langid.langid import MODEL_FILE, LanguageIdentifier

from flax_transformer.data.directions import Direction
from flax_transformer.data.readers.labels import LANGUAGE_OF, label_of
from flax_transformer.data.tokenizing.languages import find_language
from flax_transformer.errors import InputError
from flax_transformer.translator import Translator

SAMPLE = 1000  # characters of a text that decide its language


class Languages:
    """`source` and `target` narrow the model's directions, or name those that it does not."""

    def __init__(self, translator: Translator, source: str | None, target: str | None) -> None:
        # For each source and target that a client may ask for, the model's own codes.
        self.directions: dict[str, dict[str, Direction]] = defaultdict(dict)
        own = translator.directions
        source = source and (find_language(source, [it.source or "" for it in own]) or source)
        target = target and (find_language(target, [it.target or "" for it in own]) or target)
        for direction in own:
            one, other = direction.source or source, direction.target or target
            if one and other and source in (None, one) and target in (None, other):
                self.directions[_standard(one)][_standard(other)] = direction
        if not self.directions and all(it.source and it.target for it in own):
            known = ", ".join(f"{it.source}:{it.target}" for it in own[:8])
            raise InputError(f"the model does not translate that way; it has {known}")
        if not self.directions:
            raise InputError(
                "clients ask for languages by name, and this model's were not recorded; "
                "name them, as in --from en --to zh"
            )
        targets = [code for targets in self.directions.values() for code in targets]
        self.codes = list(dict.fromkeys([*self.directions, *targets]))

        self._labels = {
            code: find_language(code.split("-")[0], _identifier().labels) for code in self.codes
        }

    def listing(self) -> list[dict]:
        return [
            {"code": code, "name": name_of(code), "targets": [*self.directions.get(code, ())]}
            for code in self.codes
        ]

    def find(self, name: str) -> str:
        """The code for `name`, so that zh-Hans and zh-CN both find zh."""
        code = find_language(name[:40], self.codes)
        if not code or _in_other_script(name[:40], code):
            raise InputError(f"{name[:40]} is not supported")
        return code

    def detect(self, text: str) -> list[dict]:
        """Each of the model's languages with a confidence in percent, the likeliest first."""
        chances = dict(_identifier().rank(text[:SAMPLE]))
        known = set(self._labels.values())
        # A language that the identifier lacks gets the chance of the likeliest foreign one.
        foreign = max((chances[label] for label in chances.keys() - known), default=0.0)
        own = {code: chances.get(label, foreign) for code, label in self._labels.items()}
        total = sum(own.values()) or 1.0
        ranked = sorted(own, key=lambda code: -own[code])
        return [{"confidence": round(100 * own[it] / total, 1), "language": it} for it in ranked]


def name_of(code: str) -> str:
    """The language's name in English, if we know it."""
    language, _, variant = code.partition("-")
    names = [name for name, its in LANGUAGE_OF.items() if its == language and len(name) > 3]
    if not names:
        return code
    return f"{names[0].title()} ({variant})" if variant else names[0].title()


def _in_other_script(name: str, code: str) -> bool:
    """Whoever asks for zh-Hant does not want zh, which is written in Hans."""
    if not (tag_is_valid(name) and tag_is_valid(code)):
        return False
    return Language.get(name).script not in (None, Language.get(code).maximize().script)


@cache
def _identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


@cache
def _standard(code: str) -> str:
    """Clients know de, and not NLLB's deu_Latn or mBART's de_DE."""
    if not tag_is_valid(code):
        return label_of(code).language or code
    language = Language.get(code).prefer_macrolanguage()
    usual = Language.make(language.language).maximize()
    usual_script = language.script in (None, usual.script)
    usual_region = language.territory in (None, usual.territory, "XX")
    return str(language.language if usual_script and usual_region else language.simplify_script())
