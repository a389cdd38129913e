import json
import shutil
from fractions import Fraction

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from flax_transformer import runs
from flax_transformer.interop import families

PAIRS = [("Good morning.", "早上好。"), ("I read a book.", "我读书。")]
# transformers' search, with only what a run keeps.
GREEDY = {"num_beams": 1, "forced_eos_token_id": None, "max_length": 41}


@pytest.fixture(scope="module")
def marian(make_marian):
    return make_marian()


@pytest.fixture(scope="module")
def bart(make_bart):
    return make_bart()


@pytest.fixture
def bart_folder(bart, tmp_path):
    return shutil.copytree(bart[0], tmp_path / "checkpoint")


@pytest.fixture
def imported(cli, tmp_path):
    def run(folder, name="run"):
        result = cli("import", folder, "--out", tmp_path / name)
        assert result.status == 0, result
        assert result.out == f"{tmp_path / name}\n"
        return tmp_path / name

    return run


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def test_marian_keeps_its_logits_tokens_and_fixed_positions(marian, imported, assert_same_model):
    folder, model, tokenizer = marian
    run = imported(folder)
    assert_same_model(run, model, tokenizer, [*PAIRS, (">>cmn<< I read.", "我")], **GREEDY)
    config, search, _ = runs.read_config(run)
    assert (config.positions, config.tie_embeddings, config.output_bias) == (
        "sinusoidal",
        True,
        True,
    )
    assert config.start_id == config.pad_id and search.renormalize


def test_marian_with_separate_vocabularies(cli, make_marian, imported, assert_same_model, tmp_path):
    folder, model, tokenizer = make_marian(separate=True)
    run = imported(folder)
    assert_same_model(run, model, tokenizer, PAIRS, **GREEDY)
    config = runs.read_config(run).model
    assert config.src_vocab_size != config.tgt_vocab_size
    for to in ("transformers", "ctranslate2"):
        assert cli("export", run, "--to", to, "--out", tmp_path / to).status == 0


def test_two_tables_of_one_size_stay_two(make_marian, imported, assert_same_model):
    folder, model, tokenizer = make_marian(share_encoder_decoder_embeddings=False)
    assert_same_model(imported(folder), model, tokenizer, PAIRS, greedy=False)


def test_bart_keeps_its_logits_tokens_and_forced_first_token(bart, imported, assert_same_model):
    folder, model, tokenizer = bart
    run = imported(folder)
    assert_same_model(run, model, tokenizer, PAIRS, **GREEDY, suppress_tokens=[1])
    config, search, _ = runs.read_config(run)
    assert (config.start_id, search.forced_first_id, config.positions) == (2, 0, "learned")


def as_bin(folder, model):
    (folder / "model.safetensors").unlink()
    extra = {"model.encoder.version": torch.tensor([2.0])}
    torch.save(model.state_dict() | extra, folder / "pytorch_model.bin")


def as_shards(folder, model):
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="10KB")
    assert len(list(folder.glob("*.safetensors"))) > 1


def without_prefix(folder, model):
    edit_tensors(folder, lambda all: {name.removeprefix("model."): it for name, it in all.items()})


def with_the_tied_table_under_another_name(folder, model):
    other = "decoder.embed_tokens"
    edit_tensors(
        folder, lambda all: {name.replace("shared", other): it for name, it in all.items()}
    )


def with_generation_settings_in_the_config(folder, model):
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", force_bos_token_to_be_generated=True, num_beams=4)


