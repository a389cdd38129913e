"""Every stage, for each setting. A setting's stages run once, and the tests read their checks."""

import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from flax_transformer.interop.classic import CHOICES, CLASSIC
from flax_transformer.interop.twin import weight_table
from flax_transformer.parity.twin import decoding, third_party, training, values
from flax_transformer.parity.twin.stages import stages
from flax_transformer.parity.twin.tolerances import TOLERANCES
from parity_tests.settings import (
    ALL_SETTINGS,
    ALWAYS_OPTIMISED,
    OPTIMISED_STAGES,
    SETTINGS,
    config_for,
    subject_for,
    using,
)

CLASSIC_SETTINGS = ("default", "post-norm", "untied")
# These differ from another setting only in single operations, which quick tests below check.
QUICK_SETTINGS = ALL_SETTINGS.keys() - {"positions=fairseq", "t5"}


def each_of(settings, quick=QUICK_SETTINGS):
    marks = {name: [] if name in quick else [pytest.mark.slow] for name in settings}
    grouped = [pytest.param(name, marks=[using(name), *marks[name]]) for name in settings]
    return pytest.mark.parametrize("setting", grouped)


each_setting = each_of(SETTINGS)


@cache
def stages_of(setting):
    return {title: cache(stage) for title, stage in stages(subject_for(setting)).items()}


def agreeing(setting, *titles):
    """Assert that these stages passed, and give the places compared for each `what`."""
    places = {}
    for title in titles:
        report = stages_of(setting)[title]()
        assert report.first_difference is None, report
        for check in report.checks:
            places.setdefault(check.what, set()).add(check.name)
    return places


def parameters(setting):
    return {row.torch_name for row in weight_table(config_for(setting))}


def assert_a_real_run(run):
    assert len(run.flax_losses) == len(run.torch_losses) == 200
    assert max(run.flax_losses[-2:]) < min(run.flax_losses[:2]) / 2
    assert 0 < run.clipped_steps < 200


@each_of(ALL_SETTINGS)
def test_every_stage_agrees(setting):
    titles = [title for title in stages_of(setting) if title not in OPTIMISED_STAGES]
    compared = agreeing(setting, *titles).keys()
    assert {"value, float64", "weight, 200 steps", "tokens, float64"} <= compared


@each_of(ALL_SETTINGS, quick=ALWAYS_OPTIMISED)
def test_the_very_programs_of_train_and_translate_agree(setting):
    places = agreeing(setting, *OPTIMISED_STAGES)
    assert places["first moment, packed float32"] == parameters(setting)
    assert len(places["tokens, float32"]) == 5


@each_setting
def test_weights_come_back_unchanged(setting):
    assert agreeing(setting, "weights") == {"weight, round trip": parameters(setting)}


@each_setting
def test_every_value_agrees(setting):
    places = agreeing(setting, "values in float64", "values in float32")
    layers = {name.rpartition(".")[0] for name in parameters(setting)} - {"", "output_embedding"}
    attention = {
        f"{layer}_attention.{part}"
        for layer in ("encoder.layers.0.self", "decoder.layers.0.self", "decoder.layers.0.cross")
        for part in ("scores", "mask", "softmax", "heads")
    }
    assert places["value, float64"] == places["value, float32"] >= layers | attention | {"logits"}
    assert agreeing(setting, "logits in bf16") == {"value, bf16": {"logits"}}


@each_setting
def test_the_loss_and_every_gradient_agree(setting):
    places = agreeing(setting, "gradients in float64", "gradients in float32")
    assert places["value, float64"] == places["value, float32"] == {"loss"}
    assert places["gradient, float64"] == places["gradient, float32"] == parameters(setting)


@each_setting
def test_two_hundred_steps_agree(setting):
    places = agreeing(setting, "200 AdamW steps")
    for kind in ("first moment", "second moment", "weight"):
        assert places[f"{kind}, 200 steps"] == parameters(setting)
    assert_a_real_run(stages_of(setting)["200 AdamW steps"]())


@using("trained")
def test_two_hundred_steps_of_muon_agree_in_the_form_that_train_uses():
    recipe = replace(training.GENTLE_RECIPE, optimizer="muon", lr=1e-3)
    run = training.long_run(subject_for("trained"), recipe)
    run.assert_ok()
    assert_a_real_run(run)


