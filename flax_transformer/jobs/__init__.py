"""One `train` command: `start` claims a folder, `resolve` makes a `Job`, and `run` runs it."""
