import json
import os
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

import ctranslate2
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import flax_transformer as ft
import torch_reference
from flax_transformer import runs
from flax_transformer.config import PRESETS, ModelConfig, settings_of
from flax_transformer.interop import (
    ctranslate2_format,
    families,
    model_card,
    to_transformers,
    torch_format,
)
from flax_transformer.interop.convert import export_run, fitting_exports
from flax_transformer.interop.folders import drafting
from flax_transformer.interop.twin import to_torch
from torch_reference.decoding.search import greedy_search

SHORT_PAIRS = [("Good morning.", "早上好。"), ("a </s> b <pad>", "龘🙂"), ("I read.", "我读书。")]

T5 = {"positions": "relative", "norm": "rms", "bias": False}
# Together they hold every value of each setting that changes what is computed.
SETTINGS = {
    "pegasus": {"longest_output": 24, "no_repeat_ngram": 2, "language_pair": "en:zh"},
    "marian": {"pre_norm": False, "activation": "silu", "output_bias": True, "embed_dim": 9},
    "bart": {"pre_norm": False, "embed_norm": True, "tie_embeddings": False, "forced_first_id": 7},
    "mbart": {
        "embed_norm": True,
        "positions": "learned",
        "activation": "gelu",
        "scale_embeddings": False,
        "num_decoder_layers": 2,
        "output_ratio": 3.5,
    },
    "m2m_100": {"positions": "fairseq", "activation": "gelu_tanh", "renormalize": True},
    # Its factors are powers of 2 at these widths, so it too comes back to the same bytes.
    "t5": T5 | {"embed_dim": 16, "head_size": 4, "gated": True, "activation": "gelu"},
}


@pytest.fixture(scope="module", params=SETTINGS)
def family_run(request, make_run):
    return make_run(**SETTINGS[request.param])


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def load_stock(folder):
    model, loading = AutoModelForSeq2SeqLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    return model, AutoTokenizer.from_pretrained(folder)


def assert_round_trip(cli, run, to, folder):
    exported = cli("export", run, "--to", to, "--out", folder / "export")
    assert exported.status == 0, exported
    assert "largest difference" in exported.out
    imported = cli("import", folder / "export", "--out", folder / "back")
    assert imported.status == 0, imported
    assert "does not keep" not in imported.err
    back = folder / "back"
    assert (back / runs.CONFIG).read_bytes() == (run / runs.CONFIG).read_bytes()
    # Without the header, whose checksums cover tokenizer files that transformers writes anew.
    assert save(load_file(back / runs.WEIGHTS)) == save(load_file(run / runs.WEIGHTS))
    texts = [text for pair in SHORT_PAIRS for text in pair]
    assert runs.read_tokenizer(back).encode(texts) == runs.read_tokenizer(run).encode(texts)


@pytest.mark.parametrize("to", [*slow("torch"), "transformers", "ctranslate2"])
def test_an_export_imports_to_the_same_bytes(cli, family_run, to, tmp_path):
    assert_round_trip(cli, family_run, to, tmp_path)


@pytest.mark.parametrize("family", ["t5", *slow("pegasus", "marian", "bart", "mbart", "m2m_100")])
def test_stock_classes_give_our_logits_and_greedy_tokens(
    cli, make_run, family, assert_same_model, tmp_path
):
    """The round trip above makes the export's own check of the same, on unpadded sentences."""
    run = make_run(**SETTINGS[family])
    assert cli("export", run, "--to", "transformers", "--out", tmp_path).status == 0
    model, tokenizer = load_stock(tmp_path)
    assert model.config.model_type == family
    assert_same_model(run, model, tokenizer, SHORT_PAIRS)


@pytest.mark.parametrize("pre_norm", [*slow(True), False])
def test_sinusoid_classes_take_learned_positions_and_untied_tables(
    cli, make_run, pre_norm, tmp_path
):
    run = make_run(pre_norm=pre_norm, positions="learned", tie_embeddings=False)
    assert_round_trip(cli, run, "transformers", tmp_path)


