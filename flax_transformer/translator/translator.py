"""A model with its tokenizer and settings: it translates, scores, and shows its attention."""

import math
from collections.abc import Iterable
from itertools import compress, count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import numpy as np

from flax_transformer import runs
from flax_transformer.config import SavedConfig
from flax_transformer.data.directions import Direction
from flax_transformer.data.pairs import sides_of
from flax_transformer.data.summary import Pair
from flax_transformer.data.tokenizing import tasks
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.errors import InputError, warn
from flax_transformer.outputs import check_output
from flax_transformer.text.bleu import Evaluation, evaluate
from flax_transformer.translator.engine import Engine
from flax_transformer.translator.files import translate_file
from flax_transformer.translator.pipeline import Pipeline, Translation, report

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from flax_transformer.model import Transformer
    from flax_transformer.model.weights import Params
    from flax_transformer.translator.jax_engine import JaxEngine


class AttentionMaps(NamedTuple):
    """Each token's bytes, and weights of [layers, heads, queries, keys] for each kind."""

    source: list[bytes]
    target_inputs: list[bytes]
    target_outputs: list[bytes]
    weights: dict[str, np.ndarray]


def uses_jax(folder: str | Path) -> bool:
    """Whether the folder is for our own engine, and is not an export for CTranslate2."""
    return not (Path(folder) / "model.bin").exists()


