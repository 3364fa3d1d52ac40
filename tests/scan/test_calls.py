"""Options, changes between calls, PyTorch's modes, and bad arguments."""

import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import rnnfuse
from rnnfuse.backends import cpu_compiler, windows
from rnnfuse.backends.cpu import CpuBackend, Division, instruction_sets
from rnnfuse.bench.steps import STEPS
from tests.scan.checking import call, check, loop, outcomes

T, B, H = 7, 4, 20


def made(name, steps=T, batch=B, width=H):
    step = STEPS[name](width)
    return step, step.initial(batch), step.inputs(steps, batch)


def one_by_one(step, init, xs, reverse, batch_first, lengths, recompute):
    """Each sequence on its own, so that nothing here touches the padding."""
    finals, outputs = [], []
    for b, length in enumerate(lengths):
        state = tree_map(lambda part, b=b: part[b : b + 1], init)
        own = xs[b, :length, None] if batch_first else xs[:length, b, None]
        y = xs.new_zeros(0, 1, 3)
        if length:
            state, y = loop(step, state, own, reverse)
        finals.append(state)
        outputs.append(torch.cat([y, y.new_zeros(T - length, 1, 3)]))
    outputs = torch.cat(outputs, 1)
    return torch.cat(finals), outputs.transpose(0, 1) if batch_first else outputs


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("reverse", "batch_first", "recompute"), [(0, 0, 0), (1, 1, 0), (1, 0, 1)])
def test_lengths_and_directions(backend, reverse, batch_first, recompute):
    def step(m, h, x):  # a zero, before or after the kernels, would bring an infinity
        h = m[1](m[0](x.abs().log()).cumsum(1), h)
        return h, m[2]((h / h.norm(dim=1, keepdim=True)).sort(1)[0])

    lengths, xs = [3, T, 0, 1], torch.randn(T, B, 5)
    xs[torch.arange(T)[:, None] >= torch.tensor(lengths)] = torch.nan
    modules = nn.ModuleList([nn.Linear(5, 5), nn.GRUCell(5, H), nn.Linear(H, 3)])
    options = {"reverse": reverse, "batch_first": batch_first, "recompute": recompute}
    xs = xs.transpose(0, 1) if batch_first else xs
    with rnnfuse.backend(backend):
        check(
            step, modules, torch.randn(B, H), xs, reference=one_by_one, lengths=lengths, **options
        )


def test_lengths_with_nothing_hoisted(passes):
    step, h, xs = made("gru")
    lengths = torch.tensor([2, 0, T, 5])
    xs[torch.arange(T)[:, None] >= lengths] = torch.nan
    tensors = xs.requires_grad_(), *step.parameters()
    run = partial(outcomes, lambda: rnnfuse.scan(step, h, xs, lengths=lengths), tensors)
    fused = run()
    with rnnfuse.backend("reference"):
        assert_close(fused, run(), atol=1e-5, rtol=1e-5)
    assert passes == [("cpu", "forward"), ("cpu", "backward")]


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("division", [(1, 2, 1), (1, 1, 3), (1, 1, 1, 1)])
def test_threads_and_instruction_sets(isa, division, monkeypatch):
    def step(m, state, x):
        h, mean = state
        mean = 0.9 * mean + x[1] * h
        h = m(torch.cat([h, x[0]], 1)).softmax(1) * 9 + mean.tanh() * x[0]
        return (h, mean), h + mean

    backend = CpuBackend(isa, Division(*division))
    monkeypatch.setattr("rnnfuse.backends.selection.get", lambda *_: backend)
    state, xs = [torch.randn(9, 53)] * 2, [torch.randn(30, 9, 53), torch.rand(30, 9, 1) / 9]
    check(step, nn.Linear(106, 53), tuple(state), xs)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_types(dtype, passes):
    step, init, xs = made("peephole")
    check(call, step, init, xs, dtype)
    final, ys = rnnfuse.scan(step.to(dtype), tuple(part.to(dtype) for part in init), xs.to(dtype))
    assert {tensor.dtype for tensor in (*final, ys)} == {dtype}
    assert ("cpu", "backward") in passes


