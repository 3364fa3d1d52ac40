"""Measures the layers on this machine's CPU, and writes the tables of docs/benchmarks.md.

Each table replaces the text between its two markers on that page, as soon as it is measured.
"""

import argparse
import re
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import drop_in
import stress
import torch
from tables import Table, markdown
from tqdm import tqdm

from rnnfuse.bench import machine, rows
from rnnfuse.bench.peers import PEERS
from rnnfuse.bench.rows import FLOAT32, OURS, Row
from rnnfuse.bench.workloads import MODES, SUITES, Workload

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
CPU = torch.device("cpu")

SECONDS = 0.3  # of timing for each row, once it has its five samples
# These keep a run within ten minutes on two cores. `--full` does without them.
WIDTHS, BATCHES = (64, 128, 512), (1, 32)
CHECKED_STEPS = 32

_USUAL = Workload("lstm", 200, 32, 128, 128)
OPTIONS = (
    Workload("lswm", 200, 64, 64, 64, "training", use="the demo"),
    replace(_USUAL, mode="training", options=("packed",), use="ragged batches"),
    replace(_USUAL, mode="training", batch=8, options=("layer_norm",), use="LayerNorm"),
    *(
        replace(_USUAL, cell=cell, mode=mode, dtype="bfloat16", use="bfloat16")
        for cell in ("lstm", "gru")
        for mode in MODES
    ),
)


def measure(workloads: Iterable[Workload], full: bool) -> list[Row]:
    measured = []
    for workload in tqdm(list(workloads), unit="row", leave=False, disable=None):
        # The eager loop is slow, and is a peer only where torch.nn lacks the layer.
        in_torch = workload.cell != "lswm" and set(workload.options) <= {"packed", "one_step"}
        row = rows.measure(
            workload,
            CPU,
            peers=[name for name in PEERS if not (in_torch and name == "eager")],
            seconds=SECONDS,
            checked_steps=None if full else CHECKED_STEPS,
        )
        if row.fault:
            raise SystemExit(f"{workload}, {workload.mode}: {row.fault}")
        measured.append(row)
    rows.confirm_floors(measured, CPU)
    return measured


def summary(row: Row) -> str:
    """Such as `6.14 ms, **1.32x** openvino, 56%`."""
    seconds, peer = row.timings[OURS].median, row.fastest_peer
    speedup = f"**{row.speedup(peer):.2f}x** {peer}" if peer else "no peer"
    milliseconds = f"{seconds * 1e3:#.3g}".rstrip(".") if seconds < 1 else f"{seconds * 1e3:.0f}"
    return f"{milliseconds} ms, {speedup}, {row.floor / seconds:.0%}"


def by_mode(measured: Iterable[Row]) -> Table:
    """A line for each layer, with its two modes side by side."""
    yield ["Layer, steps x batch", *(mode.capitalize() for mode in MODES)]
    for layer, same in groupby(measured, lambda row: replace(row.workload, mode="")):
        summaries = {row.workload.mode: summary(row) for row in same}
        name = f"{layer} ({layer.use})" if layer.use else str(layer)
        yield [name, *(summaries.get(mode, "") for mode in MODES)]


def swept(full: bool) -> list[Workload]:
    whole = SUITES["sweep"](False)
    return [w for w in whole if full or (w.hidden in WIDTHS and w.batch in BATCHES)]


def sweep(full: bool) -> Iterator[Table]:
    yield by_mode(measure(swept(full), full))


def applications(full: bool) -> Iterator[Table]:
    yield by_mode(measure([*SUITES["applications"](False), *OPTIONS], full))


def int8(full: bool) -> Iterator[Table]:
    workloads = [replace(w, dtype="int8") for w in swept(full) if not w.training]
    yield [
        ["Layer, steps x batch", "Inference", "Over rnnfuse in float32"],
        *(
            [str(row.workload), summary(row), f"{row.speedup(FLOAT32):.1f}x"]
            for row in measure(workloads, full)
        ),
    ]


def other_paths(full: bool) -> Iterator[Table]:
    yield drop_in.table("cpu", SECONDS)


def memory(full: bool) -> Iterator[Table]:
    for name, table in stress.TABLES.items():
        if full or name != "contention":  # where torch.nn takes seconds for each call
            yield table()


SECTIONS: dict[str, Callable[[bool], Iterator[Table]]] = {
    "sweep": sweep,
    "applications": applications,
    "int8": int8,
    "drop-in": other_paths,
    "memory": memory,
}


def with_section(page: str, name: str, text: str) -> str:
    start, end = f"<!-- {name} -->", f"<!-- end of {name} -->"
    found = re.search(f"{start}.*?{end}", page, re.DOTALL)
    if not found:
        raise SystemExit(f"the page lacks the markers {start} and {end}")
    return page.replace(found[0], f"{start}\n\n{text}\n\n{end}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument(
        "--full",
        action="store_true",
        help="the whole sweep, the accuracy check over all steps, and contention",
    )
    parser.add_argument("--page", type=Path, default=PAGE)
    args = parser.parse_args(arguments)
    for name in ("machine", *args.only):  # to fail before the first measurement
        with_section(args.page.read_text(), name, "")

    def write(name: str, text: str) -> None:
        args.page.write_text(with_section(args.page.read_text(), name, text))

    warnings.filterwarnings("ignore", module="torch")  # its notices about TorchScript
    write("machine", markdown([["Measured on", ""], *map(list, machine.describe().items())]))
    for name in args.only:
        start = time.perf_counter()
        write(name, "\n\n".join(map(markdown, SECTIONS[name](args.full))))
        print(f"{name}: written after {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
