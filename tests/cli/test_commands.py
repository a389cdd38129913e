import io
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import sacrebleu
import typer

import flax_transformer as ft
from flax_transformer.cli import app
from flax_transformer.errors import require
from flax_transformer.runs import read_metrics

ROOT = Path(__file__).parents[2]


def test_help_loads_nothing_heavy():
    script = (
        "import atexit, sys; atexit.register(lambda: print('loaded:', *sys.modules));"
        "from flax_transformer.cli import main; main(['train', '--help'])"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    text, modules = output.split("loaded:")
    assert "--minutes" in text
    assert not {"jax", "torch", "transformers", "datasets", "plotly"} & set(modules.split())


def test_training_learns_and_leaves_a_whole_folder(tiny_run):
    rows = read_metrics(tiny_run)
    assert {"step", "loss", "lr", "pairs", "tokens", "seconds"} <= rows[0].keys()
    assert rows[-1]["loss"] < 0.6 * rows[0]["loss"]
    assert [row["step"] for row in rows if "bleu" in row] == [100, 200]
    assert (tiny_run / "report.html").is_file()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_line_n_out_belongs_to_line_n_in(command, tiny_run, tmp_path, monkeypatch, encoding):
    lines = ["He has a dog.", "", "She\rsings\u2028now."]
    content = "\r\n".join(lines).encode(encoding)
    expected = "".join(f"{line}\n" for line in ft.load(tiny_run).translate(lines))
    (tmp_path / "in.txt").write_bytes(content)
    assert command("translate", tiny_run, "--input", tmp_path / "in.txt")[:2] == (0, expected)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(content))))
    assert command("translate", tiny_run)[:2] == (0, expected)


def test_n_best_gives_json_lines_best_first(command, tiny_run):
    _, output, _ = command("translate", tiny_run, "He has a dog.", "--n-best", 5)
    found = json.loads(output)["translations"]
    scores = [each["score"] for each in found]
    assert len(scores) == 5
    assert scores == sorted(scores, reverse=True)
    assert [found[0]["text"]] == ft.load(tiny_run).translate(["He has a dog."], beam=5)


def test_translations_are_utf_8_in_any_locale(command, tiny_run, monkeypatch):
    (expected,) = ft.load(tiny_run).translate(["He has a dog."])
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert command("translate", tiny_run, "He has a dog.")[0] == 0
    assert sys.stdout.buffer.getvalue().decode().strip() == expected
    assert not expected.isascii()


def test_evaluate_scores_the_translations_that_it_writes(command, tiny_run, tiny_corpus, tmp_path):
    lines = tiny_corpus.read_text("utf-8").splitlines()[:16]
    test, written = tmp_path / "test.tsv", tmp_path / "out.txt"
    test.write_text("\n".join(lines), "utf-8")
    options = "--beam", 1, "--hypotheses", written, "--json"
    result = json.loads(command("evaluate", tiny_run, test, *options)[1])
    found, wanted = written.read_text("utf-8").splitlines(), [s.split("\t")[1] for s in lines]
    assert result["bleu"] == sacrebleu.corpus_bleu(found, [wanted], tokenize="zh").score > 0
    assert result["chrf"] == sacrebleu.corpus_chrf(found, [wanted]).score
    assert result["pairs"] == 16


def test_bad_input_is_one_message_and_status_2(command, tiny_run, tiny_corpus, tmp_path):
    (tmp_path / "latin.txt").write_bytes(b"caf\xe9\n")
    (tmp_path / "cut.txt").write_bytes("Hi.\n".encode("utf-16")[:-1])
    for arguments, cause in [
        (["train", "--embed-dim", 30, "--num-heads", 4, "--out", tmp_path / "run"], "divide"),
        (["train", "--preset", "huge"], "tutorial"),
        (["train", "--resume"], "--out"),
        (["translate", tmp_path / "nowhere", "Hi"], "does not exist"),
        (["translate", tiny_run, "--input", tmp_path / "none.txt"], "none.txt"),
        (["translate", tiny_run, "--input", tmp_path / "latin.txt"], "line 1"),
        (["translate", tiny_run, "--input", tmp_path / "cut.txt"], "UTF-16"),
        (["translate", tiny_run, "Hi", "--beam", 2, "--n-best", 3], "--beam"),
        (["translate", tiny_run, "Hi", "--beam", 10**20], "--beam"),
        (["translate", tiny_run, "Hi", "--beam", 100_000], "out of memory: this needs"),
        (["train", "--embed-dim", 10**20], "--embed-dim"),
        (["evaluate", tiny_run, tiny_corpus, "--hypotheses", tiny_corpus], "is an input"),
    ]:
        status, output, message = command(*arguments)
        assert (status, output, message.count("\n")) == (2, "", 1)
        assert cause in message
    assert not (tmp_path / "run").exists()


