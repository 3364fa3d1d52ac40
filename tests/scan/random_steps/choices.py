"""Overrules what `scan` chooses by estimate, so that small steps take the paths of large ones."""

import random
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from rnnfuse.backends import windows
from rnnfuse.scan.compiler.nests import choice, cpp_kernel
from rnnfuse.scan.runtime import build, dispatch, nest_kernel


@contextmanager
def overruled(seed):
    """A kernel always counts as faster than the loop. The other choices go by the seed."""
    draw = random.Random(f"choices {seed}")

    def any_estimate(plan, tiling, sizes):
        return 1e-6 * random.Random(f"{seed} {plan.axes} {tiling}").uniform(1, 2)

    with ExitStack() as stack:

        def patch(owner, name, value):
            stack.enter_context(mock.patch.object(owner, name, value))

        patch(dispatch, "_gains", lambda *_: True)
        if seed % 2 == 0:  # either shape of kernel is tried first
            patch(build, "_is_like_a_cell", lambda _: seed % 4 == 0)
        if draw.random() < 0.5:  # any parallel axes, and any tiles
            patch(choice, "estimate", any_estimate)
        if draw.random() < 0.3:
            patch(windows, "inference_steps", lambda *_: 4)
        if draw.random() < 0.2:
            patch(nest_kernel, "_WORTH_A_THREAD", 1e-12)
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(2)
        if draw.random() < 0.5:  # batch-first inputs are read in place
            patch(cpp_kernel, "_SHORTEST_ROW", 1)
        if draw.random() < 0.3:  # backward recomputes the states
            patch(choice, "_FEWEST_TO_STREAM", 1)
            patch(choice, "_INTERVAL_IF_MEMORY_BOUND", 4)
        yield
