import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flax_transformer.data.batches import PackedBatches, PaddedBatches, Position, read_from

LENGTHS = st.lists(st.tuples(st.integers(1, 60), st.integers(1, 60)), min_size=1, max_size=80)


def corpus_lengths(count, source_mean, ratio, longest=256):
    rng = np.random.default_rng(0)
    source = rng.lognormal(np.log(source_mean), 0.5, count)
    target = source * ratio * rng.lognormal(0, 0.2, count)
    return np.stack([source, target], axis=1).clip(2, longest).astype(np.int32)


def indices(layouts):
    return [index for layout in layouts for row in layout.rows for index in row]


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(LENGTHS, st.integers(8, 600), st.integers(0, 3), st.booleans())
def test_each_pair_is_seen_once_an_epoch_in_a_row_that_holds_it(lengths, size, epoch, packed):
    lengths = np.array(lengths)
    batches = PackedBatches(lengths, size, 0) if packed else PaddedBatches(lengths, size // 8, 0)
    layouts = list(batches.epoch(epoch))
    assert sorted(indices(layouts)) == list(range(len(lengths)))
    for rows, shape in layouts:
        assert 0 < len(rows) <= shape.rows
        assert all((lengths[row].sum(0) <= shape[1:]).all() for row in rows)


@pytest.mark.parametrize(
    ("lengths", "batch_tokens"),
    [
        (corpus_lengths(6000, 9, 0.9, longest=50), 1024),
        (corpus_lengths(4000, 35, 1.1), 2000),
        (corpus_lengths(6000, 12, 2.5), 4096),
        (np.full((5000, 2), 9), 1000),
    ],
    ids=["short", "long", "lopsided", "constant"],
)
def test_at_least_nine_slots_in_ten_hold_real_tokens(lengths, batch_tokens):
    batches = PackedBatches(lengths, batch_tokens, 0)
    assert all(shape.slots <= batch_tokens for shape in batches.shapes)
    assert lengths.sum() >= 0.9 * batch_tokens * len(list(batches.epoch(0)))


def test_a_few_long_pairs_do_not_widen_every_row():
    lengths = corpus_lengths(5000, 9, 1, longest=30)
    lengths[::500] = 250
    batches = PackedBatches(lengths, 1024, 0)
    usual, wide = batches.shapes
    assert usual.source < 64 < wide.source
    assert sorted(indices(batches.epoch(0))) == list(range(5000))


def test_padded_batches_come_in_a_few_shapes():
    layouts = list(PaddedBatches(corpus_lengths(9000, 14, 1, longest=128), 16, 0).epoch(0))
    assert len({layout.shape for layout in layouts}) <= 7 < len(layouts)


def test_reading_resumes_at_any_position_and_epochs_differ():
    batches = PackedBatches(corpus_lengths(100, 9, 1), 512, 3)
    unbroken = list(itertools.islice(read_from(batches, Position()), 14))
    for done, (_, position) in enumerate(unbroken[:-1], 1):
        assert next(read_from(batches, position)) == unbroken[done]
    assert indices(batches.epoch(0)) != indices(batches.epoch(1))


def test_narrow_rows_leave_the_longest_pairs_to_a_second_shape():
    lengths = np.random.default_rng(0).integers(5, 15, (20_000, 2))
    lengths[:50] = 45
    usual, narrow = (PackedBatches(lengths, 2048, 0, narrow=each) for each in (False, True))
    assert len(usual.shapes) == 1
    assert narrow.shapes[0].source < 45 <= narrow.shapes[1].source
    seen = [i for layout in narrow.epoch(0) for row in layout.rows for i in row]
    assert sorted(seen) == list(range(20_000))