@pytest.mark.parametrize("name", ["lstm", "dreamer"])
def test_autocast(name, passes):
    step, init, xs = made(name)
    if name == "dreamer":  # its state takes on autocast's type
        step = lambda h, x, linear=step.linear: [linear(torch.cat([h, x], 1))[:, :H].tanh()] * 2  # noqa: E731
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(2):
            assert_close(rnnfuse.scan(step, init, xs), loop(step, init, xs), atol=0.02, rtol=0)
    assert len(passes) == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["brits", "spiking"])
def test_inference_and_then_training(name, mode, passes):
    step, init, xs = made(name)
    with mode():
        assert_close(rnnfuse.scan(step, init, xs), loop(step, init, xs))
    rnnfuse.scan(step, init, xs)[1].sum().backward()
    assert len(passes) == 3


@pytest.mark.parametrize("reverse", [False, True])
def test_long_inference_goes_a_window_at_a_time(reverse, passes, monkeypatch):
    cell, head = nn.GRUCell(H, H), nn.Linear(H, 2)

    def step(h, x):
        h = cell(nn.functional.dropout(x), h)
        return h, head(h)

    def run():
        torch.manual_seed(0)
        return rnnfuse.scan(
            step, torch.zeros(B, H), torch.randn(T, B, H), reverse=reverse, lengths=[T, 0, 4, 2]
        )

    monkeypatch.setattr(windows, "inference_steps", lambda *_: 3)
    with torch.no_grad():
        fused = run()
        with rnnfuse.backend("reference"):
            assert_close(fused, run())
    assert len(passes) == 3


SLOPE = 1.0


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, grad):
        return grad * SLOPE


def test_whatever_changes_between_calls(passes, monkeypatch):
    linear, settings = nn.Linear(H, H), {"decay": 0.3, "act": torch.tanh, "gate": torch.rand(H)}
    drop, time = nn.Dropout(0.5).eval(), torch.tensor(0.7)

    def step(h, x):
        mixed = settings["act"](linear(drop(h)) + x) * settings["gate"] * float(time)
        return settings["decay"] * h + mixed + Scaled.apply(h), h

    changes = [
        lambda: None,
        lambda: settings.update(decay=0.6),
        lambda: settings.update(gate=torch.rand(H)),
        lambda: linear.weight.data.mul_(2),
        lambda: time.fill_(0.2),
        lambda: setattr(linear, "weight", nn.Parameter(torch.eye(H))),
        lambda: monkeypatch.setitem(globals(), "SLOPE", 0.3),
        lambda: settings["gate"].requires_grad_(),
        lambda: settings.update(act=torch.relu),
        lambda: linear.bias.requires_grad_(False),
        lambda: linear.bias.requires_grad_(True),
        drop.train,
    ]
    h, xs = torch.randn(B, H, requires_grad=True), torch.randn(T, B, H)
    for change in changes:
        change()
        runs = (partial(run, step, h, xs) for run in (rnnfuse.scan, loop))
        assert_close(
            *(outcomes(run, (h, *linear.parameters(), settings["gate"])) for run in runs),
            atol=1e-4,
            rtol=1e-4,
        )
    assert len(passes) == 2 * len(changes)


def test_one_tensor_in_several_places():
    zeros, xs = torch.zeros(B, H), torch.randn(T, B, H)

    def step(state, x):
        h = state[0] * 2 + state[1] - zeros + x
        return (h, state[0]), (h, h, x)

    result = rnnfuse.scan(step, (zeros, zeros), xs)
    assert_close(result, loop(step, (zeros, zeros), xs))
    assert len({tensor.data_ptr() for tensor in (*tree_leaves(result), xs)}) == 6


def test_no_compilation_for_a_new_length_batch_or_width(monkeypatch):
    rnnfuse.scan(*made("dreamer"))
    monkeypatch.setattr(cpu_compiler, "_compile", None)
    for steps, batch, width in [(9, 1, H), (5, H, H), (30, 3, 33)]:
        arguments = made("dreamer", steps, batch, width)
        assert_close(rnnfuse.scan(*arguments), loop(*arguments))


