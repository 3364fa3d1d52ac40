"""A step that cannot be fused gives the loop's result, and one warning that says why and where."""

import inspect
import itertools
import random
import re
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import rnnfuse
from rnnfuse.backends import cpu_compiler
from rnnfuse.scan.runtime import dispatch
from tests.scan.checking import check, loop

T, B, H = 7, 3, 40


def data():
    return torch.randn(B, H, requires_grad=True), torch.randn(T, B, H)


def refused(step, reason, passes):
    """The one warning, and the result."""
    with pytest.warns(rnnfuse.EagerLoopWarning, match=reason) as caught:
        result = rnnfuse.scan(step, *data())
    caught = [warning for warning in caught if warning.category is rnnfuse.EagerLoopWarning]
    assert len(caught) == 1
    assert passes == []
    return str(caught[0].message), result


def chain(h, x):
    for _ in range(501):
        h = h.sin() + x
    return h


def hooked(h, x):
    h = h + x
    h.register_hook(lambda grad: grad / 2)
    return h


def clamped_unseen(h, x):
    h = h + x
    h.data.clamp_(-1, 1)
    return h


def same_noise(h, x):
    state, noise = torch.get_rng_state(), torch.randn_like(x)
    torch.set_rng_state(state)
    return h + noise


UNFUSABLE = {
    "how often a token": lambda h, x: (
        h + F.embedding(x.argmax(1), torch.eye(H) * h.mean(), scale_grad_by_freq=True)
    ),
    "get_rng_state.*cannot be captured": same_noise,
    "`mean` mixes": lambda h, x: h - h.mean(0) + x,
    "`flip` mixes": lambda h, x: h.flip(0) + x,
    "mixes the sequences": lambda h, x: (h @ h.t()).softmax(1) @ x,
    "`\\[...]` mixes": lambda h, x: h[0] * x,
    "`batch_norm` mixes": lambda h, x: F.batch_norm(h, None, None, training=True) + x,
    "if h.sum.*reads a tensor's value": lambda h, x: h + x if h.sum() > 0 else h - x,
    "reads a tensor's value": lambda h, x: h * x[0].tolist()[0],
    "`lgamma` has no fused form": lambda h, x: (h + x).lgamma(),
    "depends on a tensor's values|reads a tensor": lambda h, x: h + x[x > 0].sum(),
    "`sort` has no fused form": lambda h, x: h.sort(1)[0] + x,
    "`poisson` draws": lambda h, x: torch.poisson(h.sigmoid()) + x,
    "`conv2d` has no fused form": lambda h, x: F.conv2d(
        h.view(B, 1, 5, 8), torch.ones(1, 1, 1, 1)
    ).flatten(1),
    "`half` rounds": lambda h, x: (h + x).half().float(),
    "`double` mixes float64": lambda h, x: (h.double().sin() * x).float(),
    "`clamp_` changes a tensor behind": clamped_unseen,
    "more than 1000 operators": chain,
}


@pytest.mark.parametrize("reason", UNFUSABLE)
def test_what_kernels_cannot_do(reason, passes):
    def step(h, x):
        h = UNFUSABLE[reason](h, x)
        return h, h

    message, result = refused(step, reason, passes)
    assert re.match(
        rf"{re.escape(__file__)}:\d+: .*, so this step runs as a Python loop\. \w", message
    )
    torch.manual_seed(0)
    assert_close(result, loop(step, *data()), rtol=0, atol=0)
    with rnnfuse.backend("cpu"), pytest.raises(rnnfuse.BackendUnavailable, match=reason):
        rnnfuse.scan(step, *data())


def test_the_warning_has_the_line_and_leaves_repeats_to_the_filters(passes):
    def step(h, x):
        h = h + x
        return h.cumprod(1), None

    line = inspect.getsourcelines(step)[1] + 2
    refused(step, f"test_refusing.py:{line}: `cumprod` has no fused form", passes)
    for action, count in [("default", 1), ("always", 3)]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter(action)
            for _ in range(3):
                rnnfuse.scan(step, *data())
        assert [warning.filename for warning in caught] == [__file__] * count


class Counting(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))
        self.log, self.table, self.array, self.last = [], {"n": 0}, np.zeros(1), None
        self.ticks, self.generator = itertools.count(), (k for k in range(99))
        self.inner = types.SimpleNamespace(n=0)
        self.norm = nn.BatchNorm1d(H)

    def list(self, h, x):
        self.log.append(h)
        return len(self.log)

    def dictionary(self, h, x):
        self.table["n"] += 1
        return self.table["n"]

    def attribute(self, h, x):
        self.inner.n += 1
        return self.inner.n

    def of_class(self, h, x):
        Counting.calls += 1
        return Counting.calls

    def of_numpy(self, h, x):
        self.array += 1
        return int(self.array[0])

    def iterator(self, h, x):
        return next(self.ticks) + 1

    def yielding(self, h, x):
        return next(self.generator) + 1

    def buffer(self, h, x):
        self.total += 1
        return int(self.total)

    def statistics(self, h, x):
        self.norm(x)
        return int(self.norm.num_batches_tracked)


@pytest.mark.parametrize(
    "effect",
    [
        "list",
        "dictionary",
        "attribute",
        "of_class",
        "of_numpy",
        "iterator",
        "yielding",
        "buffer",
        "statistics",
    ],
)
def test_a_side_effect_happens_at_every_step(effect, passes, monkeypatch):
    monkeypatch.setattr(Counting, "calls", 0)
    count = getattr(Counting(), effect)

    def step(h, x):
        count(h, x)
        return h + x, None

    refused(step, "test_refusing.py.*(changes|cannot be captured)", passes)
    assert count(*data()[:1], torch.randn(B, H)) == T + 1


