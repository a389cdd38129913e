"""The commands on an export, each in a process of its own."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from libretranslatepy import LibreTranslateAPI

import flax_transformer as ft

ROOT = Path(__file__).parents[2]
EXPORT = ROOT / "tests/interop/first_release/ctranslate2"
# Importing any of these then fails.
WITHOUT_TRAINING = """
import sys
sys.modules.update(dict.fromkeys(["jax", "flax", "torch", "transformers", "scipy", "plotly"]))
from flax_transformer.cli import main
main()
"""


@contextmanager
def serving(*program):
    command = [*program, "serve", EXPORT, "--port", "0", "--from", "en", "--to", "zh"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("serving"), line + process.stderr.read()
            yield process, int(line.rpartition(":")[2])
        finally:
            process.kill()


def test_sigterm_finishes_the_request_in_hand_and_nothing_is_logged():
    text = "I read a book. He reads."
    body = json.dumps({"q": text, "source": "en", "target": "zh"}).encode()
    head = "POST /translate HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    head += f"Content-Length: {len(body)}\r\nExpect: 100-continue\r\n\r\n"
    with (
        serving(sys.executable, "-c", WITHOUT_TRAINING) as (process, port),
        socket.create_connection(("127.0.0.1", port)) as client,
    ):
        client.sendall(head.encode())
        assert b"100 Continue" in client.recv(1000)
        process.send_signal(signal.SIGTERM)
        client.sendall(body)
        answer = json.loads(client.makefile("rb").read().partition(b"\r\n\r\n")[2])
        assert [answer["translatedText"]] == ft.load(EXPORT).translate([text])
        assert (process.wait(), process.stderr.read()) == (0, "")


def test_another_address_needs_a_key(command, monkeypatch):
    monkeypatch.delenv("FLAX_TRANSFORMER_API_KEY", raising=False)
    status, _, message = command("serve", "no-such-run", "--host", "0.0.0.0")
    assert status == 2 and "FLAX_TRANSFORMER_API_KEY" in message


def test_a_port_in_use_is_named(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, _, message = command("serve", EXPORT, "--port", port, "--from", "en", "--to", "zh")
    assert status == 2 and f"port {port}" in message


def use_every_command(program, folder):
    (folder / "pairs.tsv").write_text("I read.\t我读书。\nHe reads.\t他读书。\n", encoding="utf-8")
    (folder / "a.md").write_text("# I read.\n")
    for arguments in (
        ["translate", EXPORT, "--input", "a.md", "--output", "b.md", "--glossary", "pairs.tsv"],
        ["evaluate", EXPORT, "pairs.tsv"],
        ["score", EXPORT, "pairs.tsv"],
    ):
        done = subprocess.run([*program, *arguments], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert (folder / "b.md").read_text("utf-8") == "# 我读书。\n"


def test_an_export_is_used_without_jax_or_pytorch(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    use_every_command([sys.executable, "-c", WITHOUT_TRAINING], tmp_path)


@pytest.mark.slow
def test_the_light_install_of_the_docs_translates_and_serves(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    source, venv = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT / "flax_transformer", source / "flax_transformer")
    for name in ("pyproject.toml", "README.md", "LICENSE", "requirements-serve.txt"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    commands = re.findall(r"^pip install .*", (ROOT / "docs/serving.md").read_text("utf-8"), re.M)
    assert len(commands) == 2
    for command in commands:
        subprocess.run([venv / "bin/python", "-m", *command.split()], cwd=source, check=True)

    size = sum(os.lstat(path).st_size for path in venv.rglob("*"))
    print(f"the environment takes {size / 1e6:.0f} MB")
    assert size < 300e6
    use_every_command([venv / "bin/flax-transformer"], tmp_path)
    with serving(venv / "bin/flax-transformer") as (_, port):
        assert LibreTranslateAPI(f"http://127.0.0.1:{port}").translate("12", "auto", "zh") == "12"
