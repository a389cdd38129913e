import re
from dataclasses import replace

import numpy as np
import pytest

import flax_transformer as ft
from flax_transformer.config import DataConfig
from flax_transformer.data.synthetic.corpora import builtin_pairs
from flax_transformer.data.synthetic.lexicon import NAMES
from flax_transformer.data.tokenizing.loading import build_tokenizer
from flax_transformer.data.tokenizing.tokens import TokenizedPairs
from flax_transformer.data.variation import vary
from flax_transformer.jobs.text_settings import copies_spans, is_translation
from tests.jobs.making import job_for, resumed

PAIRS = builtin_pairs("en-zh", held_out=True)
PAIRS += [(f'It\'s "{source}"', f"“{target}”") for source, target in PAIRS[:300]]
COPIED = re.compile(r"\{\d\}|-?\d+(?:[-.,:/]\d+)*%?")


def varied(pairs, share=0.5, seed=0):
    texts = [text for pair in pairs for text in pair]
    tokenizer = build_tokenizer(texts, DataConfig(vocab_size=900), for_copying=True)
    ids = TokenizedPairs.from_ids([tokenizer.encode(pair) for pair in pairs])
    new = vary(ids, tokenizer, share, seed)
    assert [list(map(len, new[i])) for i in range(len(new))] == new.lengths.tolist()
    assert (new.lengths.max(0) <= ids.lengths.max(0)).all()
    return [tuple(map(tokenizer.decode, new[i])) for i in range(len(new))]


@pytest.mark.parametrize("pairs", [PAIRS, [pair[::-1] for pair in PAIRS]])
def test_both_sides_get_the_same_spans_and_targets_keep_their_punctuation(pairs):
    both = list(zip(pairs, varied(pairs), strict=True))
    assert 0.3 < np.mean([old != new for old, new in both]) <= 0.5
    for (_, old_target), (source, target) in both:
        assert sorted(COPIED.findall(source)) == sorted(COPIED.findall(target))
        assert re.findall(r"[^\w\s]", COPIED.sub("", target)) == re.findall(r"[^\w\s]", old_target)
        assert target == old_target or COPIED.search(target)
    forms = {re.sub(r"\d+", "0", it) for _, (_, new) in both for it in COPIED.findall(new)}
    assert forms >= {"{0}", "0", "-0", "0.0", "0,0", "0:0"}


def test_a_form_of_number_that_the_corpus_converts_is_not_taught_as_a_copy():
    times = [
        (f"At {h}:{m} pm", f"Um {h + 12}:{m} Uhr") for h in range(1, 12) for m in range(10, 20)
    ]
    new = varied(PAIRS + times)
    assert [target for _, target in new[len(PAIRS) :]] == [target for _, target in times]
    assert not any(":" in target for _, target in new[: len(PAIRS)])
    jobs = (job_for([pairs[1:]], [pairs[:1]], steps=9) for pairs in (PAIRS, PAIRS + times))
    assert [job.settings.text.copies_numbers for job in jobs] == [True, False]


def test_sources_vary_in_quotes_case_and_stop_and_a_span_stands_for_one_word_on_both_sides():
    both = list(zip(PAIRS, varied(PAIRS), strict=True))
    for is_changed in (str.isupper, str.islower, lambda text: text[-1].isalpha()):
        assert any(is_changed(new[0]) and not is_changed(old[0]) for old, new in both)
    assert any("It’s “" in new[0] for _, new in both)
    for_names = [
        new[1] == old[1].replace(name.zh, "{0}")
        for old, new in both
        for name in NAMES
        if new[0] == old[0].replace(name.en, "{0}") != old[0]
    ]
    assert for_names and all(for_names)


