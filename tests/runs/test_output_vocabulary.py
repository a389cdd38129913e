"""The output layer scores only the tokens that targets hold."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flax_transformer as ft
from flax_transformer.config import DataConfig
from flax_transformer.data import Batch
from flax_transformer.data.synthetic.corpora import builtin_pairs
from flax_transformer.data.tokenizing.loading import build_tokenizer
from flax_transformer.training import mean_loss

PAIRS = builtin_pairs("en-zh", held_out=True)[:400]
SOURCES, TARGETS = map(list, zip(*PAIRS, strict=True))


@pytest.fixture(scope="module")
def tokenizer():
    return build_tokenizer(SOURCES + TARGETS, DataConfig(vocab_size=900), TARGETS)


def test_renumbering_cuts_the_corpus_as_before_and_leaves_out_source_words(tokenizer):
    plain = build_tokenizer(SOURCES + TARGETS, DataConfig(vocab_size=900))
    for texts, target in (SOURCES, False), (TARGETS, True):
        ours, usual = (
            [*map(it.token_bytes, it.encode(texts, target))] for it in (tokenizer, plain)
        )
        assert ours == usual
    left_out = tokenizer.token_bytes(range(tokenizer.output_vocab_size, tokenizer.vocab_size))
    assert len(left_out) > 100 and b" wants" in left_out


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.sampled_from(SOURCES) | st.text(), max_size=4).map(" ".join))
def test_any_text_can_be_written(tokenizer, text):
    (ids,) = tokenizer.encode([text], target=True)
    assert max(ids) < tokenizer.output_vocab_size
    assert tokenizer.decode(ids) == text


def test_a_trained_model_gives_sources_tokens_no_chance_but_can_score_their_text(tiny_run):
    translator = ft.load(tiny_run)
    config, ids = translator.model.config, np.array([[5, 2]])
    logits = translator.model.apply({"params": translator.params}, ids, ids)
    assert logits.shape[-1] == config.tgt_vocab_size > config.num_outputs
    assert not np.exp(logits[..., config.num_outputs :]).any()
    assert -1000 < translator.score([(SOURCES[0], SOURCES[0])])[0] < 0


def test_a_label_that_is_never_written_costs_what_the_logits_say(random_params, capsys):
    model = ft.create_model(9, 9, embed_dim=4, num_layers=1, num_heads=1, output_vocab_size=6)
    params, ids, ones = random_params(model), np.array([[0, 4]]), np.ones((1, 2), int)
    batch = Batch(ids, ids, np.array([[4, 7]]), ones, ones)
    log_probs = jax.nn.log_softmax(jax.jit(model.apply)({"params": params}, ids, ids))[0]
    loss = jax.jit(lambda params: mean_loss(model, params, batch, 0))(params)
    np.testing.assert_allclose(loss, -(log_probs[0, 4] + log_probs[1, 7]) / 2, atol=1e-3)
    mean_loss(model, params, batch, 0)
    assert "target=True" in capsys.readouterr().err


def test_a_model_of_ones_own_decides_what_its_tokenizer_may_write(
    tokenizer, random_params, tmp_path
):
    def translator(**more):
        size = tokenizer.vocab_size
        model = ft.create_model(size, size, embed_dim=4, num_layers=1, num_heads=1, **more)
        return ft.Translator.from_weights(model, random_params(model), tokenizer)

    assert ft.load(translator().save(tmp_path)).tokenizer.output_vocab_size is None
    with pytest.raises(ft.InputError, match="output_vocab_size is 300 and the tokenizer's"):
        translator(output_vocab_size=300)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.usefixtures("unscored")
def test_fine_tuning_scores_every_token_only_if_its_targets_need_them(unbroken, reverse, tmp_path):
    pairs = [pair[:: -1 if reverse else 1] for pair in PAIRS]
    run = ft.train(pairs, tmp_path / "run", init_from=unbroken, steps=1, valid_pairs=2)
    before, after = ft.load(unbroken), ft.load(run)
    assert before.model.config.output_vocab_size
    wanted = None if reverse else before.model.config.output_vocab_size
    assert after.model.config.output_vocab_size == after.tokenizer.output_vocab_size == wanted
