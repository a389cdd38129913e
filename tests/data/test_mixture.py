"""Several corpora and languages in one run, as far as the batches."""

import itertools
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import flax_transformer as ft
from flax_transformer.config import DataConfig, Request
from flax_transformer.data.batches import Position, fill_batch, read_from
from flax_transformer.data.mixture import validation_sets
from flax_transformer.data.splitting import split_validation
from flax_transformer.runs import open_corpora
from tests.jobs.making import job_for, resumed

WORDS = {"en": "number", "de": "Zahl", "fr": "nombre", "ru": "число"}
SMALL = {"steps": 9, "vocab_size": 400, "embed_dim": 16, "batch_tokens": 256}


def pairs_of(languages, numbers):
    return [tuple(f"{WORDS[each]} {n}" for each in languages.split(":")) for n in numbers]


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """Writes two aligned files that name their languages, or one table that does not."""
    monkeypatch.chdir(tmp_path)

    def write(stem, languages, numbers, named=True):
        pairs = pairs_of(languages, numbers)
        if not named:
            Path(f"{stem}.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in pairs), "utf-8")
            return f"{stem}.tsv"
        names = [f"{stem}.{each}" for each in languages.split(":")]
        for name, side in zip(names, zip(*pairs, strict=True), strict=True):
            Path(name).write_text("\n".join(side), "utf-8")
        return ",".join(names)

    return write


def job_from(data, valid=(), **settings):
    return job_for(data, list(valid) or None, **SMALL | settings)


def split_of(data, valid=(), **settings):
    return split_validation(*open_corpora(Request(data, list(valid)), DataConfig(**settings)))


def sets_of(data, valid=(), **settings):
    split = split_of(data, valid, **settings)
    return {each.name: each.pairs for each in validation_sets(split)}


def drawn(job, epoch):
    return [i for layout in job.batches.epoch(epoch) for row in layout.rows for i in row]


def texts(job, indices):
    return [tuple(map(job.corpus.tokenizer.decode, job.pairs[i])) for i in indices]


@pytest.mark.parametrize("batches", [{}, {"batch_tokens": None, "batch_pairs": 7}])
def test_a_weight_is_a_share_of_each_epoch_and_pairs_take_turns(corpus, batches):
    data = [corpus("big", "en:de", range(90)), corpus("small", "en:de", range(100, 110))]
    job = job_from(data, [corpus("valid", "en:de", [999])], weight=[1, 3], **batches)
    epochs = [drawn(job, epoch) for epoch in range(18)]
    assert {(len(each), sum(i < 90 for i in each)) for each in epochs} == {(100, 25)}
    times = Counter(itertools.chain(*epochs))
    assert [times[i] for i in range(100)] == [18 * 25 / 90] * 90 + [18 * 75 / 10] * 10
    assert job.epoch_lengths.sum() == job.pairs.lengths[epochs[0]].sum()


def test_a_long_pair_fits_its_row_in_whichever_epoch_it_is_drawn():
    rare = [*pairs_of("en:de", range(39)), ("long " * 20, "lang " * 20)]
    data = [pairs_of("en:de", range(100, 160)), rare]
    job = job_from(data, [pairs_of("en:de", [999])], weight=[99, 1])
    layouts = [layout for epoch in range(40) for layout in job.batches.epoch(epoch)]
    assert any(99 in row for layout in layouts for row in layout.rows)
    for rows, shape in layouts:
        assert all((job.pairs.lengths[row].sum(0) <= shape[1:]).all() for row in rows)


def test_a_resumed_mixture_has_the_same_batches_though_its_files_lost_their_names(corpus):
    def batches(job, start):
        for layout, _ in itertools.islice(read_from(job.batches, start), 30):
            yield np.concatenate(fill_batch(job.pairs, layout, job.model), 1).tolist()

    corpora = [("a", "en:de", range(80)), ("b", "en:fr", range(50, 90))]
    new = job_from([corpus(*each) for each in corpora], weight=[1, 2], both_ways=True)
    moved = resumed(new, [corpus(*it, False) for it in corpora])
    assert list(batches(moved, Position(1, 2))) == list(batches(new, Position(1, 2)))

    shifted = [pairs_of("en:de", range(79)), pairs_of("en:de", [79]) + pairs_of(*corpora[1][1:])]
    with pytest.raises(ft.InputError, match="has changed"):
        resumed(new, shifted)


def test_without_the_options_corpora_are_one(corpus):
    data = [corpus("a", "de:en", range(60)), corpus("b", "fr:en", range(60, 90))]
    several = job_from(data)
    one = job_from([pairs_of("de:en", range(60)) + pairs_of("fr:en", range(60, 90))])
    assert several.settings == one.settings and several.corpus.split.valid == one.corpus.split.valid
    assert texts(several, drawn(several, 0)) == texts(one, drawn(one, 0))


def test_both_ways_trains_each_pair_twice_behind_a_tag_of_one_token(corpus):
    data = [corpus("a", "ru:en", range(100))]
    job = job_from(data, both_ways=True)
    held = job.corpus.valid_sets[0].pairs
    forward = [pair for pair in pairs_of("ru:en", range(100)) if pair not in held]
    assert len(forward) == 95
    both = [(f">>en<<{a}", b) for a, b in forward] + [(f">>ru<<{b}", a) for a, b in forward]
    assert texts(job, range(len(job.pairs))) == both
    tags = [{int(job.pairs[i][0][0]) for i in half} for half in (range(95), range(95, 190))]
    assert list(map(len, tags)) == [1, 1] and tags[0] != tags[1]
    # Russian is a target only on the way back, and is still written a word at a time.
    source, target = job.pairs[0][0][1:], job.pairs[95][1]
    assert source.tolist() == target.tolist() and target.max() < job.model.num_outputs
    assert job.settings.text.language_pair is None


def test_each_direction_is_varied_and_keeps_its_tag(corpus):
    numbers = [*range(1100), *(7**n for n in range(40, 45))]  # none may outgrow the longest
    job = job_from([corpus("a", "en:de", numbers)], both_ways=True, prefix="say: ")
    for part, plain in enumerate(job.corpus.encoded):
        varied = [job.pairs[part * len(plain) + i][0].tolist() for i in range(len(plain))]
        assert sum(ids != plain[i][0].tolist() for i, ids in enumerate(varied)) > 20
        marks = job.corpus.tokenizers[job.corpus.parts[part].direction].encode([""])[0][:2]
        assert all(ids[:2] == marks for ids in varied)


def test_every_corpus_is_validated_on_sentences_that_no_direction_trains_on(corpus):
    numbers = {"en:de": range(4000), "fr:en": range(200), "de:ru": range(3000, 3400)}
    data = [corpus(f"c{n}", *each) for n, each in enumerate(numbers.items())]
    split = split_of(data, both_ways=True)
    sets = {each.name: each.pairs for each in validation_sets(split)}
    sizes = {"en:de": 200, "de:en": 200, "fr:en": 10, "en:fr": 10, "de:ru": 20, "ru:de": 20}
    assert {name: len(pairs) for name, pairs in sets.items()} == sizes
    trained = {text for pair in split.training for text in pair}
    for name, pairs in sets.items():
        assert set(pairs) <= set(pairs_of(name, range(4000)))
        assert trained.isdisjoint(itertools.chain(*pairs))


def test_the_sets_share_the_default_time_for_validation(corpus):
    def scored(sets, **settings):
        return job_for(
            data, [valid] * sets, 1e13, minutes=10, vocab_size=300, **settings
        ).train.valid_pairs

    data, valid = corpus("a", "en:de", range(30)), corpus("v", "en:de", [50])
    assert [scored(1), scored(4), scored(20), scored(4, valid_pairs=300)] == [1000, 250, 64, 300]


def test_a_corpus_with_nothing_to_hold_out_is_warned_of(corpus, capsys):
    data = [corpus("a", "en:de", range(100)), corpus("b", "en:fr", [500])]
    assert list(sets_of(data, weight=[1, 1])) == ["en:de"]
    assert "no pair of b.en,b.fr can be held out" in capsys.readouterr().err


def test_a_validation_set_finds_its_direction_by_its_names_or_else_by_its_place(corpus):
    data = [corpus("a", "en:de", range(9)), corpus("b", "en:fr", range(9), named=False)]
    codes = ["eng_Latn:deu_Latn", "eng_Latn:fra_Latn"]
    de, fr = pairs_of("en:de", [50]), pairs_of("en:fr", [60])
    by_name = [corpus("v", "en:fr", [60]), corpus("w", "en:de", [50])]
    assert sets_of(data, by_name, languages=codes) == {codes[1]: fr, codes[0]: de}
    assert sets_of(data, [de, fr], languages=codes) == {codes[0]: de, codes[1]: fr}
    both = sets_of(data[:1], [corpus("x", "de:en", [50])], both_ways=True)
    assert both == {"en:de": de, "de:en": pairs_of("de:en", [50])}


def test_sets_of_one_direction_are_named_by_their_files(corpus, tmp_path):
    valid = [tmp_path / corpus(name, "en:de", [n], named=False) for n, name in enumerate("vw")]
    data = [corpus("a", "en:de", range(10, 20))]
    assert list(sets_of(data, valid)) == ["en:de v.tsv", "en:de w.tsv"]
    assert list(sets_of(data, valid[:1] * 2)) == ["en:de v.tsv (1)", "en:de v.tsv (2)"]


@pytest.mark.parametrize(
    ("data", "valid", "settings", "message"),
    [
        ("de fr", "", {"languages": "en:de"}, "found 1 --languages for 2 --data"),
        ("de fr", "", {}, "b.en,b.fr is en:fr, but a.en,a.de is en:de.*--languages"),
        ("de", "", {"weight": [1, 2]}, "found 2 --weight for 1 --data"),
        ("de fr", "", {"weight": [1, 0]}, r"--weight\) must be a number above 0, not 0"),
        ("de fr", "", {"weight": [1, 1e-9]}, "--weight of b.en,b.fr gives it none"),
        ("de", "", {"languages": "en-de"}, "such as en:de, not 'en-de'"),
        ("de", "", {"languages": "de:en"}, "does not turn a corpus round"),
        ("plain", "", {"both_ways": True}, "c.tsv does not name its two languages.*--languages"),
        ("de fr plain", "", {"weight": [1, 1, 1]}, "c.tsv does not name its two languages"),
        ("plain", "", {"both_ways": True, "languages": "en:en"}, "two different languages"),
        ("de fr", "plain", {"weight": [1, 1]}, "c.tsv could be for more than one of en:de, en:fr"),
        ("de", "fr", {"both_ways": True}, "is en:fr, but the corpora are en:de"),
        ("de de", "", {"weight": [1, 1], "drop_duplicates": True}, "filters leave no pair of a.en"),
        ("de fr", "", {"weight": [1, 1], "max_length": 2}, "a.en,a.de loses 30 of its 30"),
    ],
)
def test_bad_input_is_named(corpus, data, valid, settings, message):
    files = {
        "de": corpus("a", "en:de", range(30)),
        "fr": corpus("b", "en:fr", range(30, 60)),
        "plain": corpus("c", "en:de", range(60, 90), named=False),
    }
    with pytest.raises(ft.InputError, match=message):
        job_from(*([files[it] for it in names.split()] for names in (data, valid)), **settings)


def test_data_and_plan_take_the_options(corpus, command):
    one, other = corpus("a", "en:de", range(60)), corpus("b", "en:fr", range(20), named=False)
    valid = ["--valid", corpus("v", "en:de", [70, 71]), "--valid", corpus("w", "en:fr", [72])]
    mixing = "--languages en:de --languages en:fr --weight 1.0 --weight 3.0 --both-ways"
    facts = json.loads(command("data", one, other, *valid, *mixing.split(), "--json")[1])
    parts = [(each["languages"], each["pairs"], each["draws"]) for each in facts["parts"]]
    assert parts == [("en:de", 60, 20), ("de:en", 60, 20), ("en:fr", 20, 60), ("fr:en", 20, 60)]
    assert facts["validation_sets"] == {"en:de": 2, "de:en": 2, "en:fr": 1, "fr:en": 1}

    asked = ["--data", one, "--data", other, *valid, *mixing.split(), "--gpu", "a100", "--json"]
    plan = json.loads(command("plan", *asked)[1])
    assert plan["epoch"]["pairs"] == 160
    assert " ".join(valid) in plan["command"] and mixing in plan["command"]


def test_a_file_of_settings_may_hold_the_corpora_and_their_mixture(corpus, monkeypatch):
    data = [corpus("a", "en:de", range(9)), corpus("b", "en:fr", range(9))]
    valid = corpus("v", "en:de", [50])
    table = {"data": data, "valid": valid, "weight": [2, 1], "languages": ["en:de", "en:fr"]}
    Path("job.toml").write_text("\n".join(f"{key} = {json.dumps(table[key])}" for key in table))
    request = Request.of(config="job.toml")
    assert (request.data, request.valid) == (data, [valid])
    assert job_for(None, config="job.toml").corpus.draws == [12, 6]


def test_a_list_of_corpora_in_python_is_told_from_a_list_of_pairs():
    pairs = pairs_of("en:de", range(2))
    assert Request.of(pairs).data == [pairs]
    assert Request.of([pairs, "b.tsv"]).data == [pairs, "b.tsv"]
