"""Real processes, really killed."""

import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import flax_transformer as ft
from flax_transformer.config import flag

TRAIN = [sys.executable, str(Path(__file__).parents[2] / "train.py")]


def start(run, recipe):
    options = [str(part) for name, value in recipe.items() for part in (flag(name), value)]
    options = ["--resume"] if (run / "run.json").exists() else options
    return subprocess.Popen([*TRAIN, "--out", run, *options], stderr=subprocess.DEVNULL)


def wait_for(process, condition):
    while not condition():
        assert process.poll() is None, "the run ended before the moment came"
        time.sleep(0.002)


def half_written(run):
    return set(run.glob("state/*tmp*"))


def kill_in_a_save(run, recipe, rng):
    left_over, process = half_written(run), start(run, recipe)
    wait_for(process, lambda: not left_over & half_written(run))
    wait_for(process, lambda: half_written(run))
    time.sleep(rng.uniform(0, 0.03))
    process.kill()
    process.wait()


def kill_after(name, longest):
    def kill(run, recipe, rng):
        process = start(run, recipe)
        wait_for(process, (run / name).exists)
        time.sleep(rng.uniform(0, longest))
        process.kill()
        process.wait()

    return kill


kill_in_start_up = kill_after("run.json", longest=5)
kill_in_training = kill_after("state/4", longest=2)


@pytest.mark.parametrize(
    ("kills", "fewest_in_a_save"),
    [
        ([[kill_in_start_up, kill_in_a_save, kill_in_training]], 1),
        pytest.param(
            [[kill_in_start_up, kill_in_a_save, kill_in_training, kill_in_a_save]] * 4
            + [[kill_after("state/8", longest=2)], [kill_after("state/16", longest=0.5)]] * 2,
            5,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["3 kills", "20 kills"],
)
def test_kill_9_loses_nothing(recipe, tmp_path, assert_like_unbroken, kills, fewest_in_a_save):
    rng, in_a_save = random.Random(0), 0
    for number, one_run in enumerate(kills):
        run = tmp_path / str(number)
        for kill in one_run:
            kill(run, recipe, rng)
            in_a_save += kill is kill_in_a_save and bool(half_written(run))
        assert_like_unbroken(ft.train(out=run, resume=True))
    assert in_a_save >= fewest_in_a_save


def test_sigterm_saves_and_exits(recipe, tmp_path, assert_like_unbroken):
    run = tmp_path / "run"
    process = start(run, recipe)
    wait_for(process, (run / "state/4").exists)
    with pytest.raises(ft.InputError, match="another process"):
        ft.train(out=run, resume=True)
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM
    steps = len((run / "metrics.jsonl").read_text().splitlines())
    assert steps < 20
    assert (run / f"state/{steps}").is_dir()
    assert_like_unbroken(ft.train(out=run, resume=True))
