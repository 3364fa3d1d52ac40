"""A weight matrix in int8 or float16, packed once for the CPU's products.

It stands wherever a call takes a weight. `describe` in `tensors.py` reads its `facts` and `strips`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

from rnnfuse import _cpu

DTYPES = (torch.int8, torch.float16)  # as in call.h
LARGEST_INT8 = 127  # and its negative: csrc/cpu/dot.h has no room for -128
LANES = next(iter(_cpu.vector_bytes.values())) // 4  # of this processor's best vectors
INFERENCE_ONLY = "a quantised layer is for inference only"
NO_EXPORT = "a quantised layer cannot be exported, traced or scripted: use the float32 model"
_HEADER, _FLOATS_IN_LINE = 2, 16  # as in csrc/cpu/quantised.h


class Unpacked(NamedTuple):
    """The matrix `values * scales[:, None] * column_scales`. A scale of `None` is 1."""

    values: Tensor
    scales: Tensor | None  # int8 has them, and float16 does not
    column_scales: Tensor | None


class QuantisedMatrix:
    """Never changes. `Unpacked` says what its tensors mean.

    Each `height` rows are a block: a gate or a map. Pickles name this class, and hold no packing.
    """

    dtype, device = torch.float32, torch.device("cpu")  # of what it multiplies

    def __init__(
        self,
        values: Tensor,
        scales: Tensor | None,
        height: int,
        column_scales: Tensor | None = None,
    ) -> None:
        self.shape, self.height = values.shape, height
        self.stored, self.lanes = values.dtype, LANES
        self.facts = repr((self.shape, height, self.stored, self.lanes)).encode()
        columns = self.shape[1]
        if scales is None:
            rows = pad(values, (_HEADER, 0))
        else:
            header = torch.stack([scales, values.sum(1).float()], 1).view(torch.int8)
            rows = pad(torch.cat([header, values], 1), (0, -columns % 4)).view(torch.int32)
        blocks = pad(rows.unflatten(0, (-1, height)), (0, 0, 0, -height % LANES))
        strips = blocks.unflatten(1, (-1, LANES)).mT

        # The kernels read one buffer: the column scales, or zeros for none, and then the strips.
        self.has_column_scales = column_scales is not None
        if column_scales is None:
            column_scales = values.new_zeros(columns, dtype=torch.float32)
        prefix = pad(column_scales, (0, -columns % _FLOATS_IN_LINE)).contiguous().view(strips.dtype)
        self.strips = strips.new_empty(len(prefix) + strips.numel())
        _cpu.prefer_huge_pages(self.strips.data_ptr(), self.strips.nbytes)
        head, body = self.strips[: len(prefix)], self.strips[len(prefix) :]
        self._column_scales = head.copy_(prefix).view(torch.float32)[:columns]
        self._blocks = body.view(strips.shape).copy_(strips)

    def unpack(self) -> Unpacked:
        """Copies of its values and scales."""
        rows = self._blocks.mT.flatten(1, 2)[:, : self.height].flatten(0, 1)
        header, values = rows[:, :_HEADER], _fresh(rows[:, _HEADER:])
        column_scales = _fresh(self._column_scales) if self.has_column_scales else None
        if self.stored == torch.float16:
            return Unpacked(values, None, column_scales)
        values = _fresh(values.view(torch.int8)[:, : self.shape[1]])
        return Unpacked(values, _fresh(header[:, 0]).view(torch.float32), column_scales)

    def dequantize(self) -> Tensor:
        """The float32 matrix that it stands for."""
        values, scales, column_scales = self.unpack()
        matrix = values.float() if scales is None else values * scales[:, None]
        return matrix if column_scales is None else matrix * column_scales

    def is_packed_as(self, packing: "Packing | None", is_input: bool, hidden: int) -> bool:
        """Whether the kernels of a layer with this packing and width can read it."""
        if packing is None or self.height != min(hidden, self.shape[0]):
            return False
        stored = packing.input if is_input else packing.recurrent
        return (self.stored, self.lanes) == (stored, packing.lanes)

    def dim(self) -> int:
        return 2

    def numel(self) -> int:
        return self.shape.numel()

    def __reduce__(self) -> tuple[object, ...]:
        values, scales, column_scales = self.unpack()
        return QuantisedMatrix, (values, scales, self.height, column_scales)

    def __repr__(self) -> str:
        return f"QuantisedMatrix({list(self.shape)}, {self.stored})"

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., object], *_: object, **__: object
    ) -> NoReturn:
        raise TypeError(
            f"{function.__name__} was given a weight that rnnfuse.quantize has packed for its own "
            "kernels. The weight's dequantize() gives a tensor"
        )


class Packing(NamedTuple):
    """How a layer's matrices are stored."""

    input: torch.dtype
    recurrent: torch.dtype
    lanes: int

    @classmethod
    def of(cls, parameters: Sequence[Any]) -> "Packing | None":
        if not is_quantised(parameters):
            return None
        projection, recurrent = parameters[:2]
        stored = getattr(projection, "stored", recurrent.stored)
        return cls(stored, recurrent.stored, recurrent.lanes)


def is_quantised(parameters: Sequence[object]) -> bool:
    """Of a layer or a stack, whose second parameter is a recurrent matrix."""
    return len(parameters) > 1 and isinstance(parameters[1], QuantisedMatrix)


def dequantised(tensors: Sequence[Tensor | QuantisedMatrix | None]) -> list[Tensor | None]:
    return [t.dequantize() if isinstance(t, QuantisedMatrix) else t for t in tensors]


def held_by(module: torch.nn.Module) -> dict[str, QuantisedMatrix]:
    """A module's own quantised matrices, by name."""
    return {k: value for k, value in vars(module).items() if isinstance(value, QuantisedMatrix)}


def stored_dtypes(layer: torch.nn.Module) -> list[torch.dtype]:
    """Of the matrices that it and its children hold, narrowest first."""
    found = {matrix.stored for module in layer.modules() for matrix in held_by(module).values()}
    return [dtype for dtype in DTYPES if dtype in found]


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
