import os

import pytest

import flax_transformer as ft

# PyTorch's threads spin while they wait, which starves the other test process.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# On every host `auto` is then float32. Tests of bf16 ask for it, or name other flags.
os.environ.setdefault("FLAX_TRANSFORMER_CPUINFO", os.devnull)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLAX_TRANSFORMER_CACHE", str(tmp_path_factory.mktemp("cache")))
        ft.tune_process()  # so that tests share their compiled programs
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share compiled programs, so keep them in one of the two test processes."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
