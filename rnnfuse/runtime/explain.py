"""Says which kernel a call would run, without running it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rnnfuse.backends import selection
from rnnfuse.layer import Layer, Results
from rnnfuse.runtime import sandbox

_NOTHING = "No rnnfuse kernel would run: this call uses only PyTorch's own operators."


def explain(module: Callable[..., Any], *args: Any, **kwargs: Any) -> str:
    """A line for each fused layer that `module(*args, **kwargs)` would run: the kernel, and why.

    The module is called with zeros in place of those layers' results. It, the arguments and the
    random generators are left as they were. It may also be a function, such as `rnnfuse.scan`.
    """
    notes = _Notes()
    given = nn.ModuleList(arg for arg in args if isinstance(arg, nn.Module))
    owner = module if isinstance(module, nn.Module) else given
    disposable = sandbox.disposable(owner, (args, kwargs))
    with disposable as model, selection.standing_in(notes), torch.no_grad():
        called = module if owner is given else model
        called(*sandbox.scratch_copy(args), **sandbox.scratch_copy(kwargs))
    return "\n".join(notes.lines) or _NOTHING


class _Notes:
    def __init__(self) -> None:
        self.lines: dict[str, None] = {}

    def note(self, line: str) -> None:
        self.lines[line] = None

    def run(self, layer: Layer, reason: str | None) -> Results:
        self.note(f"{_call(layer)}: {_kernel(layer, reason)}")
        x = layer.x
        sequences = [x.new_zeros(len(x), layer.directions * w) for w in layer.sequence_widths]
        return Results(sequences, [torch.zeros_like(state) for state in layer.initial])


def _call(layer: Layer) -> str:
    x, batch = layer.x, layer.batch
    precision = "TF32" if layer.tf32 else str(x.dtype).removeprefix("torch.")
    both = ", both directions" if layer.directions == 2 else ""
    return (
        f"{layer.cell.name} {x.shape[1]} -> {layer.hidden}{both}, "
        f"{batch.steps} steps x batch {batch.size}, {precision} on {x.device}"
    )


def _kernel(layer: Layer, reason: str | None) -> str:
    name, forced = selection.choose(layer.x), selection.current.forced
    why = (
        f'forced by rnnfuse.backend("{name}")'
        if forced
        else f"the default on {layer.x.device.type}"
    )
    reason = reason or ("the batch is empty" if layer.batch.size == 0 else None)
    if reason or name == selection.REFERENCE:
        return f"reference, the eager loop ({reason or why})"
    return f"{selection.get(name).explain(layer)} ({why})"
