"""The Python floats that a step reads, such as a decay that is annealed from call to call.

Dynamo passes each as a 0-d tensor, and the graph calls `item` on it. A float that is only computed
with becomes a 0-d tensor again where it meets the other tensors, so a new value compiles nothing.
Any other, such as LayerNorm's `eps`, is *fixed*: it is part of a program's key.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from rnnfuse.scan.unfusable import Origin, Unfusable

_NUMBERS = (torch.SymFloat, torch.SymInt, torch.SymBool, float, int)
# These take a 0-d tensor wherever they take a number, and then compute the same.
_ARITHMETIC = {
    *("add", "sub", "mul", "div", "truediv", "iadd", "isub", "imul", "itruediv"),
    *("add_", "sub_", "mul_", "div_", "lerp", "where", "lt", "le", "gt", "ge", "eq", "ne"),
}


class Use(NamedTuple):
    """A float as the operand of one operation."""

    number: fx.Node
    user: fx.Node
    dtype: torch.dtype
    device: torch.device


class Floats:
    def __init__(
        self,
        placeholders: Sequence[fx.Node],
        places: Sequence[Any],
        origins: Mapping[fx.Node, Origin | None],
    ) -> None:
        self._positions = {node: k for k, node in enumerate(placeholders)}
        self.items: dict[fx.Node, int] = {}  # each call of `item`, and the argument that it reads
        for node in origins:
            if _is_item(node):
                position = self._positions.get(node.all_input_nodes[0])
                if position is None or places[position].among != "arguments":
                    raise value_refusal(origins[node])
                self.items[node] = position
        # A custom Function's graphs call `item` themselves.
        self.read_by_functions = [
            node for node in placeholders if _is_python_float(node) and not self._is_read(node)
        ]
        read = [*self.items.values(), *map(self._positions.get, self.read_by_functions)]
        fixed = {self._positions[node] for node in self.read_by_functions}
        fixed |= {k for item, k in self.items.items() if not _is_only_computed_with(item)}
        self._read, self._fixed = set(read), sorted(fixed)
        free = [item for item, k in self.items.items() if k not in fixed]
        self.uses = list(dict.fromkeys(use for item in free for use in _uses(item)))

    def _is_read(self, placeholder: fx.Node) -> bool:
        return all(user in self.items for user in placeholder.users)

    def position(self, placeholder: fx.Node) -> int:
        return self._positions[placeholder]

    def reads(self, placeholder: fx.Node) -> bool:
        return self._positions[placeholder] in self._read

    def only_reads(self, placeholder: fx.Node) -> bool:
        """Whether the graph takes no more than a number from it."""
        return self._is_read(placeholder) or placeholder in self.read_by_functions

    def fixed(self, arguments: Sequence[Any]) -> list[str]:
        return [repr(arguments[k].item()) for k in self._fixed]  # NaN must equal itself

    def tensors(self, arguments: Sequence[Tensor | int]) -> list[Tensor]:
        """A 0-d tensor for each of the `uses`."""
        return [
            torch.full((), self._value(use.number, arguments), dtype=use.dtype, device=use.device)
            for use in self.uses
        ]

    def _value(self, node: fx.Node, arguments: Sequence[Any]) -> float:
        if node in self.items:
            return arguments[self.items[node]].item()
        if node in self._positions:
            return arguments[self._positions[node]]
        args = [self._value(a, arguments) if isinstance(a, fx.Node) else a for a in node.args]
        return node.target(*args)  # type: ignore[operator]


def value_refusal(origin: Origin | None) -> Unfusable:
    reader = f"`{origin.operation}`" if origin and origin.operation else "the step"
    remedy = "Keep the value as a tensor, and choose with `torch.where` in place of `if`."
    return Unfusable(f"{reader} reads a tensor's value in Python", remedy, origin)


def is_arithmetic(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", node.target) in _ARITHMETIC


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _is_item(node: fx.Node) -> bool:
    return node.op == "call_method" and node.target == "item"


def _is_python_float(placeholder: fx.Node) -> bool:
    return bool(placeholder.meta.get("is_python_float"))


def _is_only_computed_with(number: fx.Node) -> bool:
    value = _example(number)
    if not isinstance(value, torch.SymFloat) or value.node.expr.is_number:
        return False
    for user in number.users:
        if isinstance(_example(user), _NUMBERS):
            is_scalar_code = user.op == "call_function" and all(
                _is_scalar_code(other) for other in user.all_input_nodes
            )
            if not (is_scalar_code and _is_only_computed_with(user)):
                return False
        elif _operand_type(user) is None:
            return False
    return True


def _is_scalar_code(node: fx.Node) -> bool:
    """Whether Python can compute it from the graph's arguments, with no tensor operation."""
    if node.op == "placeholder" or _is_item(node):
        return isinstance(_example(node), _NUMBERS)
    is_plain_call = node.op == "call_function" and not node.kwargs
    return is_plain_call and all(map(_is_scalar_code, node.all_input_nodes))


def _operand_type(user: fx.Node) -> tuple[torch.dtype, torch.device] | None:
    """What a 0-d tensor in a number's place must be, if the operation takes one."""
    name = getattr(user.target, "__name__", user.target)
    tensors = [_example(node) for node in user.all_input_nodes]
    tensors = [t for t in tensors if isinstance(t, Tensor) and t.dtype != torch.bool]
    if not is_arithmetic(user) or user.kwargs or not tensors or user.op == "output":
        return None
    like = max(tensors, key=lambda tensor: (tensor.dim() > 0, tensor.dtype.itemsize))
    if not all(tensor.is_floating_point() for tensor in tensors):
        return None
    # A 16-bit operation takes its number in float32.
    widens = like.dtype.itemsize < 4 and like.dim() > 0 and name not in ("lerp", "where")
    return torch.float32 if widens else like.dtype, like.device


def _uses(number: fx.Node) -> list[Use]:
    uses = []
    for user in number.users:
        if isinstance(_example(user), _NUMBERS):
            uses += _uses(user)
        else:
            uses.append(Use(number, user, *_operand_type(user)))  # type: ignore[misc]
    return uses
