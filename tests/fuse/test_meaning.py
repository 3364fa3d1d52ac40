"""Rare loops, and code after a loop, that could tell fused steps from Python's."""

import pytest
import torch
from torch import nn

import rnnfuse
from tests.fuse.checking import B, H, T, check, check_module, sequence

pytestmark = pytest.mark.filterwarnings("ignore::rnnfuse.EagerLoopWarning")


def steps_fused(function):
    return check(function, sequence(), torch.randn(B, H))


def test_variables_may_have_the_names_of_the_steps_own():
    def named(x, _state):
        _x, _other = x[0], x[1]
        for a in x:
            _state = _state + a * _x - _other
        return _state

    assert steps_fused(named) == T


def test_the_last_of_two_equal_targets_wins():
    def twice(x, h):
        for a, a in enumerate(x):  # noqa: B007
            h = h + a
        return h

    assert steps_fused(twice) == T
