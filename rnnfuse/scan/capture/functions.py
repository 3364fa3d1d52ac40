"""A call of a `torch.autograd.Function`, from the two graphs that Dynamo has captured for it."""

import copy
import operator
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, fx


class Float(float):
    """Takes the place of the 0-d tensor in which Dynamo passes a float to those graphs."""

    def item(self) -> float:
        return float(self)


class CustomFunction:
    """It is called on the tensors among its arguments, and gives the results that are used."""

    def __init__(self, node: fx.Node, args: Sequence[Any]) -> None:
        self.forward, backward, *arguments = args
        self.backward = _differentiable(backward)
        self._places = [k for k, arg in enumerate(arguments) if isinstance(arg, Tensor)]
        self._others = [None if k in self._places else arg for k, arg in enumerate(arguments)]
        self._sizes = _size_readers(node.args[2:])
        self.constant_results: Any = node.kwargs["non_differentiable_idx"]
        getters = [user for user in node.users if user.target is operator.getitem and user.users]
        self.used: list[int] = sorted({getter.args[1] for getter in getters})  # type: ignore

    def apply(self, *tensors: Tensor) -> list[Tensor]:
        given: list[Any] = list(self._others)
        for place, tensor in zip(self._places, tensors, strict=True):
            given[place] = tensor
        for place, (operand, axis) in self._sizes.items():  # the batch may be another by now
            given[place] = given[operand].shape[axis]
        results = _Captured.apply(self, *given)
        return [results[k] for k in self.used]


class _CapturedContext(Protocol):
    function: CustomFunction
    others: list[object]  # what forward has saved that is not a tensor
    saved_tensors: tuple[Tensor | None, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...


class _Captured(torch.autograd.Function):
    """Dynamo's own operator for this would leave backward out of a second derivative."""

    @staticmethod
    def forward(
        ctx: _CapturedContext, function: CustomFunction, *arguments: object
    ) -> tuple[object, ...]:
        with torch.no_grad():  # the graph ends by turning gradients on
            results, saved = function.forward(*arguments)
        ctx.function = function
        ctx.others = [None if isinstance(value, Tensor) else value for value in saved]
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in saved))
        ctx.mark_non_differentiable(*(results[k] for k in function.constant_results))
        return tuple(results)

    @staticmethod
    def backward(ctx: _CapturedContext, *grads: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
        saved = [other if tensor is None else tensor for tensor, other in pairs]
        return None, *ctx.function.backward(*grads, *saved)


def _differentiable(backward: fx.GraphModule) -> fx.GraphModule:
    """Without the `no_grad` that Dynamo has put around it."""
    graph = copy.deepcopy(backward.graph)
    switches = [n for n in graph.nodes if getattr(n.target, "__name__", "") == "_set_grad_enabled"]
    for node in switches[:1] + switches[1:][-1:]:
        graph.erase_node(node)
    return fx.GraphModule(backward, graph)


def _size_readers(args: Sequence[fx.node.Argument]) -> dict[int, tuple[int, int]]:
    """For each argument that is a size: an argument that is a tensor, and the axis that has it."""
    examples: list[object] = [
        arg.meta.get("example_value") if isinstance(arg, fx.Node) else None for arg in args
    ]
    axes = {
        size.node.expr: (k, axis)  # type: ignore[attr-defined]
        for k, example in enumerate(examples)
        if isinstance(example, Tensor)
        for axis, size in enumerate(example.shape)
        if isinstance(size, torch.SymInt)
    }
    sizes = {k: e.node.expr for k, e in enumerate(examples) if isinstance(e, torch.SymInt)}
    return {k: axes[expr] for k, expr in sizes.items() if expr in axes}
