"""An export's README.md, which the Hugging Face Hub shows as its model card."""

import json
from pathlib import Path
from typing import Any

from flax_transformer.data.readers.header import script_of
from flax_transformer.data.tokenizing.tasks import prompted, task_of
from flax_transformer.model.counts import count_parameters
from flax_transformer.runs import SavedModel

USAGE = {
    "transformers": """\
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

model = AutoModelForSeq2SeqLM.from_pretrained(folder)
tokenizer = AutoTokenizer.from_pretrained(folder)
ids = model.generate(**tokenizer(texts, return_tensors="pt", padding=True))
print(tokenizer.batch_decode(ids, skip_special_tokens=True))""",
    "ctranslate2": """\
import json
from pathlib import Path

import ctranslate2
from transformers import AutoTokenizer

translator, tokenizer = ctranslate2.Translator(folder), AutoTokenizer.from_pretrained(folder)
options = json.loads(Path(folder, "translate_options.json").read_text())
sources = [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(texts).input_ids]
results = translator.translate_batch(sources, **options)
print([tokenizer.convert_tokens_to_string(each.hypotheses[0]) for each in results])""",
    "torch": """\
import torch
import torch_reference
from torch_reference.decoding.search import beam_search
from transformers import AutoTokenizer

model, tokenizer = torch_reference.load(folder), AutoTokenizer.from_pretrained(folder)
found = [beam_search(model, torch.tensor([ids]))[0][0] for ids in tokenizer(texts).input_ids]
print([tokenizer.decode(best.ids, skip_special_tokens=True) for best in found])""",
}

CARD = """\
---
{header}
---

# A Transformer for {task}

It has {parameters:,} parameters, and takes one text of up to {max_length} tokens at a time.
flax-transformer exported it. {languages}

## Scores

{scores}

## Usage

```python
folder, texts = ".", [{example}]

{usage}
```
"""


def write(saved: SavedModel, to: str, validation: dict[str, Any], folder: Path) -> None:
    """`validation` is the row of the run's metrics for these weights, or is empty."""
    config = saved.config
    samples, codes = validation.get("samples", []), (saved.text.language_pair or "").split(":")
    header: dict[str, Any] = {"library_name": to, "tags": ["translation"] * saved.text.translates}
    languages, scores = "Its languages were not recorded.", "It was not scored on any corpus."
    if samples:
        source, target = (script_of(it[side] for it in samples) for side in ("source", "reference"))
        languages = f"Its corpus named no languages. Their scripts are {source} and {target}."
        scores = (
            f"On held-out pairs of its corpus, greedy search scored a BLEU of "
            f"{validation['bleu']:.1f} by sacreBLEU, at step {validation['step']:,}. These pairs "
            "also chose the weights, so expect less on other text."
        )
    if len(codes) == 2:
        header["language"], languages = codes, "It translates from `{}` to `{}`.".format(*codes)
    if (task := task_of(saved.tokenizer)).target and not saved.text.language_pair:
        languages = f"As set up here, it translates from `{task.source}` to `{task.target}`."
        if task.layout == "typed" and task.tags:
            tags = ", ".join(f"`{tag}`" for tag in task.tags.values())
            languages = f"Begin each text with the tag of the language to write: {tags}."
    example = prompted(saved.tokenizer, samples[0]["source"] if samples else "Good morning.")
    usage = USAGE[to]
    if to == "ctranslate2" and saved.search.forced_first_id is not None:
        (first,) = saved.tokenizer.token_bytes([saved.search.forced_first_id], target=True)
        usage = usage.replace("sources, **", f"sources, [[{first.decode()!r}]] * len(texts), **")
        usage = usage.replace("hypotheses[0]", "hypotheses[0][1:]")
    card = CARD.format(
        header="\n".join(f"{key}: {json.dumps(value)}" for key, value in header.items()),
        task="translation" if saved.text.translates else "text-to-text tasks",
        parameters=count_parameters(config),
        max_length=config.max_length,
        languages=languages,
        scores=scores,
        example=repr(example).replace("`", r"\x60"),  # which could end the block of code
        usage=usage,
    )
    (folder / "README.md").write_text(card, encoding="utf-8")
