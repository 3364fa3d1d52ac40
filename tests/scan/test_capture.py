"""When a step is captured and compiled, what that leaves behind, and the first-use check."""

import gc
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rnnfuse
from rnnfuse import torch_private
from rnnfuse.backends import cpu_compiler
from rnnfuse.scan.capture import dynamo
from rnnfuse.scan.compiler import expressions, pointwise
from rnnfuse.scan.runtime import build, fallback
from tests.scan.checking import loop, outcomes

T, B, H = 7, 3, 20


@pytest.fixture
def builds(monkeypatch):
    """The name of each capture and each compilation."""
    seen = []
    for owner, name in [(dynamo.Frame, "capture"), (build, "_compiled")]:

        def counted(*args, name=name, function=vars(owner)[name]):  # noqa: B008
            seen.append(name)
            return function(*args)

        monkeypatch.setattr(owner, name, counted)
    return seen


def test_a_new_float_length_or_batch_builds_nothing(builds, passes):
    linear = nn.Linear(H, H)

    def agree(steps, batch, decay):
        context = torch.randn(batch, H, requires_grad=True)

        def step(h, x):
            mixed = torch.tanh(linear(h) + x * context).view(batch, 4, -1).softmax(-1).flatten(1)
            return decay * h + (1 - decay) / 2 * mixed, (h > decay, linear(h))

        h, xs = torch.randn(batch, H), torch.randn(steps, batch, H)
        ours, theirs = (
            outcomes(lambda run=run: run(step, h, xs), (linear.weight, context))
            for run in (rnnfuse.scan, loop)
        )
        assert_close(ours, theirs, atol=1e-4, rtol=1e-4)

    for case in [(T, B, 0.9), (9, H, 0.3), (5, 37, 0.0), (T, 2, 1.0)]:
        agree(*case)
    assert builds == ["capture", "_compiled"]
    assert passes.count(("cpu", "backward")) == 4


def test_a_branch_on_a_float_is_guarded():
    def run(function, level):
        step = lambda h, x: (h * level if level > 0.5 else h + level, h)  # noqa: E731
        return function(step, torch.ones(B, H), torch.ones(T))

    for level in (0.9, 0.2, 0.7):
        assert_close(run(rnnfuse.scan, level), run(loop, level))


def test_a_refusal_is_found_as_quickly_as_a_program(builds):
    steps = lambda h, x: (h.flip(0), x), lambda h, x: (h, print(end=""))
    with pytest.warns(rnnfuse.EagerLoopWarning):  # noqa: PT031
        for batch in (2, 3, 4, 5, 6):
            for step in steps:
                rnnfuse.scan(step, torch.ones(batch, H), torch.ones(T, batch, H))
    assert builds == ["capture", "_compiled", "capture", "capture"]


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("place", [(torch_private, "side_effects"), (cpu_compiler, "load_unit")])
@pytest.mark.filterwarnings("ignore::rnnfuse.EagerLoopWarning")
def test_a_failure_that_passes_is_not_kept(error, place, passes, monkeypatch):
    def failing(*_):
        raise error

    arguments = lambda h, x: (h * x, h), torch.ones(B, H), torch.ones(T, B, H)
    with monkeypatch.context() as patch:
        patch.setattr(*place, failing)
        if error is KeyboardInterrupt:
            with pytest.raises(error):
                rnnfuse.scan(*arguments)
        else:
            assert_close(rnnfuse.scan(*arguments), loop(*arguments))
    assert passes == []
    rnnfuse.scan(*arguments)
    assert passes == [("cpu", "forward")]


def test_a_step_that_becomes_capturable_is_tried_again(passes, monkeypatch):
    def step(h, x):
        return h + x, print(end="") if verbose[0] else None

    monkeypatch.setattr(fallback._Remembered.__init__, "__defaults__", (0, 2 * T))
    arguments, verbose = (step, torch.ones(B, H), torch.ones(T, B, H)), [True]
    with pytest.warns(rnnfuse.EagerLoopWarning):  # noqa: PT031
        for call in range(5):
            verbose[0] = call < 2
            rnnfuse.scan(*arguments)
    assert passes == [("cpu", "forward")]


@pytest.mark.parametrize(
    ("operator", "wrong", "found"),
    [("sin", "cos", "result 0 differs"), ("cos", "sin", "gradient 0 differs")],
)
def test_the_check_finds_a_wrong_program(operator, wrong, found, monkeypatch, tmp_path):
    monkeypatch.setenv("RNNFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(expressions.OPERATORS, operator, expressions.OPERATORS[wrong])
    monkeypatch.setattr(pointwise, "of_operator", pointwise.of_operator.__wrapped__)
    arguments = lambda h, x: (h.sin() + x, h), torch.zeros(B, H), torch.zeros(T, B, H)
    for _ in range(2):
        with pytest.warns(rnnfuse.EagerLoopWarning, match=f"failed its check.*{found}"):
            assert_close(rnnfuse.scan(*arguments), loop(*arguments))


def test_a_first_call_fires_no_hook_and_draws_nothing_more():
    linear, fired = nn.Linear(H, H), []
    linear.weight.register_hook(fired.append)
    xs, states = torch.randn(T, B, H), []
    for run in (rnnfuse.scan, loop):
        torch.manual_seed(0)
        run(lambda h, x: (torch.dropout(linear(h), 0.5, True) + x, h), xs[0], xs)
        states.append(torch.get_rng_state())
    assert torch.equal(*states)
    assert (fired, linear.weight.grad) == ([], None)


def test_no_model_or_tensor_is_kept_alive():
    cell, xs = nn.GRUCell(H, H), torch.randn(T, B, H)
    rnnfuse.scan(lambda h, x, cell=cell: (cell(x, h), h), xs[0], xs)[1].sum().backward()
    references = [weakref.ref(thing) for thing in (cell, cell.weight_hh, xs)]
    del cell, xs
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.slow
def test_the_users_settings_are_left_as_they_were():
    program = """
import torch, torch._dynamo, rnnfuse
validates = lambda: torch.distributions.Normal(0.0, 1.0)._validate_args
before = torch._dynamo.config.get_config_copy()
with rnnfuse.backend("cpu"):
    rnnfuse.scan(lambda h, x: (h + x, h), torch.ones(2, 4), torch.ones(6, 2, 4))
assert torch._dynamo.config.get_config_copy() == before
assert validates()
normal = lambda x: torch.distributions.Normal(x, 1.0).log_prob(x)
torch.compile(normal, fullgraph=True, backend="eager")(torch.ones(2))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_view_that_starts_elsewhere_needs_no_new_program(builds):
    masks = torch.rand(5 * B, H)
    for start in range(B, 5 * B, B):
        mask = masks[start : start + B]
        arguments = lambda h, x, m=mask: (h * m + x, h), torch.ones(B, H), torch.ones(T, B, H)
        assert_close(rnnfuse.scan(*arguments), loop(*arguments))
    assert builds == ["capture", "_compiled"]


def test_a_float_that_only_a_functions_backward_reads(passes):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value, factor):
            ctx.factor = factor
            return value * 1

        @staticmethod
        def backward(ctx, grad):
            return ctx.factor / 2 * grad, None

    first, xs = torch.ones(B, H, requires_grad=True), torch.ones(T, B, H)
    for factor in (1.5, 2.5):

        def step(h, x, factor=factor):
            return Scaled.apply(h + x, factor), None

        (grad,) = torch.autograd.grad(rnnfuse.scan(step, first, xs)[0].sum(), first)
        assert_close(grad, torch.full_like(grad, (factor / 2) ** T))
    assert passes.count(("cpu", "backward")) == 2