@each_setting
def test_a_step_with_replayed_dropout_agrees(setting):
    assert agreeing(setting, "a step with dropout")["weight, dropout"] == parameters(setting)


@each_setting
def test_the_packed_step_agrees_with_padded_batches(setting):
    places = agreeing(setting, "the packed step in float64", "fused attention and remat")
    assert places["weight, packed float64"] == parameters(setting)
    assert places["first moment, fused float32"] == parameters(setting)


@each_setting
def test_cached_decoding_agrees_with_uncached(setting):
    places = agreeing(setting, "decoding in float64")
    assert len(places["tokens, float64"]) == len(places["score, float64"]) == 10


@each_setting
def test_third_parties_agree(setting):
    places = agreeing(setting, "torch.nn.Transformer", "transformers' schedule")
    layers = places.get("value, torch.nn.Transformer", set())
    compared = layers >= {"encoder.layers.0", "encoder", "decoder"}
    assert compared == (setting in CLASSIC_SETTINGS)  # test_transformers.py has the others
    assert len(places["rate, transformers"]) == 3


def test_fairseqs_positions_agree():
    values.check_values(subject_for("positions=fairseq"), "float64").assert_ok()


@using("t5")
def test_t5s_own_sizes_and_activation_agree():
    subject = subject_for("t5")
    values.check_values(subject, "float64").assert_ok()
    values.check_gradients(subject, "float64").assert_ok()
    training.check_packed(subject, "float32", fused=True).assert_ok()
    decoding.check_decoding(subject).assert_ok()


def test_post_norm_with_a_final_norm_and_one_head_agrees():
    subject = subject_for("untied", pre_norm=False, final_norm=True, num_heads=1)
    values.check_values(subject, "float64").assert_ok()
    third_party.check_torch_layers(subject).assert_ok()


@pytest.mark.parametrize("name", sorted(CLASSIC))
def test_the_third_party_sees_every_option_that_it_is_said_to_have(name):
    used = {getattr(config_for(setting), name) for setting in CLASSIC_SETTINGS}
    if name in CHOICES:
        assert used == set(CHOICES[name])
    elif name.endswith("vocab_size"):
        assert {config_for(each).shares_source_embedding for each in SETTINGS} == {True, False}
    else:
        assert len(used) > 1


def test_a_large_model_is_trained_in_miniature_with_its_options():
    large = subject_for("post-norm", embed_dim=128, pad_id=30)
    small = large.miniature()
    assert small.size < 200_000 < large.size
    assert (small.config.positions, small.config.pre_norm) == ("learned", False)
    assert (small.search.forced_first_id, small.config.start_id, small.config.pad_id) == (0, 1, 2)


def test_the_tolerances_are_those_in_the_manual():
    manual = (Path(__file__).parents[1] / "docs/parity.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (\w[\w ]*), (float\d+|bf16) \| (\S+) \|", manual, re.MULTILINE)
    kinds = {"values": "value", "gradients": "gradient", "200 steps": "training"}
    documented = {(kinds.get(what, what), dtype): float(limit) for what, dtype, limit in rows}
    assert documented == TOLERANCES


@pytest.mark.slow
def test_lockstep_goes_on_past_two_hundred_steps():
    run = training.train_in_lockstep(subject_for("untied"), 210)
    run.assert_ok()
    np.testing.assert_allclose(run.flax_losses, run.torch_losses, rtol=1e-8)
    assert len(run.flax_losses) == 210


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
@each_setting
def test_the_tolerances_hold_over_twenty_seeds(setting, seed):
    """With `-s`, it prints the largest error of each kind."""
    largest = {}
    for title, stage in stages(subject_for(setting, seed)).items():
        report = stage()
        if title == "torch.nn.Transformer" and setting not in CLASSIC_SETTINGS:
            assert "has no counterpart" in report.notes[0]
        else:
            report.assert_ok()
        if title == "200 AdamW steps":
            assert_a_real_run(report)
        for check in report.checks:
            largest[check.what] = max(largest.get(check.what, 0), check.error)
    print("", *(f"{what}: {error:.1e}" for what, error in largest.items()), sep="\n")
