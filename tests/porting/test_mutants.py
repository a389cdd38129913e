"""A seeded handful of the benchmark's mutants."""

import random

from tests.porting.ports import with_nnx


def test_no_mutant_that_changes_the_results_passes():
    with_nnx()
    from benchmarks.ports.mutants import mutants
    from benchmarks.ports.run import judge, right_source

    results = []
    for name in ("Modulated", "norms"):
        source = right_source(name)
        assert judge(name, source) == {"wrong": False, "answer": "passed"}
        for mutant in random.Random(0).sample(list(mutants(source)), 6):
            results.append((mutant.change, judge(name, mutant.source)))
    wrong = {change: result["answer"] for change, result in results if result and result["wrong"]}
    assert len(wrong) >= 4 and "passed" not in wrong.values(), wrong


def test_a_batch_norms_epsilon_ten_times_too_small_fails_on_fresh_statistics():
    with_nnx()
    from benchmarks.ports.run import judge, right_source

    source = right_source("Residual").replace("epsilon=1e-5", "epsilon=1e-6", 1)
    assert judge("Residual", source) == {"wrong": True, "answer": "failed"}