def test_a_marian_export_survives_save_pretrained(cli, make_run, assert_same_model, tmp_path):
    run = make_run(**SETTINGS["marian"])
    cli("export", run, "--to", "transformers", "--out", tmp_path / "export")
    for part in load_stock(tmp_path / "export"):
        part.save_pretrained(tmp_path / "again")
    assert not any("positions" in name for name in load_file(tmp_path / "again/model.safetensors"))
    assert_same_model(run, *load_stock(tmp_path / "again"), SHORT_PAIRS)


@pytest.mark.parametrize("to", ["transformers", "ctranslate2"])
def test_an_export_never_writes_what_our_decoding_bans(cli, make_run, to, tmp_path):
    run = make_run(**SETTINGS["marian"])
    params = runs.load_model(run).params
    params["output_bias"][:2] = 50  # <s> and <pad>
    runs.write_weights(run, params)
    result = cli("export", run, "--to", to, "--out", tmp_path)
    assert result.status == 0
    assert "same greedy tokens: 4 of 4" in result.out


@pytest.mark.slow
def test_each_library_translates_a_trained_run_as_we_do(cli, tiny_run, pairs, tmp_path):
    texts = [source for source, _ in pairs[:8]]
    expected = ft.load(tiny_run).translate(texts, beam=1)
    for to in ("transformers", "ctranslate2", "torch"):
        assert cli("export", tiny_run, "--to", to, "--out", tmp_path / to).status == 0

    def texts_of(outputs):
        """`translate` drops unfinished characters."""
        decoded = tokenizer.batch_decode(list(outputs), skip_special_tokens=True)
        return [text.replace("\ufffd", "").strip() for text in decoded]

    model, tokenizer = load_stock(tmp_path / "transformers")
    ids = model.generate(**tokenizer(texts, padding=True, return_tensors="pt"), num_beams=1)
    assert texts_of(ids[:, 1:].tolist()) == expected

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "ctranslate2")
    tokens = [tokenizer.convert_ids_to_tokens(tokenizer.encode(text)) for text in texts]
    translator = ctranslate2.Translator(str(tmp_path / "ctranslate2"))
    options = json.loads((tmp_path / "ctranslate2/translate_options.json").read_text())
    found = translator.translate_batch(tokens, **options | {"beam_size": 1})
    best = [each.hypotheses[0] for each in found]
    assert texts_of(map(tokenizer.convert_tokens_to_ids, best)) == expected

    twin = torch_reference.load(tmp_path / "torch")
    (best,) = greedy_search(twin, torch.tensor([tokenizer.encode(texts[0])]))
    assert texts_of([best.ids]) == expected[:1]


def run_example(card, folder, texts, capsys):
    given, usage = card.split("```")[1].split("\n", 2)[1:]
    assert given.startswith("folder, texts = ")
    capsys.readouterr()
    exec(usage, {"folder": str(folder), "texts": texts})
    return capsys.readouterr().out.replace("\ufffd", "").splitlines()


@pytest.mark.parametrize("to", ["transformers", "ctranslate2", "torch"])
def test_the_model_cards_example_searches_as_we_do(tiny_run, pairs, to, tmp_path, capsys):
    card = (ft.export(tiny_run, to, tmp_path) / "README.md").read_text("utf-8")
    texts = [source for source, _ in pairs[:16]]
    *found, three = run_example(card, tmp_path, [*texts, " ".join(texts[:3])], capsys)
    greedy, beam = (ft.load(tiny_run).translate(texts, beam) for beam in (1, 4))
    # Each library ends a beam by its own rule, which shows in so weak a model.
    assert sum(map(str.__eq__, found, beam)) > 8 >= sum(map(str.__eq__, greedy, beam))
    assert three.replace(" ", "") == "".join(found[:3]).replace(" ", "")


