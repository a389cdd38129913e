import re
from contextlib import closing
from itertools import islice

import numpy as np
import pytest

from flax_transformer.data.batches import Position
from flax_transformer.data.synthetic.corpora import builtin_pairs
from flax_transformer.devices.hardware import detect
from flax_transformer.errors import InputError
from flax_transformer.fast.training.stepper import Stepper
from flax_transformer.model.counts import training_flops
from flax_transformer.training.state import blank_state
from tests.jobs.making import job_for

PAIRS = builtin_pairs("en-zh", held_out=True)[:300]
TINY = {"embed_dim": 8, "num_layers": 1, "batch_tokens": 512, "epochs": 1}


def job_with(pairs=PAIRS, **chosen):
    return job_for(pairs, [("Never seen.", "没见过。")], **TINY | chosen)


def fed(job, start, count):
    stepper = Stepper(job.model, job.train, detect(), blank_state(job.model, job.train))
    with closing(stepper.feed(job.pairs, job.batches, start, job.concatenation)) as feed:
        return list(islice(feed, count))


def sentences(ids, segments):
    rows = zip(np.asarray(ids), np.asarray(segments), strict=True)
    return [row[at == n].tolist() for row, at in rows for n in range(1, at.max() + 1)]


def texts(job, batch):
    sides = sentences(batch.src, batch.src_segments), sentences(batch.labels, batch.tgt_segments)
    assert all(ids.index(job.model.eos_id) == len(ids) - 1 for side in sides for ids in side)
    return [tuple(map(job.corpus.tokenizer.decode, pair)) for pair in zip(*sides, strict=True)]


def test_both_sides_run_on_alike_with_a_space_only_where_the_script_has_them():
    plain, longer = job_with(), job_with(concatenation=0.5)
    before, after = 0, 0
    for old, new in zip(fed(plain, Position(), 9), fed(longer, Position(), 9), strict=True):
        assert old[1:] == new[1:]  # the shape, and what counts towards the budget
        singles, found = texts(plain, old.batch), texts(longer, new.batch)
        before, after = before + len(singles), after + len(found)
        for source, target in found:
            parts = [singles.pop(0)]
            while " ".join(one for one, _ in parts) != source:
                parts.append(singles.pop(0))
            assert "".join(other for _, other in parts) == target
        assert not singles
    assert 0.5 < after / before < 0.8


def test_single_words_are_kept_apart_and_each_text_has_its_own_script():
    words = [(a + b, b + a) for a in ("sun", "rain", "sea", "day") for b in "bdgklmnprst"]
    job = job_with(words + PAIRS[:20], concatenation=0.9)
    known = {target for _, target in words}
    found = [pair for ready in fed(job, Position(), 3) for pair in texts(job, ready.batch)]
    latin = [re.findall("[a-z]+", target) for _, target in found]
    assert max(map(len, latin)) > 1
    assert {word for each in latin for word in each} <= known
    assert not any(re.search(r" [^a-z]", target) for _, target in found)


def test_the_flops_of_an_epoch_are_those_of_the_pairs_as_they_are_fed():
    job = job_with(concatenation=0.5)
    lengths = []
    for ready in fed(job, Position(), len(list(job.batches.epoch(0)))):
        batch = ready.batch
        sides = (
            sentences(batch.src, batch.src_segments),
            sentences(batch.labels, batch.tgt_segments),
        )
        lengths += [(len(source), len(target)) for source, target in zip(*sides, strict=True)]
    assert job.epoch_flops() == pytest.approx(training_flops(job.model, np.array(lengths)))
    assert job.epoch_flops() > job_with().epoch_flops()


def test_no_pair_grows_past_the_length_that_the_model_takes():
    job = job_with(concatenation=0.9, max_length=32)
    batches = [ready.batch for ready in fed(job, Position(), 9)]
    sources = [ids for batch in batches for ids in sentences(batch.src, batch.src_segments)]
    assert job.batches.shapes[0].source > max(map(len, sources)) == 32


def test_a_resumed_run_concatenates_the_same_pairs():
    job = job_with(concatenation=0.5)
    *_, third, fourth = fed(job, Position(), 4)
    np.testing.assert_equal(
        *(list(map(np.asarray, it.batch)) for it in (fourth, *fed(job, third.after, 1)))
    )


def test_by_default_only_translations_that_are_often_repeated_are_concatenated():
    assert job_with(epochs=20).concatenation
    assert not job_with(epochs=2).concatenation
    labelled = [(source, "yes" if "?" in source else "no") for source, _ in PAIRS]
    assert not job_with(labelled, epochs=20).concatenation


@pytest.mark.parametrize(
    ("chosen", "cause"),
    [
        ({"batch_pairs": 8, "batch_tokens": None}, "--batch-pairs"),
        ({"prefix": "to Chinese: "}, "a prefix"),
        ({"both_ways": True, "languages": ["en:zh"]}, "language tags"),
    ],
)
def test_pairs_that_cannot_be_concatenated_are_left_alone_or_refused(chosen, cause):
    assert not job_with(epochs=20, **chosen).concatenation
    with pytest.raises(InputError, match=cause):
        job_with(concatenation=0.5, **chosen)
