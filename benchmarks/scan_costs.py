"""What `scan` costs besides its kernels, and how it does where the loop is hard to beat.

python benchmarks/scan_costs.py [calls] [first] [awkward] [memory] [generation]
"""

import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial

import general_steps
import torch
from scan_general import in_pytorch, plain_loop
from torch import nn, randn
from torch.utils._pytree import tree_leaves

import rnnfuse
from rnnfuse.bench.memory import peak_bytes
from rnnfuse.bench.steps import STEPS
from rnnfuse.bench.timing import interleaved

CPU = torch.device("cpu")


def seconds(**calls):
    for call in calls.values():
        call()  # it may compile
    return {name: timing.median for name, timing in interleaved(calls, CPU, 0.3).items()}


def calls():
    """A repeated call of 8 steps at width 32, beside the built-in layer or the plain loop."""
    layers = {"lstm": rnnfuse.LSTM, "gru": rnnfuse.GRU, "lswm": rnnfuse.LSWMLayer}
    for name, layer_type in layers.items():
        step, layer = STEPS[name](32), layer_type(32, 32)
        scanned = partial(rnnfuse.scan, step, step.initial(1), xs := step.inputs(8, 1))
        with torch.no_grad():
            inference = seconds(scan=scanned, layer=partial(layer, xs))
        training = seconds(
            scan=lambda scanned=scanned, xs=xs: scanned()[1].backward(xs),
            layer=lambda layer=layer, xs=xs: layer(xs)[0].backward(xs),
        )
        added = (1e6 * (each["scan"] - each["layer"]) for each in (inference, training))
        print("{}: adds {:.0f} us in inference, {:.0f} us in training".format(name, *added))
    refused = {
        "no fused form": lambda h, x: ((h + x).sort(1)[0], h),
        "not captured": lambda h, x: (h + x if h.sum() > 0 else h, h),
    }
    for name, step in refused.items():
        arguments = step, randn(2, 32), randn(8, 2, 32)
        each = seconds(scan=partial(rnnfuse.scan, *arguments), loop=partial(plain_loop, *arguments))
        print(f"{name}: adds {1e6 * (each['scan'] - each['loop']):.0f} us to the loop")


def first():
    """A process's first call, forward and backward, with an empty cache and then a full one."""
    program = """
import time, torch, rnnfuse
from rnnfuse.bench.steps import STEPS
step = STEPS["{}"](128)
arguments, began = (step, step.initial(32), step.inputs(200, 32)), time.perf_counter()
rnnfuse.scan(*arguments)[1].sum().backward()
print(f"{{time.perf_counter() - began:.1f}} s", end="")
"""
    for name in ("lstm", "brits"):
        with tempfile.TemporaryDirectory() as folder:
            run = partial(subprocess.check_output, text=True)
            command = [sys.executable, "-c", program.format(name)]
            cold, warm = (
                run(command, env=os.environ | {"RNNFUSE_CACHE_DIR": folder}) for _ in "12"
            )
        print(f"{name}: {cold}, and {warm} in a later process")


def _concatenating(width, inputs, batch, steps):
    def step(ops, w, h, x):
        h = torch.tanh(torch.cat([h, x], 1) @ w["both"])
        return h, h

    weights = {"both": randn(width + inputs, width) / (width + inputs) ** 0.5}
    return general_steps.Problem(step, weights, randn(batch, width), randn(steps, batch, inputs))


def _bottleneck(width, narrow, batch, steps):
    def step(ops, w, h, x):
        h = torch.tanh(torch.tanh(h @ w["down"]) @ w["up"] + x)
        return h, h

    weights = {"down": randn(width, narrow) / width, "up": randn(narrow, width) / narrow}
    return general_steps.Problem(step, weights, randn(batch, width), randn(steps, batch, width))


AWKWARD = {
    "input of 12,000 beside a state of 64": lambda: _concatenating(64, 12_000, 8, 50),
    "input of 50,000 beside a state of 64": lambda: _concatenating(64, 50_000, 8, 20),
    "mLSTM with heads of 64": lambda: general_steps.mlstm(64, 4, 4, 64),
    "one number at batch 10,000": general_steps.reservoirs,
    "2,048 through 5": lambda: _bottleneck(2048, 5, 32, 30),
    "8 through 3,000": lambda: _bottleneck(8, 3000, 64, 30),
    "a product of 1,024 at batch 256": lambda: _concatenating(1024, 8, 256, 6),
    "a product of 2,048 for 5 steps": lambda: _concatenating(2048, 8, 1, 5),
}


def _contenders(problem, training):
    for tensor in tree_leaves((problem.weights, problem.xs)):
        tensor.requires_grad_(training)
    seed = torch.ones_like(in_pytorch(plain_loop, problem, None)()) if training else None
    runs = {"scan": rnnfuse.scan, "loop": plain_loop}
    return {name: in_pytorch(run, problem, seed) for name, run in runs.items()}


def awkward():
    """The loop's time over `scan`'s, in inference and in training."""
    for name, make in AWKWARD.items():
        problem = make()
        times = [seconds(**_contenders(problem, training)) for training in (False, True)]
        print(f"{name}: " + ", ".join(f"{each['loop'] / each['scan']:.2f}x" for each in times))


def memory():
    """Training a matrix state: peak memory, and what ten times the length does."""
    for make in (general_steps.selective_scan, general_steps.gated_delta_rule):
        for steps in (200, 2000):
            contenders = _contenders(make(steps), True)
            milliseconds = 1e3 * seconds(scan=contenders["scan"])["scan"]
            ours, loops = (peak_bytes(call, CPU) / 2**20 for call in contenders.values())
            sizes = f"{ours:.0f} MiB, the loop {loops:.0f} MiB"
            print(f"{make.__name__}, {steps} steps: {milliseconds:.1f} ms, {sizes}")


@torch.no_grad()
def generation():
    """1,000 sampled tokens at batch 1 and width 128, beside a Python loop over the same cell."""
    embedding, head = nn.Embedding(100, 128), nn.Linear(128, 100)
    for cell in (rnnfuse.LSWMCell(128, 128), rnnfuse.LSTMCell(128, 128)):

        def step(state, _, cell=cell):
            carried = cell(embedding(state[1]), state[0])
            token = torch.multinomial(head(carried[0]).softmax(-1), 1)[:, 0]
            return (tuple(carried), token), token

        token = torch.zeros(1, dtype=torch.long)
        arguments = step, (tuple(cell(embedding(token))), token), torch.zeros(1000)
        each = seconds(scan=partial(rnnfuse.scan, *arguments), loop=partial(plain_loop, *arguments))
        ratio = each["loop"] / each["scan"]
        print(f"{type(cell).__name__}: {1e3 * each['scan']:.2f} ms, {ratio:.1f}x the loop")


if __name__ == "__main__":
    warnings.simplefilter("ignore", rnnfuse.EagerLoopWarning)
    sections = {f.__name__: f for f in (calls, first, awkward, memory, generation)}
    for name in sys.argv[1:] or sections:
        print(f"\n{sections[name].__doc__}")
        sections[name]()