@pytest.mark.parametrize("steps", [1, 2])
def test_the_shortest_sequences(steps, passes):
    arguments = made("lstm", steps)
    assert_close(rnnfuse.scan(*arguments), loop(*arguments))
    assert passes == []
    with rnnfuse.backend("cpu"):
        assert_close(rnnfuse.scan(*arguments), loop(*arguments))
    assert passes == [("cpu", "forward")]


def test_an_empty_batch():
    assert rnnfuse.scan(*made("gru", batch=0))[1].shape == (T, 0, H)


@pytest.mark.parametrize("name", ["dreamer", "spiking", "brits"])
def test_higher_and_batched_derivatives(name, passes):
    step, init, xs = made(name)
    init, xs = tree_map(lambda tensor: tensor.double().requires_grad_(), (init, xs))
    weights, seeds = list(step.double().parameters()), torch.randn(2, T, B, 1).double()

    def derivatives(run):
        ys = run(step, init, xs)[1]
        batched = torch.autograd.grad(
            ys, weights, seeds.expand(2, *ys.shape), True, is_grads_batched=True
        )
        first = torch.autograd.grad(ys.sin().sum(), tree_leaves(xs), create_graph=True)
        return batched, torch.autograd.grad(
            first[0].square().sum(), weights, materialize_grads=True
        )

    assert_close(derivatives(rnnfuse.scan), derivatives(loop))
    assert ("cpu", "backward") in passes


def test_torch_func():
    step, h, xs = made("gru")
    with pytest.warns(rnnfuse.EagerLoopWarning, match="transform"):
        ours = torch.func.jacrev(lambda h: rnnfuse.scan(step, h, xs)[0])(h)
    assert_close(ours, torch.func.jacrev(lambda h: loop(step, h, xs)[0])(h))


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [False, True])
def test_torch_compile(fullgraph, passes):
    step, init, xs = made("lstm")
    torch.compiler.reset()
    compiled = torch.compile(
        lambda xs: rnnfuse.scan(step, init, 2 * xs)[1] + 1, backend="aot_eager", fullgraph=fullgraph
    )
    runs = partial(compiled, xs), lambda: loop(step, init, 2 * xs)[1] + 1
    assert_close(*(outcomes(run, list(step.parameters())) for run in runs))
    assert len(passes) == (0 if fullgraph else 2)


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint(reentrant):
    step, h, xs = made("sligru")
    xs.requires_grad_()
    checkpoint(
        lambda xs: rnnfuse.scan(step, h, xs)[1], xs, use_reentrant=reentrant
    ).sum().backward()
    assert_close(xs.grad, torch.autograd.grad(loop(step, h, xs)[1].sum(), xs)[0])


