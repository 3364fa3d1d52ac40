"""Check every kernel that this machine can run against the float64 reference.

Each check runs inference, forward and backward, in a worker process, so a crash or a hang stops
nothing else. The exit status is 1 if any kernel has a fault. Without a GPU, set TRITON_INTERPRET=1
to check the Triton kernels in their interpreter.
"""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from rnnfuse import accuracy, system
from rnnfuse.accuracy import Case
from rnnfuse.backends import cpu, selection
from rnnfuse.backends.gpu.plan import candidates, config_of, tier_of
from rnnfuse.backends.gpu.recurrence import Kernel
from rnnfuse.backends.gpu.sequence import KernelBackend
from rnnfuse.cells import CELLS
from rnnfuse.cli.isolation import FAULTS, run_isolated
from rnnfuse.layer import Backend

# Together, with start-up, under three minutes.
_START_SECONDS, _CHECK_SECONDS = 105.0, 60.0
_MOST_WORKERS = 12

_OPTIONS: tuple[dict[str, Any], ...] = (
    {},
    {"directions": 2, "ragged": "packed", "input_size": 21},
    {"ragged": "lengths", "batch_first": True, "resets": True, "dropout": True},
    {"directions": 2, "return_states": True, "bias": False},
)
_PRECISIONS: tuple[dict[str, Any], ...] = (
    {"dtype": torch.bfloat16},
    {"dtype": torch.float32},
    {"dtype": torch.float16},
    {"dtype": torch.float64},
    {"dtype": torch.float32, "tf32": True},
)
# Steps, batch, and awkward widths, one of which suits each tier.
_GPU_SHAPES = (7, 11, (61, 200, 584))
_INTERPRETED_SHAPES = (2, 3, (21, 131))


@dataclass(frozen=True)
class KernelCheck:
    kernel: str
    backend: Callable[[], Backend]  # called in the worker
    case: Case
    device: str

    def __call__(self) -> float:
        torch.set_num_threads(2)  # enough to exercise the CPU kernels' barriers
        return accuracy.check(self.backend(), self.case, self.device)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    backends = selection.KERNEL_BACKENDS
    parser.add_argument("--backend", nargs="+", choices=backends, default=backends)
    parser.add_argument("--cell", nargs="+", choices=list(CELLS), default=list(CELLS))
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every result here")


def run(args: argparse.Namespace) -> int:
    jobs, skipped = plan(args.backend, args.cell)
    return report(jobs, skipped, args.json)


def plan(backends: Sequence[str], cells: Sequence[str]) -> tuple[list[KernelCheck], dict[str, str]]:
    """The jobs, and the reason for each backend that has none."""
    jobs: list[KernelCheck] = []
    skipped = {}
    gpu = "cuda" if torch.cuda.is_available() else "cpu"
    for name in backends:
        device = {"cpu": "cpu", "cuda": "cuda"}.get(name, gpu)
        if reason := selection.unavailable(name, torch.device(device)):
            skipped[name] = reason
        else:
            jobs += _cpu_jobs(cells) if name == "cpu" else _gpu_jobs(name, cells, device)
    # Should time run out, the quick CPU jobs are done, and each tier has met each cell once.
    met: Counter[tuple[str, object]] = Counter()

    def earlier_meetings(job: KernelCheck) -> int:
        met.update([pair := (tier_of(job.kernel), job.case.cell)])
        return 0 if job.kernel.startswith("cpu/") else met[pair]

    return sorted(jobs, key=earlier_meetings), skipped


def report(
    jobs: Sequence[KernelCheck],
    skipped: dict[str, str],
    path: Path | None = None,
    check_seconds: float = _CHECK_SECONDS,
) -> int:
    workers = min(system.usable_cores(), _MOST_WORKERS)
    rows = []
    outcomes = run_isolated(jobs, workers, check_seconds, _START_SECONDS)
    for number, outcome in tqdm(outcomes, "checking", len(jobs), leave=False, disable=None):
        job = jobs[number]
        rows.append({"kernel": job.kernel, "case": asdict(job.case), **outcome._asdict()})
        if outcome.status in FAULTS:
            tqdm.write(f"{outcome.status.upper()}: {job.kernel}, {job.case.cell}: {outcome.detail}")
    _print_summary(rows, skipped)
    if path:
        path.write_text(json.dumps({"checks": rows, "skipped": skipped}, indent=1, default=str))
    return int(not rows or any(row["status"] in FAULTS for row in rows))


def _print_summary(rows: list[dict[str, Any]], skipped: dict[str, str]) -> None:
    for tier in sorted({tier_of(row["kernel"]) for row in rows}):
        own = [row for row in rows if tier_of(row["kernel"]) == tier]
        counts = Counter(
            f"skipped ({row['detail']})" if row["status"] == "skipped" else row["status"]
            for row in own
        )
        line = ", ".join(f"{count} {status}" for status, count in counts.items())
        if shares := [row["detail"] for row in own if row["status"] == "passed"]:
            line += f"; largest error {max(shares):.0%} of its bound"
        print(f"{tier:<18} {line}")
    for name, reason in skipped.items():
        print(f"{name:<18} skipped: {reason}")
    faults = sum(row["status"] in FAULTS for row in rows)
    print(f"{len(rows)} checks, {faults} with a fault" if rows else "nothing could be checked")


def _cpu_jobs(cells: Sequence[str]) -> Iterator[KernelCheck]:
    # Wide with one sequence, threads split the units; narrow with many, the batch.
    for isa, cell, turn in product(cpu.instruction_sets(), cells, range(len(_OPTIONS))):
        batch, hidden = (13, 37) if turn % 2 else (2, 150)
        case = Case(cell, 7, batch, hidden, **_OPTIONS[turn], **_PRECISIONS[turn])
        yield KernelCheck(f"cpu/{isa}", partial(cpu.CpuBackend, isa), case, "cpu")


def _gpu_jobs(source: str, cells: Sequence[str], device: str) -> Iterator[KernelCheck]:
    """Each job is a compilation, so only those that show something new.

    That is every tiling, and every tier with every cell, precision and set of options.
    """
    shown: set[object] = set()
    steps, batch, widths = _GPU_SHAPES if device == "cuda" else _INTERPRETED_SHAPES
    laps = len(_PRECISIONS) if device == "cuda" else 1  # the interpreter has time for no more
    for lap, hidden, cell in product(range(laps), widths, cells):
        turn = lap + list(CELLS).index(cell)
        options, precision = turn % len(_OPTIONS), turn % len(_PRECISIONS)
        case = Case(cell, steps, batch, hidden, **_OPTIONS[options], **_PRECISIONS[precision])
        for name in _kernels(source, case, device):
            traits = (cell, ("options", options), ("precision", precision))
            shows = {name, *product([tier_of(name)], traits)}
            if shows - shown:
                shown |= shows
                # The interpreter is slow, so it runs a wide layer's tiling on a narrow layer.
                run = case if device == "cuda" else replace(case, hidden=widths[0])
                yield KernelCheck(
                    name, partial(_gpu_backend, source, name, case, device), run, device
                )


def _kernels(source: str, case: Case, device: str) -> dict[str, Kernel]:
    layer, _ = replace(case, steps=1).build(device)
    return candidates(config_of(layer, (source,))).kernels


def _gpu_backend(source: str, name: str, case: Case, device: str) -> Backend:
    return KernelBackend(_kernels(source, case, device)[name])
