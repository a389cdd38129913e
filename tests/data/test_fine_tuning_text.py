"""What a fine-tuning's corpus does to its base's tokenizer and settings."""

from dataclasses import replace

import pytest
import tokenizers

from flax_transformer.config import ModelConfig
from flax_transformer.data.tokenizing.tokenizer import FastTokenizer
from flax_transformer.jobs.prepare import on_top_of, prepare
from flax_transformer.jobs.request import Request

PIECES = ["<s>", "<pad>", "</s>", "<unk>", "▁", "a", "b", "c", ":"]
BASE = ModelConfig(src_vocab_size=9, tgt_vocab_size=9, embed_dim=16, translates=False)
# Each target has four tokens, ▁ among them, and one is unknown.
PAIRS = [(a + b, f"{a}ë{b}") for a in "abc" for b in "abc"]


@pytest.fixture
def tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(it, -1) for it in PIECES], 3))
    backend.add_special_tokens(PIECES[:4])
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A </s>", special_tokens=[("</s>", 2)]
    )
    roles = ("bos_token", "pad_token", "eos_token", "unk_token")
    return FastTokenizer(backend, dict(zip(roles, PIECES, strict=False)))


def tuned(tokenizer, **chosen):
    request = Request([PAIRS], [[("aaa", "bbb")]], on_top_of(BASE, {"steps": 1, **chosen}))
    return prepare(request, 1e9, tokenizer)


def test_the_vocabulary_grows_by_what_was_unknown_and_a_resumed_run_keeps_it(tokenizer, capsys):
    new = tuned(tokenizer)
    before, after = "0% of the sources and 25% of", "0% of the sources and 0% of the targets\n"
    said = capsys.readouterr().err
    assert f"unknown tokens: {before}" in said and after in said and "cannot learn" not in said
    assert (new.model.src_vocab_size, new.model.tgt_vocab_size, new.train.new_tokens) == (10, 10, 1)
    assert new.tokenizer.decode(new.pairs[1][1]) == "aëb"
    resumed = prepare(replace(new.request, settings=new.settings), 1e9, new.tokenizer)
    assert resumed.settings == new.settings and "unknown" not in capsys.readouterr().err


def test_unknown_tokens_that_remain_are_warned_of(tokenizer, capsys):
    new = tuned(tokenizer, extend_vocab=False)
    assert "25% of the targets are unknown" in capsys.readouterr().err
    assert (new.model.tgt_vocab_size, new.train.new_tokens) == (9, 0)


def test_the_prefix_goes_before_each_source_alone(tokenizer):
    new = tuned(tokenizer, prefix="c: ")
    assert tuple(map(new.tokenizer.decode, new.pairs[1])) == ("c: ab", "aëb")


@pytest.mark.parametrize(("languages", "translates"), [("es:bzd", True), ("en:en", False)])
def test_two_languages_make_a_translator_of_any_base(tokenizer, languages, translates):
    model = tuned(tokenizer, languages=[languages]).model
    assert (model.translates, model.language_pair) == (translates, languages)
