"""How a problem is cut among blocks and warps. `csrc/cuda/resident/tiling.h` explains the terms."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from rnnfuse.backends.gpu.recurrence import Problem

LANES = 32
TILE_UNITS = 16
QUAD_ROWS = 4
STEP_BYTES = 32
WEIGHT_FRAGMENT_BYTES = 16  # in each thread

Tier = Literal["block", "cluster", "grid"]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Variant(NamedTuple):
    """What a call compiles in, besides its tiling."""

    backward: bool = False
    save: bool = False
    packed: bool = False
    restarts: bool = False
    dropout: bool = False
    all_states: bool = False


@dataclass(frozen=True)
class Tiling:
    problem: Problem
    tier: Tier
    blocks: int  # in a group
    split: int  # warps for each tile
    rows: int  # sequences of a group

    @property
    def tiles(self) -> int:
        """In each block."""
        return ceil_div(self.problem.hidden, self.blocks * TILE_UNITS)

    @property
    def threads(self) -> int:
        return self.tiles * self.split * LANES

    @property
    def quads(self) -> int:
        return self.rows // QUAD_ROWS

    @property
    def owned(self) -> int:
        """The quads of a warp that has any."""
        return ceil_div(self.quads, self.split)

    @property
    def tensor_cores(self) -> bool:
        return self.problem.dtype != torch.float32 or self.problem.tf32

    @property
    def block_steps(self) -> int:
        """Steps of a product that cover one block's units."""
        return self.tiles * TILE_UNITS * self.problem.dtype.itemsize // STEP_BYTES

    @property
    def share_steps(self) -> int:
        return self.blocks // self.split * self.block_steps

    @property
    def fragments(self) -> int:
        """Of weights, in each warp."""
        return len(self.problem.cell.maps) * self.share_steps

    @property
    def regular(self) -> bool:
        """Whether the kernel can express it."""
        # Receivers count on every byte of a mailbox, so a strip may not end in half a fragment.
        whole_strips = self.blocks == 1 or self.share_steps * self.quads % 2 == 0
        even_quads = self.quads <= self.split or self.quads % self.split == 0
        return self.blocks % self.split == 0 and whole_strips and even_quads

    def jobs(self, problem: Problem) -> int:
        return problem.directions * ceil_div(problem.batch, self.rows)
