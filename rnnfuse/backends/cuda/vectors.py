"""The gradients of biases and gains: the room for their parts, and `vector_gradients.h`."""

import torch

from rnnfuse.backends.cuda.arguments import (
    STORAGE_TYPES,
    preamble,
    summed_adjoints,
)
from rnnfuse.backends.cuda.device import CudaProgram, Device, LaunchShape
from rnnfuse.backends.gpu.commands import Address, Arena, Run
from rnnfuse.backends.gpu.recurrence import Problem, RecurrenceArgs, both_directions
from rnnfuse.layer import state_dtype

_WARP, _THREADS = 32, 256


def room_for_sums(recurrence: RecurrenceArgs, parts: int, scratch: Arena) -> Address | None:
    if not recurrence.backward:
        return None
    problem = recurrence.problem
    shape = parts, problem.directions, len(summed_adjoints(problem.cell)), problem.hidden
    return scratch.take(state_dtype(problem.dtype), *shape)


def program(problem: Problem, parameter_dtype: torch.dtype) -> tuple[CudaProgram, LaunchShape]:
    types = f"Cell, rnnfuse::StateOf<Storage>, {STORAGE_TYPES[parameter_dtype]}"
    source = (
        f"{preamble(problem)}"
        '#include "cuda/vector_gradients.h"\n'
        f'extern "C" __global__ void __launch_bounds__({_THREADS})\n'
        f"vector_gradients(const __grid_constant__ rnnfuse::VectorArguments<{types}> args) {{\n"
        "  rnnfuse::add_parts<Emission>(args);\n"
        "}\n"
    )
    grid = (-(-problem.hidden // _WARP), len(problem.cell.vectors), problem.directions)
    shared_bytes = _THREADS * state_dtype(problem.dtype).itemsize
    return CudaProgram(source, "vector_gradients"), LaunchShape(grid, _THREADS, shared_bytes)


def add_parts(
    device: Device, recurrence: RecurrenceArgs, sums: Address | None, parts: int
) -> list[Run]:
    if recurrence.vector_gradients is None:
        return []
    problem, gradients = recurrence.problem, both_directions(recurrence.vector_gradients)
    words = [sums, *gradients, parts, problem.hidden]
    return [device.command(*program(problem, gradients[0].dtype), words)]
