import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flax_transformer.data import train_tokenizer
from flax_transformer.data.batches import (
    PackedBatches,
    PaddedBatches,
    Position,
    fill_batch,
    read_from,
)
from flax_transformer.data.concatenation import Concatenation
from flax_transformer.data.packing import pack
from flax_transformer.data.tokenizing.tokens import TokenizedPairs, encode_pairs, joined
from flax_transformer.data.variation import VariedPairs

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


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(LENGTHS, st.integers(60, 150), st.integers(60, 150))
def test_a_row_takes_the_pair_that_brute_force_finds_best(lengths, source_width, target_width):
    left = dict(enumerate(lengths))
    for row in pack(np.array(lengths), source_width, target_width):
        room = np.array([source_width, target_width])
        for index in row:
            ranks = [(room @ it, -it[0], at) for at, it in left.items() if (it <= room).all()]
            assert index == max(ranks)[2]
            room -= left.pop(index)
        assert not any((it <= room).all() for it in left.values())
    assert not left


def test_pairs_are_gathered_as_they_are_indexed():
    plain = TokenizedPairs.from_ids([([4, 2], [5, 6, 2]), ([7, 2], [2])])
    longer = {1: (np.array([8, 9, 2]), np.array([3, 2]))}
    varied = VariedPairs(plain.ids, plain.starts, np.array([[2, 3], [3, 2]]), varied=longer)
    gathered = joined([plain, varied]).gather(np.array([3, 1, 2]))
    assert gathered.tolist() == [8, 9, 2, 3, 2, 7, 2, 2, 4, 2, 5, 6, 2]


@pytest.mark.parametrize("chance", [0, 0.7])
def test_hosts_that_build_their_own_rows_build_the_whole_batch(chance):
    texts = [("word " * (n % 5) + str(n), "字" * (n % 3) + str(n)) for n in range(99)]
    tokenizer = train_tokenizer(texts, 300)
    pairs, space = encode_pairs(texts, tokenizer, 99), tokenizer.encode([" "])[0][:1]
    concatenation = Concatenation(chance, tokenizer, [space, space], 12)

    def built(layout, rows):
        own = concatenation(pairs, layout, [1], rows) if chance else (pairs, layout.only(rows))
        return np.concatenate(fill_batch(*own, tokenizer), axis=1)

    for layout in PackedBatches(pairs.lengths, 400, 0).epoch(0):
        count = layout.shape.rows
        layout = layout._replace(shape=layout.shape._replace(rows=count + 2))
        hosts = [built(layout, rows) for rows in (slice(2), slice(2, count), slice(count, None))]
        np.testing.assert_equal(np.concatenate(hosts), built(layout, slice(None)))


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
