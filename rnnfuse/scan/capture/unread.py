"""Keeps an operator that can raise, such as a lookup, even if nothing reads its result.

AOTAutograd would drop it, and the loop's error with it. So its result is traced as an output. If
it then turns out to be unread, a failure flag that is never set makes the program compute it.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from rnnfuse import torch_private
from rnnfuse.scan.capture import aten
from rnnfuse.scan.graph import Node, ancestry

_INDEX_ARGUMENTS = {"index", "indices", "target"}
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")


def may_raise(operator: Callable[..., object], args: Sequence[object], result: Tensor) -> bool:
    """For some values of its integer tensors: an index out of range, or a divisor of zero."""
    if torch_private.operator_name(operator).rstrip("_") in _DIVISIONS:
        return isinstance(args[1], Tensor) and not result.is_floating_point()
    arguments = zip(torch_private.argument_names(operator), args, strict=False)
    return any(name in _INDEX_ARGUMENTS and not isinstance(arg, int) for name, arg in arguments)


def flags(checked: Sequence[Node], results: Sequence[Node]) -> list[Node]:
    """One for each of the `checked` nodes that is not on the way to a result or to another."""

    def never(x: Tensor) -> list[Tensor]:
        unset = (x != x) & (x == x)
        return [unset.any(-1) if unset.dim() > 1 else unset]

    read = set(ancestry([*results, *(o for node in checked for o in node.operands)]))
    unread = [node for node in dict.fromkeys(checked) if node not in read]
    traces = [aten.trace_alone(never, [node], node.origin) for node in unread]
    return [flag for trace in traces for flag in trace.results if flag is not None]