def test_each_epoch_has_other_numbers_but_the_same_on_both_sides():
    job = job_for([PAIRS[1:]], [PAIRS[:1]], steps=9)
    decode, indices = job.corpus.tokenizer.decode, np.arange(len(job.pairs))
    epochs = [job.pairs.in_epoch(epoch) for epoch in (1, 2)]
    first, second = ([tuple(map(decode, pairs[i])) for i in indices] for pairs in epochs)
    assert first != second and re.sub(r"[1-9]", "", str(first)) == re.sub(r"[1-9]", "", str(second))
    assert all(sorted(COPIED.findall(a)) == sorted(COPIED.findall(b)) for a, b in second)
    assert decode(epochs[1].gather(indices)) == "".join(map("".join, second))


def test_the_seed_fixes_the_variation():
    assert varied(PAIRS, 0.1, seed=1) == varied(PAIRS, 0.1, seed=1) != varied(PAIRS, 0.1, seed=2)


def test_nothing_is_varied_at_0_or_in_a_small_corpus_or_one_of_no_language():
    digits = builtin_pairs("copy", held_out=True)
    for pairs, share in (PAIRS, 0), (PAIRS[:500], 0.5), (digits, 0.5):
        assert varied(pairs, share) == pairs


def test_a_new_run_varies_and_a_resumed_one_varies_alike():
    def pairs_of(job):
        return [np.concatenate(job.pairs[i]).tolist() for i in range(len(job.pairs))]

    job = job_for([PAIRS[1:]], [PAIRS[:1]], steps=9)
    unvaried = replace(job.settings, train=replace(job.settings.train, variation=0))
    assert pairs_of(job) == pairs_of(resumed(job)) != pairs_of(replace(job, settings=unvaried))


@pytest.mark.parametrize(("variation", "tokens"), [(0.15, ["{0}", *" 12"]), (0, [*"{0}", " 12"])])
def test_only_a_run_that_varies_has_tokens_for_stand_ins_and_digits(variation, tokens):
    pairs = PAIRS + [(f"{source} 12", target) for source, target in PAIRS[:200]]
    tokenizer = job_for([pairs[1:]], [pairs[:1]], steps=9, variation=variation).corpus.tokenizer
    (ids,) = tokenizer.encode(["{0} 12"], target=True)
    assert tokenizer.token_bytes(ids[:-1]) == [token.encode() for token in tokens]
    assert tokenizer.decode(ids) == "{0} 12"


def test_a_corpus_of_no_language_gets_its_text_as_typed_and_may_repeat():
    settings = job_for([builtin_pairs("copy", held_out=True)], steps=9).settings
    assert not (settings.text.translates or settings.search.no_repeat_ngram)


def test_the_pairs_show_whether_they_are_translations_and_keep_their_spans():
    sources = [source for source, _ in PAIRS[:50]]
    assert is_translation(PAIRS[:50]) and is_translation([pair[::-1] for pair in PAIRS[:50]])
    assert not is_translation([(source, source.replace("the", "a")) for source in sources])
    assert not is_translation([(source, "yes") for source in sources])
    assert copies_spans([("Open a.txt", "Öffne a.txt"), *PAIRS[:2]])
    assert not copies_spans([("ni3hao3", "Hello.")]) and not copies_spans([("A set.", "{1, 2}")])


@pytest.mark.slow
def test_a_trained_model_copies_spans_and_reads_retyped_text(tmp_path):
    sizes = {"embed_dim": 64, "num_layers": 2, "batch_tokens": 1024, "valid_pairs": 16}
    translator = ft.load(ft.train(out=tmp_path / "run", steps=800, **sizes))
    sources = [source for source, _ in PAIRS[:1000] if source.startswith("He ")][:50]
    clean = translator.translate(sources)
    for span in ("{name}", "https://example.org/a", "A380"):
        found = translator.translate([span + source[2:] for source in sources])
        assert sum(text.startswith(span) for text in found) >= 0.9 * len(sources) > 20
    for retype in (str.upper, lambda text: text.removesuffix(".")):
        found = translator.translate(list(map(retype, sources)))
        assert sum(a == b for a, b in zip(found, clean, strict=True)) >= 0.8 * len(sources)
