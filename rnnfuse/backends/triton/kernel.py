"""A `Kernel` on the Triton time loops: their arguments and workspace."""

from dataclasses import dataclass

from triton import cdiv

from rnnfuse.backends.gpu.commands import (
    STEP,
    STEPS,
    Address,
    Arena,
    Command,
    EachStep,
    Number,
    Run,
)
from rnnfuse.backends.gpu.recurrence import Problem, RecurrenceArgs, both_directions
from rnnfuse.backends.triton.launch import Entry, command
from rnnfuse.backends.triton.specialise import specialise
from rnnfuse.backends.triton.target import Target
from rnnfuse.backends.triton.tiling import Tiling
from rnnfuse.layer import state_dtype
from rnnfuse.triton_kernels import entry, resident, tiled
from rnnfuse.triton_kernels.cells import passes_of
from rnnfuse.triton_kernels.spec import Spec
from rnnfuse.triton_kernels.steps import Buffers

_LOOPS = {"resident": resident.resident, "streamed": tiled.streamed, "step": tiled.step}


@dataclass(frozen=True)
class TritonKernel:
    tiling: Tiling
    target: Target

    sums_vectors = False  # a Triton function cannot add to its caller's values

    @property
    def name(self) -> str:
        tier, units, sequences, depth, warps, *_ = self.tiling
        return f"triton/{tier} tile={units}x{sequences}x{depth} warps={warps}"

    def commands(self, recurrence: RecurrenceArgs, scratch: Arena) -> list[Command | EachStep]:
        problem, tiling, backward = recurrence.problem, self.tiling, recurrence.backward
        spec, passes = specialise(problem, backward, tiling, self.target), passes_of(problem.cell)
        buffers = Buffers(
            tuple(both_directions(recurrence.matrices)),
            tuple(both_directions(recurrence.vectors)),
            recurrence.dropout_mask,
            recurrence.tape if backward else recurrence.inputs,
            recurrence.emitted if backward else recurrence.tape,
            tuple(recurrence.entering),
            tuple(recurrence.leaving),
            tuple(recurrence.sequences),
            *((None,) * 4 if tiling.tier == "resident" else _workspace(spec, problem, scratch)),
        )
        arguments = (
            buffers,
            recurrence.offsets,
            recurrence.lengths,
            recurrence.restarts,
            STEPS,
            problem.batch,
            recurrence.time_stride,
            recurrence.batch_stride,
            1 if recurrence.shares_inputs else problem.directions,
            int(recurrence.reverse),
        )
        constants = (_LOOPS[tiling.tier], passes.backward if backward else passes.forward, spec)
        stepped = tiling.tier == "step"
        tiles = spec.unit_tiles if stepped else 1
        grid = (cdiv(problem.batch, tiling.sequences), problem.directions, tiles)

        # A generated cell rounds each product as PyTorch does, so that equal terms cancel.
        fuses = not problem.cell.generated
        function = Entry(entry.recurrence, problem.device, problem.alignment, fuses)

        def run(turn: Number, position: int) -> Run:
            given = (turn, *arguments), (*constants, position)
            return command(function, self.target, grid, tiling.warps, *given)

        phases = [run(STEP, position) for position in range(1, len(spec.stages) * stepped)]
        return [run(0, 0), EachStep(phases)] if phases else [run(0, 0)]


def _workspace(spec: Spec, problem: Problem, scratch: Arena) -> tuple[Address | None, ...]:
    """`state`, `fed`, `kept` and `partials`, as `triton_kernels/tiled.py` lays them out."""
    whole, carried = spec.exchanges[-1], state_dtype(problem.dtype)
    slot = problem.directions, problem.batch, problem.hidden
    partials = (whole.norms_before, 2, *slot[:2], spec.unit_tiles, 2)
    kept = spec.held.value + (0 if spec.backward else whole.products_before)
    return (
        scratch.take(carried, problem.cell.states, *slot),
        scratch.take(problem.dtype, whole.fed_before, 2, *slot),
        scratch.take(carried, kept, *slot),
        scratch.take(carried, *partials) if whole.norms_before else None,
    )
