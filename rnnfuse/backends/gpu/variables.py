"""The variables of a layer's command lists, and where in them a kernel finds each thing."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch

from rnnfuse.backends.gpu.commands import STEPS, Address, Size
from rnnfuse.backends.gpu.recurrence import Problem, RecurrenceArgs
from rnnfuse.layer import LayerSpec, state_dtype

# After `STEP` and `STEPS`. `NOTHING` is always `None`. `PER_ROW` is the inputs after their product,
# or what backward emits.
ROWS, X_STRIDE = Size(2), Size(3)
NOTHING, X, PER_ROW, SCRATCH, TAPE = range(4, 9)
OFFSETS, LENGTHS, RESTARTS, DROPOUT_MASK, GRAD_X, GRADIENTS = range(9, 15)
# Then the state that enters, the state that leaves, the sequences, and the parameters.
ENTERING = 15


class Blocks(NamedTuple):
    """A layer's parameters, or their gradients, by direction."""

    inputs: list[Address]  # the input matrices, if there are any
    matrices: list[list[Address]]  # of each map
    vectors: list[list[Address]]


def blocks_of(spec: LayerSpec, starts: Sequence[Address | None], dtype: torch.dtype) -> Blocks:
    cell, shape, blocks = spec.cell, Problem.of(spec).shape, Blocks([], [], [])
    for first in range(0, len(starts), len(cell.names)):
        inputs, *others = starts[first : first + len(cell.names)]
        cursors = [start or Address(NOTHING, dtype) for start in others]
        blocks.inputs.extend([inputs] if inputs else [])
        blocks.matrices.append([])
        blocks.vectors.append([])
        for entry in cell.maps:
            blocks.matrices[-1].append(cursors[entry.matrix])
            cursors[entry.matrix] += prod(shape(entry))
        for vector in cell.vectors:
            blocks.vectors[-1].append(cursors[cell.matrices + vector.tensor])
            cursors[cell.matrices + vector.tensor] += spec.hidden
    return blocks


def parameters_of(spec: LayerSpec) -> Blocks:
    first = ENTERING + 2 * spec.cell.states + spec.sequences
    starts = [Address(first + k, spec.dtype) if has else None for k, has in enumerate(spec.present)]
    return blocks_of(spec, starts, spec.dtype)


class Pass(NamedTuple):
    """What tells a layer's command lists apart."""

    backward: bool
    one_step: bool
    entering: torch.dtype | None  # of the state, if there is one
    leaving: torch.dtype | None
    trains: bool  # forward, whether it saves the tape; backward, whether weights need gradients
    needs_x: bool


def recurrence_of(spec: LayerSpec, which: Pass) -> RecurrenceArgs:
    states, parameters, backward = spec.cell.states, parameters_of(spec), which.backward
    widths = spec.cell.state_widths(spec.hidden, spec.output_width)

    def own_part(first: int, dtype: torch.dtype | None) -> list[Address]:
        """Of the whole stack's state."""
        dtype, before = dtype or state_dtype(spec.dtype), spec.first * spec.size
        return [Address(first + k, dtype) + before * width for k, width in enumerate(widths)]

    def optional(present: object, variable: int, dtype: torch.dtype) -> Address | None:
        return Address(variable, dtype) if present else None

    first_sequence = ENTERING + 2 * states
    sequences = range(first_sequence, first_sequence + spec.sequences) or [NOTHING]
    return RecurrenceArgs(
        problem=Problem.of(spec),
        backward=backward,
        one_step=which.one_step,
        reverse=spec.reverse,
        time_stride=1 if spec.batch_first else spec.size,
        batch_stride=STEPS if spec.batch_first else 1,
        offsets=optional(spec.ragged == "packed", OFFSETS, torch.int64),
        lengths=optional(spec.ragged, LENGTHS, torch.int64),
        restarts=optional(spec.resets, RESTARTS, torch.uint8),
        dropout_mask=own_part(DROPOUT_MASK, None)[0] if spec.dropout else None,
        tape=optional(backward or which.trains, TAPE, spec.dtype),
        matrices=parameters.matrices,
        vectors=parameters.vectors,
        entering=own_part(ENTERING, which.entering),
        leaving=own_part(ENTERING + states, which.leaving),
        sequences=[Address(variable, spec.dtype) for variable in sequences],
        inputs=optional(not backward, PER_ROW if parameters.inputs else X, spec.dtype),
        shares_inputs=not backward and not parameters.inputs,
        emitted=optional(backward, PER_ROW, spec.dtype),
    )