class Translator:
    """The best model of a run, or a CTranslate2 export. Each engine is imported only if needed."""

    def __init__(self, run: str | Path) -> None:
        if uses_jax(run):
            from flax_transformer.translator.jax_engine import JaxEngine, load_checked

            saved = load_checked(run)
            self._hold(JaxEngine.of(saved), saved.tokenizer, saved.settings)
        else:
            from flax_transformer.translator.ctranslate2 import load

            self._hold(*load(Path(run)))

    @classmethod
    def from_engine(cls, engine: Engine, tokenizer: Tokenizer, settings: SavedConfig) -> Self:
        translator = cls.__new__(cls)
        translator._hold(engine, tokenizer, settings)
        return translator

    @classmethod
    def from_saved(cls, saved: runs.SavedModel, width: int | None = None) -> Self:
        """With no check and no copy. A `width` for all sources keeps the compiles few."""
        from flax_transformer.translator.jax_engine import JaxEngine

        return cls.from_engine(JaxEngine.of(saved, width), saved.tokenizer, saved.settings)

    @classmethod
    def from_weights(cls, model: "Transformer", params: "Params", tokenizer: Tokenizer) -> Self:
        """A translator for weights that you trained yourself."""
        from flax_transformer.translator.jax_engine import checked_copy

        return cls.from_saved(checked_copy(model.config, params, tokenizer))

    def _hold(self, engine: Engine, tokenizer: Tokenizer, settings: SavedConfig) -> None:
        settings = tasks.steered(settings, tokenizer)
        self.engine = engine.starting_with(settings.model.start_id)
        self.tokenizer = tokenizer
        self.search_config, self.text_config = settings.search, settings.text

    @property
    def is_export(self) -> bool:
        return not hasattr(self.engine, "params")

    @property
    def jax_engine(self) -> "JaxEngine":
        if self.is_export:
            raise InputError("an export only translates and scores; load its run for this")
        return cast("JaxEngine", self.engine)

    @property
    def model(self) -> "Transformer":
        return self.jax_engine.model

    @property
    def params(self) -> "Params":
        return self.jax_engine.params

    @property
    def settings(self) -> SavedConfig:
        return SavedConfig(self.engine.config, self.search_config, self.text_config)

    @property
    def direction(self) -> Direction:
        """The languages in force, as far as they are known."""
        task = self.tokenizer.task
        if task.target or not self.text_config.language_pair:
            return Direction(task.source, task.target)
        return Direction(*self.text_config.language_pair.split(":"))

    @property
    def directions(self) -> list[Direction]:
        """All that the model translates."""
        return tasks.directions_of(self.tokenizer.task) or [self.direction]

    def directed(self, source: str | None, target: str | None) -> Self:
        """The same weights, told to translate between these languages."""
        if source is None and target is None:
            return self
        tokenizer = tasks.directed(self.tokenizer, source, target, self.text_config.language_pair)
        return self.from_engine(self.engine, tokenizer, self.settings)

    def directed_as(self, other: "Translator") -> Self:
        """In the direction that `other` has, unless this model knows of no languages."""
        has_languages = any(target for _, target in self.directions)
        return self.directed(*other.direction) if has_languages else self

    def save(self, folder: str | Path) -> Path:
        """Write a run, which every command opens, to a new or empty folder."""
        saved = runs.SavedModel.of(self.settings, self.params, self.tokenizer)
        return runs.create_run(folder, saved)

    def translate(self, texts: Iterable[str], beam: int | None = None, **options: Any) -> list[str]:
        """One translation for each text. The options are those of `Pipeline`, and the languages."""
        return [best.text for best, *_ in self.search(texts, beam=beam, **options)]

    def search(
        self, texts: Iterable[str], n_best: int = 1, **options: Any
    ) -> list[list[Translation]]:
        """Each text's `n_best` translations, best first, with `.text`, `.score` and `.warnings`."""
        results = self.pipeline(n_best=n_best, **options)(texts)
        report(results)
        return results

    def translate_file(
        self, source: str | Path, target: str | Path, format: str | None = None, **options: Any
    ) -> Path:
        """Translate a file into `target`. By default its suffix tells its format."""
        if isinstance(glossary := options.get("glossary"), str | Path):
            check_output(Path(target), "the translation", [Path(glossary)])
        return translate_file(self.pipeline(**options), source, target, format)

    def pipeline(
        self, source_language: str | None = None, target_language: str | None = None, **options: Any
    ) -> Pipeline:
        """A function that does `search` silently. The other options are those of `Pipeline`."""
        return Pipeline(self.directed(source_language, target_language), **options)

    def score(
        self,
        pairs: Iterable[Pair],
        *,
        source_language: str | None = None,
        target_language: str | None = None,
    ) -> list[float]:
        """The log-probability of each target, with its end token, given its source.

        A pair that is too long for the model gets −inf, with a warning.
        """
        ready = self.directed(source_language, target_language)
        return [log_prob for log_prob, _ in ready.score_and_count(pairs, count(1))]

    def score_and_count(
        self, pairs: Iterable[Pair], numbers: Iterable[int]
    ) -> list[tuple[float, int]]:
        """Each pair's log-probability and its target's tokens. A warning names it by `numbers`."""
        sources, targets = ([text.strip() for text in side] for side in sides_of(pairs))
        tasks.check_directed(self.tokenizer)
        for source in sources:
            tasks.check_told(self.tokenizer.task, source)
        sides = self.tokenizer.encode(sources), self.tokenizer.encode(targets, target=True)
        ids, limit = list(zip(*sides, strict=True)), self.engine.config.max_length
        fits = [max(map(len, pair)) <= limit for pair in ids]
        if over := [number for fitting, number in zip(fits, numbers, strict=False) if not fitting]:
            warn(f"pairs of over {limit} tokens, such as pair {over[0]}, get no score")
        found = iter(self.engine.score(list(compress(ids, fits)), self.search_config))
        scores = [next(found) if fitting else -math.inf for fitting in fits]
        return list(zip(scores, map(len, sides[1]), strict=True))

    def evaluate(
        self, pairs: Iterable[Pair], against: "Translator | None" = None, **options: Any
    ) -> Evaluation:
        """Translate the sources, with the `options` of `translate`, and score that by sacreBLEU.

        `against` is another translator, for a paired test of the two.
        """
        sources, references = sides_of(pairs)
        if not sources:
            raise InputError("there are no pairs to evaluate on")
        if not isinstance(against, Translator | None):
            raise InputError("against takes a translator, such as ft.load(run)")
        found = self.translate(sources, **options)
        other = against.directed_as(self).translate(sources, **options) if against else None
        return evaluate(found, references, other)

    def attention(self, text: str, target: str | None = None) -> "Figure":
        """Every layer's and head's weights, for the model's own translation or for `target`."""
        from flax_transformer.plots.attention import attention_figure

        return attention_figure(*self.attention_maps(text, target))

    def attention_maps(self, text: str, target: str | None = None) -> AttentionMaps:
        """The tokens and weights that `attention` draws, as arrays."""
        engine, source = self.jax_engine, self.encode(text)
        if target is None:
            outputs = engine.search([source], self.search_config)[0][0].ids
        else:
            outputs = self.encode(target, target=True)
        inputs = [engine.config.start_id, *outputs[:-1]]
        return AttentionMaps(
            self.tokenizer.token_bytes(source),
            self.tokenizer.token_bytes(inputs, target=True),
            self.tokenizer.token_bytes(outputs, target=True),
            engine.attention_weights(source, inputs),
        )

    def encode(self, text: str, target: bool = False) -> list[int]:
        """The ids of one text as it is typed, which must fit the model."""
        tasks.check_directed(self.tokenizer)
        name, limit = "target" if target else "text", self.engine.config.max_length
        if not text.strip():
            raise InputError(f"the {name} is empty; give a sentence")
        if not target:
            tasks.check_told(self.tokenizer.task, text.strip())
        (ids,) = self.tokenizer.encode([text.strip()], target)
        if len(ids) > limit:
            raise InputError(
                f"the {name} has {len(ids)} tokens but the model takes {limit}; shorten it"
            )
        return ids
