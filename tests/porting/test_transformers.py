"""The Flax twins that transformers 4.57 ships: right ones pass, and faulty ones are explained."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.porting.families import FAMILIES, FAULTS, PRETRAINED

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PACKAGES = ["transformers==4.57.*", "huggingface-hub<1", "tokenizers<0.23"]
RIGHT = list(FAMILIES)
RIGHT += [f"{family}, left" for family, row in FAMILIES.items() if row[1] in ("text", "pair")]
RIGHT += [f"{family}, nameless" for family in ("bert", "llama", "t5", "wav2vec2")]
RIGHT += [f"{family}, module" for family in ("gpt2", "marian", "resnet")]
RIGHT += [f"{family}, left, eager" for family in ("gpt2", "llama", "bart")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a case in a process that has the last transformers with Flax models on its path."""
    folder = tmp_path_factory.mktemp("transformers")
    install = ["pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", folder]
    subprocess.run([sys.executable, "-m", *install, *PACKAGES], check=True)
    with subprocess.Popen(
        [sys.executable, "-m", "tests.porting.families"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [folder, ROOT]))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def ask(case):
            print(case, file=process.stdin, flush=True)
            result = json.loads(process.stdout.readline())
            assert "traceback" not in result, result["traceback"]
            return result

        yield ask


@pytest.mark.parametrize("case", [*RIGHT, *PRETRAINED])
def test_a_right_port_passes_with_no_mapping(run, case):
    result = run(case)
    assert result["gap"] < (1e-4 if case in PRETRAINED else 1e-5)
    assert result["same_weights"] and not result["guessed"]
    assert result["first"] is None
    assert result["gradients"] >= result["trained"]


@pytest.mark.parametrize(
    "case", ["gpt2, training", "bart, training", "gpt2, left, decoding", "gptj, decoding"]
)
def test_a_right_port_trains_and_decodes_alike(run, case):
    result = run(case)
    assert result["first"] is None and result["checks"] >= 7


def test_the_dropout_that_the_twin_of_t5_forgets_is_found(run):
    """Its cross-attention is called without `deterministic`, so it never drops a weight."""
    first = run("t5, training")["first"]
    assert first["name"] == "decoder.block.0.layer.1.EncDecAttention.o"
    assert first["cause"] == "the dropout rate is 0 in the port but 0.1 in PyTorch"


@pytest.mark.parametrize("case", FAULTS)
def test_a_fault_gets_its_place_and_cause(run, case):
    result, fault = run(case), FAULTS[case]
    assert result["gap"] > 1e-5
    assert result["same_weights"]
    assert result["first"]["name"] == fault.place, result["first"]
    cause = result["first"]["cause"]
    assert fault.cause in (cause or "") if fault.cause else cause is None, result["first"]
