"""The step tier: library products, with a fused elementwise kernel (`step.h`) after each.

It holds nothing on the chip, so it takes any width, batch and type.
"""

from math import prod

from rnnfuse.backends.cuda import vectors
from rnnfuse.backends.cuda.arguments import arguments, preamble
from rnnfuse.backends.cuda.device import CudaProgram, Device, LaunchShape
from rnnfuse.backends.gpu.commands import (
    STEP,
    Address,
    Arena,
    Command,
    Copy,
    EachStep,
    Gemm,
    Matrix,
    Number,
    Run,
    stacked,
)
from rnnfuse.backends.gpu.recurrence import EmittedColumns, Problem, RecurrenceArgs
from rnnfuse.layer import state_dtype

_WARP = 32
_THREADS, _ROW_THREADS = 128, 256

_Phases = dict[int, list[Gemm]]  # the products that come before each position


def _launch(problem: Problem) -> LaunchShape:
    """A norm needs its whole row in one block."""
    whole_warps = problem.hidden + -problem.hidden % _WARP
    threads = min(whole_warps, _ROW_THREADS if problem.cell.norms else _THREADS)
    blocks = 1 if problem.cell.norms else -(-problem.hidden // threads)
    shared_bytes = 8 * _WARP if problem.cell.norms else 0
    return LaunchShape((problem.batch, blocks, problem.directions), threads, shared_bytes)


def _program(problem: Problem, backward: bool) -> CudaProgram:
    entry = "step_backward" if backward else "step_forward"
    work = "Backward<Cell, Storage, Emission>" if backward else "Forward<Cell, Storage>"
    return CudaProgram(
        f"{preamble(problem)}"
        '#include "cuda/step.h"\n'
        "using namespace rnnfuse::step;\n"
        f'extern "C" __global__ void __launch_bounds__({_ROW_THREADS}, 1)\n'
        f"{entry}(const __grid_constant__ StepArguments<Cell, Storage> arguments) {{\n"
        f"  Block<{work}, Storage>(arguments).run();\n"
        "}\n",
        entry,
    )


class StepKernel:
    name = "cuda/step"
    tier = "step"
    sums_vectors = True

    def __init__(self, problem: Problem, device: Device) -> None:
        self._problem, self._device = problem, device

    def programs(self) -> dict[str, tuple[CudaProgram, LaunchShape]]:
        problem, launch = self._problem, _launch(self._problem)
        forward, backward = (_program(problem, False), launch), (_program(problem, True), launch)
        sums = vectors.program(problem, problem.dtype)
        return {"inference": forward, "forward": forward, "backward": backward, "vectors": sums}

    def commands(self, recurrence: RecurrenceArgs, scratch: Arena) -> list[Command | EachStep]:
        problem = recurrence.problem
        cell, carried = problem.cell, state_dtype(problem.dtype)
        slot = problem.directions, problem.batch, problem.hidden
        holds = recurrence.backward and -1 in EmittedColumns.of(cell, self.sums_vectors).adjoints
        sums = vectors.room_for_sums(recurrence, problem.batch, scratch)
        state = scratch.take(carried, cell.states + cell.held, *slot)
        held = scratch.take(carried, cell.adjoints, *slot) if holds else None
        fed = scratch.take(problem.dtype, len(cell.maps), *slot)
        products = scratch.take(carried, len(cell.maps), *slot)
        common = [*arguments(recurrence, sums), state, held, fed, products]
        program, launch = _program(problem, recurrence.backward), _launch(problem)

        def kernel(turn: Number, position: int) -> Run:
            words = [*common, turn, position, problem.hidden, problem.output_width]
            return self._device.command(program, launch, words)

        # One product can take several matrices only from one allocation. So they are copied into
        # one, if that saves launches at every one of several steps.
        phases = _phases(recurrence, recurrence.matrices, fed, products)
        copies: list[Copy] = []
        if not recurrence.one_step and sum(map(len, phases.values())) > len(phases):
            joined, copies = _joined(recurrence, scratch)
            phases = _phases(recurrence, joined, fed, products)
        step: list[Command] = []
        for position in sorted(phases):
            step += *phases[position], kernel(STEP, position)
        last = vectors.add_parts(self._device, recurrence, sums, problem.batch)
        return [*copies, kernel(0, 0), *([EachStep(step)] if step else []), *last]


def _phases(
    recurrence: RecurrenceArgs, matrices: list[list[Address]], fed: Address, products: Address
) -> _Phases:
    problem, backward = recurrence.problem, recurrence.backward
    cell, batch, hidden = problem.cell, problem.batch, problem.hidden
    phases: _Phases = {}
    for direction, starts in enumerate(matrices):
        for index, (entry, start) in enumerate(zip(cell.maps, starts, strict=True)):
            rows, columns = problem.shape(entry)
            own = (direction * len(cell.maps) + index) * batch * hidden
            weights = Matrix(start, columns, transposed=not backward)
            sizes = (batch, rows, columns) if backward else (batch, columns, rows)
            position = cell.stages - 1 - entry.stage if backward else entry.stage + 1
            phases.setdefault(position, []).append(
                Gemm(Matrix(fed + own, hidden), weights, Matrix(products + own, hidden), *sizes)
            )
    return {position: stacked(apart) for position, apart in phases.items()}


def _joined(recurrence: RecurrenceArgs, scratch: Arena) -> tuple[list[list[Address]], list[Copy]]:
    """Where each map's weights are once they lie in a row, and the copies that put them there."""
    problem = recurrence.problem
    sizes = [prod(problem.shape(entry)) for entry in problem.cell.maps]
    cursor = scratch.take(problem.dtype, problem.directions, sum(sizes))
    joined: list[list[Address]] = []
    copies: list[Copy] = []
    for starts in recurrence.matrices:
        joined.append([])
        for start, size in zip(starts, sizes, strict=True):
            if copies and copies[-1].source + copies[-1].elements == start:
                copies[-1] = copies[-1]._replace(elements=copies[-1].elements + size)
            else:
                copies.append(Copy(cursor, start, size))
            joined[-1].append(cursor)
            cursor += size
    return joined, copies
