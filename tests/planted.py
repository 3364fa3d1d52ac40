"""Makes the CPU stand in for a GPU under the autotuner: the emulated step tier, with planted faults
and stated times, against a cuDNN that has the real one's interface, autograd formula and limits.
"""

import threading
from contextlib import contextmanager

import torch
from torch.backends.cudnn.rnn import get_cudnn_mode

from rnnfuse.backends import cuda, selection, stock, triton
from rnnfuse.backends.cuda.step import StepKernel
from rnnfuse.backends.gpu import autotune, benchmark, comparison, worker
from rnnfuse.backends.gpu.commands import Run
from rnnfuse.backends.gpu.plan import Timing
from rnnfuse.backends.gpu.replay import memory_at
from rnnfuse.export.stock_stacks import OPERATORS
from rnnfuse.layer import contract
from rnnfuse.runtime import dispatch
from rnnfuse.runtime.baseline.workload import StockWorkload
from rnnfuse.torch_private import with_autograd
from tests.emulator import EmulatedDevice


def is_tuning():
    if torch.compiler.is_compiling():  # Dynamo cannot ask for the thread
        return False
    return threading.current_thread().name == "rnnfuse-autotune"


def line(host, device, slope=0):
    """Seconds at a length: the host's, and the device's."""
    return lambda steps: (host, device + slope * steps)


class Planted:
    sums_vectors = True

    def __init__(self, name, seconds=None, fault=None):
        self.name, self.seconds, self.fault = name, seconds or line(1, 1), fault

    def commands(self, recurrence, scratch):
        def misbehave(_, variables):
            self.bench.note("backward" if recurrence.backward else "forward", self.name)
            if isinstance(self.fault, Exception) and not recurrence.backward:
                raise self.fault
            if self.fault == "output" and not recurrence.backward:
                memory_at(recurrence.sequences[0], variables)[-1:] += 1e-3
            if self.fault == "gradient" and recurrence.backward:
                memory_at(recurrence.emitted, variables).mul_(1.001)

        right = StepKernel(recurrence.problem, EmulatedDevice()).commands(recurrence, scratch)
        return [*right, Run(misbehave, ())]


class Bench:
    """`used` logs the passes of users' calls, and `tried` whom the autotuner ran.

    A thread stands in for the child process, and `children` counts those. Each timed call really
    runs, once, and is then given the stated time of whoever ran it.
    """

    def __init__(self, monkeypatch):
        self.monkeypatch, self.kernels, self.reason = monkeypatch, [], None
        self.baseline_seconds, self.capturing, self.latest = line(2, 2), False, None
        self.no_child = None  # what starting one raises
        self.restart()
        monkeypatch.setenv("RNNFUSE_PLAN_AFTER", "0")
        monkeypatch.setattr(cuda, "unavailable", lambda _: self.reason)
        monkeypatch.setattr(cuda, "candidates", lambda _: self.kernels)
        monkeypatch.setattr(triton, "unavailable", lambda _: "Triton is not installed")
        monkeypatch.setattr(autotune, "_is_checked", lambda _: True)
        monkeypatch.setattr(autotune, "ChildWorker", self._child)
        monkeypatch.setattr(autotune, "is_capturing", lambda _: self.capturing)
        monkeypatch.setattr(benchmark, "_MOST_TIMED_STEPS", 3)
        monkeypatch.setattr(benchmark, "_ENOUGH_TIMED_STEPS", 3)
        monkeypatch.setattr(benchmark.Benchmark, "time_call", self._time_call)
        monkeypatch.setattr(
            selection, "choose", lambda _: selection.current.forced or selection.GPU
        )
        monkeypatch.setattr(StockWorkload, "_set_switches", lambda _: None)  # of this process
        for owner, name in ((stock.Stack, "run"), (stock, "step")):
            monkeypatch.setattr(owner, name, self._noting(getattr(owner, name)))

    def offer(self, *kernels):
        self.kernels = list(kernels)
        for kernel in kernels:
            kernel.bench = self

    def restart(self):
        """As a new process would start: with only the disk cache."""
        self.monkeypatch.setattr(autotune, "_autotuners", {})
        self.monkeypatch.setattr(comparison, "_comparisons", {})
        contract._prepared.cache_clear()
        stock._stack_of_one.cache_clear()
        dispatch._prepared.clear()
        self.used, self.tried, self.timed, self.children = [], set(), [], 0

    def note(self, direction, name):
        if is_tuning():
            self.tried.add(name)
            self.latest = name
        else:
            self.used.append((direction, name))

    def who_runs(self, call, *arguments):
        self.used.clear()
        call(*arguments)
        (name,) = {name for _, name in self.used}
        return name

    def _noting(self, run):
        def noted(*arguments):
            self.note("forward", "stock")
            return run(*arguments)

        return noted

    def _child(self, subject, seconds):
        self.children += 1
        if self.no_child:
            raise self.no_child
        return worker.ThreadWorker(subject, seconds, torch.device("cpu"))

    def _time_call(self, call, steps):
        call()
        if steps == 1:
            self.timed.append(self.latest)
        stated = {kernel.name: kernel.seconds for kernel in self.kernels}
        return Timing(steps, *stated.get(self.latest, self.baseline_seconds)(steps))


