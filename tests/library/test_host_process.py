"""The library leaves its host's process as it found it. Only `tune_process` changes it."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import flax_transformer as ft
from flax_transformer.devices import process as tuning

ROOT = Path(__file__).parents[2]
UNTOUCHED = """
import ctypes, logging, os, signal, sys, warnings
import jax, flax_transformer as ft, flax_transformer.jobs.run
logging.disable(logging.INFO)
def settings():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    logs = logging.root.manager.disable, logging.getLogger("absl").filters[:]
    return dict(jax.config.values), handlers, logs, warnings.showwarning, sys.stderr
def no_mallopt(event, arguments):
    assert event != "ctypes.dlsym" or arguments[1] != "mallopt"
sys.addaudithook(no_mallopt)
before = settings()
sizes = dict(embed_dim=8, num_layers=1, num_heads=1, valid_pairs=1)
ft.load(ft.train(sys.argv[1], sys.argv[2], steps=1, **sizes)).translate(["Hello."], 1)
assert settings() == before, [pair for pair in zip(before, settings()) if pair[0] != pair[1]]
"""


def python(script, *arguments, **environment):
    command, environment = [sys.executable, "-c", script, *arguments], os.environ | environment
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_training_and_translating_change_no_setting_of_the_process(tiny_corpus, tmp_path):
    python(UNTOUCHED, tiny_corpus, tmp_path / "run")


@pytest.mark.parametrize("has_plugin", [False, True])
def test_malloc_is_tuned_only_for_a_cpu(monkeypatch, has_plugin):
    values = {"jax_platforms": None, "jax_compilation_cache_dir": "set"}
    monkeypatch.setattr(tuning, "jax", mock.Mock(**{"config.values": values}))
    monkeypatch.setattr(tuning, "find_spec", lambda name: has_plugin)
    monkeypatch.setattr(tuning.platform, "libc_ver", lambda: ("glibc", "2"))
    with mock.patch("ctypes.CDLL") as libc:
        ft.tune_process()
    assert libc().mallopt.called != has_plugin


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_to_use_spawn(tiny_run):
    translator, fork = ft.load(tiny_run), multiprocessing.get_context("fork")

    def child():
        for use in (lambda: translator.translate(["Hello."]), lambda: ft.load(tiny_run)):
            with pytest.raises(ft.InputError, match="spawn"):
                use()

    process = fork.Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0
