"""The tuned PyTorch must compute what the plain twin does, which the parity tests hold to Flax."""

import copy
from dataclasses import asdict

import numpy as np
import pytest
import torch

from flax_transformer.config import T5_FORM, ModelConfig, SearchConfig, TrainConfig
from flax_transformer.data.batches import Layout, fill_batch
from flax_transformer.data.packing import Shape
from flax_transformer.data.tokenizing.tokens import TokenizedPairs
from flax_transformer.errors import InputError
from flax_transformer.parity.speed import torch_side
from flax_transformer.parity.speed.torch_model import QuickDropout
from flax_transformer.parity.speed.torch_side import TorchSide
from flax_transformer.parity.speed.workload import Workload
from torch_reference import config as twin_config
from torch_reference import create_model
from torch_reference.decoding.search import greedy_search
from torch_reference.training.batches import pad, pad_pairs
from torch_reference.training.optimizer import make_optimizer
from torch_reference.training.step import train_step

PAIRS = [([3, 4, 5, 2], [6, 2]), ([17, 2], [8, 9, 10, 2]), ([11, 3, 2], [4, 4, 7, 5, 2])]
LAYOUT = Layout([[0, 1], [2]], Shape(3, 9, 7))  # a row of two pairs, a row of one, an empty row
FORMS = {
    "default": {**T5_FORM, "output_vocab_size": 13},
    "classic": {},
    "bart": {"positions": "learned", "pre_norm": False, "embed_norm": True, "output_bias": True},
    "rotary": {"positions": "rotary", "qk_norm": True, "tie_embeddings": False, "head_size": 6},
    "nllb": {"positions": "fairseq", "num_decoder_layers": 1, "scale_embeddings": False},
}
PLAIN = {
    "threads": 1,
    "matmul_precision": "highest",
    "precision": "float32",
    "muon_precision": "float32",
}


@pytest.fixture(autouse=True)
def restored_settings():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    torch.set_float32_matmul_precision("highest")


def both(form, fused=False, search=None, device="cpu", **training):
    sizes = {"embed_dim": 12, "num_layers": 2, "num_heads": 3, "max_length": 8, "dropout": 0.0}
    config = ModelConfig(src_vocab_size=20, tgt_vocab_size=20, **sizes, **FORMS[form])
    torch.manual_seed(0)
    twin = create_model(**asdict(config), **(search or {}))
    for weight in twin.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    weights = {name: each.numpy(force=True).copy() for name, each in twin.named_parameters()}
    batch = fill_batch(TokenizedPairs.from_ids(PAIRS), LAYOUT, config)
    settings = config, TrainConfig(**training), SearchConfig(beam=1, **(search or {}))
    work = Workload(*settings, weights, [batch])
    return twin, TorchSide(work, device, 1, PLAIN | {"fused_attention": fused})


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("optimizer", "fused"), [("muon", False), ("adamw", True)])
def test_training_on_packed_rows_follows_the_twin_on_padded_ones(form, optimizer, fused):
    # A key's bias has no true gradient, and a smaller epsilon would turn its noise into steps.
    recipe = {"optimizer": optimizer, "lr": 0.02, "weight_decay": 0.3, "adam_eps": 1e-4}
    twin, side = both(form, fused, **recipe)
    start = copy.deepcopy(twin)
    config, batch = twin_config.TrainConfig(**recipe), pad_pairs(PAIRS, twin.config)
    plain = make_optimizer(twin, config)
    wanted = [train_step(twin, config, plain, batch, step / 5).loss for step in range(5)]

    side.warm_up()
    assert side.train([0, 1], 5) + side.train([2, 3, 4], 5) == pytest.approx(wanted, rel=1e-4)
    tuned = dict(side.model.twin.named_parameters())
    for name, weight in twin.named_parameters():
        change = (weight - start.get_parameter(name)).norm()
        assert (tuned[name] - weight).norm() < 0.01 * change, name


@pytest.mark.parametrize(
    ("form", "search"), [*((form, {}) for form in FORMS), ("bart", {"forced_first_id": 5})]
)
def test_cached_decoding_writes_what_the_twin_writes(form, search):
    twin, side = both(form, search=search)
    rng = np.random.default_rng(0)
    sources = [[*rng.integers(3, 20, length).tolist(), 2] for length in rng.integers(1, 8, 24)]
    # A few steps teach it to end some translations early, so that rows leave the batch.
    config = twin_config.TrainConfig(lr=0.01, warmup=0)
    optimizer = make_optimizer(twin, config)
    batch = pad_pairs([(ids, [min(each, 6) for each in ids]) for ids in sources], twin.config)
    for _ in range(40):
        train_step(twin, config, optimizer, batch, 0.0)
    wanted = [each.ids for each in greedy_search(twin.eval(), pad(sources, twin.config.pad_id))]
    assert len(set(map(len, wanted))) > 1

    side.model.twin.eval().load_state_dict(twin.state_dict())
    for fused in (False, True):
        side.apply({"sentences": 16, "fused_attention": fused, "side_by_side": fused})
        assert side.decode(sources) == wanted


def test_quick_dropout_drops_its_share_of_each_column_and_keeps_the_mean():
    torch.manual_seed(0)
    dropout, ones = QuickDropout(0.2), torch.ones(20_001, 3, 4)[:, :, :3]
    dropped = dropout(ones)
    assert dropped.unique().tolist() == [0, 1.25]
    np.testing.assert_allclose((dropped == 0).float().mean(0), 0.2, atol=0.01)
    assert torch.equal(dropout.eval()(ones), ones)


def test_tuning_keeps_each_change_that_saves_time(monkeypatch):
    _, side = both("default", optimizer="muon", precision="bf16")
    side.threads, clock = [2, 1], [0.0]
    slow = {
        "threads": 2,
        "matmul_precision": "highest",
        "precision": "float32",
        "fused_attention": True,
    }

    def step(*_):
        clock[0] += 1 + len(slow.items() & side.tuning.items())

    monkeypatch.setattr(side, "train", step)
    monkeypatch.setattr(torch_side, "perf_counter", lambda: clock[0])
    tuning, seconds = side.tune()
    assert not slow.items() & tuning.items()
    assert seconds == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="this PyTorch can use the GPU")
def test_a_pytorch_without_cuda_is_not_timed_against_a_gpu():
    with pytest.raises(InputError, match="JAX_PLATFORMS=cpu"):
        both("classic", device="cuda")
