"""`flax-transformer data`"""

import json
from pathlib import Path

import pytest

from flax_transformer.cli import main
from tests.data.samples import PAIRS, raw
from tests.jobs.making import job_for

CASES = Path(__file__).parent / "cases"
EXPECTED = [
    pytest.param(file.parent, source, expected, id=source)
    for file in sorted(CASES.rglob("expected.json"))
    for source, expected in json.loads(file.read_bytes()).items()
]


@pytest.fixture
def data(capsys):
    def data(*arguments):
        with pytest.raises(SystemExit) as end:
            main(["data", *map(str, arguments)])
        return end.value.code, *capsys.readouterr()

    return data


@pytest.fixture
def messy(tmp_path):
    odd = [("Leer.", ""), PAIRS[0], (" ".join(map(str, range(400))), "Des nombres.")]
    (tmp_path / "a.tsv").write_text(raw([("de", "fr"), *PAIRS, *odd]), encoding="utf-8")
    return tmp_path / "a.tsv"


@pytest.mark.parametrize(("folder", "source", "expected"), EXPECTED)
def test_each_case_gives_its_expected_result(data, monkeypatch, folder, source, expected):
    monkeypatch.chdir(folder)
    status, out, err = data(source, "--dump", *expected.get("args", []))
    words = expected.get("error_naming") or expected.get("or_error_naming")
    if words and (status or "pairs" not in expected):
        assert (status, out) == (2, "")
        assert all(word in err for word in words)
    elif (words := expected.get("or_warning_naming")) and "warning: the" in err:
        assert status == 0
        assert all(word in err.partition("warning:")[2].split("\n")[0] for word in words)
    else:
        pairs = [[" ".join(it.split()) for it in json.loads(line)] for line in out.splitlines()]
        assert (status, pairs) == (0, expected["pairs"])


def test_json_accounts_for_every_pair(data, messy):
    facts = json.loads(data(messy, "--json", "--drop-duplicates")[1])
    assert (facts["read"], facts["kept"], facts["training"], facts["validation"]) == (8, 5, 4, 1)
    assert facts["dropped"] == {"empty side": 1, "duplicate": 1, "too long": 1}
    assert [places[0]["number"] for places in facts["first_dropped"].values()] == [7, 8, 9]


def test_it_says_that_training_will_refuse_a_corpus_that_loses_most_pairs(data, messy):
    status, _, err = data(messy, "--max-length", 3)
    assert status == 0 and "`train` will refuse this" in err and "--max-length" in err


def test_a_dump_holds_the_pairs_that_fit(data, messy):
    assert len(data(messy, "--dump")[1].splitlines()) == 6
    assert len(data(messy, "--dump", "--max-length", 2000)[1].splitlines()) == 7


def test_the_summary_is_the_one_that_training_prints(data, messy):
    summary = "\n".join(job_for(str(messy)).corpus.usable.summary.lines())
    assert "too long: 1 (line 9)" in summary
    out = data(messy)[1]
    assert out.startswith(summary)
    assert all(word in out for word in ("tabs", "UTF-8", "1 (de) → 2 (fr)", "median", "samples"))


def test_text_cannot_steer_the_terminal(data, tmp_path):
    (tmp_path / "a.tsv").write_text("\x1b[2J[bold]Ja.\tOui.\n")
    out = data(tmp_path / "a.tsv")[1]
    assert "\\x1b[2J[bold]Ja." in out
    assert "\x1b" not in out
