"""The gradients that are products or sums, over the whole sequence, of what a kernel emitted."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from torch import Tensor

from rnnfuse.backends.gpu.commands import Address, Arena, Gemm, Matrix, stacked
from rnnfuse.backends.gpu.recurrence import EmittedColumns, RecurrenceArgs
from rnnfuse.backends.gpu.variables import GRAD_X, GRADIENTS, ROWS, X_STRIDE, X, blocks_of
from rnnfuse.layer import LayerSpec
from rnnfuse.torch_private import copy_to_each


class Part(NamedTuple):
    """Where one parameter's gradient is in the shared allocation."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class GradientLayout:
    """A layer's parameter gradients share one allocation, so one product can write to several."""

    def __init__(self, spec: LayerSpec, columns: EmittedColumns) -> None:
        self._spec, self._columns = spec, columns
        arena, dtype = Arena(GRADIENTS), spec.parameter_dtype
        shapes = spec.cell.parameter_shapes(spec.input_size, spec.hidden, spec.output_width)
        starts: list[Address | None] = []
        self.parts: list[Part | None] = []
        for shape, present in zip(shapes * spec.directions, spec.present, strict=True):
            start = arena.take(dtype, prod(shape)) if present else None
            starts.append(start)
            first = start.offset // dtype.itemsize if start else 0
            self.parts.append(Part(shape, (*shape[1:], 1), first) if present else None)
        self.elements = arena.bytes // dtype.itemsize
        self.blocks = blocks_of(spec, starts, dtype)

    def of_matrices(self, recurrence: RecurrenceArgs) -> list[Gemm]:
        spec, products = self._spec, []
        x, width = Matrix(Address(X, spec.dtype), X_STRIDE), spec.cell.inputs * spec.hidden
        for direction, start in enumerate(self.blocks.inputs):
            adjoints = self._column(recurrence, direction, 0)._replace(transposed=True)
            out = Matrix(start, spec.input_size)
            products.append(Gemm(adjoints, x, out, width, ROWS, spec.input_size))
        for direction in range(spec.directions):
            products += self._of_maps(recurrence, direction)
        return stacked(products)

    def of_input(self, recurrence: RecurrenceArgs, matrices: list[Address]) -> list[Gemm]:
        spec = self._spec
        size, width = spec.input_size, spec.cell.inputs * spec.hidden
        out = Matrix(Address(GRAD_X, spec.dtype), size)
        return [
            Gemm(self._column(recurrence, d, 0), Matrix(start, size), out, ROWS, width, size, d > 0)
            for d, start in enumerate(matrices)
        ]

    def sum_vectors(self, emitted: Tensor, gradients: Tensor) -> None:
        """For a kernel that does not. `emitted` is `[rows, directions, columns, hidden]`."""
        sums, hidden = emitted.sum(0, dtype=gradients.dtype), self._spec.hidden
        destinations, sources = [], []
        for of_direction, starts in zip(sums, self.blocks.vectors, strict=True):
            for vector, start in zip(self._spec.cell.vectors, starts, strict=True):
                if start.variable == GRADIENTS:
                    first = start.offset // gradients.itemsize
                    destinations.append(gradients.as_strided((hidden,), (1,), first))
                    sources.append(of_direction[self._columns.adjoints[vector.adjoint]])
        if sources:
            copy_to_each(destinations, sources)

    def _of_maps(self, recurrence: RecurrenceArgs, direction: int) -> Iterator[Gemm]:
        """Neighbouring maps of one matrix and operand, with neighbouring adjoints, are one."""
        cell, run = self._spec.cell, None
        for entry, start in zip(cell.maps, self.blocks.matrices[direction], strict=True):
            rows, columns = recurrence.problem.shape(entry)
            column = self._columns.adjoints[entry.adjoint]
            adjoint = self._column(recurrence, direction, column)._replace(transposed=True)
            operand = self._operand(recurrence, direction, entry.operand)
            if run and (adjoint.start, operand, start) == _following(run):
                run = run._replace(m=run.m + rows)  # type: ignore[operator]
                continue
            if run:
                yield run
            run = Gemm(adjoint, operand, Matrix(start, columns), rows, ROWS, columns)
        if run:
            yield run

    def _column(self, recurrence: RecurrenceArgs, direction: int, column: int) -> Matrix:
        return self._slot(recurrence.emitted, self._columns.width, direction, column)

    def _operand(self, recurrence: RecurrenceArgs, direction: int, operand: int) -> Matrix:
        cell = self._spec.cell
        if cell.taped[operand] >= 0:
            return self._slot(recurrence.tape, cell.tape, direction, cell.taped[operand])
        return self._column(recurrence, direction, self._columns.operands[operand])

    def _slot(self, rows: Address | None, slots: int, direction: int, slot: int) -> Matrix:
        assert rows is not None
        hidden = self._spec.hidden
        start = rows + (direction * slots + slot) * hidden
        return Matrix(start, self._spec.directions * slots * hidden)


def _following(run: Gemm) -> tuple[Address, Matrix, Address]:
    assert isinstance(run.m, int)
    assert isinstance(run.n, int)
    return run.a.start + run.m, run.b, run.out.start + run.m * run.n
