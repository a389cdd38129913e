"""T5, M2M100, NLLB and mBART: small random models in their published layouts, and real T5s."""

import json
import shutil
import unicodedata
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import flax_transformer as ft
from flax_transformer import runs
from flax_transformer.data.tokenizing import extension, tasks
from flax_transformer.interop.convert import open_pretrained

PAIRS = [("Good morning.", "早上好。"), ("The teacher reads a book  every day.", "我读书。")]
GREEDY = {"num_beams": 1, "forced_eos_token_id": None, "max_length": 41}
T5_TASKS = {
    "summarization": {"prefix": "summarize: "},
    "translation_en_to_zh": {"prefix": "translate English to Chinese: "},
    "translation_en_to_de": {"prefix": "translate English to German: "},
}
# What each tokenizer calls German and Chinese.
CODES = {
    "Nllb": ("deu_Latn", "zho_Hans"),
    "M2M100": ("de", "zh"),
    "MBart50": ("de_DE", "zh_CN"),
    "MBart": ("de_DE", "zh_CN"),
}
# Synthetic words, with letters and combining marks that no test model has.
NEW_PAIRS = [("I read a book.", "Ye' tö bë́ sa̠wë́ ŋa̠ ."), ("book.", "së́kë ŋa̠ bë́")] * 30
NEW_PAIRS += [("ŋ book.", "bë́")]


@pytest.fixture(scope="module")
def t5(make_t5):
    return make_t5(task_specific_params=T5_TASKS)


def slow(*kinds):
    return [pytest.param(kind, marks=pytest.mark.slow) for kind in kinds]


def imported(cli, folder, out, *options):
    result = cli("import", folder, "--out", out, *options)
    assert result.status == 0, result
    return out


def load_stock(folder):
    return AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("T5", {}),
        ("T5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
        pytest.param("MT5", {"tie_word_embeddings": False}, marks=pytest.mark.slow),
    ],
    ids=["1.0", "1.1", "mT5"],
)
def test_t5_keeps_its_logits_in_and_out(cli, make_t5, kind, settings, assert_same_model, tmp_path):
    folder, model, tokenizer = make_t5(kind, **settings)
    run = imported(cli, folder, tmp_path / "run")
    assert_same_model(run, model, tokenizer, PAIRS, **GREEDY, suppress_tokens=[0])
    assert "src_embedding" not in runs.load_model(run).params
    back, _ = load_stock(ft.export(run, "transformers", tmp_path / "back"))
    assert_same_model(run, back, tokenizer, PAIRS)
    ft.export(run, "ctranslate2", tmp_path / "served")


def test_t5s_languages_choose_its_prefix_for_every_sentence(cli, t5, tmp_path):
    plain = ft.load(imported(cli, t5[0], tmp_path / "plain"))
    prefix, sentences = "translate English to Chinese: ", ["I read.", "Good morning."]
    expected = plain.search([prefix + text for text in sentences], beam=1)
    told = plain.search(sentences, beam=1, source_language="English", target_language="zh-CN")
    assert told == expected != plain.search(sentences, beam=1, target_language="de")

    kept = ft.load(imported(cli, t5[0], tmp_path / "kept", "--prefix", prefix))
    ((line,),) = kept.search([" ".join(sentences)], beam=1, split=True)
    assert line.score == pytest.approx(np.mean([best.score for (best,) in expected]), rel=1e-5)
    assert kept.tokenizer.encode([prefix + "I"]) == kept.tokenizer.encode(["I"])

    for options, named in (["--to", "fr"], "it has"), (["--from", "zh"], "no language 'zh'"):
        result = cli("translate", tmp_path / "plain", "I read.", *options)
        assert result.status == 2 and named in result.err


def test_spaces_are_tidied_as_in_transformers_until_the_model_is_trained(t5, tmp_path):
    folder, text = shutil.copytree(t5[0], tmp_path / "t5"), "I read . He reads ? a ' b it 's"
    settings = '{"extra_ids": 0, "clean_up_tokenization_spaces": true}'
    (folder / "tokenizer_config.json").write_text(settings)
    ours, theirs = open_pretrained(folder).tokenizer, AutoTokenizer.from_pretrained(folder)
    (ids,) = ours.encode([text], target=True)
    assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert " ." not in ours.decode(ids)
    assert " ." in tasks.for_directions(ours, [("en", "de")], None).decode(ids)


def test_a_literal_end_token_stays_text_in_t5(t5):
    tokenizer = open_pretrained(t5[0]).tokenizer
    assert tokenizer.encode(["a </s> b"])[0].count(tokenizer.eos_id) == 1


