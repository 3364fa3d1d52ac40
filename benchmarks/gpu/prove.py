"""Proves the GPU kernels on the GPU at hand, in under ten minutes, the most telling steps first.

It begins with the headline table, and ends with one of every call that it timed. Every step runs in
a process of its own, and the JSON file is rewritten after each. The exit status is 1 if any step
has a fault.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, is_dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import Any

import first_runs
import front_ends
import headline
import scan_nests
import sweep
import torch
import weight_gradients
from rehearsal import IS_REHEARSAL, ROOT, restart_on_the_simulated_gpu

from rnnfuse import system
from rnnfuse.bench import machine, report
from rnnfuse.bench.rows import Row
from rnnfuse.bench.workloads import Workload
from rnnfuse.cli.isolation import FAULTS, Outcome, run_isolated

TOTAL_SECONDS = 570
_WORKERS = min(system.usable_cores(), 12)
_SANITIZERS = ("memcheck", "racecheck", "synccheck")
_LOG_TAIL = 6000
_GRACE_SECONDS = 5  # for a worker to end the command that it started
# By default pytest puts the checkout first on the path, in front of an installed package.
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--import-mode=importlib"]

Tasks = Mapping[str, Callable[[], object]]


class Proof:
    def __init__(self, path: Path) -> None:
        self.path, self.start = path, monotonic()
        self.steps: list[dict[str, Any]] = []
        self.rows: list[Row] = []
        self.record = {
            "rehearsal": IS_REHEARSAL,
            "machine": machine.describe(),
            "steps": self.steps,
        }

    def note(self, stage: str, name: str, outcome: Outcome) -> None:
        self.steps.append({"stage": stage, "name": name, **outcome._asdict()})
        partial_file = self.path.with_suffix(".partial")
        partial_file.write_text(json.dumps(self.record, indent=1, default=_as_json))
        partial_file.replace(self.path)
        remark = "" if outcome.status == "passed" else f": {str(outcome.detail)[-500:]}"
        elapsed = monotonic() - self.start
        print(f"{elapsed:4.0f} s  {outcome.status:<7}  {stage}, {name}{remark}", flush=True)

    def run(
        self, stage: str, tasks: Tasks, seconds: float, start_within: float = 5, workers: int = 1
    ) -> dict[str, Any]:
        """What each task that passed returned. No task starts that could overrun the total."""
        if IS_REHEARSAL:  # the emulator and the interpreter are slow, and nothing is scarce
            seconds = start_within = TOTAL_SECONDS
        else:
            start_within = min(start_within, self.start + TOTAL_SECONDS - seconds - monotonic())
        names, passed = list(tasks), {}
        for number, outcome in run_isolated(list(tasks.values()), workers, seconds, start_within):
            self.note(stage, names[number], outcome)
            if outcome.status == "passed":
                passed[names[number]] = outcome.detail
        return passed

    def run_commands(self, stage: str, commands: Mapping[str, list[str]], seconds: float) -> None:
        """Side by side."""
        limit = TOTAL_SECONDS if IS_REHEARSAL else seconds
        tasks = {n: partial(_command, c, limit - _GRACE_SECONDS) for n, c in commands.items()}
        self.run(stage, tasks, seconds, workers=len(tasks))


def table(proof: Proof) -> None:
    _right_kernels(proof, "table", sweep.HEADLINE)
    rows = _measure(proof, "table", sweep.measure_call, sweep.HEADLINE, 90)
    text = headline.table(rows)
    proof.note("table", "headline", Outcome("passed" if rows else "skipped", text))
    print("", text, "", sep="\n", flush=True)


def tiers(proof: Proof) -> None:
    tasks = {
        f"{case.cell}, {tier}": partial(first_runs.long_run, case, tier)
        for case in first_runs.LONG_CASES
        for tier in first_runs.TIERS
    }
    proof.run("tiers", tasks, 45, start_within=30, workers=_WORKERS)


def capture(proof: Proof) -> None:
    rounds = {"cold": False, "cold, with its plan on disk": False, "after a warm-up": True}
    for name, warms_up in rounds.items():
        tasks = {
            f"{layer_type.__name__} on {backend or 'the default'}, {name}": partial(
                first_runs.capture, layer_type, backend, warms_up
            )
            for layer_type, backend in (first_runs.WARM if warms_up else first_runs.COLD)
        }
        proof.run("capture", tasks, 45, workers=len(tasks))  # a new process for each


def enable(proof: Proof) -> None:
    _measure(proof, "enable", front_ends.measure_enabled, front_ends.ENABLED, 30)


def scan(proof: Proof) -> None:
    _measure(proof, "scan", front_ends.measure_scanned, front_ends.SCANNED, 30)
    tasks = {name: partial(scan_nests.compare, name) for name in scan_nests.STEPS}
    for name, found in proof.run("scan nests", tasks, 60, start_within=45).items():
        print(f"{name}: {found}")


def gradients(proof: Proof) -> None:
    tasks = {str(w): partial(weight_gradients.compare, w) for w in weight_gradients.WORKLOADS}
    for name, ways in proof.run("gradients", tasks, 30, start_within=15).items():
        print(f"{name}: {ways}")


def calls(proof: Proof) -> None:
    _right_kernels(proof, "calls", sweep.CALLS)
    _measure(proof, "calls", sweep.measure_call, sweep.CALLS, 90)


def tests(proof: Proof) -> None:
    if not find_spec("pytest"):
        return proof.note("tests", "GPU tests", Outcome("skipped", "they need pytest"))
    files = [
        path
        for path in sorted((ROOT / "tests").rglob("test_*.py"))
        if re.search(r"mark\.gpu\b|@needs_gpu", path.read_text())
    ]
    commands = {path.name: [*PYTEST, "-m", "gpu", str(path)] for path in files}
    if IS_REHEARSAL:  # `make gpu-test` runs them
        commands = {"collected": [*PYTEST, "-m", "gpu", "--collect-only", *map(str, files)]}
    proof.run_commands("tests", commands, 90)


def probe(proof: Proof) -> None:
    proof.run("probe", {"PTX wrappers": partial(_rows_of, "ptx_probe")}, 30)


def check(proof: Proof) -> None:
    # The command's shapes for a GPU are too large to simulate, so a rehearsal hides the GPU.
    prefix = ["env", "CUDA_VISIBLE_DEVICES="] if IS_REHEARSAL else []
    chosen = ["triton", "--cell", "gru"] if IS_REHEARSAL else ["cuda", "triton"]
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "check.json")
        command = [*prefix, sys.executable, "-m", "rnnfuse", "check", "--json", str(results)]
        proof.run_commands("check", {"every kernel": [*command, "--backend", *chosen]}, 180)
        if results.exists():
            proof.note("check", "results", Outcome("passed", json.loads(results.read_text())))


def sanitize(proof: Proof) -> None:
    program = [sys.executable, str(Path(__file__).with_name("small_cases.py"))]
    commands = {}
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    tool = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if IS_REHEARSAL or not tool:
        reason = "it needs a real GPU" if IS_REHEARSAL else "it is not installed"
        proof.note("sanitize", "compute-sanitizer", Outcome("skipped", reason))
        commands["its cases alone"] = program
    else:
        for name in _SANITIZERS:
            # PyTorch's pool would hide an overrun. Our kernels end in "forward" or "backward".
            # Refused driver calls are no fault: libraries probe with them, and ours raise.
            commands[name] = [
                *("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", tool, "--tool", name),
                *("--report-api-errors", "no", "--error-exitcode", "1"),
                *("--kernel-name", "kns=ward", *program),
            ]
    proof.run_commands("sanitize", commands, 75)


def latency(proof: Proof) -> None:
    proof.run("latency", {"exchanges": partial(_rows_of, "exchange_latency")}, 30)


def candidates(proof: Proof) -> None:
    tasks = {
        str(workload): partial(sweep.time_kernels, workload, names)
        for workload, names in _right_kernels(proof, "candidates", sweep.LAYERS).items()
    }
    proof.run("candidates", tasks, 30, start_within=TOTAL_SECONDS)
    _measure(proof, "candidates, calls", sweep.measure_call, sweep.LAYERS, TOTAL_SECONDS)


_IN_ORDER = (
    *(table, tiers, capture, enable, scan, gradients, calls),
    *(tests, probe, check, sanitize, latency, candidates),
)
STAGES = {stage.__name__: stage for stage in _IN_ORDER}


def _right_kernels(
    proof: Proof, stage: str, workloads: Sequence[Workload]
) -> dict[Workload, list[str]]:
    """Compiles and checks every candidate, side by side, so that timing has only to load them."""
    listing = {"names": partial(sweep.kernel_names, workloads)}
    listed = proof.run(f"{stage}, list", listing, 30).get("names", ())
    names = dict(zip(workloads, listed, strict=False))
    checks = {
        f"{workload}, {name}": partial(sweep.prepare, workload, name)
        for workload in names
        for name in names[workload]
    }
    right = proof.run(f"{stage}, check", checks, 40, start_within=45, workers=_WORKERS)
    return {w: [name for name in names[w] if f"{w}, {name}" in right] for w in names}


def _measure(
    proof: Proof,
    stage: str,
    measure: Callable[[Workload], list[Row]],
    workloads: Sequence[Workload],
    start_within: float,
) -> list[Row]:
    """One at a time, so that none disturbs another's timing."""
    tasks = {str(workload): partial(measure, workload) for workload in workloads}
    rows = [row for found in proof.run(stage, tasks, 90, start_within).values() for row in found]
    proof.rows += rows
    return rows


