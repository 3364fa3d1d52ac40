"""One layer over one batch, in one or both directions, as tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rnnfuse.cells import Cell, Parameters
from rnnfuse.layer.batch import Batch

KERNEL_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)  # as in call.h
_AUTOCAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    """The precision that state is carried in."""
    return torch.float32 if dtype.itemsize == 2 else dtype


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """What autocast would compute products of `x` in, if it applies."""
    device_type = x.device.type
    enabled = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return (
        torch.get_autocast_dtype(device_type) if enabled and x.dtype in _AUTOCAST_DTYPES else None
    )


def default_state(cell: Cell, x: Tensor, leading: Sequence[int], widths: list[int]) -> list[Tensor]:
    return [
        x.new_full((*leading, width), value, dtype=state_dtype(x.dtype))
        for value, width in zip(cell.initial, widths, strict=True)
    ]


class Layer(NamedTuple):
    """A checked call. Tensors share a device, and may have any strides."""

    cell: Cell
    batch: Batch
    x: Tensor  # [rows, input]
    initial: Sequence[Tensor]  # each [directions, batch, its width], in `state_dtype`
    parameters: Sequence[Parameters]  # for each direction; in x's dtype, or autocast's float32
    dropout_mask: Tensor | None = None  # recurrent dropout, shaped and typed like `initial[0]`
    reverse: bool = False  # whether the first direction runs backwards; the second is its opposite
    return_states: bool = False
    tf32: bool = False  # whether float32 products may round their operands to TF32

    @property
    def directions(self) -> int:
        return len(self.parameters)

    @property
    def hidden(self) -> int:
        return self.initial[-1].shape[2]

    @property
    def output_width(self) -> int:
        return self.initial[0].shape[2]

    @property
    def sequence_widths(self) -> list[int]:
        """The width, in one direction, of each state that is returned for every step."""
        returned = self.initial if self.return_states else self.initial[:1]
        return [state.shape[2] for state in returned]


class Results(NamedTuple):
    """What a layer returns, or the gradients of that. Returned tensors are contiguous and fresh."""

    # The output, then with `return_states` the other states. Each is [rows, directions * width]
    # in x's dtype, and zero in rows of padding.
    sequences: Sequence[Tensor]
    final: Sequence[Tensor]  # like `Layer.initial`


class Gradients(NamedTuple):
    """Contiguous, fresh, and shaped and typed like what they are gradients of."""

    x: Tensor | None
    initial: Sequence[Tensor]
    parameters: Sequence[Parameters]


class Needs(NamedTuple):
    """Which gradients backward must compute. The others are `None`."""

    x: bool = True
    parameters: bool = True