@pytest.mark.parametrize("kind", ["Nllb", "MBart", *slow("M2M100", "MBart50")])
def test_a_multilingual_model_gets_its_tags(cli, make_multilingual, kind, our_greedy, tmp_path):
    folder, model, tokenizer = make_multilingual(kind)
    run = imported(cli, folder, tmp_path / "run", "--from", "German", "--to", "zh")
    saved, (sources, targets) = runs.load_model(run), map(list, zip(*PAIRS, strict=True))
    tokenizer.src_lang, tokenizer.tgt_lang = CODES[kind]
    batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    assert saved.tokenizer.encode(sources) == tokenizer(sources).input_ids

    labels = batch.pop("labels")
    with torch.no_grad():  # it shifts the labels in its own way
        log_probs = model(**batch, labels=labels).logits.log_softmax(-1)
    gold = log_probs.gather(-1, labels[..., None])[..., 0]
    tag = labels[0, 0] if kind != "MBart" else labels[0][labels[0] != 1][-1]
    counted = (labels != 1) & ((labels != tag) | (kind != "MBart"))
    np.testing.assert_allclose(ft.load(run).score(PAIRS), (gold * counted).sum(1), rtol=1e-5)

    told = {"decoder_start_token_id" if kind == "MBart" else "forced_bos_token_id": int(tag)}
    banned = sorted({1, saved.config.start_id} - {2})
    theirs = model.generate(**batch, **GREEDY, **told, suppress_tokens=banned)[:, 1:].tolist()
    ours = our_greedy(saved, saved.tokenizer.encode(sources))
    assert ours == [ids[: [*ids, 2].index(2)] for ids in theirs]

    _, exported = load_stock(ft.export(run, "transformers", tmp_path / "back"))
    assert (type(exported), exported.src_lang) == (type(tokenizer), CODES[kind][0])
    ft.export(run, "ctranslate2", tmp_path / "served")
    again = runs.load_model(imported(cli, tmp_path / "back", tmp_path / "again"))
    assert (again.config, again.tokenizer.task) == (saved.config, saved.tokenizer.task)


def test_m2m100_gives_transformers_ids_on_decomposed_text(make_multilingual):
    folder, _, theirs = make_multilingual("M2M100")
    texts = [unicodedata.normalize("NFD", text) for text in ("Ẹ káàárọ̀", "한국어 Tiếng Việt")]
    ours = open_pretrained(folder).tokenizer.bare.encode(texts)
    assert ours == [ids[1:] for ids in theirs(texts).input_ids]


def test_the_target_must_be_named_and_a_slip_gets_the_nearest(cli, make_multilingual, tmp_path):
    run = imported(cli, make_multilingual("Nllb")[0], tmp_path)
    for options, named in ([], "name one with --to"), (["--to", "Germn"], "are deu_Latn"):
        result = cli("translate", run, "I read.", *options)
        assert result.status == 2 and named in result.err, result
    tokenizer = runs.read_tokenizer(run)
    names = {"zh-TW": "zho_Hant", "ar": "arb_Arab", "Spanish": "spa_Latn", "deu": "deu_Latn"}
    assert {it: tasks.directed(tokenizer, None, it).task.target for it in names} == names


def test_a_corpus_is_scored_in_the_direction_that_it_names(cli, make_multilingual, tmp_path):
    run = imported(cli, make_multilingual("Nllb")[0], tmp_path / "run", "--to", "de")
    (tmp_path / "pairs.tsv").write_text("zh\ten\n早上好。\tGood morning.\n", encoding="utf-8")
    named, told, other = (
        cli("score", run, tmp_path / "pairs.tsv", *options).out
        for options in ([], ["--from", "zh", "--to", "en"], ["--to", "de"])
    )
    assert "log_prob" in named and named == told != other


def test_a_slip_in_a_languages_name_gets_no_tag(make_multilingual):
    tokenizer = open_pretrained(make_multilingual("Nllb")[0]).tokenizer
    with pytest.raises(ft.InputError, match="are spa_Latn"):
        tasks.for_directions(tokenizer, [("spansh", "bzd")], None)
    assert tasks.for_directions(tokenizer, [("es", "bzd")], None).task.tags["bzd"] == "bzd_Latn"


def test_a_prefix_stays_with_its_own_direction(t5):
    german = tasks.directed(open_pretrained(t5[0]).tokenizer, "en", "de")
    assert tasks.for_directions(german, [("es", "bzd")], None).task.prompted("a") == "a"
    unnamed = tasks.for_directions(open_pretrained(t5[0]).tokenizer, [(None, None)], "fix ")
    assert tasks.directed(unnamed, "en", None).task.prompted("fixed") == "fix fixed"
    both = tasks.for_directions(german, [("en", "de"), ("de", "en")], None)
    assert both.task.prompted("a") == ">>de<< translate English to German: a"
    assert tasks.directed(both, "de", None).task.prompted("a") == ">>en<< a"
    assert len(both.bare.encode([">>en<<"])[0]) == 2


