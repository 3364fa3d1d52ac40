"""A layer's results and gradients by name, from a kernel or from eager PyTorch."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rnnfuse.layer import Gradients, Layer, Results, loop
from rnnfuse.torch_private import tree_map_only

Named = dict[str, Tensor]
Tree = TypeVar("Tree")


def name_all(layer: Layer, results: Results, gradients: Gradients | None) -> Named:
    gradients = gradients or Gradients(None, (), ())
    named: dict[str, Tensor | None] = {"grad x": gradients.x}
    named |= {f"sequence {k}": value for k, value in enumerate(results.sequences)}
    named |= {f"final {k}": value for k, value in enumerate(results.final)}
    named |= {f"grad initial {k}": value for k, value in enumerate(gradients.initial)}
    frozen = layer.cell.generated.frozen if layer.cell.generated else ()
    for direction, grads in enumerate(gradients.parameters):
        pairs = zip(layer.cell.names, grads, strict=True)
        named |= {f"grad {name} {direction}": grad for name, grad in pairs if name not in frozen}
    return {name: value.detach() for name, value in named.items() if value is not None}


def map_floats(convert: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    return tree_map_only(Tensor, lambda t: convert(t) if t.is_floating_point() else t, tree)


def moved(layer: Layer, grads: Tree, device: torch.device | str) -> tuple[Layer, Tree]:
    sizes = layer.batch.batch_sizes  # stay on the CPU
    return tree_map_only(Tensor, lambda t: t if t is sizes else t.to(device), (layer, grads))


def run_eager(layer: Layer, grads: Results | None, dtype: torch.dtype, tf32: bool = False) -> Named:
    """With `tf32`, products are rounded as tensor cores would, whatever the device."""
    layer = map_floats(lambda t: t.detach().to(dtype).requires_grad_(grads is not None), layer)
    with torch.enable_grad(), products_in_tf32(tf32):
        results = loop.run(layer)
    if grads is None:
        return name_all(layer, results, None)
    upstream = [grad.to(dtype) for grad in (*grads.sequences, *grads.final)]
    pairs = zip((*results.sequences, *results.final), upstream, strict=True)
    outputs, seeds = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
    torch.autograd.backward(outputs, seeds)
    leaves = Gradients(layer.x, layer.initial, layer.parameters)
    return name_all(layer, results, tree_map_only(Tensor, _gradient, leaves))


def _gradient(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


def products_in_tf32(enabled: bool) -> AbstractContextManager[object]:
    return _Tf32Products() if enabled else nullcontext()


def _to_tf32(value: Tensor) -> Tensor:
    """Round float32 to 10 bits of mantissa."""
    return ((value.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class _Tf32Products(TorchFunctionMode):
    """Rounds the operands of `linear`, and of its backward products, as tensor cores do."""

    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is not torch.nn.functional.linear:
            return func(*args, **(kwargs or {}))
        x, weight = (value + (_to_tf32(value.detach()) - value.detach()) for value in args[:2])
        product = func(x, weight)
        if product.requires_grad:
            product.register_hook(_to_tf32)
        return product if len(args) < 3 or args[2] is None else product + args[2]