def _as_json(value: Any) -> Any:
    return asdict(value) if is_dataclass(value) else str(value)


def _rows_of(module: str) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = import_module(module).run(sweep.DEVICE)
    if not all(row.get("passed", True) for row in rows):
        raise AssertionError(json.dumps(rows, default=str))
    return rows


def _command(command: Sequence[str], seconds: float) -> str:
    """The end of its output. One that overruns is ended with all that it started."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        try:
            ending = f"exit status {process.wait(seconds)}"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            ending = f"no end in {seconds:g} s"
        log.seek(0)
        tail = log.read()[-_LOG_TAIL:]
    if process.returncode != 0:
        raise RuntimeError(f"{tail}\n{ending}")
    return tail


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("gpu-proof.json"), metavar="FILE")
    parser.add_argument("--stage", nargs="+", choices=list(STAGES), default=list(STAGES))
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="with no GPU: on the tests' simulated one, recording no times",
    )
    args = parser.parse_args()
    if args.rehearse and not IS_REHEARSAL:
        restart_on_the_simulated_gpu()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU. To go as far as possible without one, use --rehearse")
    args.json.parent.mkdir(parents=True, exist_ok=True)
    proof = Proof(args.json.resolve())
    # Workers and `python -m` import from the working directory, where the checkout's `rnnfuse`
    # would hide the installed one.
    os.chdir(Path(__file__).parent)
    for name in args.stage:
        STAGES[name](proof)
    if proof.rows and not IS_REHEARSAL:
        print("", report.table(proof.rows), "", sep="\n")
    statuses = [step["status"] for step in proof.steps]
    faults = sum(status in FAULTS for status in statuses)
    print(f"{faults} faults, {statuses.count('skipped')} steps skipped; see {args.json}")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
