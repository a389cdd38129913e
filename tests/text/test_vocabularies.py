"""Other people's vocabularies: their languages, and what they lack."""

from pathlib import Path

import pytest

import flax_transformer as ft
from flax_transformer.data import read_pairs
from flax_transformer.data.tokenizing.extension import extended
from flax_transformer.data.tokenizing.languages import find_language
from flax_transformer.data.tokenizing.loading import load_tokenizer
from flax_transformer.data.tokenizing.tokenizer import Task

NLLB = """aka_Latn twi_Latn nno_Latn nob_Latn pbt_Arab quy_Latn fuv_Latn por_Latn prs_Arab pes_Arab
arz_Arab arb_Latn arb_Arab yue_Hant zho_Hans zho_Hant tgl_Latn ckb_Arab kmr_Latn""".split()  # noqa: SIM905
OPUS = ["pob", "por", "cmn_Hans", "cmn_Hant", "yue", "no", "quy", "qub"]
CORPUS = ["I see the books.", "I buy the books, 2 of them?", "translate English to German: X1"]


@pytest.mark.parametrize(
    ("codes", "wanted"),
    [
        (NLLB, "twi:twi_Latn tw:twi_Latn ak:aka_Latn no:nob_Latn nn:nno_Latn ps:pbt_Arab"),
        (NLLB, "qu:quy_Latn ff:fuv_Latn pt-BR:por_Latn fa:pes_Arab prs:prs_Arab ar:arb_Arab"),
        (NLLB, "zh:zho_Hans zh-TW:zho_Hant yue:yue_Hant tl:tgl_Latn ku:kmr_Latn de:"),
        (OPUS, "pt-BR:pob pt:por pt-PT:por zh:cmn_Hans zh-TW:cmn_Hant nb:no qub:qub"),
    ],
)
def test_a_language_finds_its_own_code(codes, wanted):
    wanted = dict(pair.split(":") for pair in wanted.split())
    assert {name: find_language(name, codes) or "" for name in wanted} == wanted


def test_a_macrolanguage_with_several_members_lists_them():
    with pytest.raises(ft.InputError, match="quy, qub"):
        find_language("qu", OPUS)


@pytest.mark.parametrize(
    ("task", "told"),
    [
        (Task(directions={"en:de": "translate English to German: "}), "summarize: I see."),
        (Task(tags={"de": ">>de<<", "fr": ">>fr<<"}), ">>fr<< I see."),
    ],
)
def test_a_model_that_needs_a_direction_asks_for_one(scripted, bpe, task, told):
    tokenizer = bpe.with_task(task)
    translator = scripted(lambda _: "x", tokenizer=tokenizer, translates=bool(task.tags))
    with pytest.raises(ft.InputError, match="--to"):
        translator.translate(["I see."])
    with pytest.raises(ft.InputError, match="--to"):
        translator.score([("I see.", "x")])
    assert translator.translate([told, ""]) == ["x", ""]
    assert translator.translate(["I see. I buy."], target_language="de") == ["x x"]


@pytest.mark.parametrize("kind", ["unigram", "marian"])
def test_every_target_survives_an_extended_vocabulary(request, kind, tmp_path):
    pairs = [*read_pairs(Path(__file__).with_name("half-space.tsv")), ("I see.", "你好，2²？ ﬁ…")]
    targets, base = [target for _, target in pairs], request.getfixturevalue(kind)(CORPUS)
    extended(base, pairs).save(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    assert list(map(tokenizer.decode, tokenizer.encode(targets, target=True))) == targets
    others = [*CORPUS, "ｂｏｏｋ"]  # and the rules for other characters still hold
    assert tokenizer.encode(others) == base.encode(others)


@pytest.mark.parametrize("name", ["evaluate", "score"])
def test_a_file_that_names_the_languages_backwards_is_turned(command, tiny_run, tmp_path, name):
    translator = ft.load(tiny_run)
    translator.text_config = type(translator.text_config)(language_pair="en:zh")
    run = translator.save(tmp_path / "run")
    files = {
        "forwards": "en\tzh\nI read.\t我读书。\n",
        "backwards": "zh\ten\n我读书。\tI read.\n",
        "other": "en\tfr\nI read.\tJe lis.\n",
    }
    results = {}
    for kind, content in files.items():
        (tmp_path / f"{kind}.tsv").write_text(content, "utf-8")
        results[kind] = command(name, run, tmp_path / f"{kind}.tsv")[:2]
    assert results["forwards"] == results["backwards"] and results["forwards"][0] == 0
    assert results["other"] == (2, "")


@pytest.mark.slow
def test_t5_small_keeps_what_it_cannot_spell(command, tmp_path):
    options = "--out", tmp_path / "t5", "--from", "en", "--to", "de"
    assert command("import", "google-t5/t5-small", *options)[0] == 0
    lines = ["We drove from Győr to Łódź.", "Please open {file} and press <b>Save</b> now."]
    first, second = ft.load(tmp_path / "t5").translate(lines)
    assert "Győr nach Łódź" in first and "{file}" in second and "<b>" in second
