"""What the way to the kernels costs on the CPU, as Markdown tables.

Small calls beside their peers, and through `enable` beside the accelerated module and stock.

With `--baseline PYTHON` it compares one-step calls with those of another installation of rnnfuse,
such as the last release, and fails if one is more than 10% slower.
"""

import argparse
import copy
import json
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import nn

import rnnfuse
from rnnfuse.bench.job import Job
from rnnfuse.bench.peers import PEERS
from rnnfuse.bench.timing import interleaved
from rnnfuse.bench.workloads import Workload

Call = Callable[[], object]
CPU = torch.device("cpu")

MOST_SLOWDOWN = 1.1
ROUNDS = 3


def compare_with(baseline: str, seconds: float) -> bool:
    """The two installations take turns, and each call's best time counts."""
    script, pythons = Path(__file__).with_name("one_step.py"), (baseline, sys.executable)
    runs: list[list[dict[str, float]]] = [[], []]
    for _ in range(ROUNDS):
        for python, found in zip(pythons, runs, strict=True):
            found.append(json.loads(subprocess.check_output([python, script, str(seconds)])))
    print("| One step, CPU µs | Baseline | This | Ratio |\n|---|--:|--:|--:|")
    ratios = []
    for name in runs[0][0]:
        before, now = (min(run[name] for run in found) for found in runs)
        ratios.append(now / before)
        print(f"| {name} | {before:.1f} | {now:.1f} | {now / before:.2f} |")
    return max(ratios) <= MOST_SLOWDOWN


def microseconds(calls: dict[str, Call], seconds: float) -> list[float]:
    return [timing.median * 1e6 for timing in interleaved(calls, CPU, seconds).values()]


def beside(ours: Call, peer: Call, seconds: float) -> str:
    theirs, own = microseconds({"peer": peer, "ours": ours}, seconds)
    return f"{theirs:.1f} / {own:.1f} ({theirs / own:.2f}x)"


def time_one_step(seconds: float) -> None:
    print("| One step, width 128, µs | ONNX Runtime / rnnfuse | Training: `torch.nn` / rnnfuse |")
    print("|---|--:|--:|")
    for cell, options in product(("lstm", "gru"), ((), ("one_step",))):
        entries = []
        for mode, peer in (("inference", "onnxruntime"), ("training", "torch.nn")):
            job = Job(Workload(cell, 1, 1, 128, 128, mode, options=options), CPU)
            with torch.set_grad_enabled(job.workload.training):
                entries.append(beside(job.call(job.module), PEERS[peer](job), seconds))
        print(f"| `{type(job.module).__name__}` | {' | '.join(entries)} |")

    model, token = rnnfuse.LSWM(1000, 128), torch.tensor([[5]])
    weights, state = model.weights(), model.initial_state(1)

    def eager() -> object:
        x = model.embedding(token)[:, 0]
        return model.norm(rnnfuse.reference.lswm_step(x, state, weights)[0])

    with torch.no_grad():
        entry = beside(lambda: model(token, state=state), eager, seconds)
    print(f"\nOne token through `LSWM`, eager / rnnfuse, µs: {entry}")


def time_enable(seconds: float) -> None:
    print("\n| Inference, µs | `torch.nn` | Under `enable()` | Accelerated |\n|---|--:|--:|--:|")
    calls = {
        "`GRUCell(1, 1)`": (nn.GRUCell(1, 1), torch.randn(1, 1)),
        "`RNNCell(1, 1)`": (nn.RNNCell(1, 1), torch.randn(1, 1)),
        "`RNNCell(1, 1)`, complex: no kernel": (
            nn.RNNCell(1, 1, dtype=torch.cfloat),
            torch.randn(1, 1) * 1j,
        ),
        "`LSTM(128, 128)`, 20 x 1": (nn.LSTM(128, 128), torch.randn(20, 1, 128)),
        "`GRU(128, 128)`, 20 x 8": (nn.GRU(128, 128), torch.randn(20, 8, 128)),
    }
    for name, (stock, x) in calls.items():
        fused = rnnfuse.accelerate(copy.deepcopy(stock))
        with torch.no_grad():
            both = {"stock": partial(stock, x), "fused": partial(fused, x)}
            plain, _ = microseconds(both, seconds)
            with rnnfuse.enable():
                enabled, accelerated = microseconds(both, seconds)
        print(f"| {name} | {plain:.1f} | {enabled:.1f} | {accelerated:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each timing")
    parser.add_argument("--baseline", metavar="PYTHON", help="one that has another rnnfuse")
    args = parser.parse_args()
    if args.baseline:
        sys.exit(0 if compare_with(args.baseline, args.seconds) else "a call has become slower")
    warnings.simplefilter("ignore")
    time_one_step(args.seconds)
    time_enable(args.seconds)


if __name__ == "__main__":
    main()
