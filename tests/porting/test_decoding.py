"""A port that decodes with a cache, against one whole pass of PyTorch."""

import numpy as np
import pytest
import torch

from flax_transformer import InputError
from flax_transformer.parity import compare_decoding
from tests.porting.originals import IDS, VOCAB, WIDTH, prepared


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = torch.nn.Embedding(VOCAB, WIDTH), torch.nn.Embedding(8, WIDTH)

    def forward(self, ids, mask=None):
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        visible = torch.ones(len(ids), ids.shape[1], ids.shape[1]).tril().bool()
        visible = visible if mask is None else visible & mask[:, None]
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, visible)


ORIGINAL = prepared(Decoder())
TOKENS, POSITIONS = (table.detach().numpy() for table in ORIGINAL.parameters())
EMPTY = np.zeros((len(IDS), 0, WIDTH), np.float32)


def stepper(fault="", mask=None):
    def step(cache, ids, position):
        where = np.arange(ids.shape[1]) + (0 if fault == "position" else position)
        x = TOKENS[ids] + POSITIONS[where]
        cache = np.concatenate([cache, x], axis=1)
        back = (position + np.arange(ids.shape[1]))[:, None] - np.arange(cache.shape[1])
        visible = (back >= 0) & (back < (3 if fault == "short cache" else 9))
        visible = visible if mask is None else visible & mask[:, None, : cache.shape[1]]
        weights = np.exp(x @ cache.mT / WIDTH**0.5) * visible + 1e-20
        return weights / weights.sum(-1, keepdims=True) @ cache, cache

    return step


@pytest.mark.parametrize("prompt", [1, 3, 5])
def test_a_right_cache_passes_at_every_position(prompt):
    report = compare_decoding(ORIGINAL, stepper(), EMPTY, IDS, prompt=prompt)
    report.assert_ok()
    assert len(report.checks) == IDS.shape[1]


def test_padding_before_the_text_is_left_out():
    mask = np.arange(5) >= np.array([[0], [2], [1]])
    compare_decoding(ORIGINAL, stepper(mask=mask), EMPTY, IDS, mask=mask).assert_ok()
    assert not compare_decoding(ORIGINAL, stepper(), EMPTY, IDS, mask=mask).ok


@pytest.mark.parametrize(
    ("fault", "prompt", "position"), [("position", 1, 1), ("position", 2, 2), ("short cache", 1, 3)]
)
def test_the_first_position_that_differs_is_named(fault, prompt, position):
    first = compare_decoding(ORIGINAL, stepper(fault), EMPTY, IDS, prompt=prompt).first_difference
    assert first.what == f"output at position {position}"
    assert first.cause is None and "look at the cache" in first.detail


def test_nan_is_named():
    def step(cache, ids, position):
        return np.full((*ids.shape, WIDTH), np.nan), cache

    first = compare_decoding(ORIGINAL, step, EMPTY, IDS).first_difference
    assert "holds NaN" in first.detail


def test_bad_arguments_say_what_to_pass():
    with pytest.raises(InputError, match="at least prompt=6"):
        compare_decoding(ORIGINAL, stepper(), EMPTY, IDS, prompt=6)
    with pytest.raises(InputError, match=r"step must return \(output, cache\)"):
        compare_decoding(ORIGINAL, lambda *args: stepper()(*args)[0], EMPTY, IDS)
