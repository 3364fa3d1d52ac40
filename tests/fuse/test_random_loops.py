from tests.fuse import random_loops

SEEDS = range(14)


def test_random_loops_mean_what_they_meant():
    """`python -m tests.fuse.random_loops` tries many more."""
    counts = [random_loops.check(seed) for seed in SEEDS]
    assert sum(map(bool, counts)) >= len(SEEDS) // 2
