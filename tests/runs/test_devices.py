"""Virtual CPU devices and loopback processes give the losses of one device."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import flax_transformer as ft
from flax_transformer.devices.launch import Launch, find_launch
from flax_transformer.runs import read_metrics
from tests.runs.processes import HELD_TRAIN, options_of, wait_for

ROOT = Path(__file__).parents[2]
HELD_AT_8 = ("-c", HELD_TRAIN, "8")  # until its input closes, which `ends_with` sees to
SRUN = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_NODELIST": "localhost",
    "SLURM_NTASKS": "2",
    "SLURM_PROCID": "1",
    "SLURM_LOCALID": "1",
}
# Runs `train`, and prints the share of the state that one device holds. No rows may be gathered.
REPORTING_SHARE = """
import re, sys, jax
from flax_transformer.cli import main
from flax_transformer.fast.training.stepper import Stepper
def finish(self):
    for program in self.compiled.values():
        assert not re.search(r"= s32\\S* all-gather", program.as_text())
    leaves = jax.tree.leaves(self.state)
    print(sum(x.addressable_shards[0].data.size for x in leaves) / sum(x.size for x in leaves))
Stepper.finish = finish
main(["train", *sys.argv[1:]])
"""


@pytest.fixture
def start():
    started = []

    def launch(*options, devices=1, script=("train.py",), **environment):
        environment |= {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, *script, *map(str, options)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | {"text": True}
        started.append(subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, **pipes))
        return started[-1]

    yield launch
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def start_two(start):
    def launch(*options, second=(), **more):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        shared = ["--coordinator", address, "--num-processes", 2, *options]
        return [start(*shared, "--process-id", i, *second * i, **more) for i in (0, 1)]

    return launch


@pytest.fixture
def assert_same_losses(unbroken):
    def check(run):
        ours, alone = read_metrics(run), read_metrics(unbroken)
        assert [row["tokens"] for row in ours] == [row["tokens"] for row in alone]
        for name in ("loss", "grad_norm", "valid_loss"):
            found, expected = ([row.get(name, 0) for row in rows] for rows in (ours, alone))
            np.testing.assert_allclose(found, expected, rtol=1e-4)

    return check


def ends_with(status, process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == status, errors
    return output, errors


def test_four_devices_give_the_losses_of_one(start, recipe, tmp_path, assert_same_losses):
    options = *options_of(recipe), "--out", tmp_path / "run"
    output, errors = ends_with(0, start(*options, devices=4, script=("-c", REPORTING_SHARE)))
    assert float(output.split()[0]) == 1
    assert "4 devices" in errors
    assert_same_losses(tmp_path / "run")


def test_a_run_resumes_sharded_on_more_devices(start, stopped, assert_same_losses):
    options = "--out", stopped, "--resume", "--shard-weights", "--remat"
    output, _ = ends_with(0, start(*options, devices=4, script=("-c", REPORTING_SHARE)))
    assert 0.25 <= float(output.split()[0]) < 0.3
    assert_same_losses(stopped)


@pytest.mark.slow
def test_two_processes_resume_after_one_is_killed(start_two, recipe, tmp_path, assert_same_losses):
    run = tmp_path / "run"
    first, second = start_two(
        *options_of(recipe), "--out", run, "--shard-weights", script=HELD_AT_8
    )
    wait_for(first, (run / "state/4").exists)
    second.kill()
    second.wait()
    assert "--resume" in ends_with(2, first)[1]
    assert len(read_metrics(run)) < 20

    elsewhere = tmp_path / "another host"
    for process in start_two("--out", run, "--resume", second=("--out", elsewhere)):
        assert ends_with(0, process)[0] == f"{run}\n"
    assert_same_losses(run)
    assert not elsewhere.exists()


@pytest.mark.slow
def test_lora_in_two_processes_gives_the_losses_of_one(start_two, recipe, unbroken, tmp_path):
    recipe = {"data": recipe["data"], "init_from": unbroken, "lora": 2, "steps": 4, "lr": 0.01}
    recipe |= {"batch_tokens": 1024, "eval_every": 2}
    for process in start_two(*options_of(recipe), "--out", tmp_path / "two", "--shard-weights"):
        ends_with(0, process)
    ft.train(out=tmp_path / "one", **recipe)
    for name in "loss", "valid_loss":
        two, one = (
            [row.get(name, 0) for row in read_metrics(tmp_path / n)] for n in ("two", "one")
        )
        np.testing.assert_allclose(two, one, rtol=1e-4)


def test_other_pairs_in_one_process_stop_both(start_two, recipe, tmp_path):
    (tmp_path / "other.tsv").write_text("a b\tc d\ne f\tg h\ni j\tk l\n")
    options = *options_of(recipe), "--out", tmp_path / "run"
    for process in start_two(*options, second=("--valid", tmp_path / "other.tsv")):
        assert "needs the same pairs" in ends_with(2, process)[1]


@pytest.mark.slow
def test_ctrl_c_during_start_up_ends_both_processes(start_two, recipe, tmp_path):
    processes = start_two(*options_of(recipe), "--out", tmp_path / "run")
    wait_for(processes[0], (tmp_path / "run/run.json").exists)
    time.sleep(0.3)
    for process in processes:
        process.send_signal(signal.SIGINT)
    ends_with(130, processes[0])
    assert processes[1].wait(timeout=60) in (2, 130)


@pytest.mark.slow
def test_accumulating_on_four_devices_gives_the_losses_of_one(start, recipe, tmp_path):
    recipe = recipe | {"accumulate": 2, "batch_tokens": 2048, "steps": 4}
    ends_with(0, start(*options_of(recipe), "--out", tmp_path / "four", devices=4))
    ft.train(out=tmp_path / "one", **recipe)
    losses = ([row["loss"] for row in read_metrics(tmp_path / name)] for name in ("four", "one"))
    np.testing.assert_allclose(*losses, rtol=1e-4)


@pytest.mark.slow
def test_a_signal_to_any_process_saves_for_one_device(
    start_two, recipe, tmp_path, assert_same_losses
):
    run = tmp_path / "run"
    options = *options_of(recipe), "--out", run, "--shard-weights"
    processes = start_two(*options, devices=2, script=HELD_AT_8)
    wait_for(processes[0], (run / "state/4").exists)
    processes[1].send_signal(signal.SIGTERM)
    for process in processes:
        ends_with(143, process)
    assert_same_losses(ft.train(out=run, resume=True))


@pytest.mark.slow
def test_slurms_variables_and_process_0s_clock_drive_a_run(start, recipe, tmp_path):
    timed = {name: value for name, value in recipe.items() if name != "steps"} | {"minutes": 1}
    options = *options_of(timed), "--out", tmp_path / "run"
    tasks = [SRUN | {"SLURM_PROCID": i, "SLURM_LOCALID": i} for i in "01"]
    for process in [start(*options, **task) for task in tasks]:
        output, errors = ends_with(0, process)
        assert "of 2" in errors
        assert output.splitlines()[-1] == str(tmp_path / "run")
    assert "bleu" in read_metrics(tmp_path / "run")[-1]


@pytest.mark.parametrize(
    ("options", "environment", "expected"),
    [
        ((None, None, None), {}, None),
        ((None, None, None), {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, None),  # sbatch, no srun
        ((None, None, None), SRUN | {"SLURM_NTASKS": "1", "SLURM_PROCID": "0"}, None),
        ((None, 1, None), SRUN, None),
        ((None, None, None), SRUN, Launch(None, 2, 1, True)),
        (("a:1", 4, 3), {}, Launch("a:1", 4, 3, False)),
        (
            ("a:1", None, None),
            {"SLURM_NTASKS": "8", "SLURM_PROCID": "5"},
            Launch("a:1", 8, 5, False),
        ),
    ],
)
def test_a_process_finds_its_place(options, environment, expected):
    found = find_launch(*options, environment)
    assert (found and found._replace(gpus=None)) == expected


@pytest.mark.parametrize(
    ("tasks", "node", "task", "visible", "more", "expected"),
    [
        ("1(x2)", 1, 0, "0,1,2,3", {}, [0, 1, 2, 3]),
        ("4", 0, 2, "0,1,2,3", {}, [2]),
        ("2(x2),1", 1, 1, "4,5,6,7", {}, [2, 3]),
        ("2(x2),1", 2, 0, "4,5,6,7", {}, [0, 1, 2, 3]),
        ("4", 0, 3, "3", {}, [0]),
        ("2", 0, 1, "2,3", {"SLURM_GPUS_PER_TASK": "2"}, [0, 1]),
    ],
)
def test_a_slurm_nodes_tasks_share_all_its_gpus(tasks, node, task, visible, more, expected):
    place = {"SLURM_NODEID": str(node), "SLURM_LOCALID": str(task), "CUDA_VISIBLE_DEVICES": visible}
    environment = SRUN | place | more | {"SLURM_STEP_TASKS_PER_NODE": tasks}
    assert find_launch(None, None, None, environment).gpus == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("a:1", None, None), "needs --num-processes and --process-id"),
        ((None, 2, 0), "needs --coordinator"),
        (("a:1", 2, 2), "from 0 to 1"),
        (("a:1", 0, 0), "at least 1"),
        (("a", 2, 0), "HOST:PORT"),
        (("a:99999", 2, 0), "HOST:PORT"),
    ],
)
def test_an_incomplete_launch_is_refused(options, message):
    with pytest.raises(ft.InputError, match=message):
        find_launch(*options, {})
