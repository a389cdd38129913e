"""An export's README.md, which the Hugging Face Hub shows as its model card.

People publish it, so it says nothing of the corpus but its languages and the score.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax_transformer.data.tokenizing.tokenizer import Task
from flax_transformer.model.counts import count_parameters
from flax_transformer.runs import SavedModel

USAGE = {
    "transformers": """\
from sentencex import segment
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

model = AutoModelForSeq2SeqLM.from_pretrained(folder)
tokenizer = AutoTokenizer.from_pretrained(folder)
for text in texts:
    sources = {sources}
    ids = model.generate(**tokenizer(sources, return_tensors="pt", padding=True))
    print(*tokenizer.batch_decode(ids, skip_special_tokens=True))""",
    "ctranslate2": """\
import flax_transformer as ft

for translation in ft.load(folder).translate(texts):
    print(translation)""",
    "torch": """\
import torch
import torch_reference
from sentencex import segment
from torch_reference.decoding.search import beam_search
from transformers import AutoTokenizer

model, tokenizer = torch_reference.load(folder), AutoTokenizer.from_pretrained(folder)
for text in texts:
    sources = {sources}
    found = [beam_search(model, torch.tensor([ids]))[0][0] for ids in tokenizer(sources).input_ids]
    print(*[tokenizer.decode(best.ids, skip_special_tokens=True) for best in found])""",
}

CARD = """\
---
{header}
---

# A Transformer for {task}

It has {parameters:,} parameters, and reads up to {max_length} tokens at a time.
flax-transformer exported it. {languages}

## Scores

{scores}

## Usage

```python
folder, texts = ".", ["Good morning. How are you?"]

{usage}
```
"""


def write(saved: SavedModel, to: str, score: Mapping[str, Any] | None, folder: Path) -> None:
    """`score` is the one that the run ended with, if it was trained here."""
    codes = saved.text.language_pair.split(":") if saved.text.language_pair else []
    tags = ["translation"] if saved.text.translates else []
    header = {"library_name": to, "tags": tags, "language": codes}
    prefix = f"{start!r} + " if (start := saved.tokenizer.task.prompted("")) else ""
    sources = f"[{prefix}text]"
    if saved.text.translates:  # such a model was trained on single sentences
        language = codes[0] if codes else "en"
        sources = f"[{prefix}sentence.strip() for sentence in segment({language!r}, text)]"
    card = CARD.format(
        header="\n".join(f"{key}: {json.dumps(value)}" for key, value in header.items() if value),
        task="translation" if saved.text.translates else "text-to-text tasks",
        parameters=count_parameters(saved.config),
        max_length=saved.config.max_length,
        languages=_languages(saved.tokenizer.task, codes),
        scores=_scores(score) if score else "It was not scored on any corpus.",
        usage=USAGE[to].format(sources=sources),
    )
    (folder / "README.md").write_text(card, encoding="utf-8")


def _scores(score: Mapping[str, Any]) -> str:
    chrf = "" if math.isnan(score["chrf"]) else f" and {score['chrf']:.1f} chrF"
    count = f"{score['pairs']:,} " if score["pairs"] else ""
    return (
        f"It scored {score['bleu']:.1f} BLEU{chrf} by sacreBLEU, on {count}held-out pairs of its "
        f"corpus (search: {score['search']}; step {score['step']:,}). These pairs also chose the "
        "weights, so expect less on other text."
    )


def _languages(task: Task, codes: list[str]) -> str:
    if codes:
        return "It translates from `{}` to `{}`.".format(*codes)
    if task.layout == "typed" and task.tags:
        tags = ", ".join(f"`{tag}`" for tag in task.tags.values())
        return f"Each sentence begins with the tag of the language to write: {tags}."
    if task.target:
        return f"As set up here, it translates from `{task.source}` to `{task.target}`."
    return "Its languages were not recorded."
