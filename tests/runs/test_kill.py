"""Real processes, really killed."""

import random
import signal
import subprocess
import sys
import time

import pytest

import flax_transformer as ft
from tests.runs.processes import HELD_TRAIN, options_of, wait_for


def start(run, recipe, held_at, stderr=subprocess.DEVNULL):
    options = ["--resume"] if (run / "run.json").exists() else options_of(recipe)
    command = [sys.executable, "-c", HELD_TRAIN, str(held_at), "--out", run, *options]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stderr=stderr)


def kill_within(seconds, process, rng):
    time.sleep(rng.uniform(0, seconds))
    process.kill()
    assert process.wait() == -signal.SIGKILL


def half_written(run):
    return set(run.glob("state/*tmp*"))


def kill_in_a_save(run, recipe, rng):
    left_over = half_written(run)
    with start(run, recipe, held_at=0) as process:
        wait_for(process, lambda: not left_over & half_written(run))
        wait_for(process, lambda: half_written(run))
        kill_within(0.03, process, rng)
    assert half_written(run)


def kill_after(name, longest, held_at):
    def kill(run, recipe, rng):
        with start(run, recipe, held_at) as process:
            wait_for(process, (run / name).exists)
            kill_within(longest, process, rng)
        assert not (run / f"state/{held_at}").exists()

    return kill


kill_in_start_up = kill_after("run.json", longest=5, held_at=4)
kill_in_training = kill_after("state/4", longest=2, held_at=12)
kill_near_validation = kill_after("state/8", longest=2, held_at=16)
kill_near_the_end = kill_after("state/16", longest=0.5, held_at=24)


@pytest.mark.parametrize(
    "kills",
    [
        [[kill_in_start_up, kill_in_a_save, kill_in_training]],
        pytest.param(
            [[kill_in_start_up, kill_in_a_save, kill_in_training, kill_in_a_save]] * 4
            + [[kill_near_validation], [kill_near_the_end]] * 2,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["3 kills", "20 kills"],
)
def test_kill_9_loses_nothing(recipe, tmp_path, assert_like_unbroken, kills):
    rng = random.Random(0)
    for number, one_run in enumerate(kills):
        run = tmp_path / str(number)
        for kill in one_run:
            kill(run, recipe, rng)
        assert_like_unbroken(ft.train(out=run, resume=True))


@pytest.mark.parametrize(
    "number", [signal.SIGHUP, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_a_signal_saves_and_exits_also_with_stderr_closed(
    recipe, tmp_path, assert_like_unbroken, number
):
    run = tmp_path / "run"
    with start(run, recipe, held_at=8, stderr=subprocess.PIPE) as process:
        process.stderr.close()
        wait_for(process, (run / "state/4").exists)
        with pytest.raises(ft.InputError, match="another process"):
            ft.train(out=run, resume=True)
        process.send_signal(number)
    assert process.wait() == 128 + number
    steps = len((run / "metrics.jsonl").read_text().splitlines())
    assert steps < 20
    assert (run / f"state/{steps}").is_dir()
    assert_like_unbroken(ft.train(out=run, resume=True))
