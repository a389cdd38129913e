import json
import math
import unicodedata
from random import Random

import pytest
import sacrebleu
from sacrebleu.significance import PairedTest

import flax_transformer as ft
from flax_transformer.data.synthetic.corpora import builtin_pairs
from flax_transformer.text.bleu import evaluate

PAIRS = builtin_pairs("en-zh", held_out=True)[:60]
REFERENCES = [source for source, _ in PAIRS]


def spoilt(share, seed):
    random = Random(seed)
    words = ([word for word in text.split() if random.random() > share] for text in REFERENCES)
    return list(map(" ".join, words))


def test_the_interval_chrf_and_paired_test_are_sacrebleus():
    ours, theirs = spoilt(0.2, 0), spoilt(0.25, 1)
    found = evaluate(ours, REFERENCES, theirs)
    low, high = found.bleu_interval
    score = sacrebleu.BLEU().corpus_score(ours, [REFERENCES], n_bootstrap=1000)
    assert f"± {(high - low) / 2:.1f})" in score.format(width=1) and low < score.score < high
    assert found.chrf_plus_plus == sacrebleu.corpus_chrf(ours, [REFERENCES], word_order=2).score
    test = PairedTest([("a", theirs), ("b", ours)], {"": sacrebleu.BLEU()}, [REFERENCES], "bs")
    assert found.p_value == test()[1]["BLEU"][1].p_value > 0.01
    assert evaluate(ours, REFERENCES, spoilt(0.6, 1)).p_value < 0.01
    assert evaluate(ours, REFERENCES, ours).p_value == 1


def test_unicode_forms_score_as_equal():
    composed, decomposed = (unicodedata.normalize(f, "Él está allí ya.") for f in ("NFC", "NFD"))
    found = evaluate([composed, decomposed], [decomposed, composed])
    assert (found.bleu, found.chrf, found.exact) == pytest.approx((100, 100, 1))


@pytest.mark.parametrize(
    ("text", "caveat"),
    [
        ("a dog runs .", "tokenized"),
        ("나는 학생입니다.", "ko-mecab"),
        ("私は学生です。", "ja-mecab"),
    ],
)
def test_a_score_that_compares_with_no_other_says_so(text, caveat, capsys):
    evaluate([text] * 3, [text] * 3)
    assert caveat in capsys.readouterr().err
    evaluate(["A dog runs.", "我是学生。"], ["A dog runs.", "我是学生。"])
    assert not capsys.readouterr().err


@pytest.fixture
def holed(tmp_path):
    """Lines 2 and 5 have no pair, and line 4 is too long to score."""
    first, third = map("\t".join, PAIRS[:2])
    lines = [first, "Alone.\t", third, "Hi.\t" + "龘" * 300, "\t好。"]
    (tmp_path / "holed.tsv").write_text("\n".join(lines) + "\n", "utf-8")
    return tmp_path / "holed.tsv"


def test_hypotheses_keep_the_lines_of_the_corpus(command, tiny_run, holed, tmp_path):
    options = "--hypotheses", tmp_path / "out.txt", "--against", tiny_run, "--json"
    result = json.loads(command("evaluate", tiny_run, holed, *options)[1])
    expected = ft.load(tiny_run).translate([PAIRS[0][0], "", PAIRS[1][0], "Hi.", ""])
    assert (tmp_path / "out.txt").read_text("utf-8").splitlines() == expected
    assert (result["pairs"], result["p_value"], result["against_bleu"]) == (3, 1, result["bleu"])
    assert result["bleu_interval"][0] <= result["bleu"] <= result["bleu_interval"][1]
    assert "p = 1.000" in command("evaluate", tiny_run, holed, "--against", tiny_run)[1]


def test_score_prints_a_line_for_each_pair_in_order(command, tiny_run, holed):
    status, output, message = command("score", tiny_run, holed)
    rows, translator = list(map(json.loads, output.splitlines())), ft.load(tiny_run)
    first, third = translator.score(PAIRS[:2])
    assert status == 0 and "pair 4" in message and -math.inf < first < 0
    assert [row["log_prob"] for row in rows] == pytest.approx([first, None, third, None, None])
    assert [row["line"] for row in rows] == [1, 2, 3, 4, 5]
    assert rows[0]["tokens"] == len(translator.tokenizer.encode([PAIRS[0][1]])[0])
