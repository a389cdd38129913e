from types import SimpleNamespace

import numpy as np
import pytest

from flax_transformer.config import BY_RULE, SETTINGS, ModelConfig, TrainConfig, settings_of
from flax_transformer.devices import hardware
from flax_transformer.errors import InputError
from flax_transformer.interop.stock import family_of
from flax_transformer.jobs.defaults import default_keep_by, default_settings, fine_tuning_settings
from flax_transformer.jobs.request import Request
from flax_transformer.training import budget
from flax_transformer.training.budget import Budget, LoopState


def run_on_the_clock(monkeypatch, state, seconds_before):
    """Steps of one second in a one-minute budget; gives the progress after each."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: clock.now))
    minute, seen = Budget(TrainConfig(minutes=1), 100, started=-seconds_before), []
    while state.progress < 1:
        clock.now += 1
        minute.advance(state, reserve=10)
        seen.append(state.progress)
    return seen


def test_the_clock_spreads_the_schedule_over_the_time_that_start_up_and_the_end_leave(monkeypatch):
    seen = run_on_the_clock(monkeypatch, LoopState(), seconds_before=9)
    np.testing.assert_allclose(seen, np.linspace(0, 1, 41))


def test_a_resumed_run_has_the_time_that_it_had_left(monkeypatch):
    seen = run_on_the_clock(monkeypatch, LoopState(progress=0.6), seconds_before=39)
    np.testing.assert_allclose(seen, np.linspace(0.6, 1, 11))


def sized(pairs, flops=3e10, **chosen):
    vocabulary = {"src_vocab_size": 4000, "tgt_vocab_size": 4000}
    return default_settings(vocabulary | chosen, np.full((pairs, 2), 10), flops)


def test_default_sizes_grow_with_the_budget_until_the_corpus_is_too_small():
    short, long = sized(500_000, minutes=2), sized(500_000, minutes=600)
    assert short["embed_dim"] < long["embed_dim"]
    assert short["batch_tokens"] < long["batch_tokens"]
    assert short["lr"] > long["lr"]
    little = sized(2000, minutes=600)
    assert little["embed_dim"] < long["embed_dim"]
    assert little["dropout"] > short["dropout"]


def test_help_calls_automatic_just_the_settings_that_a_rule_fills_in():
    filled = sized(1000, minutes=1).keys() & SETTINGS.keys()
    assert filled | {"vocab_size", "keep_by"} == {*BY_RULE, "minutes"}


@pytest.mark.parametrize("budget", [{"steps": 900}, {"epochs": 9}])
def test_only_minutes_make_the_sizes_depend_on_the_host(budget):
    assert sized(50_000, 1e9, **budget) == sized(50_000, 1e13, **budget)
    assert sized(50_000, 1e9, minutes=5) != sized(50_000, 1e13, minutes=5)


@pytest.mark.parametrize(
    ("chosen", "family"),
    [({}, "t5"), ({"activation": "relu"}, "t5"), ({"positions": "sinusoidal"}, "pegasus")],
)
def test_the_default_form_yields_to_a_choice_that_only_the_classic_one_exports(chosen, family):
    config = ModelConfig(**settings_of(ModelConfig, sized(1000, steps=9, **chosen)))
    assert family_of(config).model_type == family


@pytest.mark.parametrize(
    ("scored", "trained", "metric"),
    [(1000, 29_000, "bleu"), (50, 29_000, "chrf"), (1000, 7500, "chrf")],
)
def test_bleu_picks_the_kept_weights_only_where_it_is_steady(scored, trained, metric):
    assert default_keep_by(scored, trained) == metric


def test_a_choice_that_no_class_has_is_blamed_and_not_the_default_form():
    config = ModelConfig(**settings_of(ModelConfig, sized(1000, steps=9, positions="rotary")))
    with pytest.raises(InputError, match="cannot express positions = 'rotary'; use"):
        family_of(config)


def test_defaults_fit_around_what_the_user_chose():
    assert sized(1000, steps=9, num_heads=7)["embed_dim"] % 7 == 0
    assert 50 % sized(1000, steps=9, embed_dim=50)["num_heads"] == 0
    assert sized(1000, steps=9, lr=0.5)["lr"] == 0.5


@pytest.mark.parametrize(
    ("capability", "expected"), [("7.5", False), ("8.0", True), ("12.0", True)]
)
def test_bf16_follows_the_compute_capability(capability, expected):
    assert hardware.has_bf16(SimpleNamespace(compute_capability=capability)) is expected


def test_an_nvidia_gpu_that_jax_does_not_use_gets_a_warning(monkeypatch, tmp_path, capsys):
    cpu_only = SimpleNamespace(
        config=SimpleNamespace(values={"jax_platforms": None}), default_backend=lambda: "cpu"
    )
    monkeypatch.setattr(hardware, "jax", cpu_only)
    monkeypatch.setattr(hardware, "NVIDIA_DEVICES", [tmp_path / "nvidia0"])
    hardware.warn_of_unused_gpu()
    assert capsys.readouterr().err == ""
    (tmp_path / "nvidia0").touch()
    hardware.warn_of_unused_gpu()
    assert 'pip install "flax-transformer[cuda]"' in capsys.readouterr().err


@pytest.mark.parametrize(("steps", "taken"), [(20, 20), (1000, 50)])
def test_minutes_cap_the_steps_and_the_schedule_ends_either_way(monkeypatch, steps, taken):
    clock, state, seen = SimpleNamespace(now=0), LoopState(), []
    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: clock.now))
    capped = Budget(TrainConfig(steps=steps, minutes=1), 100, started=0)
    while state.progress < 1:
        clock.now, state.step = clock.now + 1, state.step + 1
        capped.advance(state, reserve=10)
        seen.append(state.progress)
    expected = np.arange(1, 21) / 20 if steps == 20 else np.linspace(0, 1, 50)
    np.testing.assert_allclose(seen[1:], expected[1:])
    assert len(seen) == taken


def test_more_minutes_reopen_a_run_at_its_share_of_them():
    ended = {"seconds": 57, "progress": 1, "clock": 1, "finished": True, "budget": {"minutes": 1}}
    budget.extend(state := LoopState(step=9, **ended), TrainConfig(minutes=2), 100)
    assert (state.progress, state.finished) == (57 / 120, False)
    with pytest.raises(InputError, match="raise --minutes"):
        budget.extend(LoopState(step=9, **ended), TrainConfig(steps=99, minutes=1), 100)


def test_default_sizes_follow_the_tighter_of_two_limits():
    for tight, loose in ({"minutes": 2}, {"steps": 10**6}), ({"epochs": 1}, {"minutes": 6000}):
        both, alone = sized(50_000, **tight, **loose), sized(50_000, **tight)
        for name in "embed_dim", "batch_tokens", "dropout":
            assert both[name] == alone[name]


def tuned(deviation=1.0, made_by=None, **chosen):
    weights = {"layer": {"kernel": np.array([[deviation, -deviation]])}}
    sizes = {"src_vocab_size": 4000, "tgt_vocab_size": 4000, "epochs": 1}
    chosen = fine_tuning_settings(weights, made_by, sizes | chosen)
    return default_settings(chosen, np.full((1000, 2), 10), 3e10, fine_tuning=True)


def test_fine_tuning_a_run_keeps_its_optimizer_and_its_dropout():
    before = {"optimizer": "muon", "lr": 0.01, "dropout": 0.3}
    settings = tuned(made_by=Request([], [], {}, settings=before))
    assert (settings["optimizer"], settings["dropout"], settings["lr"]) == ("muon", 0.3, 0.003)


def test_the_rate_for_a_pretrained_model_follows_the_size_of_its_weights():
    assert tuned(0.5)["lr"] == pytest.approx(10 * tuned(0.05)["lr"])
    assert tuned(0.5, lora=4)["lr"] == tuned(0.05, lora=4)["lr"]


@pytest.mark.parametrize(
    ("step", "bleu", "loss", "beaten"),
    [(0, 1.3, 3.0, True), (0, 1.3, 6.0, False), (0, 20, 3.0, False), (50, 1.3, 3.0, False)],
)
def test_only_a_start_that_cannot_translate_yields_to_a_lower_loss(step, bleu, loss, beaten):
    state = LoopState(step=step)
    state.record_best([bleu, -5.0], bleu)
    assert state.is_beaten_by([0.0, -loss]) == beaten
