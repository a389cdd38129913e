from dataclasses import replace

import numpy as np
import pytest

import flax_transformer as ft
from flax_transformer import runs
from flax_transformer.config import (
    BY_RULE,
    CLASSIC_FORM,
    SETTINGS,
    Request,
)
from flax_transformer.data.synthetic.corpora import builtin_pairs
from flax_transformer.devices.hardware import detect
from flax_transformer.jobs import reporting, sizing
from tests.jobs.making import job_for

PAIRS = builtin_pairs("en-zh", held_out=True)[:300]


def sized(pairs, rate=3e10, **values):
    """The model, its batch and its dropout."""
    request = Request.of(**values)
    budget = request.settings.train
    flops = sizing.flops_within(budget.minutes, detect(), rate)
    rules = sizing.Sizing(request, budget, np.full((pairs, 2), 10), flops)
    form = replace(request.settings.model, src_vocab_size=4000, tgt_vocab_size=4000)
    model = rules.largest_model(form)
    return model, rules.batch_tokens(model), rules.dropout(model)


def test_default_sizes_grow_with_the_budget_until_the_corpus_is_too_small():
    (short, short_batch, short_dropout), (long, long_batch, _) = (
        sized(500_000, minutes=it) for it in (2, 600)
    )
    assert short.embed_dim < long.embed_dim and short_batch < long_batch
    little, _, dropout = sized(2000, minutes=600)
    assert little.embed_dim < long.embed_dim and dropout > short_dropout


def test_a_wider_model_gets_a_lower_rate():
    assert [job_for(PAIRS, embed_dim=width).train.lr for width in (128, 256)] == [6.5e-3, 3.9e-3]


def test_help_calls_automatic_every_setting_that_a_rule_changes():
    settings = job_for(PAIRS, minutes=9).settings.table()
    changed = {name for name, field in SETTINGS.items() if settings[name] != field.default}
    assert {"embed_dim", "dropout", "valid_pairs"} < changed <= {*BY_RULE, "minutes", "precision"}


@pytest.mark.parametrize("budget", [{"steps": 900}, {"epochs": 9}])
def test_only_minutes_make_the_sizes_depend_on_the_host(budget):
    assert sized(50_000, 1e9, **budget) == sized(50_000, 1e13, **budget)
    assert sized(50_000, 1e9, minutes=5) != sized(50_000, 1e13, minutes=5)


@pytest.mark.parametrize("data", [PAIRS, "builtin:copy"], ids=["own pairs", "built-in"])
def test_a_job_with_no_budget_is_the_same_on_any_host_and_has_no_clock(data):
    slow, fast = (job_for(data, rate=rate).settings for rate in (1e6, 1e14))
    assert slow == fast and slow.train.budget.keys() in ({"steps"}, {"epochs"})


def test_default_sizes_follow_the_tighter_of_two_limits():
    for tight, loose in ({"minutes": 2}, {"steps": 10**6}), ({"epochs": 1}, {"minutes": 6000}):
        assert sized(50_000, **tight, **loose) == sized(50_000, **tight)


@pytest.mark.parametrize("name", sorted(CLASSIC_FORM.keys() - {"gated"}))
def test_one_option_changes_one_thing(name):
    usual = job_for(PAIRS).settings.table()
    assert job_for(PAIRS, **{name: CLASSIC_FORM[name]}).settings.table() == usual | {
        name: CLASSIC_FORM[name]
    }


def test_the_classic_preset_is_the_original_transformer():
    model = job_for(PAIRS, preset="classic").model
    form = model.positions, model.norm, model.bias, model.gated, model.activation
    assert form == ("sinusoidal", "layer", True, False, "relu")


@pytest.mark.parametrize(
    ("options", "lacking"),
    [
        ({}, None),
        ({"preset": "classic"}, None),
        ({"positions": "sinusoidal"}, "transformers fits"),
        ({"positions": "rotary"}, "transformers or ctranslate2 fits"),
    ],
)
def test_train_says_at_its_start_if_no_export_fits(options, lacking, tmp_path, capsys):
    reporting.announce(tmp_path, job_for(PAIRS, **options), detect())
    said = capsys.readouterr().err
    assert f"no export to {lacking}" in said if lacking else "no export" not in said


@pytest.mark.parametrize(
    ("scored", "trained", "metric"),
    [(1000, 29_000, "bleu"), (50, 29_000, "chrf"), (1000, 7500, "chrf")],
)
def test_bleu_picks_the_kept_weights_only_where_it_is_steady(scored, trained, metric):
    assert sizing.keep_by(scored, trained) == metric


def test_defaults_fit_around_what_the_user_chose():
    assert sized(1000, steps=9, num_heads=7)[0].embed_dim % 7 == 0
    assert 50 % sized(1000, steps=9, embed_dim=50)[0].num_heads == 0
    assert job_for(PAIRS, lr=0.5).train.lr == 0.5


def test_a_corpus_that_loses_most_of_its_pairs_stops_the_job():
    with pytest.raises(ft.InputError, match="--max-length"):
        job_for(PAIRS, max_length=9)


def test_train_only_pairs_are_trained_on_and_never_validated_on():
    corpus = job_for(PAIRS[:100], train_only=PAIRS[100:]).corpus
    assert corpus.split.valid and set(corpus.split.valid) <= set(PAIRS[:100])
    assert set(PAIRS[100:]) <= set(corpus.split.training)


def test_a_record_holds_no_secret_of_a_url(tmp_path):
    url = "https://ann:hunter2@example.org/pairs.tsv?token=s3cret"
    runs.write_record(tmp_path, runs.Record(Request.of(url, url, train_only=url)))
    for text in (tmp_path / "run.json").read_text(), str(runs.read_settings(tmp_path)):
        assert "example.org/pairs.tsv" in text and "hunter2" not in text and "s3cret" not in text