def _views(flat, weights, each):
    """All matrices first, and room for biases whether or not there are any."""
    start, views = 0, {}
    for rank in (2, 1):
        for k, weight in enumerate(weights):
            if weight.dim() == rank:
                views[k] = flat[start : start + weight.numel()].view(weight.shape)
                start += weight.numel()
    assert each >= 4 or not flat[start:].any(), "absent biases must be zero"
    return [views[k] for k in range(len(weights))]


def _flatten(weights, each, *_):
    absent = 0 if each >= 4 else 2 * len(weights[0]) * len(weights) // each
    flat = weights[0].new_zeros(sum(weight.numel() for weight in weights) + absent)
    for weight, view in zip(weights, _views(flat, weights, each), strict=True):
        weight.set_(view.copy_(weight))
    return flat


def _compute(x, weights, each, h, c, mode, hidden, proj, layers, first, p, train, both, sizes):
    assert (hidden, proj or hidden) == ((h if c is None else c).size(2), h.size(2))
    assert (first, p) == (False, 0)
    names = {get_cudnn_mode(name.upper()): name for name in OPERATORS}
    given = [x.double(), torch.tensor(sizes)] if sizes else [x.double()]
    given.append(h.double() if c is None else (h.double(), c.double()))
    given += [w.double() for w in weights], each >= 4, layers, 0.0, train, both
    results = getattr(torch, names[mode])(*given, *([] if sizes else [False]))
    return [result.to(x.dtype) for result in results]


def _forward(x, weights, each, flat, h, c, *settings):
    state = [part for part in (h, c) if part is not None]
    assert {tensor.dtype for tensor in (flat, *weights, *state)} == {x.dtype}
    assert all(part.is_contiguous() for part in state)
    output, *final = _compute(x, _views(flat, weights, each), each, h, c, *settings[:-1])
    return output, *[*final, x.new_empty(0)][:2], x.new_empty(0, dtype=torch.uint8), flat


def _backward(x, weights, each, flat, h, c, output, *rest):
    grads, settings, wanted = rest[:3], rest[3:-3], rest[-1]
    if all(grad is None for grad in grads):
        return None, None, None, [torch.zeros_like(weight) for weight in weights]
    assert settings[6], "cuDNN has a backward pass only in training mode"
    with with_autograd(), torch.enable_grad():
        given = [x, h, c, *_views(flat, weights, each)]
        x, h, c, *weights = (t if t is None else t.detach().requires_grad_() for t in given)
        results = _compute(x, weights, each, h, c, *settings)
        torch.testing.assert_close(output, results[0], msg="cuDNN reads its output in backward")
        pairs = [pair for pair in zip(results, grads, strict=False) if pair[1] is not None]
        used, upstream = zip(*pairs, strict=True)
        leaves = [x, h, h if c is None else c, *weights]
        of_x, of_h, of_c, *others = torch.autograd.grad(
            used, leaves, upstream, materialize_grads=True
        )
    in_one = _views(torch.zeros_like(flat), weights, each)
    of_weights = [view.copy_(grad).data for view, grad in zip(in_one, others, strict=True)]
    return of_x, of_h, None if c is None else of_c, of_weights if wanted[3] else []


@contextmanager
def cudnn_on_the_cpu(monkeypatch):
    """Gives the flat buffer of each forward pass."""
    buffers = []

    def forward(*arguments):
        buffers.append(arguments[3].data_ptr())
        return _forward(*arguments)

    monkeypatch.setattr(stock, "has_cudnn_rnn", lambda *_: True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_cudnn_rnn_flatten_weight", _flatten, "CPU")
        library.impl("_cudnn_rnn", forward, "CPU")
        library.impl("_cudnn_rnn_backward", _backward, "CPU")
        yield buffers
