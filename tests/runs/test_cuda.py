"""What is read off a GPU, and what a user is told when JAX does not use theirs."""

import os
from types import SimpleNamespace

import pytest

from flax_transformer.devices import cuda, hardware
from flax_transformer.errors import InputError

T4, P100, OLD_DRIVER = (
    cuda.Gpu("T4", 580, 7.5),
    cuda.Gpu("P100", 580, 6.0),
    cuda.Gpu("L4", 550, 8.9),
)
JAX = {"jaxlib": "0.10.2"}


@pytest.mark.parametrize(
    ("capability", "expected"), [("7.5", False), ("8.0", True), ("12.0", True)]
)
def test_bf16_follows_the_compute_capability(capability, expected):
    assert hardware.gpu_has_bf16(SimpleNamespace(compute_capability=capability)) is expected


@pytest.mark.parametrize(
    ("gpu", "plugins", "cause", "remedy"),
    [
        (T4, {}, "not installed", 'run pip install "jax[cuda13]==0.10.2"'),
        (P100, {}, "not installed", 'run pip install "jax[cuda12]==0.10.2"'),
        (T4, {12: "0.7.2"}, "version 0.7.2, but jaxlib", 'run pip install "jax[cuda12]==0.10.2"'),
        (T4, {12: "0.7.2", 13: "0.10.2"}, "both installed", "uninstall jax-cuda13-plugin"),
        (P100, {13: "0.10.2"}, "compute capability 7.5, not 6.0", "jax[cuda12]"),
        (OLD_DRIVER, {13: "0.10.2"}, "driver 580 or later, not 550", "jax[cuda12]"),
        (T4._replace(driver=470), {}, "CUDA 12 needs driver 525", "or later"),
        (T4, {13: "0.10.2"}, "did not start", "JAX_PLATFORMS=cuda"),
    ],
)
def test_the_true_cause_of_an_unused_card_is_named(gpu, plugins, cause, remedy):
    installed = JAX | {f"jax-cuda{number}-plugin": version for number, version in plugins.items()}
    message = cuda.why_unused(gpu, installed)
    assert cause in message and remedy in message


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (None, ""),
        (
            "Tesla K80, 470.256.02, 3.7",
            "this machine's Tesla K80: CUDA 12 needs compute capability",
        ),
        ("Driver/library version mismatch", "nvidia-smi, which says: Driver/library version"),
    ],
)
def test_the_warning_comes_from_what_nvidia_smi_says(
    answer, expected, tmp_path, monkeypatch, capsys
):
    config = SimpleNamespace(values={"jax_platforms": None})
    monkeypatch.setattr(cuda, "jax", SimpleNamespace(config=config, default_backend=lambda: "cpu"))
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    if answer:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\n")
        (tmp_path / "nvidia-smi").chmod(0o700)
    cuda.warn_of_unused_gpu()
    said = capsys.readouterr().err
    assert expected in said and bool(said) == bool(answer)


def test_a_plugin_that_cannot_open_the_card_gets_a_cause_and_no_traceback(tmp_path, monkeypatch):
    def fail():
        raise RuntimeError("Unable to initialize backend 'cuda': no supported devices found")

    monkeypatch.setattr(cuda, "jax", SimpleNamespace(default_backend=fail))
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla K80, 470.256.02, 3.7'\n")
    (tmp_path / "nvidia-smi").chmod(0o700)
    with pytest.raises(InputError, match=r"needs compute capability.*\n.*no supported devices"):
        hardware.detect()
