import shutil

import pytest
from transformers import AutoTokenizer

from flax_transformer import InputError
from flax_transformer.data.tokenizing.loading import load_tokenizer

ODD = [
    "",
    "  two  spaces ",
    "龘🙂 unseen",
    ">>cmn<< I read.",
    ">>xyz<<I read.",
    ">> no code",
    "ｆｕｌｌ",
]


@pytest.fixture(scope="module", params=[False, True], ids=["shared", "separate"])
def checkpoint(request, make_marian):
    folder, _, tokenizer = make_marian(separate=request.param)
    return folder, tokenizer


def test_ids_and_text_are_those_of_transformers(checkpoint, pairs):
    folder, theirs = checkpoint
    ours, texts = load_tokenizer(folder), [*ODD, *(text for pair in pairs[:30] for text in pair)]
    assert ours.encode(texts) == theirs(texts).input_ids
    labels = ours.encode(texts, target=True)
    assert labels == theirs(text_target=texts).input_ids
    assert [ours.decode(ids) for ids in labels] == theirs.batch_decode(
        labels, skip_special_tokens=True
    )


def test_a_literal_control_token_stays_text_after_saving_too(checkpoint, tmp_path):
    ours, text = load_tokenizer(checkpoint[0]), "I </s> read <pad> it"
    (ids,) = ours.encode([text])
    assert ids.count(ours.eos_id) == 1
    assert ours.pad_id not in ids
    ours.save(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).encode(text) == ids
    assert load_tokenizer(tmp_path).encode([text], target=True) == ours.encode([text], target=True)


def test_token_bytes_spell_each_side(checkpoint, pairs):
    ours = load_tokenizer(checkpoint[0])
    for target, text in enumerate(pairs[0]):
        text = text[:4]
        (ids,) = ours.encode([text], bool(target))
        assert b"".join(ours.token_bytes(ids, bool(target))).decode() == f" {text.strip()}</s>"


@pytest.mark.parametrize("name", ["target.spm", "vocab.json"])
def test_a_damaged_file_is_named(checkpoint, name, tmp_path):
    folder = shutil.copytree(checkpoint[0], tmp_path / "copy")
    (folder / name).write_bytes(b"version https://git-lfs")
    with pytest.raises(InputError, match=name):
        load_tokenizer(folder)