def test_threads_at_once():
    jobs, results = [made("gru") for _ in range(4)], {}
    threads = [
        threading.Thread(target=lambda k=k: results.update({k: rnnfuse.scan(*jobs[k])}))
        for k in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(results, {k: loop(*job) for k, job in enumerate(jobs)})


def test_explain():
    embedding, cell, head = nn.Embedding(5, H), nn.GRUCell(H, H), nn.Linear(H, 5)

    def step(h, token):
        h = cell(embedding(token), h)
        return h, head(h).softmax(1)

    arguments = torch.zeros(B, H), torch.randint(5, (T, B))
    lines = rnnfuse.explain(rnnfuse.scan, step, *arguments).splitlines()
    assert lines[0].startswith(f"scan, {T} steps x batch {B}, float32 on cpu: cpu/")
    assert lines[2:5:2] == [
        "  over the sequence, before: embedding",
        "  over the sequence, after: addmm, _softmax",
    ]
    assert "products of the input 3, of the state 3" in lines[3]
    assert "tanh(" in Path(lines[5].removeprefix("  source: ")).read_text()
    mixing = rnnfuse.explain(rnnfuse.scan, lambda h, _: (h.flip(0), None), *arguments)
    assert mixing.startswith(f"scan: the plain loop ({__file__}:")
    assert "`flip` mixes the sequences" in mixing


def identity(h, x):
    return h, x


H0, XS = torch.zeros(B, H), torch.zeros(T, B, H)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((None, H0, XS), {}, TypeError, "must be callable"),
        ((identity, (H0, "1"), XS), {}, TypeError, "init must be a tensor or a pytree"),
        ((identity, H0, (XS, 1.0)), {}, TypeError, "xs must be a tensor or a pytree"),
        ((identity, H0, None), {}, ValueError, "pass the number of steps as `length=`"),
        ((identity, H0, None), {"length": -1}, ValueError, "must not be negative"),
        ((identity, H0, None), {"length": 2.0}, TypeError, "length must be an integer"),
        ((identity, H0, XS), {"length": T + 1}, ValueError, "one length of time of length=8"),
        ((identity, H0, (XS, XS[1:])), {}, ValueError, "one length of time"),
        ((identity, H0, XS[0, 0, 0]), {}, ValueError, "one length of time"),
        ((identity, H0, XS), {"dim": 3}, ValueError, "dim=3 is out of range"),
        ((identity, H0, XS), {"dim": 2, "batch_first": True}, ValueError, "batch_first means"),
        ((identity, (H0, H0[:1]), XS), {"lengths": [1] * B}, ValueError, r"\[batch, ...\] or a"),
        ((identity, H0, XS), {"dim": 1, "lengths": [1] * B}, ValueError, "init's batch of 4"),
        ((identity, H0, XS), {"lengths": [1, 2]}, ValueError, r"shape \[4\]"),
        ((identity, H0, XS), {"lengths": [1, 2, 3, 8]}, ValueError, "lengths must be within"),
        ((lambda h, x: h, H0, XS), {}, TypeError, r"must return a pair"),
        ((lambda h, x: (h[:, 1:], x), H0, XS), {}, ValueError, r"shape \[4, 19\] where init has"),
        ((lambda h, x: (h[:1], x), (H0, H0), XS), {}, ValueError, "the structure of init"),
        ((lambda h, x: (h, x.sum()), H0, XS), {"lengths": [1] * B}, ValueError, "each output"),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with pytest.raises(error, match=message):
        rnnfuse.scan(*arguments, **options)


@pytest.mark.slow
def test_a_later_process_needs_no_compiler():
    program = """
import torch, rnnfuse
from rnnfuse.bench.steps import STEPS
step = STEPS["slstm"](8)
with rnnfuse.backend("cpu"):
    rnnfuse.scan(step, step.initial(2), step.inputs(5, 2))[1].sum().backward()
"""
    with rnnfuse.backend("cpu"):
        rnnfuse.scan(*made("slstm", width=8))
    done = subprocess.run(
        ["env", "CXX=false", sys.executable, "-c", program], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_transposes_when_the_batch_equals_the_width():
    def step(w, h, x):
        h = torch.tanh(h @ w[0] + x.t() @ w[0] + x.t() * w[1].t())
        return h, (h.t(), (w[0] @ h.t()).tanh())

    check(step, torch.randn(2, B, B).unbind(), torch.randn(B, B), torch.randn(T, B, B))


def test_detached_results_need_no_gradient():
    def step(h, x):
        h = torch.tanh(h + x)
        return h.detach(), (h, 2 * h.detach(), (h > 0).float())

    results = rnnfuse.scan(step, torch.zeros(B, H), torch.randn(T, B, H, requires_grad=True))
    assert [y.requires_grad for y in tree_leaves(results)] == [False, True, False, False]


@pytest.mark.parametrize("lengths", [None, [3, T, 1, 2]])
def test_an_infinite_slope_in_what_no_loss_uses(lengths):
    def step(w, state, x):
        h = torch.tanh(state[0] @ w + x)
        size = (h * (x > 0)).abs().sqrt()
        return (h, state[1] + size), (h, 2 * size)

    def first_output(backend):
        with rnnfuse.backend(backend):
            return rnnfuse.scan(partial(step, w), (h, h), xs, lengths=lengths)[1][0]

    shapes = (H, H), (B, H), (T, B, H)
    w, h, xs = tensors = [(torch.randn(s).double() / 4).requires_grad_() for s in shapes]
    assert_close(*(outcomes(partial(first_output, b), tensors) for b in ("cpu", "reference")))
