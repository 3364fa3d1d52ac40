"""Loop nests in Triton: on a GPU if there is one, or else interpreted."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import rand, randn
from torch.testing import assert_close

pytest.importorskip("triton")

import rnnfuse
from rnnfuse.layer import BackendUnavailable
from rnnfuse.scan.compiler.nests import blocks, triton_kernel
from rnnfuse.scan.compiler.nests.triton import BARRIER
from rnnfuse.scan.runtime import build
from tests.scan.checking import check, loop
from tests.scan.test_nests import CASES, B, T, by_lengths, selective_scan

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _nests(monkeypatch):
    """No step is offered to the cell compiler."""

    def refuse(*_):
        raise build.Unfusable("not a cell")

    monkeypatch.setattr(build, "CellKernel", refuse)
    # Fewer programs are quicker to interpret, and tiles then reach past the end of their axis.
    monkeypatch.setattr(blocks, "_ENOUGH_PROGRAMS", 1)
    with rnnfuse.backend("triton"):
        yield


def collisions():
    """Gradients that add to one element twice: repeated indices, and windows that overlap."""

    def step(weights, h, inputs):
        (table, taps), (x, places) = weights, inputs
        token = (h[:, 0] > 0).long()
        smoothed = (F.pad(h, (1, 1)).unfold(1, 3, 1) * taps).sum(-1)
        h = torch.tanh(smoothed + h.gather(1, places) * x + F.embedding(token, table))
        return h, h

    xs = randn(T, B, 5), torch.randint(3, (T, B, 5))
    return step, (randn(2, 5), randn(3)), randn(B, 5), xs


def shared_state():
    """A state and an output that lack the batch, so that every program computes them."""

    def step(decay, state, x):
        h, gain = state
        gain = torch.tanh(gain * decay + 0.3)
        return (h * gain + x.cumsum(1), gain), (h, gain)

    return step, randn(3), (randn(5, 3), randn(3)), randn(T, 5, 3)


STEPS = CASES | {f.__name__: f for f in (collisions, shared_state)}
SLOW = ("mlstm", "viterbi", "pivoting", "greedy", "delay_lines", "integers", "tacotron")


@pytest.mark.parametrize(
    "name", ["crf", "collisions", *(pytest.param(name, marks=slow) for name in SLOW)]
)
def test_steps(name, passes):
    check(*STEPS[name](), device=DEVICE)
    assert passes == [("triton", "forward"), ("triton", "backward")][: 2 - (name == "integers")]


@slow
@pytest.mark.parametrize("size", [1, 2])
def test_programs_that_share_a_gradient(size, passes, monkeypatch):
    monkeypatch.setattr(blocks, "block_tiling", lambda *_: blocks.BlockTiling(size, 1))
    monkeypatch.setattr(build, "check", lambda *_: None)
    for case in (shared_state(), collisions(), selective_scan(batch=2, steps=3, channels=3)):
        check(*case, device=DEVICE)
    assert passes.count(("triton", "backward")) == 3


@slow
@pytest.mark.parametrize("name", ["selective_scan", "delay_lines"])
def test_lengths_reversed_and_recomputed_in_float64(name, passes):
    options = {"lengths": [T, 0, 4], "reverse": True, "recompute": name == "delay_lines"}
    case = selective_scan(channels=3) if name == "selective_scan" else STEPS[name]()
    check(*case, torch.float64, reference=by_lengths, device=DEVICE, **options)
    assert ("triton", "backward") in passes


def test_a_sum_that_a_threshold_depends_on_has_a_fixed_order():
    """By halves, the large terms cancel first. Added in turn or by neighbours, they absorb a 1."""

    def step(h, x):
        return h * ((h * x).sum(1, True) > 1.5), h

    h = torch.ones(B, 4, device=DEVICE, requires_grad=True)
    xs = torch.tensor([1e9, 1, -1e9, 1], device=DEVICE).repeat(T, B, 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "check", lambda *_: None)  # PyTorch has an order of its own
        final, _ = rnnfuse.scan(step, h, xs)
    assert_close(final, h)
    assert_close(torch.autograd.grad(final.sum(), h)[0], torch.ones_like(h))


def test_a_maximum_keeps_nan_and_ignores_padding():
    def step(h, x):
        return h - (h + x).amax(1, True), h

    h, xs = -rand(B, 5, device=DEVICE), -rand(T, B, 5, device=DEVICE) - 9
    xs[3, 1, 2] = torch.nan
    assert_close(rnnfuse.scan(step, h, xs), loop(step, h, xs), equal_nan=True)


@pytest.mark.skipif(DEVICE == "cuda", reason="there the loop's own error ends the use of the GPU")
@pytest.mark.parametrize(
    ("update", "bad"),
    [
        (lambda h, count: h.gather(1, count).expand_as(h), 1e9),
        (lambda h, count: h.gather(1, count).expand_as(h), -5),
        # The tile's fourth member, which does not exist, divides by zero at every step.
        (lambda h, count: h * (7 // count > 0), 0),
    ],
)
def test_a_bad_value_raises_the_loops_error(update, bad):
    def step(h, x):
        return update(h, (h + x)[:, :1].long()), h

    h, xs = torch.zeros(B, 4), torch.full((T, B, 4), 1.5)
    assert_close(rnnfuse.scan(step, h, xs), loop(step, h, xs))
    xs[4, 1] = bad
    with pytest.raises(RuntimeError) as expected:
        loop(step, h, xs)
    with pytest.raises(RuntimeError, match=re.escape(str(expected.value)[:20])):
        rnnfuse.scan(step, h, xs)


def test_stores_that_threads_exchange_stand_between_barriers(monkeypatch):
    """The interpreter has one thread, so no result would show a missing barrier."""
    sources, kernels = [], triton_kernel.kernels

    def keep(*arguments):
        sources.append(kernels(*arguments).source.text)
        raise KeyboardInterrupt

    monkeypatch.setattr(triton_kernel, "kernels", keep)
    with pytest.raises(KeyboardInterrupt):
        check(*collisions(), device=DEVICE, recompute=True)
    for kernel in sources[0].split("@triton.jit")[1:]:
        lines = [line.strip() for line in kernel.splitlines()]
        # Each block of pointers starts from scratch memory, a tensor, or a value in either.
        bases = dict(re.findall(r"(v\d+) = \(?([a-z_]+\d*)", kernel))
        loaded = {bases[name] for name in re.findall(r"tl\.load\((v\d+)", kernel)}
        stores = [
            k
            for k, line in enumerate(lines)
            if (store := re.match(r"tl\.store\((v\d+)", line)) and bases[store[1]] in loaded
        ]
        assert stores
        assert all(lines[k - 1] == lines[k + 1] == BARRIER for k in stores)


@pytest.mark.parametrize(
    ("update", "reason"),
    [
        (lambda h, weight: h @ weight, r"multiplies by a \[200, 200\] weight"),
        (lambda h, _: (h[:, None] * h[:, :, None]).tanh().sum(1), "65536 values of one sequence"),
    ],
)
def test_what_is_too_large_for_a_program_says_so(update, reason):
    h, weight = rand(B, 200, device=DEVICE), rand(200, 200, device=DEVICE)
    with pytest.raises(BackendUnavailable, match=reason):
        rnnfuse.scan(lambda h, x: (update(h, weight) + x, h), h, h.expand(T, -1, -1))
