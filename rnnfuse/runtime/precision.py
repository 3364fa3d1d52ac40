"""Which precision a call runs in: autocast and TF32."""

from typing import Any

import torch
from torch import Tensor

from rnnfuse.cells import Cell
from rnnfuse.layer.values import autocast_dtype
from rnnfuse.torch_private import constant_result


def autocast(
    cell: Cell, is_step: bool, tensors: list[Any], first_parameter: int
) -> torch.dtype | None:
    """Casts a call's tensors in place. Returns the final state's dtype, if autocast applies.

    Float32 parameters stay as they are. A copy for each call would be saved for backward, where
    PyTorch's own operators share one.
    """
    x = tensors[0]
    dtype = autocast_dtype(x) if isinstance(x, Tensor) else None
    if dtype is None:
        return None
    final = dtype
    # Only a GPU has fused cells. The others are plain arithmetic, which promotes.
    if is_step and cell.carries and not (x.is_cuda and cell.like_torch):
        final = torch.promote_types(dtype, getattr(tensors[first_parameter - 1], "dtype", dtype))
    wide = True
    for tensor in tensors[first_parameter:]:
        wide = wide and getattr(tensor, "dtype", torch.float32) == torch.float32
    for k, tensor in enumerate(tensors[:first_parameter] if wide else tensors):
        to = torch.float32 if 0 < k < first_parameter else dtype
        castable = isinstance(tensor, Tensor) and tensor.is_floating_point()
        if castable and tensor.dtype not in (dtype, to, torch.float64):
            tensors[k] = tensor.to(to)
    return final


@constant_result
def allows_tf32(like_cudnn: bool) -> bool:
    """Whether the eager model's float32 products would round to TF32 on a GPU."""
    by_cudnn = like_cudnn and torch.backends.cudnn.enabled
    switch = torch.backends.cudnn.rnn if by_cudnn else torch.backends.cuda.matmul  # type: ignore
    return bool(switch.fp32_precision == "tf32")
