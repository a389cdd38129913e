from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.stats import chisquare

import flax_transformer as ft
from flax_transformer.config import Sampling, SearchConfig
from flax_transformer.data.synthetic.corpora import builtin_pairs
from flax_transformer.fast.search.buckets import search_all
from flax_transformer.jobs.text_settings import no_repeat_ngram

SMALL = {"embed_dim": 12, "num_layers": 1, "num_heads": 3}
SOURCE, WORDS, DRAWS = [3, 4, 2], range(2, 8), 4000


@pytest.mark.parametrize(
    "sampling", [Sampling(1.5, 4, 0.8), pytest.param(Sampling(), marks=pytest.mark.slow)]
)
def test_samples_come_as_often_as_the_model_expects(random_params, sampling):
    model = ft.create_model(8, 8, **SMALL)
    params = random_params(model)
    tgt = np.array([[0, word] for word in WORDS])
    logits = np.array(jax.jit(model.apply)({"params": params}, np.array([SOURCE] * 6), tgt), float)

    def chances(row):
        weights = dict(zip(WORDS, np.exp(row[2:] / sampling.temperature), strict=True))
        best, kept = sorted(weights, key=weights.get, reverse=True)[: sampling.top_k], []
        while best[len(kept) :] and sum(map(weights.get, kept)) < sampling.top_p * sum(
            map(weights.get, best)
        ):
            kept.append(best[len(kept)])
        return {word: weights[word] / sum(map(weights.get, kept)) for word in kept}

    expected = {}
    for first, chance in chances(logits[0, 0]).items():
        after = {(word,): it for word, it in chances(logits[first - 2, 1]).items()}
        for rest, share in ({(): 1} if first == 2 else after).items():
            expected[first, *rest] = DRAWS * chance * share
    search = SearchConfig(beam=1, longest_output=2, sampling=sampling)
    found = search_all(model, params, [SOURCE] * DRAWS, search, seeds=range(DRAWS))
    drawn = [tuple(best.ids) for (best,) in found]
    assert set(drawn) <= expected.keys() and len(expected) > 3
    assert chisquare(list(map(drawn.count, expected)), list(expected.values())).pvalue > 0.001


def test_a_seeded_line_does_not_depend_on_its_batch(tiny_run):
    translator = ft.load(tiny_run)
    first, *others = (source for source, _ in builtin_pairs("en-zh", held_out=True)[:4])

    def sampled(texts, seed=1, **options):
        return translator.translate(texts, sample=True, seed=seed, **options)

    among = sampled([*others, first])
    assert sampled([first]) == among[-1:]
    assert sampled([*others, first], seed=2) != among
    assert sampled([*others, first], seed=None) != sampled([*others, first], seed=None)
    assert len(set(sampled([first] * 4))) > 1


@pytest.mark.parametrize(
    "options",
    [{"beam": 2}, {"temperature": 0}, {"top_k": 0}, {"top_p": 1.5}, {"seed": "1"}, {"sample": 0}],
)
def test_impossible_sampling_is_refused_by_name(tiny_run, options):
    with pytest.raises(ft.InputError, match=next(iter(options))):
        ft.load(tiny_run).translate(["Hi."], **{"sample": True, "seed": 1} | options)


@pytest.mark.parametrize("beam", [4, pytest.param(1, marks=pytest.mark.slow)])
def test_a_model_with_no_ban_of_its_own_does_not_loop(tiny_run, beam, capsys):
    trained = ft.load(tiny_run)
    (word, end), bias = trained.tokenizer.encode(["a"])[0], np.zeros(trained.tokenizer.vocab_size)
    bias[[word, end]] = 60, 30
    model = trained.model.clone(config=replace(trained.model.config, output_bias=True))
    params = trained.params | {"output_bias": bias}
    translator = ft.Translator.from_weights(model, params, trained.tokenizer)
    assert translator.search_config.no_repeat_ngram is None
    assert (translator.translate(["Hi."], beam), capsys.readouterr().err) == (["aaaa"], "")


def test_the_ban_spares_what_the_corpus_repeats():
    plain, repeating = list(range(20)), [*range(6), 99, *range(6)]
    assert no_repeat_ngram(100 * [plain], 100) == 4
    assert no_repeat_ngram(50 * [plain, repeating], 100) == 7
    assert no_repeat_ngram([[7] * 50], 1) is None
