"""The page's numbers, each against another way of finding it. tests/plots opens it in a browser."""

import base64
import html
import json
import re
import sys
from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pytest
import torch
from scipy.special import log_softmax, softmax

import flax_transformer as ft
from flax_transformer.interop.twin import build_twin
from flax_transformer.model import Transformer
from flax_transformer.plots import explain as page_module
from torch_reference.model.feed_forward import FeedForward

TEXT, TARGET = "He wants tea.", "他想喝茶。"


def facts_in(page):
    """The page's numbers, with its tensors as arrays."""
    stored = re.search(r'<script id="facts"[^>]*>(.*?)</script>', page)[1]
    arrays = [base64.b64decode(each) for each in json.loads(stored)[1]]

    def unpack(value):
        if value.keys() != {"shape", "index"}:
            return value
        raw = arrays[value["index"]]
        return np.frombuffer(raw, f"<f{len(raw) // np.prod(value['shape'])}").reshape(
            value["shape"]
        )

    return json.loads(stored, object_hook=unpack)[0]


def explained(*arguments):
    return facts_in(html.unescape(ft.explain(*arguments)._repr_html_()))


@pytest.fixture(scope="module")
def translator(tiny_run, random_params):
    """Two decoder layers of random weights, which never choose to end."""
    tokenizer = ft.load(tiny_run).tokenizer
    sizes = {"embed_dim": 12, "num_heads": 3, "num_layers": 1, "num_decoder_layers": 2}
    model = ft.create_model(tokenizer.vocab_size, tokenizer.vocab_size, max_length=12, **sizes)
    return ft.Translator.from_weights(model, random_params(model), tokenizer)


@pytest.fixture(scope="module")
def facts(translator):
    return explained(translator, TEXT, TARGET)


@pytest.fixture(scope="module")
def twin(translator):
    return build_twin(translator.model.config, translator.params)


def logits_of(twin, source, read):
    return twin(torch.tensor([source]), torch.tensor([read]))[0]


def test_the_command_follows_the_translation_that_translate_gives(command, tiny_run, tmp_path):
    page, text = tmp_path / "page.html", "My friend wants to sell six cars."
    status, output, progress = command("explain", tiny_run, text, "--out", page)
    assert (status, output) == (0, f"{page}\n")
    assert re.findall(r"^\d/4", progress, re.MULTILINE) == ["1/4", "2/4", "3/4", "4/4"]
    facts, translator = facts_in(page.read_text(encoding="utf-8")), ft.load(tiny_run)
    ((best,),) = translator.search([text])
    endings = [each for step in facts["search"]["steps"] for each in step["ended"]]
    winner = max(endings, key=lambda each: each["score"])
    assert best.text == facts["translation"] == translator.translate([text])[0]
    assert winner["ids"] == facts["ids"]["written"]
    assert winner["score"] == pytest.approx(best.score, abs=1e-5)


@pytest.mark.parametrize(
    ("text", "read", "sentences", "rewritten"),
    [
        ("He wants tea. She wants tea.", "He wants tea.", 2, False),
        ("<b>He wants tea.</b>", "He wants tea.", 1, True),
        pytest.param("He wants {drink}.", "He wants {0}.", 1, True, marks=pytest.mark.slow),
    ],
)
def test_the_page_follows_what_translate_gives_the_model(
    tiny_run, text, read, sentences, rewritten
):
    translator = ft.load(tiny_run)
    facts = explained(translator, text)
    assert [facts["translation"]] == translator.translate([text])
    assert [facts["ids"]["source"]] == translator.tokenizer.encode([read])
    assert (facts["sentences"], facts["rewritten"]) == (sentences, rewritten)
    endings = [each["ids"] for step in facts["search"]["steps"] for each in step["ended"]]
    assert facts["ids"]["written"] in endings


