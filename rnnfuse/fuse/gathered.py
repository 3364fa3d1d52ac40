"""From `scan`'s outputs, which have time first, to the items that the loop would have appended.

Taking a sequence apart and stacking it again can cost more than the kernel. So a list that nothing
else refers to gets all fused steps as one `Rows`, and is taken apart only if something looks at it.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from rnnfuse.torch_private import reshaped, write_count

Result = TypeVar("Result")


class Rows:
    """One output at every step. `last` is the state that the last row is, if it is one."""

    def __init__(self, tensor: Tensor, last: Tensor | None) -> None:
        self.tensor, self._last = tensor, last
        self._history = _history(last)
        self._items: list[Tensor] | None = None

    def items(self) -> list[Tensor]:
        if self._items is None:
            # The items were made by the loop, whatever the mode is when they are first looked at.
            with torch.inference_mode(self.tensor.is_inference()), torch.enable_grad():
                self._items = list(_unbound(self.tensor))
            if self._last is not None:
                self._items[-1] = self._last
        return self._items

    def whole(self) -> Tensor:
        """The items, stacked."""
        last = self._last
        if self._items is not None:
            return torch.stack(self._items)
        if last is None or (self._history is not None and _history(last) == self._history):
            return self.tensor
        return torch.cat([self.tensor[:-1], last[None]])


def _history(tensor: Tensor | None) -> tuple[int, object, bool] | None:
    """Changes with a write, `detach_` or `requires_grad_`. `None` if writes are not counted."""
    if tensor is None or tensor.is_inference():
        return None
    return write_count(tensor), tensor.grad_fn, tensor.requires_grad


def _unbound(tensor: Tensor) -> Sequence[Tensor]:
    """Unlike those of `unbind`, these may be changed in place."""
    if tensor.dim() == 1 or not tensor.numel():
        return torch.ops.aten.unbind_copy.int(tensor)
    return torch.unsafe_split(tensor.flatten(0, 1), tensor.shape[1])


def items_of(output: Any, steps: int) -> Sequence[Any]:
    """For `Rows`, `None`, or tuples of them."""
    if isinstance(output, Rows):
        return output.items()
    if not output:
        return [output] * steps
    make = getattr(output, "_make", type(output))
    return list(map(make, zip(*[items_of(part, steps) for part in output], strict=True)))


def expanded(value: Any) -> object:
    """Takes the `Rows` in a list apart, in place."""
    if type(value) is list and Rows in map(type, value):
        value[:] = [item for v in value for item in (v.items() if type(v) is Rows else [v])]
    return value


def joined(
    join: Callable[..., Result], items: Any, /, *args: Any, **kwargs: Any
) -> Result | Tensor:
    """`join(items, ...)`, where that may be `torch.stack` or `torch.cat`."""
    dim, *extra = *args, *kwargs.values(), 0
    is_plain = type(dim) is int and len(extra) <= 1 and kwargs.keys() <= {"dim"}
    types = set(map(type, items)) if type(items) is list else set()
    if Rows in types and types <= {Rows, Tensor} and is_plain and join in (torch.stack, torch.cat):
        parts = [item.whole() if type(item) is Rows else item[None] for item in items]
        rank = parts[0].dim() - (join is torch.cat)
        if -rank <= dim < rank and all(part.shape[1:] == parts[0].shape[1:] for part in parts[1:]):
            dim %= rank
            whole = torch.cat([part.movedim(0, dim) for part in parts] if dim else parts, dim)
            if join is torch.stack:
                return whole.contiguous()
            return reshaped(
                whole.contiguous(),
                [*whole.shape[:dim], whole.shape[dim : dim + 2].numel(), *whole.shape[dim + 2 :]],
            )
    return join(expanded(items), *args, **kwargs)