def test_a_counter_that_matters_only_later(passes):
    t = 0

    def step(h, x):
        nonlocal t
        t += 1
        return (h + x if t < 5 else h), None

    _, (final, _) = refused(step, "`t \\+= 1` changes", passes)
    torch.manual_seed(0)
    h, xs = data()
    assert_close(final, h + xs[:4].sum(0))


@pytest.mark.parametrize("draw", [random.random, np.random.rand, np.random.default_rng().random])
def test_a_random_branch(draw, passes):
    refused(lambda h, x: (h + x if draw() < 2 else h, None), "random|cannot be captured", passes)


def test_a_weight_that_the_step_frees(passes):
    def step(h, x):
        weight.untyped_storage().resize_(4 * H)
        h = h + x + weight.fill_(1)
        weight.untyped_storage().resize_(0)
        return h, h

    weight = torch.ones(H)
    refused(step, "acts on autograd or on memory", passes)


@pytest.mark.filterwarnings("ignore::rnnfuse.EagerLoopWarning")
def test_a_hook_on_a_value_of_the_step():
    check(lambda _, h, x: (hooked(h, x), h), (), *data())


def test_printing(passes, capsys):
    refused(lambda h, x: (h + x, print("step")), "print.*cannot be captured", passes)
    assert capsys.readouterr().out == "step\n" * T


def test_a_hook_or_a_log_that_is_added_between_calls(passes):
    linear, seen, logging = nn.Linear(H, H), [], False

    def step(h, x):
        if logging:
            seen.append(h)
        return linear(h).tanh() + x, None

    rnnfuse.scan(step, *data())
    assert passes.pop() == ("cpu", "forward")
    with linear.register_forward_hook(lambda *_: seen.append(None)):
        refused(step, "seen.append.None.* changes", passes)
    logging = True
    refused(step, "`seen.append.h.` changes", passes)
    assert len(seen) == 2 * T


def test_writing_to_the_input(passes):
    h, xs = data()
    before = xs.clone()
    with pytest.warns(rnnfuse.EagerLoopWarning, match="`mul_` changes a tensor that the step"):
        rnnfuse.scan(lambda h, x: (h + x.mul_(2), None), h, xs)
    assert_close(xs, 2 * before)


def test_no_compiler(passes, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    monkeypatch.setenv("RNNFUSE_CACHE_DIR", str(tmp_path))
    cpu_compiler.load_unit.cache_clear()
    refused(lambda h, x: (h * x, None), "no C\\+\\+ compiler", passes)


def test_a_number_that_needs_a_new_program_at_every_call(passes, monkeypatch):
    def run(slope):
        step = lambda h, x: (F.leaky_relu(h, slope) + x, None)  # noqa: E731
        return rnnfuse.scan(step, -torch.ones(B, H), torch.zeros(T, B, H))[0]

    monkeypatch.setattr(dispatch, "_MOST_MISSES", 3)
    slopes = [0.91 + k / 100 for k in range(6)]
    with pytest.warns(rnnfuse.EagerLoopWarning, match="a new program at every call"):
        finals = list(map(run, slopes))
    assert_close(finals, [torch.full((B, H), -(slope**T)) for slope in slopes])
    assert len(passes) < 6
    passes.clear()
    run(slopes[0])
    assert len(passes) == 1


def test_writing_to_the_state_stops_at_a_sequences_end():
    h, xs, lengths = torch.zeros(B, H), torch.ones(T, B, H), [2, T, 0]
    with pytest.warns(rnnfuse.EagerLoopWarning, match="add_.* changes a tensor that the step"):
        final, _ = rnnfuse.scan(lambda h, x: (h.add_(x), None), h, xs, lengths=lengths)
    assert final[:, 0].tolist() == lengths


def test_an_effect_that_is_switched_on_within_a_line(passes):
    def step(h, x):
        forced = chance > 0 and random.random() < chance
        return (x if forced else h + x), None

    chance = 0
    rnnfuse.scan(step, *data())
    assert passes.pop() == ("cpu", "forward")
    chance = 1e-30
    refused(step, "random", passes)


def test_modes_that_the_step_switches_by_a_flag(passes):
    weight = (torch.randn(H, H) / H).requires_grad_()

    def step(h, x):
        with torch.set_grad_enabled(not frozen), torch.autocast("cpu", enabled=rounded):
            product = h @ weight
        return product + x, None

    rounded = False
    for frozen in (False, True):
        final, _ = rnnfuse.scan(step, *data())
        assert final.requires_grad != frozen
    passes.clear()
    frozen, rounded = False, True
    refused(step, "rounds to torch.bfloat16", passes)


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, limit):
        ctx.limit = limit
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return (grad.clamp(-ctx.limit, ctx.limit) if ctx.limit else grad / 2), None


@pytest.mark.filterwarnings("ignore::rnnfuse.EagerLoopWarning")
@pytest.mark.parametrize("limit", [0.1, None])
@pytest.mark.parametrize(
    "update",
    [
        lambda w, h, clip: h @ clip(w),
        lambda w, h, clip: h * clip(h @ w[0])[:, None].sigmoid(),
        lambda w, h, clip: (lambda z: z + z.flip(1) * h)(clip(h @ w)),
    ],
)
def test_a_clipped_gradient_is_clipped_whole_and_at_every_step(update, limit, passes):
    def step(w, h, x):
        h = torch.tanh(update(w, h, lambda z: Clip.apply(z, limit)) + x)
        return h, h

    check(step, torch.randn(H, H) / H, *data())
    assert limit or ("cpu", "backward") in passes
