"""What a fine-tuning takes from its base, and what its corpus changes."""

import shutil

import numpy as np
import pytest
import tokenizers

import flax_transformer as ft
from flax_transformer import runs
from flax_transformer.config import ModelConfig, Request, TextConfig
from flax_transformer.data.synthetic.corpora import builtin_pairs
from flax_transformer.data.tokenizing.fast import FastTokenizer
from flax_transformer.devices.hardware import detect
from flax_transformer.jobs.resolve import Base, fine_tuning_job, recipe, resolve
from flax_transformer.jobs.start import resumed_record
from tests.jobs.making import resumed

PIECES = ["<s>", "<pad>", "</s>", "<unk>", "▁", "a", "b", "c", ":"]
BASE = ModelConfig(src_vocab_size=9, tgt_vocab_size=9, embed_dim=16)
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


def weights_of_size(deviation):
    return {"layer": {"kernel": np.array([[deviation, -deviation]])}}


def tuned(tokenizer, **chosen):
    base, text = Base("nowhere"), TextConfig(translates=False)
    base.saved = runs.SavedModel(BASE, weights_of_size(1.0), tokenizer, text=text)
    request = Request.of(PAIRS, [("aaa", "bbb")], init_from=base.name, steps=1, **chosen)
    return fine_tuning_job(request, base, detect())


def test_the_vocabulary_grows_by_what_was_unknown_and_a_resumed_run_keeps_it(tokenizer, capsys):
    new = tuned(tokenizer)
    before, after = "0% of the sources and 25% of", "0% of the sources and 0% of the targets\n"
    said = capsys.readouterr().err
    assert f"unknown tokens: {before}" in said and after in said and "cannot learn" not in said
    assert (new.model.src_vocab_size, new.model.tgt_vocab_size, new.train.new_tokens) == (10, 10, 1)
    assert new.corpus.tokenizer.decode(new.pairs[1][1]) == "aëb"
    assert resumed(new).settings == new.settings and "unknown" not in capsys.readouterr().err


def test_unknown_tokens_that_remain_are_warned_of(tokenizer, capsys):
    new = tuned(tokenizer, extend_vocab=False)
    assert "25% of the targets are unknown" in capsys.readouterr().err
    assert (new.model.tgt_vocab_size, new.train.new_tokens) == (9, 0)


def test_the_prefix_goes_before_each_source_alone(tokenizer):
    new = tuned(tokenizer, prefix="c: ")
    assert tuple(map(new.corpus.tokenizer.decode, new.pairs[1])) == ("c: ab", "aëb")


@pytest.mark.parametrize(("languages", "translates"), [("es:bzd", True), ("en:en", False)])
def test_two_languages_make_a_translator_of_any_base(tokenizer, languages, translates):
    text = tuned(tokenizer, languages=[languages]).settings.text
    assert (text.translates, text.language_pair) == (translates, languages)


def test_a_model_made_here_keeps_its_optimizer_and_its_dropout(tiny_run, tiny_corpus):
    request = Request.of(tiny_corpus, init_from=tiny_run, epochs=1)
    job = fine_tuning_job(request, Base(tiny_run), detect())
    before = runs.read_settings(tiny_run)
    assert (before["optimizer"], before["dropout"], before["lr"]) == ("muon", 0.1, 0.01)
    assert (job.train.optimizer, job.model.dropout, job.train.lr) == ("muon", 0.1, 0.003)


def test_the_rate_for_a_pretrained_model_follows_the_size_of_its_weights():
    def rate(deviation, **chosen):
        base, request = Base("nowhere"), Request.of(**chosen)
        base.saved = runs.SavedModel(BASE, weights_of_size(deviation), None)
        return recipe(request, request.settings.train, base).lr

    assert rate(0.5) == pytest.approx(10 * rate(0.05))
    assert rate(0.5, lora=4) == rate(0.05, lora=4)


def test_a_fine_tuning_needs_its_own_pairs(tiny_run, tmp_path):
    with pytest.raises(ft.InputError, match=r"--init-from needs the pairs.*--data"):
        ft.train(out=tmp_path / "run", init_from=tiny_run)
    assert not (tmp_path / "run").exists()


def test_a_chain_of_fine_tunings_remembers_its_past_and_resumes_without_it(
    tiny_run, tiny_corpus, tmp_path
):
    def begun(name, data, base):
        (run := tmp_path / name).mkdir()
        job = resolve(run, runs.Record(Request.of(data, init_from=base, steps=1)))
        runs.write_record(run, job.record(run))
        return job.corpus.split

    first = ft.data.read_pairs(tiny_corpus)
    second, third = builtin_pairs("en-zh", True)[400:700], builtin_pairs("en-zh", True)[700:]
    trained = set(resolve(tiny_run, runs.read_record(tiny_run)).corpus.split.training)
    trained |= set(begun("second", second, tiny_run).training)
    runs.write_weights(tmp_path / "second", runs.load_model(tiny_run).params)
    last = begun("third", first + second + third, tmp_path / "second")
    assert len(last.valid) == 50
    assert not trained & set(last.valid)

    shutil.rmtree(tmp_path / "second")
    record = resumed_record(tmp_path / "third", Request.of(first + second + third))
    assert resolve(tmp_path / "third", record).corpus.split.valid == last.valid


def test_a_damaged_record_does_not_change_the_recipe(tiny_run, tiny_corpus, tmp_path):
    base = shutil.copytree(tiny_run, tmp_path / "base")
    (base / "run.json").write_text("{")
    with pytest.raises(ft.InputError, match=r"run\.json"):
        ft.train(tiny_corpus, tmp_path / "tuned", init_from=base, steps=1)
