"""The one autograd node of an ordinary call: on our kernels, or around PyTorch's own operator."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor

from rnnfuse.layer import Layer, Results
from rnnfuse.layer.contract import Optionals
from rnnfuse.layer.quantised import INFERENCE_ONLY
from rnnfuse.layer.tensors import describe, needs_copy, readable, same_tensors
from rnnfuse.runtime.autograd import higher, transformable
from rnnfuse.runtime.autograd.context import Context
from rnnfuse.runtime.autograd.higher import Tensors
from rnnfuse.torch_private import bare_apply, is_plain_mode, will_be_used, write_count

Layout = TypeVar("Layout", contravariant=True)


class Differentiable(Protocol[Layout]):
    """A `PreparedCall`, or a generated cell of `scan`. The node only hands `layout` back."""

    backend: str
    sequences: int  # how many of its results have a row for each step

    def forward(
        self, layout: Layout, tensors: Optionals, saved: list[Tensor | None] | None
    ) -> Tensors: ...

    def backward(
        self,
        layout: Layout,
        tensors: Optionals,
        saved: Optionals,
        grads: Optionals,
        wanted: Sequence[bool],
    ) -> list[Tensor | None]: ...

    def recompute(
        self,
        layout: Layout,
        saved: Optionals,
        run_layer: Callable[[Layer], Results],
        *tensors: Tensor | None,
    ) -> Tensors:
        """Forward once more, with the same dropout, in steps that autograd sees."""


class _CallContext(Context[Tensor | None], Protocol):
    call: Differentiable[Any]
    layout: object
    tensor_key: Any  # what `describe` gave in forward


class rnnfuse_call(torch.autograd.Function):
    """The autograd node of a call on the kernels. A profile shows it under this class's name."""

    @staticmethod
    def forward(
        ctx: _CallContext, call: Differentiable[Layout], layout: Layout, *tensors: Tensor | None
    ) -> Tensors:
        saved: list[Tensor | None] = []
        results = call.forward(layout, tensors, saved)
        everything = *tensors, *saved
        ctx.call, ctx.layout, ctx.tensor_key = call, layout, describe(everything, -1)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*everything)
        return results

    @staticmethod
    def backward(ctx: _CallContext, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors: Optionals
        saved: Optionals
        call, layout, everything = ctx.call, ctx.layout, ctx.saved_tensors
        wanted = ctx.needs_input_grad[2:]
        tensors, saved = everything[: len(wanted)], everything[len(wanted) :]
        tensor_key = describe(everything, -1) if is_plain_mode() else None
        unchanged = tensor_key is not None and same_tensors(tensor_key, ctx.tensor_key)
        if unchanged and not torch.is_grad_enabled() and (grads_key := describe(grads, -1)):
            if tensor_key and needs_copy(tensor_key):
                tensors, saved = readable(tensors, 1), readable(saved)
            upstream = readable(grads, call.sequences) if needs_copy(grads_key) else grads
            return None, None, *call.backward(layout, tensors, saved, upstream, wanted)
        # Gradients that will be differentiated again come from the reference. The operators take
        # batched ones, a transform, and a model or tape that has changed since forward.
        run_layer: Callable[[Layer], Results]
        if unchanged and torch.is_grad_enabled():
            run_layer = higher.reference
        else:
            run_layer = partial(transformable.run_layer, backend=call.backend)
        recompute = partial(call.recompute, layout, saved, run_layer)
        return None, None, *higher.vjp(recompute, tensors, will_be_used(ctx, tensors), grads)


class _StockContext(Context[Tensor | None], Protocol):
    recompute: Callable[..., Tensors]
    watched: Tensor


class rnnfuse_stock_call(torch.autograd.Function):
    """Stands between the results of PyTorch's own operator and their user.

    An ordinary backward pass goes on into that operator's. What cuDNN cannot do goes around it,
    through `recompute`: higher derivatives, batched gradients, and an output that was overwritten.
    """

    @staticmethod
    def forward(
        ctx: _StockContext,
        recompute: Callable[..., Tensors],
        masks: Sequence[Tensor],
        count: int,
        *both: Tensor | None,
    ) -> Tensors:
        """`both` are `count` results, then the call's tensors."""
        results = tuple(map(_ALIAS, both[:count]))
        ctx.recompute, ctx.watched = recompute, results[0].detach()
        ctx.watched.data = results[0].new_empty(0)  # still counts its writes, and holds no memory
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*both[count:], *masks)
        return results

    @staticmethod
    def backward(ctx: _StockContext, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[3 + len(grads) :]
        ordinary = is_plain_mode() and not torch.is_grad_enabled() and describe(grads, -1)
        if ordinary and not write_count(ctx.watched):
            return None, None, None, *grads, *[None] * len(wanted)
        saved = ctx.saved_tensors
        recompute = partial(ctx.recompute, saved[len(wanted) :])
        pulled = higher.vjp(recompute, saved[: len(wanted)], wanted, grads)
        return *[None] * (3 + len(grads)), *pulled


class rnnfuse_quantised_call(torch.autograd.Function):
    """Keeps nothing. It is in the graph so that training fails, and does not skip the layer."""

    @staticmethod
    def forward(
        ctx: object, call: Differentiable[Layout], layout: Layout, *tensors: Tensor | None
    ) -> Tensors:
        return call.forward(layout, tensors, None)

    @staticmethod
    def backward(ctx: object, *grads: Tensor | None) -> NoReturn:
        raise RuntimeError(f"{INFERENCE_ONLY}, and has no gradient: train the float32 model")


_ALIAS = attrgetter("data")  # the same memory, with a count of writes of its own
apply, around = bare_apply(rnnfuse_call), bare_apply(rnnfuse_stock_call)
apply_quantised = bare_apply(rnnfuse_quantised_call)
