"""What commands write never replaces an input, and is no more public than one."""

import shutil

import pytest

import flax_transformer as ft

PAIRS = [(f"the cat {n}", f"猫{n}") for n in range(4)]


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "pairs.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in PAIRS), "utf-8")
    return tmp_path / "pairs.tsv"


@pytest.mark.parametrize("lost", ["terms.tsv", "run/model/config.json"])
def test_no_output_replaces_the_glossary_or_the_model(command, tiny_run, corpus, tmp_path, lost):
    run, terms = shutil.copytree(tiny_run, tmp_path / "run"), tmp_path / "terms.tsv"
    terms.write_text("tea\t茶\n", "utf-8")
    before = (tmp_path / lost).read_bytes()
    for words in (
        ["translate", run, "--input", corpus, "--output"],
        ["evaluate", run, corpus, "--hypotheses"],
    ):
        status, _, said = command(*words, tmp_path / lost, "--glossary", terms)
        assert status == 2 and "is an input" in said
    assert (tmp_path / lost).read_bytes() == before


def test_what_is_made_from_a_private_corpus_is_private(command, tiny_run, corpus, tmp_path):
    corpus.chmod(0o600)
    made = [tmp_path / name for name in ("kept.tsv", "dropped.tsv", "translations.txt")]
    ft.clean(corpus, out=made[0], rejected=made[1])
    assert command("evaluate", tiny_run, corpus, "--hypotheses", made[2])[0] == 0
    assert [path.stat().st_mode & 0o777 for path in made] == [0o600] * 3