def test_hypotheses_never_replace_the_corpus_or_the_run(command, tiny_run, tiny_corpus, tmp_path):
    run, archive = shutil.copytree(tiny_run, tmp_path / "run"), tmp_path / "c.zip"
    with zipfile.ZipFile(archive, "w") as file:
        file.write(tiny_corpus, "test.tsv")
    (tmp_path / "link").hardlink_to(archive)
    for victim in (archive, tmp_path / "link", run / "model/model.safetensors", run / "run.json"):
        before = victim.read_bytes()
        assert command("evaluate", run, f"{archive}#test.tsv", "--hypotheses", victim)[0] == 2
        assert victim.read_bytes() == before


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_scores_are_printed_even_if_the_hypotheses_find_no_space(command, tiny_run, tmp_path):
    (tmp_path / "a.tsv").write_text("He has a dog.\t他有一只狗。\n", "utf-8")
    options = "--beam", 1, "--hypotheses", "/dev/full"
    status, output, message = command("evaluate", tiny_run, tmp_path / "a.tsv", *options)
    assert status == 2 and "BLEU" in output
    assert "/dev/full: No space left" in message


def test_the_version_is_the_packages(command):
    assert command("--version")[:2] == (0, f"flax-transformer {ft.__version__}\n")


def test_help_cuts_no_summary_and_hides_no_option(command):
    summaries = " ".join(command("--help")[1].split())
    for name, each in typer.main.get_command(app).commands.items():
        assert each.help.splitlines()[0] in summaries
        text = command(name, "--help")[1]
        flags = [flag for option in each.params for flag in option.opts if flag.startswith("-")]
        assert all(f"  {flag} " in text for flag in flags)
    first_panel = command("train", "--help")[1].split("Usual options:")[1].split("\n\n")[0]
    assert first_panel.count("\n  --") == 12 and "[default: 0]" in first_panel


@pytest.mark.parametrize("arguments", [["train", "--help"], ["trace"], ["plan", "--params", "7B"]])
def test_a_windows_code_page_breaks_no_command(command, monkeypatch, arguments):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert command(*arguments)[0] == 0
    sys.stdout.flush()
    assert sys.stdout.buffer.getvalue()


def test_an_install_hint_holds_in_any_folder(monkeypatch):
    with pytest.raises(ft.InputError, match=r'pip install "flax-transformer\[torch\]"'):
        require("absent", "this", "torch")
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [])  # a bare checkout
    with pytest.raises(ft.InputError, match=r"pip install absent$"):
        require("absent", "this", "torch")


@pytest.mark.parametrize("between", ["", "\r"])
def test_records_that_share_a_line_are_scored_apart(command, tiny_run, tmp_path, between):
    first, *rest = (json.dumps({"source": f"a cat {n}", "target": f"猫{n}"}) for n in range(4))
    (tmp_path / "odd.jsonl").write_text(f"{first}\n{between.join(rest)}", newline="")
    (tmp_path / "clean.jsonl").write_text("\n".join([first, *rest]))
    odd, clean = (command("score", tiny_run, tmp_path / f"{it}.jsonl") for it in ("odd", "clean"))
    assert odd[:2] == clean[:2] and clean[1].count("log_prob") == 4


def test_validation_pairs_alone_do_not_start_the_synthetic_job(command, tiny_corpus, tmp_path):
    status, _, said = command("train", "--valid", tiny_corpus, "--out", tmp_path / "run")
    assert status == 2 and "--valid needs the pairs to train on" in said
