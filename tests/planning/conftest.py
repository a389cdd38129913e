import json
import shlex

import pytest

from flax_transformer.cli import main


@pytest.fixture
def run_plan(capsys):
    """Run `plan` with these arguments, and give its exit status, stdout and stderr."""

    def run(arguments):
        with pytest.raises(SystemExit) as stop:
            main(["plan", *shlex.split(arguments)])
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def plan(run_plan):
    """The JSON answer of a `plan` that succeeds."""

    def answer(arguments):
        status, out, err = run_plan(f"{arguments} --json")
        assert status == 0, err
        return json.loads(out, parse_constant=pytest.fail)  # JSON has no Infinity and no NaN

    return answer
