"""Everything that a kernel is compiled for. Device functions take it as the constant `S`."""

from dataclasses import dataclass

import triton.language as tl


@dataclass(frozen=True)
class Exchange:
    """The work on whole rows that follows one stage of a pass."""

    # Each product is a sum of (map, index into the values that the stage fed).
    products: tuple[tuple[tuple[int, int], ...], ...]
    norms: tuple[int, ...]  # how many slots each norm spans
    reductions: tuple[str, ...]  # of each norm: "moments", "sum" or "max"
    # How many of each the earlier stages of the step had, which numbers them in a workspace.
    fed_before: int
    products_before: int
    norms_before: int


@dataclass(frozen=True)
class Spec:
    # The cell, as in csrc/cells/layout.h. `tl.static_range` takes only a `tl.constexpr`.
    states: tl.constexpr
    operands: int
    tape: int
    adjoints: int
    maps: tl.constexpr
    vectors: tl.constexpr
    initial: tuple[int, ...]
    taped: tuple[int, ...]  # the tape's slots that hold operands
    # Where in a row backward writes each adjoint and operand, or -1, and how many slots that makes.
    adjoint_columns: tuple[int, ...]
    operand_columns: tuple[int, ...]
    columns: tl.constexpr

    # The pass. Its *positions* are the cell's stages in the order they run.
    backward: bool
    stages: tuple[int, ...]
    exchanges: tuple[Exchange, ...]  # after each position; the last one is empty
    given: tl.constexpr  # slots that a step reads: the inputs, or the tape
    held: tl.constexpr  # values that travel between stages, after the states

    # The numbers.
    hidden: int
    widths: tuple[int, ...]  # of each state
    shapes: tuple[tuple[int, int], ...]  # of each map's weights
    storage: tl.dtype
    carried: tl.dtype
    tf32: bool
    precision: str  # tl.dot's name for how it multiplies float32
    nvidia: bool
    approximate: bool  # whether the hardware's tanh will do

    # A tile is some units of some sequences. The batch is the tensor cores' narrow side.
    shape: tl.constexpr  # [units, sequences], or in the resident tier as in `fragments.py`
    units: int
    sequences: int

    # The resident tier.
    resident: bool
    pinned: int  # how many maps stay in registers; the rest stay in shared memory
    # Whether a product is a batch of 16-row products, one a warp. Triton then keeps to `mma.sync`
    # where it would take `wgmma`, which reads the weights from shared memory at every step.
    batched: bool

    # The other tiers.
    split: int  # how many warps each take their own slice of a product
    depth: int  # of one slice of a product
    prefetch: int  # how many slices are in flight
    unit_tiles: int
    unit_tiles_padded: int  # to a power of two
