"""A layer through the operators, for compilers, `torch.func` and tensor subclasses."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from rnnfuse import torch_private
from rnnfuse.layer import Layer, Needs, Results, loop
from rnnfuse.runtime.autograd import batching, higher, ops
from rnnfuse.runtime.autograd.context import Context
from rnnfuse.runtime.autograd.higher import Tensors
from rnnfuse.runtime.autograd.signature import Signature, flatten

Grads = Sequence[Tensor | None]


class _LayerContext(Context[Tensor], Protocol):
    signature: Signature
    shapes: list[tuple[torch.Size, torch.dtype]]  # of the results


class _GradientContext(Context[Tensor], Protocol):
    signature: Signature
    needs: Needs


class _VmapInfo(Protocol):
    batch_size: int


def run_layer(layer: Layer, backend: str, recompute: bool = False) -> Results:
    if torch_private.is_forward_mode():
        # PyTorch does not differentiate a Function's own forward rule: nested, that would be wrong.
        return higher.reference(layer)
    signature, tensors = flatten(layer, backend, recompute)
    if torch.compiler.is_compiling():
        outputs = ops.layer_forward(tensors, *signature)
    else:
        outputs = FusedLayer.apply(signature, *tensors)
    return signature.split_outputs(outputs)[0]


class FusedLayer(torch.autograd.Function):
    @staticmethod
    def forward(signature: Signature, *tensors: Tensor) -> Tensors:
        return tuple(ops.layer_forward(tensors, *signature))

    @staticmethod
    def setup_context(ctx: _LayerContext, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        signature, *tensors = inputs
        tape = output[signature.results :]
        ctx.signature = signature
        ctx.shapes = [(result.shape, result.dtype) for result in output[: signature.results]]
        ctx.mark_non_differentiable(*tape)
        ctx.set_materialize_grads(False)  # or autograd would fill a gradient for the tape
        ctx.save_for_backward(*tensors, *tape)

    @staticmethod
    def backward(ctx: _LayerContext, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_first_derivatives(ctx, grads, ctx.needs_input_grad[1:])

    @staticmethod
    def vmap(info: _VmapInfo, in_dims: Sequence[object], *args: object) -> tuple[Tensors, int]:
        return batching.one_by_one(FusedLayer.apply, info.batch_size, in_dims, args), 0


class _FusedGradient(torch.autograd.Function):
    """The fused backward pass, of the layer's tensors, its results' gradients and the tape."""

    @staticmethod
    def forward(signature: Signature, needs: Needs, *tensors: Tensor) -> Tensors:
        return tuple(ops.layer_backward(tensors, *needs, *signature))

    @staticmethod
    def setup_context(
        ctx: _GradientContext, inputs: Sequence[Any], output: Sequence[Tensor]
    ) -> None:
        ctx.signature, ctx.needs, *tensors = inputs
        ctx.set_materialize_grads(False)  # a penalty on one gradient pays for no other
        # The reference starts again from the inputs, so the tape plays no part.
        ctx.save_for_backward(*tensors[: ctx.signature.inputs + ctx.signature.results])

    @staticmethod
    def backward(ctx: _GradientContext, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        pairs = zip(ctx.signature.computed(ctx.needs), grads, strict=True)
        given = {position: grad for position, grad in pairs if grad is not None}
        gradients = partial(_by_reference, ctx.signature, list(given))
        pulled = higher.vjp(gradients, saved, wanted[: len(saved)], list(given.values()))
        return None, None, *pulled, *[None] * (len(wanted) - len(saved))

    @staticmethod
    def vmap(info: _VmapInfo, in_dims: Sequence[object], *args: object) -> tuple[Tensors, int]:
        return batching.one_by_one(_FusedGradient.apply, info.batch_size, in_dims, args), 0


def _by_reference(signature: Signature, positions: Sequence[int], *tensors: Tensor) -> Tensors:
    """The gradients at `positions`, from the layer's tensors and then its results' gradients."""

    def results(*inputs: Tensor) -> Tensors:
        sequences, final = higher.reference(signature.layer(inputs))
        return *sequences, *final

    inputs, upstream = tensors[: signature.inputs], tensors[signature.inputs :]
    pulled = higher.vjp(results, inputs, [k in positions for k in range(len(inputs))], upstream)
    return tuple(grad for grad in pulled if grad is not None)


def _first_derivatives(
    ctx: _LayerContext, grads: Grads, wanted: Sequence[bool]
) -> list[Tensor | None]:
    signature, saved = ctx.signature, ctx.saved_tensors
    tensors, tape = saved[: signature.inputs], saved[signature.inputs :]
    upstream = [
        tensors[0].new_zeros((), dtype=dtype).expand(shape) if grad is None else grad
        for grad, (shape, dtype) in zip(grads, ctx.shapes, strict=False)
    ]
    needs = signature.needs(wanted)

    if torch_private.is_forward_mode():
        computed = _by_reference(signature, signature.computed(needs), *tensors, *upstream)
    else:
        computed = batching.over_old_vmap(
            lambda *given: _FusedGradient.apply(signature, needs, *tensors, *given, *tape), upstream
        )
    by_position = dict(zip(signature.computed(needs), computed, strict=True))
    return [by_position.get(k) if want else None for k, want in enumerate(wanted)]


# Compilers trace the operator itself, so it carries the same formula.
def _setup_operator(ctx: _LayerContext, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    FusedLayer.setup_context(ctx, (Signature(*inputs[1:]), *inputs[0]), output)


def _operator_backward(ctx: Any, grads: Grads) -> tuple[Grads | None, ...]:
    of_tensors, *of_others = ctx.needs_input_grad
    return _first_derivatives(ctx, grads, of_tensors), *[None] * len(of_others)


torch.library.register_autograd(
    ops.layer_forward, _operator_backward, setup_context=_setup_operator
)


def _in_aten(tensors: Sequence[Tensor], *fields: Any) -> Any:
    """A layer that `torch.nn` has is unrolled as that is, for runtimes that know only ATen."""
    signature = Signature(*fields)
    layer = signature.layer(tensors)
    plain = (
        layer.batch.ragged is None and layer.batch.restarts is None and layer.dropout_mask is None
    )
    if signature.save or not (plain and layer.cell.stock and isinstance(signature.steps, int)):
        return NotImplemented
    sequences, final = loop.run(layer)
    return [part.contiguous() for part in (*sequences, *final)]


torch_private.decompose_for_export(ops.layer_forward, _in_aten)
