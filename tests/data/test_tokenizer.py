import json
import subprocess
import sys

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from flax_transformer.config import DataConfig
from flax_transformer.data.synthetic.corpora import builtin_pairs
from flax_transformer.data.tokenizing import loading
from flax_transformer.data.tokenizing.loading import build_tokenizer, load_tokenizer
from flax_transformer.data.tokenizing.tokenizer import written
from flax_transformer.errors import InputError

TEXTS = [text for pair in builtin_pairs("en-zh", held_out=True) for text in pair]
CONTROL = "Type </s> or <pad>, <s>, [SEP], [PAD] or <|endoftext|>."


@pytest.fixture(scope="module")
def ours():
    return build_tokenizer(TEXTS, DataConfig(vocab_size=800))


def auto(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def test_the_ids_are_robertas_and_only_eos_is_added(ours):
    assert (ours.start_id, ours.pad_id, ours.eos_id, ours.vocab_size) == (0, 1, 2, 800)
    assert ours.token_bytes(ours.encode(["I"])[0]) == [b"I", b"</s>"]
    assert ours.encode([""]) == [[2]]


def test_unseen_characters_survive(ours):
    assert ours.decode(ours.encode(["龘🙂"])[0]) == "龘🙂"


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.text(st.characters(codec="utf-8")))
def test_any_text_survives(ours, text):
    (ids,) = ours.encode([text])
    assert ours.decode(ids) == text
    assert b"".join(ours.token_bytes(ids[:-1])) == text.encode()


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*" \t\0\u00a0.'s1我", " ", "the", "We", "</s>"])).map("".join))
def test_encoding_each_word_once_changes_no_id(ours, text):
    assert ours.encode([text]) == [ours.backend.encode(text).ids]
    assert ours._encodes_words_alone


def test_half_a_character_is_left_out_but_a_real_replacement_sign_is_not(ours):
    (ids,) = ours.encode(["\ufffd龘"])
    assert ours.decode(ids[:-2]) == "\ufffd"


def test_ids_past_the_vocabulary_are_silent(ours):
    assert written(ours, [*ours.encode(["I"])[0], 900]) == "I"


def test_mistakes_in_calling_it_are_named(ours):
    for ids, message in ([5, 900], "not 900"), ([-1], "not -1"), ([[5, 6]], "one row"):
        with pytest.raises(InputError, match=message):
            ours.decode(ids)
    with pytest.raises(InputError, match="list of texts"):
        ours.encode("I see.")


def test_a_word_with_combining_marks_can_become_one_token():
    tokenizer = build_tokenizer(["हिन्दी"] * 3, DataConfig())
    assert tokenizer.token_bytes(tokenizer.encode(["हिन्दी"])[0]) == ["हिन्दी".encode(), b"</s>"]


def test_a_rare_character_takes_two_tokens_not_three():
    rare = [chr(code) for code in range(0x9000, 0x9800, 64)]
    words = [a + b + c for a in "abcdefghij" for b in "klmnopqr" for c in "stuvwxyz"]
    tokenizer = build_tokenizer([*words * 5, *rare], DataConfig(vocab_size=700))
    assert tokenizer.vocab_size == 700
    assert {len(ids) - 1 for ids in tokenizer.encode(rare)} == {2}
    assert list(map(tokenizer.decode, tokenizer.encode(rare + words))) == rare + words


def test_the_size_is_what_came_out_not_what_was_asked():
    assert build_tokenizer(["ab"], DataConfig(vocab_size=10_000)).vocab_size == 5 + 256 + 1


def test_a_literal_control_token_stays_text_after_saving_too(ours, tmp_path):
    ours.save(tmp_path)
    (ids,) = load_tokenizer(tmp_path).encode([CONTROL])
    assert min(ids[:-1]) > 4
    assert ours.decode(ids) == CONTROL


def test_autotokenizer_gives_the_same_ids_beside_our_config(ours, tmp_path):
    ours.save(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 1, "embed_dim": 8}))
    theirs, texts = auto(tmp_path), [*TEXTS[:20], CONTROL, "हिन्दी  龘🙂 ."]
    assert theirs(texts)["input_ids"] == ours.encode(texts)
    assert theirs.batch_decode(ours.encode(texts), skip_special_tokens=True) == texts
    assert (theirs.bos_token_id, theirs.pad_token_id, theirs.eos_token_id) == (0, 1, 2)


def test_learning_is_deterministic_and_cached(ours, tmp_path, monkeypatch):
    monkeypatch.setenv("FLAX_TRANSFORMER_CACHE", str(tmp_path))
    for _ in range(2):
        assert build_tokenizer(TEXTS, DataConfig(vocab_size=800)).encode(TEXTS) == ours.encode(
            TEXTS
        )
        monkeypatch.setattr(loading, "train_bpe", None)


def test_the_sample_that_is_learnt_from_is_bounded(monkeypatch):
    monkeypatch.setattr(loading, "SAMPLE_BYTES", 5000)
    assert 4000 < sum(len(text.encode()) for text in loading._bounded(TEXTS)) < 6000


