import os

import pytest

from flax_transformer.config import BUDGETS, Request, gather_settings
from flax_transformer.errors import InputError


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"embed_dim": 100, "num_heads": 8}, "num_heads 8 does not divide embed_dim 100"),
        ({"steps": 5, "epochs": 1}, "only one of --epochs, --steps"),
        ({"dropout": 1.0}, "dropout .* below 1"),
        ({"lr": float("nan")}, "lr .* above 0"),
        ({"steps": 0}, "at least 1"),
        ({"steps": 2.5}, "whole number"),
        ({"activation": "tanh"}, "one of relu, gelu, "),
        ({"pre_norm": "no"}, "true or false"),
        ({"num_head": 4}, "did you mean 'num_heads'"),
        ({"pad_id": 4}, "unknown setting"),
    ],
)
def test_an_impossible_setting_is_named(options, message):
    with pytest.raises(InputError, match=message):
        gather_settings(options)


def test_options_win_over_the_file_and_the_file_over_the_preset(tmp_path):
    file = tmp_path / "settings.toml"
    file.write_text("embed_dim = 256\nlr = 0.5\nsteps = 9\n")
    chosen = Request.of(preset="tutorial", config=file, lr=0.25, seed=None).choices()
    assert (chosen["lr"], chosen["embed_dim"], chosen["num_layers"]) == (0.25, 256, 6)
    assert chosen["steps"] == 9
    assert "epochs" not in chosen


@pytest.mark.parametrize(
    ("in_file", "options", "budget"),
    [
        ("", {"minutes": 2}, {"minutes": 2}),
        ("minutes = 2", {}, {"minutes": 2}),
        ("", {"minutes": 2, "epochs": 3}, {"minutes": 2, "epochs": 3}),
        ("epochs = 3", {"minutes": 2}, {"minutes": 2, "epochs": 3}),
        ("minutes = 2\nepochs = 3", {"steps": 4}, {"minutes": 2, "steps": 4}),
    ],
)
def test_minutes_cap_the_users_budget_and_replace_a_presets(tmp_path, in_file, options, budget):
    (tmp_path / "settings.toml").write_text(in_file)
    chosen = Request.of(preset="tutorial", config=tmp_path / "settings.toml", **options).choices()
    assert {name: chosen[name] for name in chosen.keys() & BUDGETS} == budget


@pytest.mark.parametrize(
    ("text", "message"),
    [("embd_dim = 8", r"'embd_dim' in .*settings\.toml.*embed_dim"), ("lr = ", "cannot read")],
)
def test_a_faulty_file_is_named(tmp_path, text, message):
    (tmp_path / "settings.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        Request.of(config=tmp_path / "settings.toml")


def test_settings_may_come_from_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, b"seed = 7\nvalid = 'b.tsv'\n")
    os.close(writing)
    request = Request.of("a.tsv", config=f"/dev/fd/{reading}")
    os.close(reading)
    assert (request.choices(), request.valid) == ({"seed": 7}, ["b.tsv"])
