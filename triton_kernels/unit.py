"""The contract between a cell and the time loops: csrc/cells/layout.h, without mutation.

Each pass of a cell is one function, called once for each stage:

    carried, fed, shares = run(STAGE, unit, carried, products, statistics, S)

Every value is a tile: some units of some sequences.

               forward                                backward
    carried    the states, then any held values       their gradients, then any held values
    products   the result of every map so far         the gradient of each operand of this stage
    statistics (mean, scale) of every norm so far     the two pooled means of this stage's norms
    fed        each operand that this stage feeds     the gradient of each map of the stage before
    shares     the values of each norm it observes    the two summands of each norm of that stage
"""

from typing import NamedTuple

import triton.language as tl

from rnnfuse.triton_kernels.language import device_function
from rnnfuse.triton_kernels.numerics import store


class Unit(NamedTuple):
    """One step of one tile."""

    given: tl.tuple  # forward: the inputs; backward: the tape
    vectors: tl.tuple  # biases and gains, one value a unit
    dropout_mask: tl.tensor  # the recurrent dropout mask, or None
    written: tl.tensor  # pointers to slot 0 of the tape (None in inference), or to column 0
    mask: tl.tensor


@device_function
def dropped(unit: Unit, value: tl.tensor) -> tl.tensor:
    return value if unit.dropout_mask is None else value * unit.dropout_mask


@device_function
def save(unit: Unit, SLOT: tl.constexpr, values: tl.tuple, S: tl.constexpr) -> None:
    """Write consecutive slots of the tape."""
    if unit.written is not None:
        for k in tl.static_range(len(values)):
            store(unit.written + (SLOT + k) * S.hidden, values[k], unit.mask)


@device_function
def emit(unit: Unit, SLOT: tl.constexpr, values: tl.tuple, S: tl.constexpr) -> None:
    """Write consecutive adjoints."""
    for k in tl.static_range(len(values)):
        _write_column(unit, S.adjoint_columns[SLOT + k], values[k], S)


@device_function
def refeed(unit: Unit, SLOT: tl.constexpr, values: tl.tuple, S: tl.constexpr) -> None:
    """Write consecutive operands again, for the weight gradients."""
    for k in tl.static_range(len(values)):
        _write_column(unit, S.operand_columns[SLOT + k], values[k], S)


@device_function
def _write_column(unit: Unit, COLUMN: tl.constexpr, value: tl.tensor, S: tl.constexpr) -> None:
    if COLUMN >= 0:
        store(unit.written + COLUMN * S.hidden, value, unit.mask)
