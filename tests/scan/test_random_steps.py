"""Steps put together at random. Each either fuses or is refused, and is right in both cases."""

import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import rnnfuse
from tests.scan.checking import loop, outcomes

UNARY = [
    *(torch.tanh, torch.sigmoid, F.softsign, torch.sin, F.relu, F.silu, torch.Tensor.detach),
    lambda a: a.clamp(-0.7, 0.4),
    lambda a: a.clone().mul_(0.7),
    lambda a: a.softmax(1),
    lambda a: F.layer_norm(a, a.shape[1:], eps=0.1),
    lambda a: a - a.mean(1, keepdim=True),
    lambda a: a.sum(1, keepdim=True) / 4,
    lambda a: a.amax(1, keepdim=True),
    lambda a: F.dropout(a, 0.3),
    lambda a: a[:, : (a.shape[1] + 1) // 2],
    lambda a: a[:, a.shape[1] // 2 :],
    lambda a: a[:, ::2],
]
BINARY = [
    *(torch.add, torch.sub, torch.mul, torch.maximum),
    lambda a, b: a / (1 + b * b),
    lambda a, b: torch.where(a > 0.1, b, a),
    lambda a, b: torch.lerp(a, b, a.sigmoid()),
    lambda a, b: torch.cat([a, b], 1),
]


def random_step(seed):
    """A step, its arguments and options, and the tensors that it closes over."""
    draw, closed = random.Random(seed), []
    torch.manual_seed(seed)
    batch, base = draw.choice([1, 2, 5, 6]), draw.choice([1, 5, 6, 19])
    widths = [base, base, 2 * base, 1, 7]

    def tensor(*shape):
        closed.append((torch.randn(shape, dtype=torch.float64) / shape[-1] ** 0.5).requires_grad_())
        return closed[-1]

    init = [tensor(batch, draw.choice(widths)) for _ in range(draw.randint(1, 3))]
    xs = [tensor(6, batch, draw.choice(widths)) for _ in range(draw.randint(1, 2))]
    values, lines = [*init, *(x[0] for x in xs)], []

    def add(function, *operands):
        lines.append((function, operands))
        values.append(function(*(values[k] for k in operands)))
        return len(values) - 1

    def pick():
        return draw.choice([*range(len(values)), *range(len(values))[-3:]])

    def resized(k, width):
        weight, bias = tensor(width, values[k].shape[1]), draw.choice([None, tensor(width)])
        return add(lambda a: F.linear(a, weight, bias), k)

    def matched(k, width):
        return k if values[k].shape[1] == width else resized(k, width)

    for _ in range(draw.randint(2, 12)):
        a, kind = pick(), draw.random()
        width = values[a].shape[1]
        if kind < 0.35:
            add(draw.choice(UNARY), a)
        elif kind < 0.55:
            resized(a, draw.choice(widths))
        elif kind < 0.7:
            constant = tensor(*draw.choice([(width,), (1,), (batch, width), (batch, 1)]))
            add(draw.choice(BINARY[:4]), a, add(lambda constant=constant: constant))
            values[-2] = values[-1]
            lines[-2] = lambda a, constant=constant: constant.expand_as(a), (a,)
        else:
            b = pick()
            function = draw.choice(BINARY)
            broadcasts = values[b].shape[1] == 1 or function is BINARY[-1]
            add(function, a, b if broadcasts else matched(b, width))
    states = [add(torch.tanh, matched(pick(), part.shape[1])) for part in init]
    states[0] = add(torch.add, states[0], matched(pick(), init[0].shape[1]))
    outputs = [pick() for _ in range(draw.randint(0, 2))]

    def step(state, x):
        known = [*state, *x]
        for function, operands in lines:
            known.append(function(*(known[k] for k in operands)))
        return [known[k] for k in states], [known[k] for k in outputs]

    return step, init, xs, {"reverse": draw.random() < 0.3}, closed


def is_fused(seed):
    step, init, xs, options, tensors = random_step(seed)
    with warnings.catch_warnings(record=True) as refusals:
        warnings.simplefilter("always", rnnfuse.EagerLoopWarning)
        actual = outcomes(lambda: rnnfuse.scan(step, init, xs, **options), tensors)
    expected = outcomes(lambda: loop(step, init, xs, **options), tensors)
    assert_close(actual, expected, rtol=1e-9, atol=1e-11, msg=lambda text: f"seed {seed}: {text}")
    assert not any("compiler failed" in str(refusal.message) for refusal in refusals), [
        str(r.message) for r in refusals
    ]
    return not refusals


@pytest.mark.parametrize("first", [0, pytest.param(20, marks=pytest.mark.slow)])
def test_random_steps(first, passes):
    fused = sum(map(bool, map(is_fused, range(first, first + 20))))
    assert passes.count(("cpu", "forward")) == fused >= 18
