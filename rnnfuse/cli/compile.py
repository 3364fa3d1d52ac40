"""Fill the cache with CUDA kernels ahead of time. Needs no GPU.

Compiles every kernel that autotuning would consider for a plain dense call, forward and backward,
and prints what each uses.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import torch

from rnnfuse import disk_cache
from rnnfuse.backends import cuda
from rnnfuse.backends.gpu.plan import batch_ceiling
from rnnfuse.backends.gpu.recurrence import Problem
from rnnfuse.cells import CELLS
from rnnfuse.cli.arguments import positive
from rnnfuse.layer import BackendUnavailable

_DTYPES = ("bfloat16", "float16", "tf32", "float32", "float64")
_HEADINGS = ("arch", "cell", "hidden", "dtype", "batch", "tier", "tiling", "pass")
_HEADINGS_OF_USE = ("registers", "shared bytes", "spill bytes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", nargs="+", type=_arch, required=True, help="such as sm_90")
    parser.add_argument("--cell", nargs="+", choices=list(CELLS), default=["lstm", "gru", "lswm"])
    parser.add_argument("--hidden", nargs="+", type=positive, required=True)
    parser.add_argument("--dtype", nargs="+", choices=_DTYPES, default=["bfloat16"])
    parser.add_argument("--batch", nargs="+", type=positive, default=[16], help="default: 16")
    parser.add_argument("--bidirectional", action="store_true")
    parser.add_argument("--proj-size", type=positive, help="for the *_proj cells")
    parser.add_argument("--sources", type=Path, metavar="FOLDER", help="also write the .cu files")
    parser.add_argument(
        "--multiprocessors", type=positive, help="default: those of the best-known such GPU"
    )


def run(args: argparse.Namespace) -> int:
    try:
        rows = [row for arch in args.arch for row in _compile(arch, args)]
    except (RuntimeError, OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    table = [(*_HEADINGS, *_HEADINGS_OF_USE), *rows]
    widths = [max(len(str(value)) for value in column) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(f"{value!s:<{n}}" for value, n in zip(row, widths, strict=True)).rstrip())
    print(f"The cubins are in {disk_cache.folder()}")
    return 0


def _compile(arch: int, args: argparse.Namespace) -> Iterator[tuple[object, ...]]:
    if reason := cuda.missing_bindings():
        raise BackendUnavailable(reason)
    from rnnfuse.backends.cuda.compiler import compile_programs
    from rnnfuse.backends.cuda.offline import OfflineDevice

    device = OfflineDevice(arch, args.multiprocessors)
    planned = []
    for cell, hidden, dtype, batch in product(args.cell, args.hidden, args.dtype, args.batch):
        problem = _problem(cell, hidden, dtype, batch, args)
        if not (kernels := cuda.candidates(problem, device)):
            raise BackendUnavailable(f"sm_{arch} has no {dtype}")
        for kernel, programs in zip(kernels, cuda.programs_of(kernels), strict=True):
            labels = (f"sm_{arch}", cell, hidden, dtype, problem.batch, kernel.tier)
            tiling = kernel.name.partition(" ")[2] or "-"
            planned += [((*labels, tiling, k), *v) for k, v in programs.items()]
    cubins = compile_programs([program for _, program, _ in planned], arch)
    if args.sources:
        args.sources.mkdir(parents=True, exist_ok=True)
        for program, cubin in cubins.items():
            (args.sources / cubin.name).with_suffix(".cu").write_text(program.source)
    for described, program, launch in planned:
        cubin = cubins[program]
        if disk_cache.read(cubin.name) is None:
            raise OSError(f"cannot write to {disk_cache.folder()}: set RNNFUSE_CACHE_DIR")
        yield (*described, cubin.registers, launch.shared_bytes, cubin.spill_bytes)


def _problem(name: str, hidden: int, dtype: str, batch: int, args: argparse.Namespace) -> Problem:
    cell = CELLS[name]
    if cell.projected and not (args.proj_size and args.proj_size < hidden):
        raise ValueError(f"{name} needs a --proj-size below its width, {hidden}")
    return Problem(
        cell,
        hidden,
        args.proj_size if cell.projected else hidden,
        getattr(torch, "float32" if dtype == "tf32" else dtype),
        dtype == "tf32",
        batch_ceiling(batch),
        2 if args.bidirectional else 1,
        torch.device("cuda"),
    )


def _arch(text: str) -> int:
    if not (found := re.fullmatch(r"sm_(\d+)a?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not an architecture, such as sm_90")
    return int(found[1])
