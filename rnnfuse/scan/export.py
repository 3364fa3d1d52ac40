"""`scan` while an exporter or `torch.jit.trace` records it: a loop whose length stays free.

Such a file holds PyTorch's or ONNX's own operators, and no kernel of rnnfuse.
"""

import linecache
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from rnnfuse import torch_private
from rnnfuse.backends import selection
from rnnfuse.runtime import reporting
from rnnfuse.scan import loop
from rnnfuse.scan.arguments import Arguments, Pytree, split_result
from rnnfuse.scan.capture import dynamo
from rnnfuse.scan.compiler.rewrites import gru_gates, lstm_gates
from rnnfuse.scan.loop import Scanned, Step
from rnnfuse.scan.unfusable import Unfusable

Tensors = list[Tensor]


def run(step: Step, given: Arguments) -> Scanned:
    selection.refuse_forced("a traced or exported model holds PyTorch's own operators")
    try:
        with selection.forcing(selection.REFERENCE):
            return _traced(step, given) if torch_private.is_tracing() else _exported(step, given)
    except Unfusable as refusal:
        message = refusal.message(dynamo.origin_of(step), "so the trace would fix its length")
    if torch.onnx.is_in_onnx_export():  # the file might declare a length that then fails
        raise NotImplementedError(message)
    reporting.warn(message)
    with selection.forcing(selection.REFERENCE):
        return loop.run(step, given)


def _sequences(given: Arguments) -> Tensors:
    """The inputs in the order of the loop, and last whether each sequence is active."""
    sequences = [given.filled(x) for x in given.inputs]
    if given.lengths is not None:
        sequences.append(given.active)
    elif not sequences:
        sequences.append(torch.ones(given.steps, dtype=torch.bool, device=given.device))
    return [x.flip(0) for x in sequences] if given.reverse else sequences


def _finished(given: Arguments, final: Tensors, ys: Pytree, outputs: Tensors) -> Scanned:
    outputs = [given.masked(y.flip(0) if given.reverse else y) for y in outputs]
    return Scanned(given.init, final, ys, outputs)


def _flat(step: Step, given: Arguments) -> Callable[[Tensors, Tensors], tuple[Tensors, object]]:
    """The step on lists of tensors. Its results are contiguous and share no memory."""
    init, xs, count, has_lengths = (
        given.init,
        given.xs,
        len(given.inputs),
        given.lengths is not None,
    )
    if init.has_numbers:
        raise TypeError("to be exported, init must hold tensors and not Python numbers")

    def flat_step(states: Tensors, inputs: Tensors) -> "tuple[Tensors, object]":
        stepped, y = split_result(step(init.holding(states), xs.holding(inputs[:count])))
        following = Pytree(stepped, "the step's new state").tensors
        if init.spec not in (Tensor, tuple):  # a dict may have come back in another order
            following = init.following(stepped).tensors
        if has_lengths:
            following = loop.kept_where_ended(inputs[-1], following, states)
        return list(map(_copy, following)), torch_private.tree_map_only(Tensor, _copy, y)

    return flat_step


def _exported(step: Step, given: Arguments) -> Scanned:
    """As PyTorch's own `scan` operator, which ONNX has too."""
    states, sequences = list(map(_copy, given.init.tensors)), list(map(_copy, _sequences(given)))
    flat_step = _flat(step, given)
    if torch.compiler.is_dynamo_compiling():
        with torch.no_grad():  # for the reason that `_DetachedForOnnx` gives
            final, ys = torch_private.scan_function()(flat_step, states, sequences)
    else:
        try:
            with torch_private.allowing_stock_layers(), _DetachedForOnnx():
                final, ys = torch_private.scan_function()(flat_step, states, sequences)
        except RuntimeError:
            if not isinstance(given.steps, int):
                raise
            return loop.run(step, given)  # at a fixed length, unrolling is right too
    pytree = Pytree(ys, "the step's output")
    return _finished(given, list(final), pytree, pytree.tensors)


