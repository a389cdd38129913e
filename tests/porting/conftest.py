import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread():
    """These tensors are tiny, and PyTorch's threads only wait for one another."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
