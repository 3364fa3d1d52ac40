"""The two operators, `rnnfuse::layer_forward` and `rnnfuse::layer_backward`.

Forward returns the results and then the tape. Backward takes the layer's tensors, the gradients
of its results and the tape, in one list.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import set_multithreading_enabled

from rnnfuse import torch_private
from rnnfuse.backends import selection, stock
from rnnfuse.layer import (
    Backend,
    BackendUnavailable,
    Layer,
    Needs,
    NoKernelYet,
    Results,
    loop,
)
from rnnfuse.layer.tensors import PLAIN_TYPES
from rnnfuse.runtime import checks, reporting, routing
from rnnfuse.runtime.autograd import higher
from rnnfuse.runtime.autograd.signature import SCHEMA, Signature

_Run = Callable[[Layer], Results]

_library = torch.library.Library("rnnfuse", "DEF")
_library.define(
    f"layer_forward(Tensor[] tensors, {SCHEMA}) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout],
)
_library.define(
    f"layer_backward(Tensor[] tensors, bool need_x, bool need_parameters, {SCHEMA}) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout],
)
layer_forward = torch.ops.rnnfuse.layer_forward.default
layer_backward = torch.ops.rnnfuse.layer_backward.default


def _forward(tensors: Sequence[Tensor], *fields: Any) -> list[Tensor]:
    signature, tensors = Signature(*fields), _plain(tensors)
    layer = signature.layer(tensors)
    checks.check_layer(layer, signature.autocast)
    with torch_private.without_autocast():  # the dtype was settled by the caller
        try:
            if _runs_on_stock(signature, layer):
                results, tape = stock.run_layer(layer), _empty_tape(signature, layer)
            else:
                backend = _backend(signature, layer, signature.save)
                results, tape = backend.forward(layer, signature.save)  # type: ignore[assignment]
        except BackendUnavailable as reason:
            if signature.save and isinstance(reason, NoKernelYet):
                raise  # backward might find a kernel, which would read an empty tape
            modes = routing.Modes(forced=selection.current.forced)
            route = routing.fall_back_to_loop(str(reason), layer.batch, modes, widened=True)
            reporting.report(layer.cell.name, route, layer.x)
            parts = _flat(loop.run_widened, signature, *tensors)
            tape = _empty_tape(signature, layer)
            return [part.clone(memory_format=torch.contiguous_format) for part in parts] + tape
    return [*results.sequences, *results.final, *tape]


def _backward(
    tensors: Sequence[Tensor], need_x: bool, need_parameters: bool, *fields: Any
) -> list[Tensor]:
    signature, needs, tensors = Signature(*fields), Needs(need_x, need_parameters), _plain(tensors)
    layer, inputs = signature.layer(tensors), tensors[: signature.inputs]
    grads, tape = signature.split_outputs(tensors[signature.inputs :])
    checks.check_layer(layer, signature.autocast, grads)
    checks.check_tape(tape, _empty_tape(signature, layer._replace(x=layer.x.to("meta"))))
    with torch_private.without_autocast():
        if _runs_on_stock(signature, layer):
            return _without_tape(stock.run_layer, signature, inputs, grads, needs)
        try:
            backend = _backend(signature, layer, True)
            if not signature.save:  # an exported program is being trained
                tape = backend.forward(layer, True)[1]
            x, initial, parameters = backend.backward(layer, tape, grads, needs)
        except BackendUnavailable:
            return _without_tape(loop.run_widened, signature, inputs, grads, needs)
    computed = [x, *initial, *(grad for direction in parameters for grad in direction)]
    return _unshared(computed)


def _without_tape(
    run: _Run, signature: Signature, inputs: Sequence[Tensor], grads: Results, needs: Needs
) -> list[Tensor]:
    """Backward by running forward again, under autograd."""
    wanted = [k in signature.computed(needs) for k in range(len(inputs))]
    recompute, upstream = partial(_flat, run, signature), [*grads.sequences, *grads.final]
    # A compiler's graph pool takes only what the calling thread allocates.
    with torch_private.with_autograd(), torch.no_grad(), set_multithreading_enabled(False):
        computed = higher.vjp(recompute, [part.detach() for part in inputs], wanted, upstream)
    return _unshared(computed)


def _unshared(grads: Sequence[Tensor | None]) -> list[Tensor]:
    """An operator's results may share no memory. On a GPU, parameters' gradients do."""
    results, copies, sources, seen = [], [], [], set()
    for grad in (grad.contiguous() for grad in grads if grad is not None):
        storage, result = grad.untyped_storage(), grad
        if storage.nbytes() > grad.nbytes or storage.data_ptr() in seen:
            copies.append(result := torch.empty_like(grad))
            sources.append(grad)
        seen.add(storage.data_ptr())
        results.append(result)
    if copies:
        torch_private.copy_to_each(copies, sources)
    return results


def _flat(run: _Run, signature: Signature, *tensors: Tensor) -> tuple[Tensor, ...]:
    sequences, final = run(signature.layer(tensors))
    return *sequences, *final


def _backend_name(signature: Signature, layer: Layer) -> str:
    return signature.backend if signature.save else selection.choose(layer.x)


def _runs_on_stock(signature: Signature, layer: Layer) -> bool:
    backend = _backend_name(signature, layer)
    return routing.operator_runs_on_stock(layer, backend, signature.recompute)


def _plain(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A subclass has had its say by now."""
    return [t if type(t) in PLAIN_TYPES else Tensor.as_subclass(t, Tensor) for t in tensors]


def _backend(signature: Signature, layer: Layer, save: bool) -> Backend:
    name = _backend_name(signature, layer)
    if name == selection.REFERENCE:
        raise BackendUnavailable(selection.why_no_kernel(layer.x))
    return selection.get(name, signature.recompute and save)


def _empty_tape(signature: Signature, layer: Layer) -> list[Tensor]:
    taped = signature.save and signature.backend != selection.STOCK
    return _backend(signature, layer, True).empty_tape(layer) if taped else []


def _fake_forward(tensors: Sequence[Tensor], *fields: Any) -> list[Tensor]:
    signature = Signature(*fields)
    layer = signature.layer(tensors)
    x = layer.x
    return [
        *(x.new_empty(x.shape[0], layer.directions * width) for width in layer.sequence_widths),
        *(state.new_empty(state.shape) for state in layer.initial),
        *_empty_tape(signature, layer),
    ]


def _fake_backward(
    tensors: Sequence[Tensor], need_x: bool, need_parameters: bool, *fields: Any
) -> list[Tensor]:
    computed = Signature(*fields).computed(Needs(need_x, need_parameters))
    return [tensors[position].new_empty(tensors[position].shape) for position in computed]


_library.impl("layer_forward", _forward, "CompositeExplicitAutograd")
_library.impl("layer_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(layer_forward, _fake_forward, lib=_library)
torch.library.register_fake(layer_backward, _fake_backward, lib=_library)
