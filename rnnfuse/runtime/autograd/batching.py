"""Both of PyTorch's `vmap`s, as one fused call for each slice: weights may differ between them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnfuse import torch_private

Tensors = tuple[Tensor, ...]


def one_by_one(
    apply: Callable[..., Tensors], count: int, in_dims: Sequence[object], args: Sequence[Any]
) -> Tensors:
    slices = [
        arg.unbind(dim) if isinstance(dim, int) else [arg] * count
        for arg, dim in zip(args, in_dims, strict=True)
    ]
    outputs = [apply(*arguments) for arguments in zip(*slices, strict=True)]
    return tuple(torch.stack(each) for each in zip(*outputs, strict=True))


def over_old_vmap(apply: Callable[..., Tensors], tensors: Sequence[Tensor]) -> Tensors:
    """`is_grads_batched` and `jacobian(vectorize=True)` batch gradients by the older mechanism,
    which asks no Function for its rule and cannot call an operator on a list.
    """
    found = torch_private.old_vmap_level(tensors)
    if found is None:
        return apply(*tensors)
    level, count = found
    whole = [torch_private.leave_old_vmap(tensor, level, count) for tensor in tensors]
    stacked = one_by_one(lambda *one: over_old_vmap(apply, one), count, [0] * len(whole), whole)
    return tuple(torch_private.enter_old_vmap(tensor, level) for tensor in stacked)
