"""The checks between a user's tensors and native code, in both passes and on every device.

`describe(tensors, time)` raises if a tensor reaches past the end of its storage. It returns `None`
if one is neither `None` nor a plain tensor with memory of its own. Otherwise it returns a *tensor
key*: bytes that are equal where devices, dtypes and shapes are. The first byte says whether the
tensors must go through `readable`. A `QuantisedMatrix` passes as the tensor that it is packed in.

`time` is the first tensor's axis of time, or -1 for none. The key leaves out that axis's size, and
says only whether it is zero. A `time` of 1 is read as 0 if the tensor has fewer than three axes.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from rnnfuse import _cpu
from rnnfuse.layer.quantised import QuantisedMatrix
from rnnfuse.torch_private import is_zero_tensor

MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)

PLAIN_TYPES = (Tensor, torch.nn.Parameter)  # any other subclass may intercept a call

reader = _cpu.TensorReader(PLAIN_TYPES, is_zero_tensor, QuantisedMatrix)
describe = reader.describer()


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_nested


def needs_copy(tensor_key: bytes) -> bool:
    """Whether the tensors that `describe` gave this for must go through `readable`."""
    return bool(tensor_key[0])


def same_tensors(tensor_key: bytes, other: bytes) -> bool:
    """Whether devices, dtypes and shapes are equal. Strides may differ."""
    return tensor_key[1:] == other[1:]


def readable(tensors: Sequence[MaybeTensor], per_step: int = 0) -> list[MaybeTensor]:
    """Described tensors whose memory holds their values, contiguously.

    The first `per_step` of them need only have dense rows.
    """
    found = []
    for k, tensor in enumerate(tensors):
        if isinstance(tensor, Tensor):
            if is_zero_tensor(tensor):
                tensor = torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand_as(tensor)
            tensor = tensor.resolve_neg()
            if k >= per_step:
                tensor = tensor.contiguous()
            elif tensor.stride(-1) != 1 and tensor.numel():
                # The gradient of a sum is one row, repeated.
                once = tensor if any(tensor.stride()[:-1]) else tensor[(0,) * (tensor.dim() - 1)]
                tensor = once.contiguous().expand_as(tensor)
        found.append(tensor)
    return found


def admitted(tensors: Sequence[Tensor | None], per_step: int = 0) -> Sequence[Any]:
    """`describe` and `readable` together, for tensors that a kernel must take."""
    tensor_key = describe(tensors, -1)
    if tensor_key is None:
        raise TypeError("the kernels take only plain, strided tensors")
    return readable(tensors, per_step) if needs_copy(tensor_key) else tensors
