"""Two training recipes that agree pass, and each planted difference gets its step and cause."""

import copy

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
import torch
from torch.nn import functional as F

from flax_transformer import InputError
from flax_transformer.parity import compare_training, transfer_weights
from tests.porting import originals, ports
from tests.porting.originals import IDS, VOCAB
from tests.porting.test_forms import Recurrent, RecurrentPort

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

_random = np.random.default_rng(0)
BATCHES = [
    (_random.standard_normal((6, 5), np.float32), _random.integers(3, size=6)) for _ in range(4)
]
RATES = [0.0, 0.01, 0.02, 0.015, 0.01]


class Port(nn.Module):
    momentum: float = 0.9
    rate: float = 0.25

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.relu(nn.BatchNorm(not train, momentum=self.momentum)(nn.Dense(16)(x)))
        return nn.Dense(3)(nn.Dropout(self.rate, deterministic=not train)(x))


@pytest.fixture(scope="module")
def pair():
    """With PyTorch's own start: zeros and ones, and a bias whose true gradient is zero."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(5, 16), torch.nn.BatchNorm1d(16), torch.nn.ReLU()
    original = torch.nn.Sequential(*layers, torch.nn.Dropout(0.25), torch.nn.Linear(16, 3))
    return original, transfer_weights(original, Port(), BATCHES[0][0])


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def matrices(params):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def adamw(clip=0.5, late=0, late_clip=1e9, **changes):
    settings = {"weight_decay": 0.1, "mask": matrices} | changes
    rule = optax.adamw(lambda step: jax.numpy.array(RATES)[step + late], **settings)
    rule = optax.chain(rule, optax.clip_by_global_norm(late_clip))
    return optax.chain(optax.clip_by_global_norm(clip), rule) if clip else rule


def compared(pair, port=None, batches=BATCHES, **changes):
    original, variables = pair
    groups = [
        {"params": [p for p in original.parameters() if (p.ndim > 1) == bool(decay)]}
        | {"weight_decay": decay}
        for decay in (0.1, 0)
    ]
    optimizer = torch.optim.AdamW(groups, lr=1)
    settings = {
        "torch_loss": F.cross_entropy,
        "flax_loss": lambda logits, labels: cross_entropy(logits, labels).mean(),
        "torch_optimizer": optimizer,
        "torch_scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, RATES.__getitem__),
        "torch_clip_norm": 0.5,
        "flax_optimizer": adamw(),
    }
    return compare_training(original, port or Port(), variables, batches, **settings | changes)


def test_the_same_recipe_passes_and_changes_nothing(pair):
    before = copy.deepcopy(pair[0].state_dict())
    report = compared(pair)
    report.assert_ok()
    assert [check.what.split()[0].strip(",") for check in report.checks] == [
        "dropout",
        *["loss", "gradient", "change", "update"] * len(BATCHES),
    ]
    assert all(torch.equal(before[name], t) for name, t in pair[0].state_dict().items())


def summed(logits, labels):
    return cross_entropy(logits, labels).sum()


def penalized(logits, labels):
    return cross_entropy(logits, labels).mean() + 0.1 * (logits**2).mean()


CHANGES = {
    "momentum": ({"port": Port(momentum=0.99)}, "1", "running_mean, step 1", "momentum=0.9"),
    "dropout": ({"port": Port(rate=0.1)}, "3", "rate, step 1", "0.1 in the port but 0.25"),
    "reduction": ({"flax_loss": summed}, "(model)", "loss, step 1", "gradients are 6 times"),
    "penalty": ({"flax_loss": penalized}, "(model)", "loss, step 1", None),
}
for name, settings, what, cause in [
    ("mask", {"mask": None}, "bias, step 2", "mask: for 0.bias, 1.bias, 1.weight, 4.bias,"),
    ("decay", {"weight_decay": 0.03}, "weight, step 2", "decay is 0.03 in the port but 0.1"),
    ("schedule", {"late": 1}, "weight, step 1", "one step ahead"),
    ("no clipping", {"clip": None}, "step 2", "clipping is not set in the port but 0.5"),
    ("clipping", {"clip": 0.9}, "step 2", "clipping is 0.9 in the port"),
    ("b2", {"b2": 0.98}, "step 2", "b2 is 0.98 in the port but 0.999"),
    ("clipped update", {"late_clip": 1e-3}, "step 2", "the learning rates are"),
    ("two at once", {"b1": 0.8, "b2": 0.9}, "step 2", None),
]:
    CHANGES[name] = ({"flax_optimizer": adamw(**settings)}, "0", what, cause)
SLOW = {"penalty", "decay", "b2", "clipped update", "two at once"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in CHANGES]
)
def test_a_difference_gets_its_step_tensor_and_cause(pair, name):
    changes, place, what, cause = CHANGES[name]
    report = compared(pair, **changes)
    first = report.first_difference
    assert first.name == place and first.what.endswith(what), report
    assert cause in (first.cause or "") if cause else first.cause is None, report


def test_an_epsilon_is_named(pair):
    cause = "epsilon is 1e-06 in the port but 1e-08"
    assert cause in compared(pair, flax_optimizer=adamw(eps=1e-6)).first_difference.cause


def test_one_clipped_step_is_not_taken_for_another_learning_rate(pair):
    sgd = {"torch_optimizer": torch.optim.SGD(pair[0].parameters(), 0.1), "torch_scheduler": None}
    first = compared(
        pair, batches=BATCHES[:1], flax_optimizer=optax.sgd(0.1), **sgd
    ).first_difference
    assert "clipping is not set in the port" in first.cause


def recurrent_report(kind, cell, optimizer, frozen=False):
    original, port, x = Recurrent(kind), RecurrentPort(cell), originals.X[:, :2]
    original.rnn.bias_hh_l0.requires_grad_(not frozen)
    return compare_training(
        original,
        port,
        transfer_weights(original, port, x),
        [(x, None), (-x, None)],
        torch_loss=lambda result, _: (result**2).mean(),
        flax_loss=lambda result, _: (result**2).mean(),
        torch_optimizer=torch.optim.SGD(original.parameters(), 0.1),
        flax_optimizer=optimizer,
    )


@pytest.mark.parametrize(
    "layers",
    [
        (torch.nn.GRU, nn.GRUCell),
        pytest.param((torch.nn.LSTM, nn.LSTMCell), marks=pytest.mark.slow),
    ],
)
def test_one_bias_for_two_is_the_only_difference_of_a_recurrent_layer(layers):
    report = recurrent_report(*layers, optax.sgd(0.1))
    (check,) = [check for check in report.checks if not check.ok]
    assert (check.name, check.what) == ("rnn", "update of bias_ih_l0, step 1")
    assert "moves twice as far" in check.cause


@pytest.mark.slow
def test_an_lstm_trains_alike_with_one_bias_frozen_or_the_ports_update_doubled():
    def biases(params):
        return jax.tree.map(lambda leaf: leaf.shape == (7,), params)

    doubled = optax.chain(optax.sgd(0.1), optax.masked(optax.scale(2), biases))
    recurrent_report(torch.nn.LSTM, nn.LSTMCell, doubled).assert_ok()
    recurrent_report(torch.nn.LSTM, nn.LSTMCell, optax.sgd(0.1), frozen=True).assert_ok()


def test_an_optimizer_that_starts_with_a_state_is_accepted(pair):
    adagrad = torch.optim.Adagrad(pair[0].parameters(), 0.1, initial_accumulator_value=0.1, eps=0)
    settings = {"flax_optimizer": optax.adagrad(0.1, eps=0), "torch_clip_norm": None}
    compared(pair, torch_optimizer=adagrad, torch_scheduler=None, **settings).assert_ok()


@pytest.mark.slow
def test_a_fused_and_tied_transformer_trains_alike_on_batches_of_two_shapes():
    original, port = originals.LanguageModel(fused=True), ports.LanguageModel()
    original.tokens.padding_idx = None
    batches = [(ids, (ids + 1) % VOCAB) for ids in (IDS, IDS[:2, :4], IDS[::-1])]
    compare_training(
        original,
        port,
        transfer_weights(original, port, IDS),
        batches,
        torch_loss=lambda result, labels: F.cross_entropy(result["logits"].mT, labels),
        flax_loss=lambda result, labels: cross_entropy(result[1], labels).mean(),
        torch_optimizer=torch.optim.Adam(original.parameters(), 1e-2),
        flax_optimizer=optax.adam(1e-2),
    ).assert_ok()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batches": []}, "batches is empty"),
        ({"batches": [BATCHES[0][0]]}, r"a pair \(inputs, target\)"),
        ({"flax_optimizer": optax.adam}, "optax transformation"),
        ({"torch_optimizer": torch.optim.Adam}, "torch.optim.Optimizer"),
        ({"flax_loss": cross_entropy}, r"one number, but gives \[6\]"),
    ],
)
def test_bad_arguments_say_what_to_pass(pair, changes, message):
    with pytest.raises(InputError, match=message):
        compared(pair, **changes)