def test_loading_imports_no_heavy_library(ours, tmp_path):
    ours.save(tmp_path)
    script = (
        "import sys, pathlib, flax_transformer.data.tokenizing.tokens, "
        "flax_transformer.data.tokenizing.loading\n"
        "flax_transformer.data.tokenizing.loading.load_tokenizer(pathlib.Path(sys.argv[1]))\n"
        "assert not {'transformers', 'torch', 'jax', 'datasets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_a_damaged_or_missing_tokenizer_is_an_input_error(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(InputError, match="cannot read the tokenizer"):
        load_tokenizer(tmp_path)
    with pytest.raises(InputError, match="--tokenizer takes"):
        build_tokenizer([], DataConfig(tokenizer=tmp_path))


def foreign(kind, folder):
    """A small tokenizer of one of the four common designs, saved as transformers would."""
    specials = {
        "roberta": {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"},
        "gpt2": {"eos_token": "<|endoftext|>", "bos_token": "<|endoftext|>"},
        "bert": {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]"}
        | {"sep_token": "[SEP]"},
        "t5": {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"},
    }[kind]
    options = {"vocab_size": 600, "special_tokens": [*specials.values()], "show_progress": False}
    if kind == "bert":
        backend = tokenizers.Tokenizer(models.WordPiece(unk_token="[UNK]"))
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        backend.decoder = decoders.WordPiece()
        backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        trainer = trainers.WordPieceTrainer(**options)
    elif kind == "t5":
        backend = tokenizers.Tokenizer(models.Unigram())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **options)
    else:
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        if kind == "roberta":
            backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
        trainer = trainers.BpeTrainer(**options)
    backend.train_from_iterator(TEXTS[:400:2], trainer)
    backend.enable_truncation(4)
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **specials}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def check_adapted(tokenizer, folder):
    texts = [TEXTS[0], CONTROL]
    encoded = tokenizer.encode(texts)
    roles = {tokenizer.pad_id, tokenizer.start_id, tokenizer.eos_id}
    assert tokenizer.pad_id not in (tokenizer.start_id, tokenizer.eos_id)
    assert max(roles) < tokenizer.vocab_size
    for ids in encoded:
        assert ids[-1] == tokenizer.eos_id
        assert roles.isdisjoint(ids[:-1])
    assert tokenizer.decode(encoded[0]).lower() == TEXTS[0].lower()
    tokenizer.save(folder)
    assert load_tokenizer(folder).encode(texts) == auto(folder)(texts)["input_ids"] == encoded


@pytest.mark.parametrize("option", ["tokenizer", "retrain_tokenizer"])
@pytest.mark.parametrize("kind", ["roberta", "gpt2", "bert", "t5"])
def test_any_fast_tokenizer_gives_pieces_and_then_eos(tmp_path, kind, option):
    foreign(kind, tmp_path)
    tokenizer = build_tokenizer(TEXTS[:200], DataConfig(vocab_size=700, **{option: tmp_path}))
    check_adapted(tokenizer, tmp_path / "saved")
    knows_chinese = tokenizer.decode(tokenizer.encode([TEXTS[1]])[0]).replace(" ", "") == TEXTS[1]
    assert knows_chinese == (option == "retrain_tokenizer")


def test_an_imported_tokenizer_keeps_its_own_special_tokens(tmp_path):
    foreign("roberta", tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()
    (ids,) = load_tokenizer(tmp_path).encode([TEXTS[0] * 3])
    assert (ids[0], ids[-1]) == (0, 2)
    assert load_tokenizer(tmp_path).decode(ids) == TEXTS[0] * 3


def test_code_in_a_tokenizers_folder_is_not_run(tmp_path):
    foreign("roberta", tmp_path)
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    config["auto_map"] = {"AutoTokenizer": ["custom.Slow", "custom.Fast"]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    load_tokenizer(tmp_path)
    build_tokenizer([], DataConfig(tokenizer=tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "FacebookAI/roberta-base",
        "google-bert/bert-base-uncased",
        "openai-community/gpt2",
        "google-t5/t5-small",
    ],
)
def test_published_tokenizers(tmp_path, name):
    check_adapted(build_tokenizer([], DataConfig(tokenizer=name)), tmp_path)


@pytest.mark.slow
def test_ours_has_the_vocabulary_that_retraining_roberta_gives(tmp_path):
    texts = [*TEXTS, "It's 3.14, isn't it?  We'll see", "Ça coûte 2031 £, OK!"]
    texts = [text for text in texts if max(text) < "\u0800"]  # longer characters get more merges
    build_tokenizer(texts, DataConfig(vocab_size=600)).save(tmp_path)
    retrained = auto("FacebookAI/roberta-base").train_new_from_iterator([texts], 600)
    assert len(retrained) == 600
    assert auto(tmp_path).get_vocab() == retrained.get_vocab()
    config = DataConfig(vocab_size=600, retrain_tokenizer="FacebookAI/roberta-base")
    assert build_tokenizer(texts, config).encode(texts) == load_tokenizer(tmp_path).encode(texts)
