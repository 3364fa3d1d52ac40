"""`scores.data.masked_fill_(mask, value)`, with which Tacotron 2 masks its attention.

Autograd does not see that write. The gradient passes as if it had not happened, and an operator
that has saved the tensor would read the new values. So it is followed only where none has.
"""

import torch
from torch import Tensor, fx

from rnnfuse.scan.capture import markers

_VIEWS = {"squeeze", "unsqueeze", "view", "reshape", "flatten", "transpose", "permute"}
# Their backward does not read their result.
_PRODUCERS = {"linear", "matmul", "mm", "bmm", "einsum", "sum", "add", "sub", "mul", "truediv"}


def masked_tensor(write: fx.Node) -> fx.Node | None:
    """The tensor that this node masks through `.data`, if nothing else has read it before."""
    if _name(write) != "masked_fill_" or write.users or write.kwargs:
        return None
    data = write.all_input_nodes[0]
    if _name(data) != "_get_data_attr" or len(data.users) > 1:
        return None
    masked = source = data.all_input_nodes[0]
    while sum(user < write and _has_tensor(user) for user in source.users) == 1:
        if _name(source) not in _VIEWS:
            return masked if _name(source) in _PRODUCERS else None
        source = source.all_input_nodes[0]
    return None


def fill(tensor: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    value = markers.stop_gradient()(value) if isinstance(value, Tensor) else value
    return tensor.copy_(torch.where(mask, markers.gradient_only()(tensor) + value, tensor))


def _name(node: fx.Node) -> object:
    is_call = node.op in ("call_function", "call_method")
    return getattr(node.target, "__name__", node.target) if is_call else None


def _has_tensor(node: fx.Node) -> bool:
    """A node that only asks for a size has none."""
    example = node.meta.get("example_value")
    return not isinstance(example, (int, torch.SymInt, torch.Size))
