"""How text becomes training pairs, and where what is derived from it is kept."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from flax_transformer.config.fields import POSITIVE, check_fields, option, setting
from flax_transformer.errors import InputError

READING = ("columns", "encoding", "separator", "quoted", "as_text")  # how a file becomes pairs
MIXING = ("languages", "weight", "both_ways")


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """How text is read, filtered, mixed and tokenized."""

    columns: str | None = setting(None, "Source and target columns, A,B: names or numbers from 1.")
    encoding: str | None = setting(None, "Encoding of text files that are not UTF-8 or UTF-16.")
    separator: str | None = setting(None, "What separates columns in text; by default, detected.")
    quoted: bool | None = setting(None, "Whether quotes enclose cells; by default, detected.")
    as_text: bool = setting(False, "Read lines that look like markup, times or scores as text.")
    drop_duplicates: bool = setting(False, "Keep only the first of identical pairs.")
    keep_copies: bool = setting(False, "Keep pairs whose target equals their source.")
    max_length_ratio: float | None = setting(None, "Drop pairs more lopsided than this.")
    vocab_size: int = setting(10_000, "Most entries in the vocabulary.", least=261)
    tokenizer: str | None = setting(None, "Use this Hugging Face tokenizer: a name or a folder.")
    retrain_tokenizer: str | None = setting(None, "Retrain this Hugging Face tokenizer.")
    prefix: str | None = setting(None, "Text that goes before every source, such as T5's task.")
    extend_vocab: bool = setting(True, "With --init-from, add the tokens that the corpus needs.")
    languages: list[str] | None = option(
        "SRC:TGT", "A corpus's languages, once for every --data; by default, those that it names."
    )
    weight: list[float] | None = option(
        "W", "A corpus's share of the pairs, once for every --data. [default: size]", least=POSITIVE
    )
    both_ways: bool = setting(False, "Also train each corpus from its targets to its sources.")

    def __post_init__(self) -> None:
        check_fields(self)
        if self.tokenizer and self.retrain_tokenizer:
            raise InputError("give only one of --tokenizer, --retrain-tokenizer")
        for each in self.languages or ():
            if not re.fullmatch(r"[\w-]+:[\w-]+", each):
                raise InputError(
                    f"--languages takes a source and a target, such as en:de, not {each!r}; "
                    "repeat it for every --data"
                )

    @property
    def is_mixture(self) -> bool:
        """Whether each corpus has a direction and a weight of its own, or all are joined."""
        return bool(self.languages or self.weight or self.both_ways)


def cache_folder() -> Path:
    """Where downloads, tokenized corpora and compiled programs are kept. It is safe to delete."""
    if chosen := os.environ.get("FLAX_TRANSFORMER_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flax-transformer"
