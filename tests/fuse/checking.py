"""Holds a fused function to the function as it was written."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves

import rnnfuse
from rnnfuse.scan.runtime import dispatch

T, B, H = 20, 3, 16


@contextmanager
def fused_steps():
    """Collects the length of every call that reaches a kernel."""
    lengths, run = [], dispatch.run_fused

    def counted(step, given, *rest, **options):
        scanned = run(step, given, *rest, **options)
        lengths.extend([given.steps] if scanned else [])
        return scanned

    with mock.patch.object(dispatch, "run_fused", counted):
        yield lengths


def outcome(function, arguments):
    """The result, the arguments afterwards, the gradients, and the next random number."""
    arguments = copy.deepcopy(arguments)
    modules = [a for a in arguments if isinstance(a, nn.Module)]
    sources = [t for t in tree_leaves(arguments) if torch.is_tensor(t)]
    sources = [t for t in sources + [p for m in modules for p in m.parameters()] if t.requires_grad]
    torch.manual_seed(1)
    result = function(*arguments)
    attributes = [
        (dict(part.named_buffers()), {k: v for k, v in vars(part).items() if k[0] != "_"})
        for module in modules
        for part in module.modules()
    ]
    after = [a for a in arguments if not isinstance(a, nn.Module)]
    seen = result, attributes, after, torch.rand(())
    generator = torch.Generator().manual_seed(2)
    terms = [
        (t * torch.randn(t.shape, generator=generator)).sum()
        for t in tree_leaves(seen[:2])
        if torch.is_tensor(t) and t.requires_grad
    ]
    gradients = torch.autograd.grad(sum(terms), sources, allow_unused=True) if terms else ()
    return seen, gradients


def assert_same(actual, expected, tolerance=2e-5):
    (ours, our_structure), (theirs, structure) = tree_flatten(actual), tree_flatten(expected)
    assert our_structure == structure
    for one, other in zip(ours, theirs, strict=True):
        if torch.is_tensor(other):
            is_exact = not (other.is_floating_point() and other.numel())
            allowed = 0 if is_exact else tolerance * max(float(other.detach().abs().max()), 1)
            torch.testing.assert_close(one, other, rtol=0, atol=allowed)
            assert one.requires_grad == other.requires_grad
        elif isinstance(other, (int, float, str, type(None))):
            assert (type(one), one) == (type(other), other)


def check(function, *arguments):
    """Returns how many steps were fused."""
    expected = outcome(function, arguments)
    with fused_steps() as lengths:
        actual = outcome(rnnfuse.fuse(function), arguments)
    assert_same(actual, expected)
    return sum(lengths)


def check_module(module, *arguments):
    def call(module, *arguments):
        return module(*arguments)

    expected = outcome(call, (module, *arguments))
    with fused_steps() as lengths:
        actual = outcome(call, (rnnfuse.fuse(copy.deepcopy(module)), *arguments))
    assert_same(actual, expected)
    return sum(lengths)


def sequence(*shape):
    return torch.randn(shape or (T, B, H), requires_grad=True)
