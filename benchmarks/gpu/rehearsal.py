"""A rehearsal runs on the tests' simulated GPU, with small cases, and keeps none of its times."""

import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from rnnfuse.bench import limits, timing
from rnnfuse.bench.rows import Row

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT))  # last, so that the checkout does not hide an installed rnnfuse

from tests import simulated_gpu  # noqa: E402

# However the process came to be on the simulated GPU, so that no option can report its times.
IS_REHEARSAL = simulated_gpu.is_active()

if IS_REHEARSAL:
    timing._FEWEST_ROUNDS = timing._MOST_ROUNDS = 1
    limits.floor = lambda *_: 0.0  # it would multiply matrices of 8192 x 8192


def restart_on_the_simulated_gpu() -> NoReturn:
    from tests.simulated_gpu.launcher import environment

    os.execve(sys.executable, [sys.executable, *sys.argv], environment())


def reportable(row: Row) -> Row:
    """Raises if the row's result was wrong. In a rehearsal, only the names of what ran are kept."""
    if row.fault:
        raise AssertionError(row.fault)
    if not IS_REHEARSAL:
        return row
    kernel = re.sub(r" \([^()]* us\b[^()]*\)", "", row.kernel)
    return replace(row, kernel=kernel, timings={}, peak_bytes={})