class _DetachedForOnnx(TorchFunctionMode):
    """Or PyTorch would also derive a backward loop, which fails on a dynamic batch."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        is_scan = not torch.compiler.is_dynamo_compiling() and func is torch_private.scan_operator()
        if is_scan and torch.onnx.is_in_onnx_export():
            args, kwargs = torch_private.tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        return func(*args, **(kwargs or {}))


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _traced(step: Step, given: Arguments) -> Scanned:
    """As a TorchScript loop around the traced step.

    Dynamo shows that one trace holds for every step, and finds the tensors that the step uses.
    Raises `Unfusable` where it cannot.
    """
    if given.init.has_numbers:
        raise Unfusable("the state holds a Python number", "Make it a tensor.")
    with torch_private.untraced():
        captured, arguments = dynamo.captured(step, given)

    states, sequences, flat_step = given.init.tensors, _sequences(given), _flat(step, given)
    # A list of tensors may not be empty.
    weights = [arguments[place] for place in captured.tensor_arguments()] or sequences[:1]

    def with_weights(states: Tensors, inputs: Tensors, passed: Tensors) -> tuple[Tensor, ...]:
        with _PassingWeights(dict(zip(map(id, weights), passed, strict=True))):
            following, y = flat_step(states, inputs)
        return *following, *Pytree(y, "the step's output").tensors

    with torch_private.untraced(), torch.no_grad(), torch.random.fork_rng():
        example = states, [x[0] for x in sequences], weights
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the caller has had PyTorch's notices on TorchScript
            traced = torch_private.trace(
                with_weights, torch_private.tree_map_only(Tensor, _copy, example)
            )
            scripted = _script_loop(traced, *map(len, (*example, captured.ys.tensors)))
    results = list(scripted(*states, *sequences, *weights))
    return _finished(given, results[: len(states)], captured.ys, results[len(states) :])


class _PassingWeights(TorchFunctionMode):
    """Puts the traced function's arguments in place of the tensors that the step has closed over.

    It also spells out the operators for which the older ONNX exporter needs sizes that it does not
    know within a loop.
    """

    def __init__(self, passed: dict[int, Tensor]) -> None:
        super().__init__()
        self._passed = passed

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Any = None,
    ) -> object:
        def passed(tensor: Tensor) -> Tensor:
            return self._passed.get(id(tensor), tensor)

        args, kwargs = torch_private.tree_map_only(Tensor, passed, (args, kwargs or {}))
        if func not in (torch.lstm_cell, torch.gru_cell):
            return func(*args, **kwargs)
        x, state, weight_x, weight_h, *biases = args
        if func is torch.gru_cell:
            return gru_gates(linear(x, weight_x), linear(state, weight_h), state, *biases)[0]
        h, c = state
        return lstm_gates(linear(x, weight_x), linear(h, weight_h), c, *biases)[:2]


def _script_loop(
    step: Callable[..., tuple[Tensor, ...]], states: int, inputs: int, weights: int, outputs: int
) -> Callable[..., tuple[Tensor, ...]]:
    """ONNX wants each tensor of a loop in a variable of its own, so the source is generated."""
    h, x, w, y = (
        [f"{letter}{k}" for k in range(count)]
        for letter, count in zip("hxwy", (states, inputs, weights, outputs), strict=True)
    )
    now = [f"{name}[t]" for name in x]
    arguments = ", ".join(f"[{', '.join(names)}]" for names in (h, now, w))
    lines = [
        f"def loop({', '.join(h + x + w)}):",
        *(f"    {name}s = []" for name in y),
        "    for t in range(x0.size(0)):",
        f"        {', '.join(h + y)}, = step({arguments})",
        *(f"        {name}s.append({name})" for name in y),
        f"    return ({', '.join(h + [f'torch.stack({name}s)' for name in y])},)",
    ]
    source = "\n".join(lines) + "\n"
    path = f"<rnnfuse loop {states} {inputs} {weights} {outputs}>"
    linecache.cache[path] = len(source), None, source.splitlines(True), path  # TorchScript reads it
    names: dict[str, Any] = {"__name__": __name__, "step": step, "torch": torch}
    exec(compile(source, path, "exec"), names)
    return torch_private.script(names["loop"])