def test_each_step_of_the_tree_keeps_the_best_continuations(translator, facts, twin):
    assert [facts["translation"]] == translator.translate([TEXT])

    @cache
    def sums_after(ids):
        log_probs = log_softmax(logits_of(twin, facts["ids"]["source"], [0, *ids]).detach(), -1)
        return log_probs[range(len(ids)), ids].sum() + log_probs[-1]

    parents = [()]
    for step in facts["search"]["steps"]:
        sums = np.array([sums_after(ids) for ids in parents])
        for row, ids in zip(sums, parents, strict=True):  # no run of four tokens may come twice
            row[[ids[i + 3] for i in range(len(ids) - 3) if ids[i : i + 3] == ids[-3:]]] = -np.inf
        going_on = sums[:, 3:]  # not <s>, <pad> or </s>
        found = {name: [each["sum"] for each in listed] for name, listed in step.items()}
        assert found["kept"] == pytest.approx(np.sort(going_on, None)[:-5:-1], abs=1e-4)
        assert found["continued"] == pytest.approx(going_on.max(1), abs=1e-4)
        assert found["ended"] == pytest.approx(sums[:, 2], abs=1e-4)
        parents = [tuple(each["ids"]) for each in step["kept"]]
    assert len(parents[0]) > 3


def test_the_likeliest_tokens_and_the_targets_rank_hold_at_each_temperature(facts, twin):
    logits = logits_of(twin, facts["ids"]["source"], facts["ids"]["read"]).detach().numpy()
    for row, written, choice in zip(logits, facts["ids"]["written"], facts["choices"], strict=True):
        listed = {each["id"]: each for each in choice["logits"]}
        assert list(listed)[:6] == np.argsort(-row)[:6].tolist()
        assert listed[written]["rank"] == 1 + (row > row[written]).sum()
        for temperature, total in zip(facts["temperatures"], choice["totals"], strict=True):
            found = [np.exp(each["value"] / temperature - total) for each in listed.values()]
            np.testing.assert_allclose(found, softmax(row / temperature)[list(listed)], rtol=1e-3)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_layers_guess_is_that_of_the_model_cut_off_after_it(translator, facts, depth):
    cut = Transformer(replace(translator.model.config, num_decoder_layers=depth))
    src, tgt = (np.array([facts["ids"][side]]) for side in ("source", "read"))
    expected = softmax(jax.jit(cut.apply)({"params": translator.params}, src, tgt)[0], -1)
    for row, choice in zip(expected, facts["choices"], strict=True):
        listed = choice["layers"][depth - 1]
        assert listed[0]["id"] == row.argmax()
        for each in listed:
            assert each["value"] == pytest.approx(row[each["id"]], rel=1e-4)


def test_the_source_tokens_weigh_as_pytorchs_gradient_does(facts, twin):
    seen = []
    with twin.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        log_probs = logits_of(twin, facts["ids"]["source"], facts["ids"]["read"]).log_softmax(-1)
    for step, written in enumerate(facts["ids"]["written"]):
        (slope,) = torch.autograd.grad(log_probs[step, written], seen[0], retain_graph=True)
        np.testing.assert_allclose(
            facts["choices"][step]["gradient_norms"], slope[0].norm(dim=-1), 1e-3
        )


