"""In training, PyTorch is given the port's own dropout masks."""

from functools import partial

import flax.linen as nn
import jax
import optax
import pytest
import torch

from flax_transformer.parity import compare_training, transfer_weights
from tests.porting.originals import IMAGES, WIDTH, X


def trained(model, port, variables=None, x=X, **settings):
    def loss(result, _):
        return (result**2).mean()

    return compare_training(
        model,
        port,
        variables or transfer_weights(model, port, x),
        [(x, None)] * 2,
        torch_loss=loss,
        flax_loss=loss,
        torch_optimizer=torch.optim.SGD(model.parameters(), 0.1),
        flax_optimizer=optax.sgd(0.1),
        **settings,
    )


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, WIDTH)
        self.inner, self.drop = torch.nn.Dropout(0.3), torch.nn.Dropout(0.3)

    def forward(self, x):
        return x + self.drop(self.down(self.inner(self.up(x).relu())))


class BlockPort(nn.Module):
    fault: str = ""

    @nn.compact
    def __call__(self, x, train):
        shared = self.make_rng("dropout") if self.fault == "one key" else None
        seeds = iter(range(9))

        def drop(h):
            key = jax.random.key(next(seeds)) if self.fault == "fixed keys" else shared
            return nn.Dropout(0.3, deterministic=not train)(h, rng=key)

        # Dropout before a ReLU is the same as after it.
        h = nn.Dense(WIDTH)(nn.relu(drop(nn.Dense(WIDTH)(x))))
        if self.fault == "stream":
            return drop(x + h)
        return x + {"missing": lambda h: h, "twice": lambda h: drop(drop(h))}.get(self.fault, drop)(
            h
        )


@pytest.mark.parametrize(
    ("fault", "place", "cause"),
    [
        ("stream", "drop", "dropout in another place"),
        ("missing", "drop", "rate is 0 in the port but 0.3"),
        ("twice", "(model)", "rate is 0.3 in the port but 0"),
        ("one key", "(model)", "two masks from one random key"),
        ("fixed keys", "(model)", "fixed random key"),
    ],
)
def test_dropout_of_the_right_rate_may_still_be_wrong(fault, place, cause):
    first = trained(Block(), BlockPort(fault)).first_difference
    assert first.name == place and cause in first.cause


def test_dropout_that_only_changes_places_with_a_relu_passes():
    trained(Block(), BlockPort()).assert_ok()


class Attention(torch.nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0]


class AttentionPort(nn.Module):
    shared: bool

    @nn.compact
    def __call__(self, x, train):
        layer = partial(nn.MultiHeadAttention, dropout_rate=0.3, broadcast_dropout=self.shared)
        return layer(2)(x, deterministic=not train)


def test_attention_must_not_share_its_mask_over_the_batch():
    model = Attention(WIDTH, 2, dropout=0.3, batch_first=True)
    trained(model, AttentionPort(shared=False)).assert_ok()
    cause = trained(model, AttentionPort(shared=True)).first_difference.cause
    assert "broadcast_dropout=False" in cause


class ImagePort(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Dropout(0.2, deterministic=not train)(nn.Conv(4, (1, 1))(x))
        return nn.Dropout(0.5, (1, 2), deterministic=not train)(nn.Conv(6, (1, 1))(x))


def test_masks_are_shared_between_the_two_layouts_of_an_image():
    first, second = torch.nn.Conv2d(3, 4, 1), torch.nn.Conv2d(4, 6, 1)
    model = torch.nn.Sequential(first, torch.nn.Dropout(0.2), second, torch.nn.Dropout2d(0.5))
    trained(model, ImagePort(), x=IMAGES).assert_ok()
