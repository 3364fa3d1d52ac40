"""The words of `csrc/cuda/arguments.h`, and the C++ that names a problem's types."""

from collections.abc import Sequence

import torch

from rnnfuse.backends.gpu.commands import STEPS, Address, Argument
from rnnfuse.backends.gpu.recurrence import EmittedColumns, Problem, RecurrenceArgs, both_directions
from rnnfuse.cells import Cell

STORAGE_TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.bfloat16: "rnnfuse::BFloat16",
    torch.float16: "rnnfuse::Float16",
}


def summed_adjoints(cell: Cell) -> list[int]:
    """Those whose sum over all rows is the gradient of a vector."""
    return sorted({vector.adjoint for vector in cell.vectors})


def preamble(problem: Problem) -> str:
    """The first lines of a `CudaProgram`. They choose the math, and define `Cell`, `Storage` and
    `Emission`, which gives each adjoint's and operand's column and each adjoint's sum, or -1.
    """
    cell = problem.cell
    approximate = problem.dtype.itemsize == 2 or (problem.dtype == torch.float32 and problem.tf32)
    columns, summed = EmittedColumns.of(cell, sums_vectors=True), summed_adjoints(cell)
    sums = [summed.index(k) if k in summed else -1 for k in range(cell.adjoints)]
    definition = f'#include "cells/all.h"\nusing Cell = rnnfuse::cells::{cell.name};\n'
    if cell.generated:
        definition = (
            f'#include "cuda/functions.h"\n{cell.generated.cpp}using Cell = rnnfuse::Generated;\n'
        )
    return (
        f"#define RNNFUSE_APPROXIMATE {int(approximate)}\n"
        '#include "cuda/arguments.h"\n'
        f"{definition}"
        f"using Storage = {STORAGE_TYPES[problem.dtype]};\n"
        "struct Emission {\n"
        f"  static constexpr int kColumns = {columns.width}, kSums = {len(summed)};\n"
        f"{_table('adjoint', columns.adjoints)}"
        f"{_table('operand', columns.operands)}"
        f"{_table('sum', sums)}"
        "};\n"
    )


def _table(name: str, values: Sequence[int]) -> str:
    cases = "".join(f"k == {k} ? {value} : " for k, value in enumerate(values) if value >= 0)
    return f"  static constexpr int {name}(int k) {{ return {cases}-1; }}\n"


def arguments(recurrence: RecurrenceArgs, sums: Address | None) -> list[Argument]:
    problem = recurrence.problem
    width = problem.cell.inputs * problem.hidden
    input_strides = (width, 0) if recurrence.shares_inputs else (problem.directions * width, width)
    return [
        recurrence.offsets,
        recurrence.lengths,
        recurrence.restarts,
        recurrence.dropout_mask,
        recurrence.tape,
        *both_directions(recurrence.matrices),
        *[None, None] * (not problem.cell.maps),  # C++ has no empty array
        *both_directions(recurrence.vectors),
        *recurrence.entering,
        *recurrence.leaving,
        *recurrence.sequences,
        *[None] * (problem.cell.states - len(recurrence.sequences)),
        recurrence.inputs,
        *input_strides,
        recurrence.emitted,
        sums,
        STEPS,
        recurrence.time_stride,
        recurrence.batch_stride,
        problem.batch,
        problem.directions,
        int(recurrence.reverse),
        int(recurrence.entering[0].dtype.itemsize == 2),
        int(recurrence.leaving[0].dtype.itemsize == 2),
    ]
