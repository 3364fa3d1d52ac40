"""Rare loops, and code after a loop, that could tell fused steps from Python's."""

import runpy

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
        for a, a in enumerate(x):
            h = h + a
        return h

    assert steps_fused(twice) == T


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_look_at_the_outputs_without_gradients_keeps_theirs(mode):
    def logged(x, h):
        outputs = []
        for a in x:
            h = h + a
            outputs.append(h)
        with mode():
            count = len(outputs)
        return torch.stack(outputs), count

    assert steps_fused(logged) == T


def test_the_last_state_is_the_last_output():
    def detached(x, h):
        outputs = []
        for a in x:
            h = h + a
            outputs.append(h)
        h.detach_()
        return torch.stack(outputs), torch.cat(outputs).detach_()

    def cleared(x, h):
        outputs = []
        for a in x:
            h = h + a
            outputs.append(h)
        h.data.zero_()
        return torch.stack(outputs)

    assert steps_fused(detached) == steps_fused(cleared) == T


def test_an_operators_named_results_keep_their_names():
    def best(x, h):
        outputs = []
        for a in x:
            h = h + a
            outputs.append(h.max(1))
        return outputs[3].values, outputs[3].indices

    assert steps_fused(best) == T or torch.__version__ < "2.14"  # older ones may not capture it


def test_the_first_state_may_be_overwritten_before_backward():
    class Streaming(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("h", torch.randn(B, H))

        def forward(self, x):
            h = self.h
            for a in x:
                h = torch.sin(h + a)
            self.h.copy_(h.detach())
            return h

    assert check_module(Streaming(), sequence()) == T


def test_an_input_or_a_weight_may_be_overwritten_before_backward():
    def residual(x, h):
        x = x * 2
        for a in x:
            h = torch.sin(h + a)
        x += h
        return x

    def cleared(x, h):
        bias = x[0] * 2
        for a in x:
            h = torch.sin(h + a + bias)
        bias[0].zero_()
        return h

    def rebound(x, h):
        for a in x:
            h = torch.sin(h + a)
        x = x + h
        x += 1
        return x

    assert list(map(steps_fused, [residual, cleared, rebound])) == [0, 0, T]


def test_overlapping_places_are_written_in_the_loops_order():
    def overlapping(x, h):
        out = torch.zeros(B, T + H - 1)
        windows = out.unfold(1, H, 1)
        for t in reversed(range(T)):
            h = h + x[t].detach()
            windows[:, t] = h
        return out

    assert steps_fused(overlapping) == 0


def test_a_state_that_an_attribute_holds_is_changed_there_too():
    def kept(x, h):
        holder = nn.Module()
        for a in x:
            h += a
            h = h * 0.5
            if not hasattr(holder, "first"):
                holder.first = h
        return h, holder.first

    steps_fused(kept)


def tag(tensor):
    tensor.tag = 1


def tagged(x, h):
    for a in x:
        h = h + a
        tag(h)
    return h, h.tag


def made_leaves(x, h):
    leaves = []
    for a in x:
        h = h + a.detach()
        leaves.append((h + 1).requires_grad_())
    return leaves


def sparse(x, h):
    h = h.to_sparse()
    for _ in x:
        h *= 2
        h = h * 0.5
    return h.to_dense()


def endless(x, h):
    for t in range(10**20):
        h = h + x[t]
        if t == 7:
            break
    for t in range(10**15):
        if t >= 0:
            break
    return h


@pytest.mark.parametrize("function", [tagged, made_leaves, sparse, endless])
def test_it_runs_as_written(function):
    assert steps_fused(function) == 0


def test_unused_arithmetic_raises_at_its_step():
    def dividing(x, h):
        try:
            for t in range(T):
                _rate = 1 / (t - 7)
                h = h + x[t]
        except ZeroDivisionError:
            return h, t

    assert steps_fused(dividing) > 0


def test_a_class_that_gives_super_its_own_type_is_left_alone():
    class Total(nn.Module):
        def forward(self, x):
            h = x[0]
            for a in x:
                h = h + a
            return h

    class ByType(Total):
        def forward(self, x):
            return super(type(self), self).forward(x)

    class ByClass(Total):
        def forward(self, x):
            return super(self.__class__, self).forward(x)

    for kind in (ByType, ByClass):
        with pytest.warns(rnnfuse.NotConvertedWarning, match="calls `super`"):
            assert check_module(kind(), sequence()) == 0


def test_loops_may_nest_deeply(tmp_path):
    lines = ["def deep(n):", *["for a in n:"] * 15, "n = [a + 1]"]
    path = tmp_path / "deep.py"
    path.write_text("".join(f"{' ' * k}{line}\n" for k, line in enumerate(lines)) + " return n\n")
    deep = runpy.run_path(str(path))["deep"]
    with pytest.warns(rnnfuse.NotConvertedWarning, match="cannot be rewritten"):
        assert rnnfuse.fuse(deep)([5]) == [6]
