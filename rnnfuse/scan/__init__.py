"""`scan`: a recurrence written as one step of PyTorch, run in fused kernels.

    arguments, loop   a call's checks, and the plain loop that defines its result
    capture/          Dynamo and AOTAutograd turn the step into a `graph.Graph`
    compiler/         that graph becomes the source of a kernel
    runtime/          finds a call's program, checks it once, and runs it or falls back
    export            the loop in the forms that exporters keep as a loop

docs/internals/scan.md follows one small step through them.
"""

from typing import Any

import torch

from rnnfuse import torch_private
from rnnfuse.runtime.inputs import Lengths
from rnnfuse.scan import export, loop
from rnnfuse.scan.arguments import Arguments, time_at
from rnnfuse.scan.loop import Step
from rnnfuse.scan.runtime import dispatch, fallback


def scan(
    step: Step,
    init: object,
    xs: object = None,
    *,
    length: int | None = None,
    dim: int = 0,
    reverse: bool = False,
    batch_first: bool = False,
    lengths: Lengths | None = None,
    recompute: bool = False,
) -> tuple[Any, Any]:
    """Run a step along time, in fused kernels. The result is that of this loop:

        state, ys = init, []
        for x in xs:
            state, y = step(state, x)
            ys.append(y)
        return state, torch.stack(ys)

    Gradients reach `init`, `xs` and every tensor that the step uses. A step that cannot be fused
    runs as that loop, with a warning that says why.

    Args:
        step: any callable. Its state, input and output are tensors or pytrees of them.
        init: the first state. Each tensor keeps its shape from step to step.
        xs: the inputs, or `None`.
        length: the number of steps, if `xs` is `None`.
        dim: the axis of time in `xs` and `ys`.
        reverse: whether to run from the last time to the first. `ys` keeps the order of `xs`.
        batch_first: the same as `dim=1`.
        lengths: how many steps each sequence has. Its outputs are zero after those. States,
            inputs and outputs then have the batch as their first axis.
        recompute: whether backward recomputes the steps, which saves memory.
    """
    if not callable(step):
        raise TypeError(f"the step must be callable, got {type(step).__name__}")
    if type(dim) is not int:
        raise TypeError(f"dim must be an integer, got {type(dim).__name__}")
    if batch_first and dim not in (0, 1):
        raise ValueError(f"batch_first means dim=1, and cannot be given with dim={dim}")
    dim = 1 if batch_first else dim
    is_plain = torch_private.is_plain_mode()
    if not is_plain and torch.compiler.is_compiling() and torch_private.may_break_graph():
        options = {"length": length, "dim": dim, "reverse": reverse, "lengths": lengths}
        return torch.compiler.disable(scan)(step, init, xs, recompute=recompute, **options)

    given = Arguments(init, xs, reverse=bool(reverse), dim=dim, length=length, lengths=lengths)
    if is_plain:
        scanned = dispatch.run(step, given, bool(recompute))
    elif torch_private.is_exporting() or torch_private.is_tracing():
        scanned = export.run(step, given)
    else:
        fallback.report_transform()
        scanned = loop.run(step, given)
    outputs = [time_at(y, dim) for y in scanned.outputs] if dim else scanned.outputs
    return scanned.state.holding(scanned.final), scanned.ys.holding(outputs)
