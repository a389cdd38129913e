"""What makes the side-by-side figures comparable. Nothing here is timed."""

import sys
from dataclasses import asdict
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from flax.traverse_util import unflatten_dict

import flax_transformer as ft
from benchmarks import timing
from benchmarks.growing import grown
from benchmarks.harness import Splits, peer, ratio, take_turns
from benchmarks.peers.tuned import TunedModel, like_length_batches
from flax_transformer.data.batches import Layout, fill_batch
from flax_transformer.data.packing import Shape
from flax_transformer.data.tokenizing.tokens import TokenizedPairs
from flax_transformer.training import mean_loss
from torch_reference.config import ModelConfig
from torch_reference.training.batches import pad_pairs

PAIRS = [([3, 4, 5, 2], [6, 2]), ([7, 2], [8, 9, 10, 2])]


def test_tuned_pytorch_computes_our_loss_and_drops_where_we_do():
    model = ft.create_model(
        20, 20, embed_dim=12, num_layers=2, num_heads=3, inner_dropout=0.0, output_vocab_size=12
    )
    config = ModelConfig(**asdict(model.config))
    torch.manual_seed(0)
    theirs = TunedModel(config).eval()
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    batch = fill_batch(TokenizedPairs.from_ids(PAIRS), Layout([[0, 1]], Shape(1, 7, 7)), config)
    params = unflatten_dict(theirs.flax_tensors(), sep=".")
    ours = jax.jit(mean_loss, static_argnums=(0, 3))(model, params, batch, 0.1)
    assert theirs(pad_pairs(PAIRS, config), 0.1).item() == pytest.approx(float(ours), rel=1e-5)

    layer = theirs.stacks.decoder.layers[0]
    assert [layer.dropout1.p, layer.dropout2.p, layer.dropout3.p] == [0.1] * 3
    assert [layer.dropout.p, layer.self_attn.dropout] == [0, 0]


def test_like_length_batches_hold_each_pair_once_with_little_padding():
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(3, 0.4, (20_000, 1)) * rng.lognormal(0, 0.15, (20_000, 2))
    pairs = [([i] * s, [i] * t) for i, (s, t) in enumerate(lengths.astype(int))]
    batches = list(like_length_batches(pairs, 4096, seed=0))
    assert sorted(source[0] for batch in batches for source, _ in batch) == list(range(20_000))
    slots = [len(b) * sum(max(map(len, side)) for side in zip(*b, strict=True)) for b in batches]
    assert max(slots) <= 4096
    assert lengths.astype(int).sum() / sum(slots) > 0.9


def test_a_grown_model_gives_the_same_logits(random_params):
    small = ft.create_model(20, 20, embed_dim=6, num_layers=1, num_heads=1)
    params, src, tgt = random_params(small), np.array([[3, 4, 5, 2]]), np.array([[0, 6, 7]])
    config, larger = grown(small.config, params, width=24, depth=2)
    assert (config.embed_dim, config.num_heads, config.hidden_dim) == (24, 4, 96)
    np.testing.assert_allclose(
        jax.jit(small.clone(config=config).apply)({"params": larger}, src, tgt),
        jax.jit(small.apply)({"params": params}, src, tgt),
        atol=1e-5,
    )


def test_turns_alternate_and_ratios_pair_up_their_rounds():
    clock = iter(range(1, 7))
    taken = take_turns({"a": clock.__next__, "b": clock.__next__}, 3)
    assert taken == {"a": [1, 4, 5], "b": [2, 3, 6]}
    assert ratio(taken["b"], taken["a"]) == (1.2, 0.75, 2)


@pytest.mark.parametrize(("seconds", "steps"), [(0, 1), (5, 3)])
def test_a_turn_takes_whole_steps_and_waits_for_the_device(seconds, steps, monkeypatch):
    spent = []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(spent)))
    speed = timing.per_second(lambda: spent.append(2) or 100, seconds, lambda: spent.append(1))
    assert speed == 100 * steps / (2 * steps + 1)


def test_a_corpus_without_its_splits_and_a_failing_peer_are_named(tmp_path):
    with pytest.raises(ft.InputError, match="one file each"):
        Splits.of(str(tmp_path))
    with pytest.raises(ft.InputError, match="builtin:en-zh"):
        Splits.of("builtin:nope")
    start = peer(sys.executable, "no", "Nobody", more_than_a_pipe_holds="x" * 10**6)
    with pytest.raises(ft.InputError, match="Nobody failed"), start:
        pass