def with_custom_code(folder, model):
    (folder / "custom.py").write_text("raise RuntimeError('the folder ran code')")
    (folder / "custom_generate").mkdir()
    shutil.copy(folder / "custom.py", folder / "custom_generate/generate.py")
    names = ("AutoConfig", "AutoModelForSeq2SeqLM")
    edit_json(folder / "config.json", auto_map=dict.fromkeys(names, "custom.Custom"))
    settings = {"auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize(
    "store",
    [
        as_bin,
        as_shards,
        without_prefix,
        with_the_tied_table_under_another_name,
        with_generation_settings_in_the_config,
        with_custom_code,
    ],
)
def test_how_a_checkpoint_is_stored_does_not_matter(bart, bart_folder, imported, store):
    expected = imported(bart_folder, "expected")
    store(bart_folder, bart[1])
    run = imported(bart_folder)
    for name in (runs.CONFIG, runs.WEIGHTS):
        assert (run / name).read_bytes() == (expected / name).read_bytes()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_widened_exactly(bart, bart_folder, imported, dtype):
    edit_tensors(bart_folder, lambda all: {name: it.to(dtype) for name, it in all.items()})
    table = runs.load_model(imported(bart_folder)).params["tgt_embedding"]["embedding"]
    np.testing.assert_array_equal(table, bart[1].lm_head.weight.detach().to(dtype).float())


def test_pegasus_needs_no_position_tables_in_its_file(cli, plain_run, imported, tmp_path):
    cli("export", plain_run, "--to", "transformers", "--out", tmp_path / "export")
    edit_tensors(tmp_path / "export", lambda all: {n: all[n] for n in all if "positions" not in n})
    back, original = (
        load_file(it / runs.WEIGHTS) for it in (imported(tmp_path / "export"), plain_run)
    )
    torch.testing.assert_close(back, original, rtol=0, atol=0)


def test_an_untied_output_beside_one_shared_table(bart_folder, imported):
    edit_json(bart_folder / "config.json", tie_word_embeddings=False)
    edit_tensors(bart_folder, lambda all: all | {"lm_head.weight": -all["model.shared.weight"]})
    params = runs.load_model(imported(bart_folder)).params
    source, target, output = (
        params[f"{it}_embedding"]["embedding"] for it in ("src", "tgt", "output")
    )
    np.testing.assert_array_equal(source, target)
    np.testing.assert_array_equal(source, -output)


@pytest.mark.parametrize("separate", [False, True])
def test_marians_junk_head_is_dropped(make_marian, imported, assert_same_model, separate):
    folder, model, tokenizer = make_marian(separate=separate)
    junk = torch.randn(model.lm_head.weight.shape, generator=torch.Generator().manual_seed(1))
    table = {"model.decoder.embed_tokens.weight": model.lm_head.weight.detach().clone()}
    edit_tensors(folder, lambda all: all | table | {"lm_head.weight": junk})
    run = imported(folder)
    assert runs.read_config(run).model.tie_embeddings
    assert_same_model(run, model, tokenizer, PAIRS, greedy=False)


def test_flan_t5s_own_head_is_kept_though_its_config_ties_it(make_t5, imported):
    folder, model, _ = make_t5(feed_forward_proj="gated-gelu", tie_word_embeddings=False)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    table = runs.load_model(imported(folder)).params["output_embedding"]["embedding"]
    np.testing.assert_array_equal(table, model.lm_head.weight.detach())


def test_generation_settings_that_are_left_behind_are_listed(cli, marian, tmp_path):
    message = cli("import", marian[0], "--out", tmp_path).err
    assert "does not keep: forced_eos_token_id=0\n" in message


FC1 = "model.encoder.layers.0.fc1.weight"


def test_marian_is_taken_for_a_translator_of_its_languages(marian, imported, tmp_path):
    folder = shutil.copytree(marian[0], tmp_path / "marian")
    edit_json(folder / "tokenizer_config.json", source_lang="deu", target_lang="en")
    config = runs.read_config(imported(folder)).text
    assert (config.translates, config.language_pair) == (True, "de:en")


def test_bart_is_not_taken_for_a_translator(bart, imported):
    assert not runs.read_config(imported(bart[0])).text.translates


