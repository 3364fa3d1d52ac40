"""From a problem and a tiling to the constants that a kernel is compiled for."""

import torch
import triton.language as tl
from triton import cdiv, next_power_of_2

from rnnfuse.backends.gpu.recurrence import EmittedColumns, Problem
from rnnfuse.backends.triton.target import Target
from rnnfuse.backends.triton.tiling import Tiling, rounds_to_tf32
from rnnfuse.cells.cell import NORM_REDUCTIONS, Cell
from rnnfuse.layer import state_dtype
from rnnfuse.triton_kernels.cells import passes_of
from rnnfuse.triton_kernels.fragments import tile_shape
from rnnfuse.triton_kernels.spec import Exchange, Spec

_TYPES = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}


def specialise(problem: Problem, backward: bool, tiling: Tiling, target: Target) -> Spec:
    cell, hidden, dtype = problem.cell, problem.hidden, problem.dtype
    tf32, columns = rounds_to_tf32(problem, target), EmittedColumns.of(cell, sums_vectors=False)
    # The tiled loops need a stage to end a step in and another to begin the next.
    stages = tuple(range(max(cell.stages, 2)))[:: -1 if backward else 1]
    unit_tiles = cdiv(hidden, tiling.units)
    return Spec(
        states=tl.constexpr(cell.states),
        operands=cell.operands,
        tape=cell.tape,
        adjoints=cell.adjoints,
        maps=tl.constexpr(len(cell.maps)),
        vectors=tl.constexpr(len(cell.vectors)),
        initial=cell.initial,
        taped=tuple(slot for slot in cell.taped if slot >= 0),
        adjoint_columns=columns.adjoints,
        operand_columns=columns.operands,
        columns=tl.constexpr(columns.width),
        backward=backward,
        stages=stages,
        exchanges=_exchanges(cell, stages, backward),
        given=tl.constexpr(cell.tape if backward else cell.inputs),
        held=tl.constexpr(cell.held + passes_of(cell).held * backward),
        hidden=hidden,
        widths=tuple(cell.state_widths(hidden, problem.output_width)),
        shapes=tuple(map(problem.shape, cell.maps)),
        storage=_TYPES[dtype],
        carried=_TYPES[state_dtype(dtype)],
        tf32=tf32,
        precision="tf32" if tf32 else "ieee",
        nvidia=target.nvidia,
        approximate=target.nvidia and (tf32 or dtype.itemsize == 2),
        shape=tl.constexpr(_shape(tiling)),
        units=tiling.units,
        sequences=tiling.sequences,
        depth=tiling.depth,
        unit_tiles=unit_tiles,
        unit_tiles_padded=next_power_of_2(unit_tiles),
        batched=tiling.batched,
        resident=tiling.tier == "resident",
        split=tiling.split,
        pinned=tiling.pinned,
        prefetch=tiling.prefetch,
    )


def _shape(tiling: Tiling) -> tuple[int, ...]:
    if tiling.tier == "resident":
        return tile_shape(tiling.units, tiling.sequences)
    return (tiling.units, tiling.sequences)


def _exchanges(cell: Cell, stages: tuple[int, ...], backward: bool) -> tuple[Exchange, ...]:
    exchanges = []
    fed_before = products_before = norms_before = 0
    for stage in stages:
        source_stage = stage - 1 if backward else stage
        maps = [
            (m, entry.operand) for m, entry in enumerate(cell.maps) if entry.stage == source_stage
        ]
        operands = sorted({operand for _, operand in maps})
        products: tuple[tuple[tuple[int, int], ...], ...]
        if backward:  # each map's gradient is fed, and each operand sums those of its maps
            products = tuple(
                tuple((m, k) for k, (m, read) in enumerate(maps) if read == operand)
                for operand in operands
            )
        else:
            products = tuple(((m, operands.index(operand)),) for m, operand in maps)
        norms = tuple(norm.values for norm in cell.norms if norm.stage == source_stage)
        reductions = tuple(
            NORM_REDUCTIONS[norm.reduction] for norm in cell.norms if norm.stage == source_stage
        )
        exchanges.append(
            Exchange(products, norms, reductions, fed_before, products_before, norms_before)
        )
        fed_before += len(maps if backward else operands)
        products_before += len(products)
        norms_before += len(norms)
    return tuple(exchanges)
