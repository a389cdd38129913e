import os
import shutil
import signal

import pytest

import flax_transformer as ft
from flax_transformer.runs import read_metrics
from flax_transformer.training import loop


@pytest.fixture(scope="session")
def recipe(tiny_corpus):
    """A run of 20 steps that crosses an epoch's end, with dropout, validations and checkpoints."""
    sizes = {"embed_dim": 16, "num_layers": 1, "num_heads": 2, "vocab_size": 400, "dropout": 0.1}
    rhythm = {"steps": 20, "batch_tokens": 1024, "eval_every": 10, "checkpoint_every": 4}
    return {"data": tiny_corpus, "lr": 0.01, "keep_by": "loss", **sizes, **rhythm}


@pytest.fixture(scope="session")
def unbroken(recipe, tmp_path_factory):
    return ft.train(out=tmp_path_factory.mktemp("unbroken") / "run", **recipe)


@pytest.fixture(scope="session")
def _stopped(recipe, tmp_path_factory):
    run, step = tmp_path_factory.mktemp("stopped") / "run", loop.Loop._step

    def step_then_interrupt(self, *arguments):
        step(self, *arguments)
        if self.state.step == 7:
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Loop, "_step", step_then_interrupt)
        ft.train(out=run, **recipe)
    return run


@pytest.fixture
def stopped(_stopped, tmp_path):
    """The same run, stopped by Ctrl-C after step 7, and moved."""
    return shutil.copytree(_stopped, tmp_path / "stopped")


@pytest.fixture(scope="session")
def assert_like_unbroken(unbroken):
    def outcome(run):
        rows = [row | {"seconds": None} for row in read_metrics(run)]
        return rows, (run / "model/model.safetensors").read_bytes()

    def check(run):
        assert [row["step"] for row in read_metrics(run)] == list(range(1, 21))
        assert outcome(run) == outcome(unbroken)

    return check