def setting(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def tensors(edit):
    return lambda folder: edit_tensors(folder, edit)


def with_an_object_in_a_bin(folder):
    (folder / "model.safetensors").unlink()
    torch.save({FC1: Fraction(1, 2)}, folder / "pytorch_model.bin")


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (setting(model_type="led"), "model_type 'led'"),
        (setting(activation_function="mish"), "activation_function 'mish'"),
        (setting(decoder_ffn_dim=24), "decoder_ffn_dim 24"),
        (setting(d_model="wide"), "d_model"),
        (setting(vocab_size=100), "but the model has 100"),
        (
            tensors(lambda all: {name: all[name] for name in all if name != FC1}),
            f"{FC1} is missing",
        ),
        (tensors(lambda all: all | {"head.weight": torch.ones(2)}), "head.weight is extra"),
        (tensors(lambda all: all | {FC1: torch.ones(12, 20)}), f"{FC1} has shape (12, 20)"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "model.safetensors"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no weights"),
        (lambda folder: (folder / "merges.txt").unlink(), "has no tokenizer"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (shutil.rmtree, "there is no folder"),
        (with_an_object_in_a_bin, "holds more than tensors"),
    ],
)
def test_a_bad_checkpoint_is_named_and_leaves_no_run(cli, bart_folder, damage, named, tmp_path):
    damage(bart_folder)
    result = cli("import", bart_folder, "--out", tmp_path / "run")
    assert result.status == 2
    assert named in result.err
    assert not (tmp_path / "run").exists()


def test_a_wrong_import_exits_1_and_leaves_no_run(cli, bart, monkeypatch, tmp_path):
    monkeypatch.setitem(families.BART.modules, "cross_attention.key", "encoder_attn.v_proj")
    monkeypatch.setitem(families.BART.modules, "cross_attention.value", "encoder_attn.k_proj")
    assert cli("import", bart[0], "--out", tmp_path / "run").status == 1
    assert not (tmp_path / "run").exists()


def test_a_run_is_not_imported(cli, plain_run, tmp_path):
    for folder in (plain_run, plain_run / "model"):
        result = cli("import", folder, "--out", tmp_path)
        assert result.status == 2
        assert "already" in result.err


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["marian", "bart"])
def test_an_import_is_a_run_like_any_other(cli, imported, kind, request, tiny_corpus, tmp_path):
    run, tuned = imported(request.getfixturevalue(kind)[0]), tmp_path / "tuned"
    commands = [
        ["translate", run, "Good morning."],
        ["attention", run, "Good morning.", "--out", tmp_path / "attention.html"],
        ["train", "--init-from", run, "--data", tiny_corpus, "--steps", 30, "--out", tuned],
        ["report", run, tuned, "--out", tmp_path / "report.html"],
        ["export", tuned, "--to", "transformers", "--out", tmp_path / "transformers"],
        ["export", tuned, "--to", "ctranslate2", "--out", tmp_path / "ctranslate2"],
    ]
    for command in commands:
        result = cli(*command)
        assert result.status == 0, (command, result)
    losses = [row["loss"] for row in runs.read_metrics(tuned)]
    assert np.mean(losses[-5:]) < np.mean(losses[:5])
    before, after = runs.load_model(run), runs.load_model(tuned)
    assert after.tokenizer.encode(PAIRS[0]) == before.tokenizer.encode(PAIRS[0])
    assert after.config.start_id == before.config.start_id


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["marian", "bart"])
def test_an_import_agrees_with_the_twin(cli, imported, kind, request):
    result = cli("compare", imported(request.getfixturevalue(kind)[0]))
    assert result.status == 0, result


@pytest.mark.slow
def test_bart_large_cnn_gives_transformers_logits_and_greedy_text(imported, assert_same_model):
    name = "facebook/bart-large-cnn"
    run = imported(name)
    articles = [
        (
            "The town council voted on Tuesday to rebuild the old stone bridge, which has been "
            "closed since a flood damaged two of its arches last spring. Work will begin in March "
            "and should take eighteen months. Until then, a ferry will cross the river every hour.",
            "The council voted to rebuild the bridge.",
        ),
        (
            "Astronomers have found a small, rocky planet circling a nearby star. It is too hot "
            "for liquid water, they said, but close enough to study in detail.",
            "A rocky planet was found.",
        ),
    ]
    model, tokenizer = (
        AutoModelForSeq2SeqLM.from_pretrained(name),
        AutoTokenizer.from_pretrained(name),
    )
    plain = GREEDY | {"min_length": 0, "no_repeat_ngram_size": 0, "max_length": 200}
    assert_same_model(run, model, tokenizer, articles, 1e-4, **plain)
