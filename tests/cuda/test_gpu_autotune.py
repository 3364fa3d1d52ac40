"""Autotuning from end to end, with a real child process, on the simulated GPU."""

import copy
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import rnnfuse
from rnnfuse import disk_cache
from rnnfuse.backends import cuda
from rnnfuse.backends.gpu import autotune, comparison, worker
from rnnfuse.backends.gpu.planner import KernelRejectedWarning
from rnnfuse.runtime.baseline import operators as operator_baseline
from rnnfuse.torch_private import tree_leaves
from tests.simulated_gpu.device import recording

pytestmark = [pytest.mark.gpu, pytest.mark.simulated_gpu]


def forget():
    """As a new process would start: with only the disk cache."""
    for known in (autotune._autotuners, comparison._comparisons, operator_baseline._comparisons):
        known.clear()
    rnnfuse.runtime.dispatch._prepared.clear()


@pytest.fixture(autouse=True)
def _own_plans(monkeypatch):
    """Cubins are shared. Triton is left out, since its interpreter is slow."""
    monkeypatch.setattr("rnnfuse.backends.triton.unavailable", lambda _: "left out")
    yield
    forget()
    for path in disk_cache.folder().glob("plan-*"):
        path.unlink()


@pytest.fixture
def kernels_win(monkeypatch):
    """Tunes at the first call, in this process, with the step tier alone."""
    candidates = cuda.candidates
    monkeypatch.setenv("RNNFUSE_PLAN_AFTER", "0")
    monkeypatch.setenv("SIMULATED_GPU_SLOW", "cudnn|_thnn_fused")
    monkeypatch.setattr(cuda, "candidates", lambda *given: candidates(*given)[-1:])
    monkeypatch.setattr(
        autotune, "ChildWorker", partial(worker.ThreadWorker, device=inputs().device)
    )
    monkeypatch.setattr(
        "rnnfuse.runtime.baseline.workload.StockWorkload._set_switches", lambda _: None
    )


def inputs():
    return torch.randn(2, 2, 3, generator=torch.Generator().manual_seed(0)).cuda()


def floats(results):
    return [t for t in tree_leaves(results) if torch.is_tensor(t) and t.is_floating_point()]


def train(module, x, dtype=None):
    with torch.autocast("cuda", dtype, dtype is not None):
        results = floats(module(x))
    return results, torch.autograd.grad(results[0].sum(), list(module.parameters()))


def packed():
    return pack_padded_sequence(inputs(), [1, 2], enforce_sorted=False)


CALLS = {
    "dropout": (partial(nn.LSTM, 3, 4, 3, dropout=0.2), inputs),
    "packed": (partial(nn.GRU, 3, 4, bidirectional=True), packed),
    "batch_first": (partial(nn.RNN, 3, 4, batch_first=True), inputs),
    "cell": (partial(nn.GRUCell, 3, 4), lambda: inputs()[0]),
}


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_enable_gives_the_gpu_just_stocks_work_until_the_kernels_win(name, dtype):
    module, x = CALLS[name][0]().cuda(), CALLS[name][1]()
    train(module, x, dtype)  # cuDNN sets up its dropout
    work = []
    for context in (nullcontext, rnnfuse.enable):
        with context(), recording() as ran:
            train(module, x, dtype)
        work.append([(w.name, "cudnn" in w.name and repr(w.details)) for w in ran])
    assert work[0]
    assert work[1] == work[0]


@pytest.mark.parametrize("name", CALLS)
def test_kernels_that_win_under_enable_give_stocks_dtypes_and_strides(kernels_win, name):
    module, x = CALLS[name][0]().cuda(), CALLS[name][1]()
    module.dropout = 0.0
    expected = train(module, x, torch.bfloat16)
    with rnnfuse.enable():
        train(module, x, torch.bfloat16)
        with recording("^(cuda|cudnn)/") as ran:
            actual = train(module, x, torch.bfloat16)
    assert {work.name.partition("/")[0] for work in ran} == {"cuda"}
    assert_close(actual, expected, atol=0.05, rtol=0.05)
    assert [t.stride() for t in actual[0]] == [t.stride() for t in expected[0]]