def test_marians_tag_is_set_unless_the_line_has_one(make_marian):
    plain = open_pretrained(make_marian()[0]).tokenizer
    told = tasks.directed(plain, "en", "zh")
    assert told.encode(["I read.", ">>cmn<< I read."]) == plain.encode([">>cmn<< I read."] * 2)


@pytest.mark.parametrize(
    "kind", ["T5", "M2M100", *slow("Marian", "separate", "Nllb", "MBart50", "MBart")]
)
def test_a_new_language_is_spelt_whole_and_exported(
    t5, make_marian, make_multilingual, kind, tmp_path
):
    if kind in CODES:
        folder, *_ = make_multilingual(kind)
    else:
        folder, *_ = t5 if kind == "T5" else make_marian(separate=kind == "separate")
    saved = open_pretrained(folder)
    config, params, old, *_ = saved
    targets = [target for _, target in NEW_PAIRS]
    new = tasks.for_directions(extension.extended(old, NEW_PAIRS), [("en", "bzd")], None)
    assert extension.unknown_rate(old, targets, True) > 0.1
    assert extension.unknown_rate(new, targets, True) == 0
    assert [new.decode(ids) for ids in new.encode(targets[:2], True)] == targets[:2]
    assert "▁ŋa̠" in new.vocabulary(True)
    assert new.bare.encode(["I read."]) == old.bare.encode(["I read."])

    larger, added = extension.resized(config, old, new)
    weights = extension.grown(params, old, new, larger)
    table, before = (each["tgt_embedding"]["embedding"] for each in (weights, params))
    np.testing.assert_array_equal(table[:-added], before[: len(table) - added])
    assert len(table) >= max(new.vocabulary(True).values()) + 1
    settings = tasks.steered(saved.settings._replace(model=larger), new)
    run = runs.create_run(tmp_path / "run", runs.SavedModel.of(settings, weights, new))
    _, exported = load_stock(ft.export(run, "transformers", tmp_path / "back"))
    labels = exported(text_target=targets[0]).input_ids
    assert labels[: -1 if kind == "MBart" else None] == new.encode(targets[:1], True)[0]
    assert exported.decode(labels, skip_special_tokens=True).strip() == targets[0]
    ft.export(run, "ctranslate2", tmp_path / "served")


def test_a_new_letter_starts_near_the_plain_one(t5):
    config, params, old, *_ = open_pretrained(t5[0])
    new = extension.extended(old, [("a", "ë")])
    grown = extension.grown(params, old, new, extension.resized(config, old, new)[0])
    table, ids = grown["tgt_embedding"]["embedding"], new.vocabulary()
    distances = np.linalg.norm(table[: old.vocab_size] - table[ids["ë"]], axis=1)
    assert distances.argmin() == ids["e"]


def test_marians_scores_are_renormalized_as_in_transformers(cli, make_marian, tmp_path):
    folder, model, tokenizer = make_marian()
    model.final_logits_bias[0, tokenizer.pad_token_id] = 5
    model.save_pretrained(folder)
    translator = ft.load(imported(cli, folder, tmp_path))
    greedy = replace(translator.search_config, beam=1)  # `translate` would stop its loop
    ((best,),) = translator.engine.search(translator.tokenizer.encode(["I read."]), greedy)
    output = model.generate(
        **tokenizer(["I read."], return_tensors="pt"),
        **GREEDY,
        renormalize_logits=True,
        output_scores=True,
        return_dict_in_generate=True,
    )
    assert best.score == pytest.approx(float(torch.cat(output.scores).amax(1).mean()), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_a_published_t5_translates_as_in_transformers(
    cli, name, pairs, assert_same_model, tmp_path
):
    run, (model, tokenizer) = imported(cli, name, tmp_path / "run"), load_stock(name)
    prefix, sources = "translate English to German: ", [source for source, _ in pairs[:40]]
    assert_same_model(run, model, tokenizer, [(prefix + it, it) for it in sources], greedy=False)
    batch = tokenizer([prefix + it for it in sources], padding=True, return_tensors="pt")
    theirs = tokenizer.batch_decode(model.generate(**batch, **GREEDY), skip_special_tokens=True)
    config = run / "model" / "config.json"  # flan-t5-small can loop, so both get the same limit
    config.write_text(json.dumps(json.loads(config.read_text()) | {"longest_output": 40}))
    ours = ft.load(run).translate(sources, 1, source_language="en", target_language="de")
    assert ours == [text.strip() for text in theirs]
    for to in ("transformers", "ctranslate2"):
        ft.export(run, to, tmp_path / to)
    assert cli("compare", run).status == 0
