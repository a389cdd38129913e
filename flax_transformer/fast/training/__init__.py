"""The step that `train` runs: compiled, chunked, and split over devices and hosts."""
