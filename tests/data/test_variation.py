import re
from dataclasses import replace

import numpy as np
import pytest

import flax_transformer as ft
from flax_transformer import runs
from flax_transformer.data import train_tokenizer
from flax_transformer.data.synthetic.corpora import builtin_pairs
from flax_transformer.data.synthetic.lexicon import NAMES
from flax_transformer.data.tokenizing.tokens import TokenizedPairs
from flax_transformer.data.variation import vary
from flax_transformer.jobs.prepare import prepare
from flax_transformer.jobs.request import Request
from flax_transformer.text.spans import SPAN

PAIRS = builtin_pairs("en-zh", held_out=True)
PAIRS += [(f'It\'s "{source}"', f"“{target}”") for source, target in PAIRS[:300]]


def varied(pairs, share=0.5, seed=0):
    tokenizer = train_tokenizer(pairs, 900)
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
        assert sorted(SPAN.findall(source)) == sorted(SPAN.findall(target))
        assert re.findall(r"[^\w\s]", SPAN.sub("", target)) == re.findall(r"[^\w\s]", old_target)
        assert target == old_target or SPAN.search(target)


def test_sources_vary_in_quotes_case_and_stop_and_a_span_stands_for_one_word_on_both_sides():
    both = list(zip(PAIRS, varied(PAIRS), strict=True))
    for change in (str.upper, str.lower, lambda text: text.removesuffix(".")):
        assert any(new[0] == change(old[0]) != old[0] for old, new in both)
    assert any("It’s “" in new[0] for _, new in both)
    for_names = [
        new[1] == old[1].replace(name.zh, "{0}")
        for old, new in both
        for name in NAMES
        if new[0] == old[0].replace(name.en, "{0}") != old[0]
    ]
    assert for_names and all(for_names)


def test_the_seed_fixes_the_variation():
    assert varied(PAIRS, seed=1) == varied(PAIRS, seed=1) != varied(PAIRS, seed=2)


def test_nothing_is_varied_at_0_or_in_a_small_corpus_or_one_of_no_language():
    digits = builtin_pairs("copy", held_out=True)
    for pairs, share in (PAIRS, 0), (PAIRS[:500], 0.5), (digits, 0.5):
        assert varied(pairs, share) == pairs


def test_a_new_run_varies_and_a_resumed_one_varies_alike_unless_it_is_older():
    def pairs_of(prepared):
        return [np.concatenate(prepared.pairs[i]).tolist() for i in range(len(prepared.pairs))]

    new = prepare(Request([PAIRS], [PAIRS[:1]], {"steps": 9}), 1e9)
    older = {name: value for name, value in new.settings.items() if name != "variation"}
    resumed, resumed_older = (
        prepare(replace(new.request, settings=settings), 1e9, new.tokenizer)
        for settings in (new.settings, older)
    )
    plain = prepare(Request([PAIRS], [PAIRS[:1]], {"steps": 9, "variation": 0}), 1e9)
    assert pairs_of(new) == pairs_of(resumed) != pairs_of(plain) == pairs_of(resumed_older)


def test_a_corpus_of_no_language_gets_its_text_as_typed_and_may_repeat():
    pairs = builtin_pairs("copy", held_out=True)
    prepared = prepare(Request([pairs], [pairs[:1]], {"steps": 9}), 1e9)
    assert not (prepared.model.translates or prepared.model.no_repeat_ngram)


@pytest.mark.slow
def test_a_trained_model_copies_spans_and_reads_retyped_text(tmp_path, capsys):
    sizes = {"embed_dim": 64, "num_layers": 2, "batch_tokens": 1024, "valid_pairs": 16}
    translator = ft.load(ft.train(out=tmp_path / "run", steps=800, **sizes))
    assert runs.read_config(tmp_path / "run").language_pair == "en:zh"
    sources = [source for source, _ in PAIRS[:1000] if source.startswith("He ")][:50]
    clean = translator.translate(sources)
    capsys.readouterr()
    for span in ("{name}", "https://example.org/a", "1987"):
        found = translator.translate([span + source[2:] for source in sources])
        assert sum(text.startswith(span) for text in found) >= 0.9 * len(sources) > 20
    for retype in (str.upper, lambda text: text.removesuffix(".")):
        found = translator.translate(list(map(retype, sources)))
        assert sum(a == b for a, b in zip(found, clean, strict=True)) >= 0.8 * len(sources)