def test_the_model_card_has_the_final_score_and_nothing_private(tiny_run, tiny_corpus, tmp_path):
    card = (ft.export(tiny_run, "torch", tmp_path) / "README.md").read_text("utf-8")
    assert "{bleu:.1f} BLEU and {chrf:.1f} chrF".format(**runs.final_score(tiny_run)) in card
    sentences = tiny_corpus.read_text("utf-8").replace("\t", "\n").splitlines()
    assert not [sentence for sentence in sentences if sentence in card]
    for file in tmp_path.iterdir():
        assert bytes(tiny_corpus.parent) not in file.read_bytes()
        assert bytes(tiny_run) not in file.read_bytes()


def test_int8_is_smaller_and_imports_to_nearly_the_same_weights(cli, tiny_run, tmp_path):
    for kind in ("float32", "int8"):
        options = ["--to", "ctranslate2", "--quantization", kind, "--out", tmp_path / kind]
        assert cli("export", tiny_run, *options).status == 0
    assert ctranslate2.Translator(str(tmp_path / "int8")).compute_type.startswith("int8")
    sizes = [(tmp_path / kind / "model.bin").stat().st_size for kind in ("int8", "float32")]
    assert sizes[0] < 0.7 * sizes[1]
    assert "rounded" in cli("import", tmp_path / "int8", "--out", tmp_path / "back").err
    back = load_file(tmp_path / "back" / runs.WEIGHTS)
    for name, tensor in load_file(tiny_run / runs.WEIGHTS).items():
        assert np.abs(back[name] - tensor).max() <= np.abs(tensor).max() / 253  # half a step


@pytest.mark.slow
@pytest.mark.parametrize("to", ["torch", "transformers", "ctranslate2"])
def test_the_tutorial_preset_exports(cli, make_run, to, tmp_path):
    run = make_run(**settings_of(ModelConfig, PRESETS["tutorial"]), ff_dim=None, deviation=0.04)
    assert_round_trip(cli, run, to, tmp_path)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"final_norm": False}, "pre_norm = true with final_norm = false"),
        ({"pre_norm": False, "final_norm": True}, "pre_norm = false with final_norm = true"),
        ({"src_vocab_size": 410}, "src_vocab_size"),
        ({"norm": "rms", "gated": True}, "norm = 'rms', gated = True"),
        ({"positions": "relative"}, "norm = 'layer', bias = True beside positions = 'relative'"),
    ],
)
def test_a_setting_that_no_stock_class_has_is_named(cli, make_run, settings, named, tmp_path):
    run = make_run(**settings)
    result = cli("export", run, "--to", "transformers", "--out", tmp_path / "out")
    assert result.status == 2
    assert named in result.err
    assert not any(tmp_path.iterdir())
    assert fitting_exports(runs.read_config(run).model) == ["torch", "ctranslate2"]


@pytest.mark.parametrize(
    "settings",
    [
        {"pre_norm": False, "final_norm": True, "src_vocab_size": 410},
        {"final_norm": False, "positions": "relative"},
        *slow({"norm": "rms", "gated": True}),
    ],
)
def test_ctranslate2_holds_what_no_stock_class_does(cli, make_run, settings, tmp_path):
    assert_round_trip(cli, make_run(**settings), "ctranslate2", tmp_path)


@dataclass(frozen=True, kw_only=True)
class Extended(ModelConfig):
    logit_cap: float = 0.0


@pytest.mark.parametrize("to", ["transformers", "ctranslate2"])
@pytest.mark.parametrize(
    ("name", "value"), [("logit_cap", 30.0), ("positions", "rotary"), ("qk_norm", True)]
)
def test_a_new_setting_or_choice_is_refused_by_name(
    cli, plain_run, to, name, value, monkeypatch, tmp_path
):
    saved = runs.load_model(plain_run)
    config = Extended(**asdict(saved.config) | {name: value})
    monkeypatch.setattr(runs, "load_model", lambda run: saved._replace(config=config))
    result = cli("export", plain_run, "--to", to, "--out", tmp_path / "out")
    assert result.status == 2
    assert f"cannot express {name} = {value!r}; use --to torch" in result.err
    assert fitting_exports(config) == ["torch"]
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"to": "onnx"}, "to must be one of torch, transformers, ctranslate2, not 'onnx'"),
        ({"quantization": "int4"}, "quantization must be one of float32, int8, not 'int4'"),
    ],
)
def test_a_python_caller_is_told_the_choices(plain_run, wrong, message, tmp_path):
    with pytest.raises(ft.InputError, match=message):
        export_run(str(plain_run), out=str(tmp_path), **{"to": "ctranslate2"} | wrong)


