"""One sentence, followed through the search and through the model."""

import html
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from flax_transformer.devices import hardware
from flax_transformer.devices.process import check_not_forked
from flax_transformer.errors import InputError
from flax_transformer.explaining.beam import follow_search
from flax_transformer.explaining.choices import describe_choices
from flax_transformer.explaining.stages import describe_stages, record
from flax_transformer.parity.compiling import quick_jit
from flax_transformer.plots.explain import explain_page
from flax_transformer.plots.page import save_page
from flax_transformer.translator import Translator
from flax_transformer.translator.pipeline import report

MAX_TOKENS = 100


class Explanation:
    """A page that shows itself in a notebook."""

    def __init__(self, page: str) -> None:
        self.html = page

    def save(self, path: str | Path) -> Path:
        """Write the page as one HTML file, which opens with no network."""
        return save_page(path, self.html)

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 860px; border: 0"
        return f'<iframe srcdoc="{html.escape(self.html)}" style="{style}"></iframe>'


@hardware.without_tf32()
def explain_sentence(
    translator: Translator,
    text: str,
    target: str | None,
    progress: Callable[[str], None] = lambda _: None,
) -> Explanation:
    is_text = isinstance(text, str) and isinstance(target, str | None)
    if not isinstance(translator, Translator) or not is_text:
        raise InputError('explain takes a translator and one text: ft.explain(ft.load(run), "Hi.")')
    check_not_forked()
    model, params, tokenizer = translator.model, translator.params, translator.tokenizer
    most = min(MAX_TOKENS, model.config.max_length)
    for name, words in ("text", text), ("target", target or ""):
        (ids,) = tokenizer.encode([words.strip()], name == "target")
        if len(ids) > most:
            raise InputError(
                f"the {name} has {len(ids)} tokens but explain takes {most}; shorten it"
            )
    typed = translator.encode(text)
    given = [] if target is None else translator.encode(target, target=True)

    pipeline = translator.pipeline()
    line = pipeline.read(text)
    if not (searched := line.sentences):
        raise InputError("the text has no words, so it is copied and not translated; add some")
    progress("1/4 translating")
    ((translation,),) = results = pipeline.translate([line])
    report(results)
    followed, winner = searched[0].ids, searched[0].drafts[0].hypothesis.ids
    search = replace(
        pipeline.search, no_repeat_ngram=searched[0].no_repeat_ngram, beam=searched[0].beam
    )
    # A target belongs to the whole text, so the model reads that as `score` does.
    source, written = (typed, given) if given else (followed, winner)
    read = [model.config.start_id, *written[:-1]]

    progress("2/4 following the search, step by step")
    steps = follow_search(model, params, followed, search, searched[0].banned)
    progress("3/4 recording each stage of the model")
    calls = jax.device_get(
        quick_jit(record, 0)(model, params, np.array([source]), np.array([read]))
    )
    stages = describe_stages(model, params, calls, written)
    progress("4/4 finding what mattered to each token")
    choices = describe_choices(model, params, calls, written)
    facts = {
        "text": text.strip(),
        "target": target,
        "translation": translation.text,
        "sentences": len(searched),
        # Without its end token, a sentence that was read as typed is how the text begins.
        "rewritten": followed[:-1] != (typed[: len(followed) - 1] if searched[1:] else typed[:-1]),
        "ids": {"source": source, "read": read, "written": written, "winner": winner},
        "search": steps,
        "forced": search.forced_first_id,
        "no_repeat": search.no_repeat_ngram,
        **stages,
        **choices,
    }
    return Explanation(explain_page(facts, tokenizer.token_bytes))