def test_the_stages_form_a_chain_whose_arithmetic_holds(translator, facts):
    stages = {stage["path"]: stage for stage in facts["stages"]}
    assert [path.rpartition(".")[2] for path in stages] == [
        *("positions", "self_attention", "feed_forward", "norm", "positions"),
        *("self_attention", "cross_attention", "feed_forward") * 2,
        *("norm", "logits"),
    ]
    tensors = [stage["tensors"] for stage in facts["stages"]]
    for before, after in [*zip(tensors[:3], tensors[1:]), *zip(tensors[4:], tensors[5:])]:  # noqa: B905, RUF007
        np.testing.assert_array_equal(before["result"], after["input"])
    first = tensors[0]
    np.testing.assert_allclose(
        12**0.5 * first["embeddings"] + first["position vectors"], first["result"], atol=1e-6
    )

    maps = translator.attention_maps(TEXT, TARGET).weights
    for path, expected in {
        "encoder.layers_0.self_attention": maps["encoder"][0],
        "decoder.layers_0.self_attention": maps["decoder"][0],
        "decoder.layers_1.cross_attention": maps["cross"][1],
    }.items():
        shown, attention = stages[path]["tensors"], stages[path]["attention"]
        queries, keys = (shown[name].reshape(-1, 3, 4) for name in ("query", "key"))
        scores = np.einsum("qhd,khd->hqk", queries, keys) / 2
        np.testing.assert_allclose(attention["scores"], scores, atol=1e-5)
        np.testing.assert_allclose(attention["weights"], expected, atol=1e-5)
        np.testing.assert_array_equal(attention["mask"], expected[0] > 0)
        np.testing.assert_allclose(shown["input"] + shown["output"], shown["result"], atol=1e-5)


def test_each_stage_has_the_lines_of_both_models(facts):
    for stage in facts["stages"]:
        assert all("return" in each[side] for each in stage["code"] for side in ("Flax", "PyTorch"))
    attend = facts["stages"][1]["code"][1]
    assert "softmax" in attend["Flax"] and "softmax" in attend["PyTorch"]


def test_a_fault_in_the_twin_shows_from_its_stage_on(translator, facts, monkeypatch):
    assert all(0 <= stage["error"] < 1e-5 for stage in facts["stages"])
    forward = FeedForward.forward
    monkeypatch.setattr(FeedForward, "forward", lambda self, x: 1.1 * forward(self, x))
    stages = explained(translator, TEXT, TARGET)["stages"]
    first = next(stage["path"] for stage in stages if stage["error"] > 1e-3)
    assert first == "encoder.layers_0.feed_forward"


def test_without_pytorch_only_the_comparison_is_missing(translator, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    facts = explained(translator, TEXT, TARGET)
    assert "pip install" in facts["no_twin"]
    assert facts["stages"][0]["code"][0]["PyTorch"]


def test_a_large_page_halves_its_precision_and_then_is_refused(translator, facts, monkeypatch):
    size = len(ft.explain(translator, TEXT, TARGET).html.encode())
    monkeypatch.setattr(page_module, "MAX_BYTES", size - 1)
    exact, rounded = (
        each["stages"][2]["tensors"]["hidden"]
        for each in (facts, explained(translator, TEXT, TARGET))
    )
    assert (exact.dtype, rounded.dtype) == (np.float32, np.float16)
    np.testing.assert_array_equal(rounded, exact.astype(np.float16))
    monkeypatch.setattr(page_module, "MAX_BYTES", 1000)
    with pytest.raises(ft.InputError, match="give a shorter sentence"):
        ft.explain(translator, TEXT, TARGET)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" "], "the text is empty"),
        (["Hi.", "--target", ""], "the target is empty"),
        (["<br> 🙂"], "the text has no words"),
        (["~" * 110], "111 tokens but explain takes 100"),
        (["~" * 2000], "2001 tokens but explain takes 100"),
        (["Hi.", "--target", "~" * 110], "the target has 111 tokens"),
    ],
)
def test_bad_input_is_explained(command, tiny_run, tmp_path, arguments, message):
    status, _, error = command("explain", tiny_run, *arguments, "--out", tmp_path / "page.html")
    assert status == 2 and message in error
    assert not any(tmp_path.iterdir())


def test_a_list_or_a_folder_in_place_of_a_text_or_a_translator_is_refused(translator, tiny_run):
    for arguments in (translator, [TEXT]), (tiny_run, TEXT), (translator, TEXT, [TARGET]):
        with pytest.raises(ft.InputError, match="a translator and one text"):
            ft.explain(*arguments)