@pytest.mark.parametrize("to", ["torch", "transformers", "ctranslate2"])
def test_an_export_of_the_first_release_imports(cli, to, tmp_path):
    """All three hold one tiny model, trained on synthetic pairs."""
    exports = Path(__file__).parent / "first_release"
    result = cli("import", exports / to, "--out", tmp_path)
    assert result.status == 0, result
    config, params, *_ = runs.load_model(tmp_path)
    back, original = to_torch(config, params), load_file(exports / "torch/model.safetensors")
    assert back.keys() == original.keys()
    assert all(np.array_equal(back[name], original[name]) for name in original)


def swap_query_and_key(monkeypatch):
    monkeypatch.setitem(families.BART.modules, "self_attention.query", "self_attn.k_proj")
    monkeypatch.setitem(families.BART.modules, "self_attention.key", "self_attn.q_proj")


def start_with_another_token(monkeypatch):
    right = to_transformers.generation_settings
    monkeypatch.setattr(
        to_transformers,
        "generation_settings",
        lambda *settings: right(*settings) | {"forced_bos_token_id": 9},
    )


def decode_to_other_text(monkeypatch):
    right = to_transformers.write

    def write(saved, folder):
        right(saved, folder)
        recipe = json.loads((folder / "tokenizer.json").read_text("utf-8"))
        (folder / "tokenizer.json").write_text(json.dumps(recipe | {"decoder": None}))

    monkeypatch.setattr(to_transformers, "write", write)


def use_another_activation(monkeypatch):
    monkeypatch.setitem(ctranslate2_format._ACTIVATIONS, "relu", "GELU")


def negate_the_weights(monkeypatch):
    right = torch_format.to_torch
    monkeypatch.setattr(
        torch_format, "to_torch", lambda *args: {name: -it for name, it in right(*args).items()}
    )


@pytest.mark.parametrize(
    ("to", "plant"),
    [
        ("transformers", swap_query_and_key),
        ("transformers", start_with_another_token),
        ("transformers", decode_to_other_text),
        ("ctranslate2", use_another_activation),
        ("torch", negate_the_weights),
    ],
)
def test_a_wrong_export_exits_1_and_leaves_nothing(
    cli, plain_run, to, plant, monkeypatch, tmp_path
):
    plant(monkeypatch)
    result = cli("export", plain_run, "--to", to, "--out", tmp_path / "out")
    assert result.status == 1
    assert "largest difference" in result.out
    assert not any(tmp_path.iterdir())


