"""`python -m benchmarks.peers MODULE CLASS`: answer a JSON line for each one read.

The first line holds the class's arguments, and each later one a method's name and arguments.
"""

import json
import os
import sys
from importlib import import_module


def main(module: str, name: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must not pass for an answer
    peer = getattr(import_module(f"benchmarks.peers.{module}"), name)(**json.loads(input()))
    print("null", file=answers, flush=True)
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(peer, method)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
