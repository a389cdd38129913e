"""The languages that a server offers, under the codes that its clients know."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import regex
from langcodes import Language, tag_is_valid
from py3langid.langid import MODEL_FILE, LanguageIdentifier

from flax_transformer.data.directions import Direction
from flax_transformer.data.readers.labels import LANGUAGE_OF, label_of
from flax_transformer.data.scripts import UNSPACED
from flax_transformer.data.tokenizing.languages import find_language
from flax_transformer.errors import InputError
from flax_transformer.text.spans import SLOT, Spans, find_spans
from flax_transformer.translator import Translator

SAMPLE = 1000  # characters of a text that decide its language
CERTAIN = 99  # percent
# For counting: two letters of a script with no spaces are a word, and so is a name in capitals.
WORD = regex.compile(
    rf"(?P<unspaced>[{UNSPACED}]{{1,2}})|\p{{Lu}}\p{{LC}}*+(?: \p{{Lu}}\p{{LC}}*+)++"
    rf"|[\p{{L}}\p{{M}}--[{UNSPACED}]]++",
    regex.V1,
)


class Choice(NamedTuple):
    """How a text is translated."""

    direction: Direction
    segments: dict[int, str]  # by their index; any other is in the target's language already
    detected: dict | None = None


class Languages:
    """`source` and `target` narrow the model's directions, or name those that it does not."""

    def __init__(self, translator: Translator, source: str | None, target: str | None) -> None:
        # For each source and target that a client may ask for, the model's own codes.
        self.directions: dict[tuple[str, str], Direction] = {}
        own = translator.directions
        source = source and (find_language(source, [it.source or "" for it in own]) or source)
        target = target and (find_language(target, [it.target or "" for it in own]) or target)
        for direction in own:
            one, other = direction.source or source, direction.target or target
            if one and other and source in (None, one) and target in (None, other):
                self.directions[_standard(one), _standard(other)] = direction
        if not self.directions and all(it.source and it.target for it in own):
            known = ", ".join(f"{it.source}:{it.target}" for it in own[:8])
            raise InputError(f"the model does not translate that way; it has {known}")
        if not self.directions:
            raise InputError(
                "clients ask for languages by name, and this model's were not recorded; "
                "name them, as in --from en --to zh"
            )
        self.codes = list(dict.fromkeys(pair[side] for side in (0, 1) for pair in self.directions))
        labels = _identifier().labels
        self._labels = {code: find_language(code.split("-")[0], labels) for code in self.codes}

    def listing(self) -> list[dict]:
        targets = defaultdict(list)
        for source, target in self.directions:
            targets[source].append(target)
        return [{"code": it, "name": name_of(it), "targets": targets[it]} for it in self.codes]

    def find(self, name: str) -> str:
        """The code for `name`, so that zh-Hans and zh-CN both find zh."""
        code = find_language(name[:40], self.codes)
        if not code or (code != name and _in_other_script(name[:40], code)):
            raise InputError(f"{name[:40]} is not supported")
        return code

    def choose(self, source: str, target: str, texts: Sequence[str]) -> Choice:
        """With a source of "auto", each segment that is in the target's language is left out."""
        target, segments, detected = self.find(target), dict(enumerate(texts)), None
        if source == "auto":
            segments = {i: text for i, text in segments.items() if not self._is_in(text, target)}
            rest = " ".join(segments.values())
            if len(segments) < len(texts) and not WORD.search(rest):
                return Choice(Direction(), {}, self.detect(" ".join(texts))[0])
            ranked = self.detect(rest)
            usable = [it for it in ranked if (it["language"], target) in self.directions]
            detected = (usable or ranked)[0]
        source = detected["language"] if detected else self.find(source)
        if direction := self.directions.get((source, target)):
            return Choice(direction, segments, detected)
        if source != target:
            raise InputError(
                f"{name_of(target)} ({target}) is not available as a target language from "
                f"{name_of(source)} ({source})"
            )
        return Choice(Direction(), {}, detected)

    def detect(self, text: str) -> list[dict]:
        """Each of the model's languages with a confidence in percent, the likeliest first."""
        chances = dict(_identifier().rank(_in_main_script(text[:SAMPLE])))
        known = set(self._labels.values())
        # A language that the identifier lacks gets the chance of the likeliest foreign one.
        foreign = max((chances[label] for label in chances.keys() - known), default=0.0)
        own = {code: chances.get(label, foreign) for code, label in self._labels.items()}
        total = sum(own.values()) or 1.0
        ranked = sorted(own, key=lambda code: -own[code])
        return [{"confidence": round(100 * own[it] / total, 1), "language": it} for it in ranked]

    def _is_in(self, text: str, code: str) -> bool:
        best = self.detect(text)[0] if WORD.search(text) else None
        return best is not None and best["language"] == code and best["confidence"] >= CERTAIN


def _in_main_script(text: str) -> str:
    """Without its spans, and the words in other scripts than most, which are quoted or names."""
    text = SLOT.sub(" ", Spans().hide_found(find_spans, text))
    scripts = Counter(map(_script, WORD.finditer(text)))
    main = max(scripts, key=scripts.__getitem__, default=None)
    return WORD.sub(lambda word: word[0] if _script(word) == main else "", text)


def _script(word: regex.Match) -> str:
    return "unspaced" if word["unspaced"] else unicodedata.name(word[0][0], "?").split()[0]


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