def test_a_used_folder_is_left_alone(cli, plain_run, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    for args in (["export", plain_run, "--to", "torch"], ["import", plain_run]):
        for out in (tmp_path, tmp_path / "config.json"):
            result = cli(*args, "--out", out)
            assert result.status == 2
            assert "choose an empty or new folder" in result.err
    assert [json.loads(file.read_text()) for file in tmp_path.iterdir()] == [{}]


def fill(out):
    with drafting(out) as (draft, publish):
        for name in "config.json", "model.bin", "tokenizer.json":
            (draft / name).write_text(name)
        publish()


@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_export_is_whole_or_absent_and_can_run_again(tmp_path, monkeypatch, exists):
    """A kill runs no clean-up, so it leaves the files as they are before or after some rename."""
    out, rename, moments = tmp_path / "live/out", os.rename, []
    (out if exists else out.parent).mkdir(0o700, parents=True)

    def watched(*paths):
        moments.append(shutil.copytree(out.parent, tmp_path / f"moment{len(moments)}"))
        rename(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", watched)
        fill(out)
    (killed,) = moments
    assert (killed / "out").exists() == exists and not list(killed.glob("out/*"))
    fill(killed / "out")
    for folder in out.parent, killed:
        assert [path.name for path in folder.iterdir()] == ["out"]
        assert len(list(folder.glob("out/*"))) == 3
    assert not exists or out.stat().st_mode & 0o777 == 0o700


def test_the_current_folder_and_a_link_stay_what_they_are(tmp_path, monkeypatch):
    for name in "here", "there":
        (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to("there")
    (tmp_path / "here/.unfinished/killed").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    for out in Path(), tmp_path / "link":
        fill(out)
        assert sorted(it.name for it in out.iterdir()) == [
            "config.json",
            "model.bin",
            "tokenizer.json",
        ]
    assert (tmp_path / "link").is_symlink()


def test_a_folder_that_was_filled_meanwhile_is_left_alone(cli, plain_run, monkeypatch, tmp_path):
    monkeypatch.setattr(model_card, "write", lambda *_: (tmp_path / "config.json").write_text("1"))
    assert cli("export", plain_run, "--to", "torch", "--out", tmp_path).status == 2
    assert [file.read_text() for file in tmp_path.iterdir()] == ["1"]


def test_only_ctranslate2_quantizes(cli, plain_run, tmp_path):
    result = cli("export", plain_run, "--to", "torch", "--quantization", "int8", "--out", tmp_path)
    assert result.status == 2
    assert "--to ctranslate2" in result.err


def test_a_cut_ctranslate2_file_is_named(cli, plain_run, tmp_path):
    cli("export", plain_run, "--to", "ctranslate2", "--out", tmp_path / "export")
    file = tmp_path / "export/model.bin"
    file.write_bytes(file.read_bytes()[:5000])
    result = cli("import", tmp_path / "export", "--out", tmp_path / "run")
    assert result.status == 2
    assert "model.bin is damaged" in result.err


@pytest.mark.parametrize("to", ["transformers", "ctranslate2", "torch"])
def test_an_export_keeps_to_the_output_vocabulary(cli, make_run, to, tmp_path):
    """The table is random, so the tokens left out would be as likely as any."""
    run = make_run(targets=["一"])
    assert runs.read_config(run).model.num_outputs == 320
    assert_round_trip(cli, run, to, tmp_path)
    if to == "ctranslate2":
        assert len(json.loads((tmp_path / "export/target_vocabulary.json").read_bytes())) == 320


def test_an_untied_table_keeps_the_rows_that_it_never_writes(cli, make_run, tmp_path):
    assert_round_trip(cli, make_run(targets=["一"], tie_embeddings=False), "ctranslate2", tmp_path)


def test_a_class_with_no_output_bias_keeps_to_it_in_its_search(cli, make_run, our_greedy, tmp_path):
    run = make_run(targets=["一"], **SETTINGS["t5"], scale_embeddings=False)
    assert_round_trip(cli, run, "transformers", tmp_path)
    model, tokenizer = load_stock(tmp_path / "export")
    source = tokenizer(["Good morning."], return_tensors="pt")
    banning, free = (
        model.generate(**source, num_beams=1, **lifted)[0, 1:].tolist()
        for lifted in ({}, {"suppress_tokens": [0, 1]})
    )
    assert [banning] == our_greedy(runs.load_model(run), source.input_ids.tolist())
    assert max(banning) < 320 <= max(free)


def test_an_export_whose_ban_was_lifted_imports_with_every_token(cli, make_run, tmp_path):
    model, tokenizer = load_stock(
        ft.export(make_run(targets=["一"]), "transformers", tmp_path / "a")
    )
    model.final_logits_bias.zero_()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "b")
    assert cli("import", tmp_path / "b", "--out", tmp_path / "back").status == 0
    config, _, tokenizer, *_ = runs.load_model(tmp_path / "back")
    assert (config.output_vocab_size, tokenizer.output_vocab_size) == (None, None)