def test_a_module_under_float16_autocast_differentiates_the_weights_that_forward_had():
    stock = nn.LSTM(3, 4, 2).cuda()
    layer, x = rnnfuse.accelerate(copy.deepcopy(stock)), inputs().requires_grad_()
    assert_close(train(layer, x, torch.float16), train(stock, x, torch.float16))
    with torch.autocast("cuda", torch.float16):
        expected, earlier = torch.autograd.grad(layer(x)[0].sum(), x), layer(x)[0]
        layer.weight_ih_l0.data.neg_()
        layer(x)
    assert_close(torch.autograd.grad(earlier.sum(), x), expected, rtol=0, atol=0)


@pytest.mark.parametrize("planted", ["FAULT", "HANG"])
def test_a_fault_or_a_hang_costs_one_warning_and_its_tier(monkeypatch, planted):
    def start(subject, seconds):
        child = worker.ChildWorker(subject, seconds)
        run = child.run

        def run_impatiently(task):  # only the step that will hang
            will_hang = planted == "HANG" and "'launch', 'cuda/block" in repr(task)
            child._seconds = 3 if will_hang else seconds
            return run(task)

        child.run = run_impatiently
        children.append(child)
        return child

    children, layer = [], rnnfuse.GRU(3, 16, reset_after=False).cuda()
    monkeypatch.setenv(f"SIMULATED_GPU_{planted}", "_block_")
    monkeypatch.setattr(autotune, "ChildWorker", start)
    with torch.no_grad(), rnnfuse.backend("reference"):
        expected = layer(inputs())
    with torch.no_grad(), pytest.warns(KernelRejectedWarning, match="cuda/block") as warned:
        assert_close(layer(inputs()), expected, atol=2e-3, rtol=0)
    assert (len(warned), len(children)) == (1, 2)
    assert all(child._process.poll() is not None for child in children)
    forget()
    with torch.no_grad(), recording("^cuda/") as ran:
        layer(inputs())
    assert {work.name for work in ran} == {"cuda/step_forward"}
    assert len(children) == 2


def test_a_generated_cell_is_checked_in_the_child_and_with_no_kernel_the_loop_runs(monkeypatch):
    def step(h, x):
        h = (h * h + x).sqrt() * 0.5  # undefined on half of all random numbers
        return h, h

    h, xs = torch.ones(2, 8).cuda(), torch.rand(4, 2, 8).cuda()
    with rnnfuse.backend("cuda"), recording("^cuda/") as ran:
        expected = rnnfuse.scan(step, h, xs)
    assert ran
    assert any(autotuner.plan.passed for autotuner in autotune._autotuners.values())
    assert not any(autotuner.failure for autotuner in autotune._autotuners.values())
    monkeypatch.setenv("SIMULATED_GPU_FAULT", "^cuda/")
    h, xs = h.repeat(8, 1), xs.repeat(64, 8, 1)
    with pytest.warns(KernelRejectedWarning), pytest.warns(rnnfuse.EagerLoopWarning):
        assert_close(rnnfuse.scan(step, h, xs)[1][:4, :2], expected[1])


RANK = """
import os, sys, torch, rnnfuse
from rnnfuse.backends import triton
from rnnfuse.backends.gpu import autotune, worker
triton.unavailable = lambda _: "left out"
def start(*arguments):
    os.write(1, b"tuned\\n")
    return worker.ChildWorker(*arguments)
autotune.ChildWorker = start
device = int(os.environ["LOCAL_RANK"]) % 2
layer, x = torch.nn.GRU(3, 4).double().cuda(device), torch.ones(2, 2, 3).double().cuda(device)
with rnnfuse.enable(), torch.no_grad():
    layer(x)
    os.write(1, b"won\\n" if "inference the kernels" in rnnfuse.explain(layer, x) else b"lost\\n")
"""


@pytest.mark.slow
def test_eight_ranks_tune_once(monkeypatch, tmp_path):
    monkeypatch.setenv("RNNFUSE_PLAN_AFTER", "0")
    monkeypatch.setenv("SIMULATED_GPU_SLOW", "cudnn")
    (tmp_path / "rank.py").write_text(RANK)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=8"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *rendezvous, tmp_path / "rank.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert sorted(done.stdout.split()) == ["tuned", *["won"] * 8], done.stderr
