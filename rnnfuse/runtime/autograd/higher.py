"""First derivatives are fused. Higher ones come from the reference cells."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnfuse import torch_private
from rnnfuse.layer import Layer, Results, loop

Tensors = tuple[Tensor, ...]


class _Stack(torch.autograd.Function):
    """`torch.stack`, whose own second derivative fills a whole sequence for every step."""

    @staticmethod
    def forward(ctx: object, *steps: Tensor) -> Tensor:
        return torch.stack(steps)

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> Tensors:
        return grad.unbind()


def reference(layer: Layer) -> Results:
    if _is_transformed():
        return loop.run_widened(layer)
    return loop.run_widened(layer, lambda steps: _Stack.apply(*steps))


def vjp(
    function: Callable[..., Tensors],
    primals: Sequence[Any],
    wanted: Sequence[bool],
    grads: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """A vector-Jacobian product for the wanted primals only. A gradient of `None` is zero."""
    chosen = [k for k, want in enumerate(wanted) if want]
    upstream = [grad for grad in grads if grad is not None]
    if not (chosen and upstream):
        return [None] * len(primals)

    def of_chosen(*values: Tensor) -> list[Tensor]:
        arguments = dict(enumerate(primals)) | dict(zip(chosen, values, strict=True))
        pairs = zip(function(*arguments.values()), grads, strict=True)
        return [result for result, grad in pairs if grad is not None]

    values = [primals[k] for k in chosen]
    if _is_transformed():
        pulled = torch.func.vjp(of_chosen, *values)[1](upstream)
    else:  # the same without a wrapper around every tensor
        keep_graph = torch.is_grad_enabled()
        if not keep_graph:  # or a fused layer would compute their gradients too
            primals = [p if p is None else p.detach() for p in primals]
        with torch.enable_grad():
            # An alias, because one primal may be computed from another, or be given twice.
            values = [
                v.view_as(v) if v.requires_grad else v.detach().requires_grad_() for v in values
            ]
            pairs = [
                p for p in zip(of_chosen(*values), upstream, strict=True) if p[0].requires_grad
            ]
        results, upstream = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        pulled = torch.autograd.grad(
            results, values, upstream, create_graph=keep_graph, materialize_grads=True
        )
    by_position = dict(zip(chosen, pulled, strict=True))
    return [by_position.get(k) for k in range(len(primals))]


def _is_transformed() -> bool:
    return torch_private.is_under_torch_func() or torch_private.is_forward_mode()
