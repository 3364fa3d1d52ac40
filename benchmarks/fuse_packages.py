"""`rnnfuse.fuse` on packages from PyPI with their source untouched, and on LSWM as a plain loop.

    pip install --no-deps --target FOLDER snntorch==1.0.0 norse==1.1.0 pytorch-crf==0.7.2 \\
        ncps==1.0.1 neuralhydrology==1.13.0 speechbrain==1.1.2 pypots==1.5 sb3-contrib==2.9.2 \\
        stable-baselines3==2.9.2 transformers==5.27.1 mambapy==1.2.0 nir nirtorch einops
    pip install --target FOLDER gymnasium "tokenizers<0.24" regex typer hyperpyyaml joblib
    python benchmarks/fuse_packages.py FOLDER

Weights and inputs are random. It exits with an error if a fused model differs from the original.
"""

import argparse
import copy
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import fuse_models
import torch
from fuse_models import Call, Case, PlainLswm
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import rnnfuse
from rnnfuse.bench.timing import interleaved

TOLERANCE = 1e-4  # of the relative L2 difference, in results and in gradients


class Row(NamedTuple):
    loops: list[str]  # what `explain` says of each loop
    difference: float
    times: list[tuple[float, float]]  # before and after: inference and training, loop and model

    @property
    def is_fused(self) -> bool:
        return any("steps are fused" in line for line in self.loops)


def infer(call: Call, model: nn.Module) -> Any:
    with torch.no_grad():
        return call(model)


def train(call: Call, model: nn.Module) -> tuple[list[Tensor], tuple[Tensor, ...]]:
    results = [t for t in tree_leaves(call(model)) if isinstance(t, Tensor) and t.requires_grad]
    parameters = [p for p in model.parameters() if p.requires_grad]
    loss = sum(result.square().mean() + result.mean() for result in results)
    return results, torch.autograd.grad(loss, parameters, materialize_grads=True)  # type: ignore[arg-type]


def difference(call: Call, original: nn.Module, fused: nn.Module) -> float:
    outcomes = []
    for model in (original, fused):
        torch.manual_seed(1)
        inferred = [t for t in tree_leaves(infer(call, model)) if isinstance(t, Tensor)]
        groups = inferred, *train(call, model)
        outcomes.append([torch.cat([t.detach().flatten() for t in group]) for group in groups])
    errors = [
        (after - before).norm() / before.norm() for before, after in zip(*outcomes, strict=True)
    ]
    return float(torch.stack(errors).max())


def times(seconds: float, *calls: Callable[[], object]) -> list[float]:
    named = {str(k): call for k, call in enumerate(calls)}
    return [timing.median for timing in interleaved(named, "cpu", seconds).values()]


def measure(build: Callable[[], Case], seconds: float) -> Row:
    torch.manual_seed(0)
    case = build()
    torch.manual_seed(0)
    original, fused = case.model, rnnfuse.fuse(build().model)
    lines = rnnfuse.explain(case.loop, fused).splitlines()
    loops = [line for line in lines if ": `for " in line]
    calls = case.loop, case.whole
    worst = max((difference(call, original, fused) for call in calls), key=lambda d: (d != d, d))
    pairs = [
        times(seconds, partial(run, call, original), partial(run, call, fused))
        for call in calls
        for run in (infer, train)
    ]
    return Row(loops, worst, [(before, after) for before, after in pairs])


def report_packages(only: str, seconds: float) -> bool:
    """Returns whether all were right."""
    print("Times are in ms, as written / fused.\n")
    print("| Package | Fused | Difference | Loop, inference | Loop, training ", end="")
    print("| Model, inference | Model, training |\n|---|---|--:|--:|--:|--:|--:|")
    rows = {}
    for name, build in (fuse_models.THE_TEN | fuse_models.OTHERS).items():
        if only in name:
            row = rows[name] = measure(build, seconds)
            cells = [f"{a * 1e3:.1f} / {b * 1e3:.1f} ({a / b:.2f}x)" for a, b in row.times]
            cells[:0] = name, "yes" if row.is_fused else "no", f"{row.difference:.0e}"
            print(f"| {' | '.join(cells)} |", flush=True)

    ten = [row for name, row in rows.items() if name in fuse_models.THE_TEN]
    if fused := [row for row in ten if row.is_fused]:
        means = [geometric_mean(r.times[k][0] / r.times[k][1] for r in fused) for k in range(4)]
        print(f"\n{len(fused)} of {len(ten)} fuse. Their geometric means, by column: ", end="")
        print(", ".join(f"{mean:.2f}x" for mean in means))
    print()
    for name, row in rows.items():
        for line in row.loops:
            print(f"- {name}: {line}")
    return all(row.difference <= TOLERANCE for row in rows.values())


def report_lswm(seconds: float) -> bool:
    print("\n| LSWM, steps x batch, width | Mode | Loop, ms | Fused, ms | Built-in, ms | Ratio |")
    print("|---|---|--:|--:|--:|--:|")
    is_right = True
    for steps, batch, width in ((200, 64, 64), (200, 32, 128), (200, 1, 128)):
        built_in, plain = rnnfuse.LSWM(1000, width), PlainLswm(1000, width)
        plain.load_state_dict(built_in.state_dict())
        fused = rnnfuse.fuse(copy.deepcopy(plain))
        call = partial(lambda tokens, model: model(tokens), torch.randint(1000, (batch, steps)))
        is_right &= difference(call, plain, fused) <= TOLERANCE
        for mode, run in (("inference", infer), ("training", train)):
            row = times(seconds, *[partial(run, call, m) for m in (plain, fused, built_in)])
            cells = [f"{steps} x {batch}, {width}", mode, *[f"{t * 1e3:.2f}" for t in row]]
            print(f"| {' | '.join(cells)} | {row[1] / row[2]:.2f} |", flush=True)
    return is_right


def report_overhead(seconds: float) -> None:
    linear, x, first = nn.Linear(16, 16), torch.randn(32, 1, 16), torch.zeros(1, 16)

    def step(h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        h = torch.tanh(linear(h) + x)
        return h, h

    @rnnfuse.fuse
    def looped(x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        outputs = []
        for t in range(len(x)):
            h = torch.tanh(linear(h) + x[t])
            outputs.append(h)
        return h, torch.stack(outputs)

    with torch.no_grad(), rnnfuse.backend("cpu"):  # which raises unless both are fused
        calls = partial(rnnfuse.scan, step, first, x), partial(looped, x, first)
        scanned, fused = (t * 1e6 for t in times(seconds, *calls))
    print(
        f"\nA small call takes {scanned:.0f} us through `scan` and {fused:.0f} us through `fuse`."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where pip put the packages")
    parser.add_argument("--seconds", type=float, default=0.7, help="for each timing")
    parser.add_argument("--only", default="", help="part of a package's name, or LSWM")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    sys.path.append(str(arguments.folder))
    fuse_models.prepare_imports()
    is_right = report_packages(arguments.only, arguments.seconds)
    if arguments.only in "LSWM":
        is_right &= report_lswm(arguments.seconds)
        report_overhead(arguments.seconds)
    if not is_right:
        sys.exit(f"a fused model differs from the original by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
