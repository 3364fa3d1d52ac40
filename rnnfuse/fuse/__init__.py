"""`fuse`: a hand-written loop over time runs through `scan`, with no edit.

Once for each function:

    classes, functions   find the methods and helpers that have loops
    source, names, site  read their source, and what each loop's syntax says
    rewrite              makes each loop take turns with a `loop.Run`

At each run of a loop:

    loop                 takes turns with the function, and leaves it the steps that cannot fuse
    iterables            what the loop goes over
    translate            its body as a step (with `expressions` and `indexing`), kept as a `plan`
    formulas, scope      what can be looked up and worked out ahead of the steps
    attempt              one call of `scan`: `state` and `sequences` go in, and `gathered` comes out
    traced               the part of the step that Dynamo traces around the body
    snapshot             finds the state that lives in attributes and containers
    sharing, aliases     keep which values share memory as it was
    report               the warning, and the lines of `explain`
"""

from types import FunctionType, MethodType
from typing import Any, TypeVar

from torch import nn

from rnnfuse import convert
from rnnfuse.fuse import classes
from rnnfuse.fuse.source import NoSource

Target = TypeVar("Target")

_NO_LOOP = "it has no `for` loop to fuse"


def fuse(target: Target) -> Target:
    """Run the `for` loops over time of a module or a function in fused kernels.

        model = rnnfuse.fuse(model)  # in place, with its children

        @rnnfuse.fuse
        def filtered(signal): ...

    The result is what the loops gave before. One that cannot be fused runs as it was written, and a
    long one then warns once. `explain` lists them all. A module also gets what `accelerate` gives,
    and `restore` undoes both.
    """
    if isinstance(target, nn.Module):
        convert.warn_left_alone("fuse", _fuse_modules(target))
        return target
    function: Any = target.__func__ if isinstance(target, MethodType) else target
    if not isinstance(function, (FunctionType, staticmethod, classmethod)):
        raise TypeError(f"expected a torch.nn.Module or a function, got a {type(target).__name__}")
    try:
        fused, reason = classes.fused_member(function), _NO_LOOP
    except NoSource as error:
        fused, reason = None, str(error)
    if fused is None:
        convert.warn_left_alone("fuse", {function.__qualname__: reason})
        return target
    return MethodType(fused, target.__self__) if isinstance(target, MethodType) else fused  # type: ignore[return-value]


def _fuse_modules(model: nn.Module) -> dict[str, str]:
    """Returns what it left alone, with the reasons."""
    left = convert.convert_layers(model)
    has_gained = convert.has_our_layers(model)
    for name, module in model.named_modules(prefix="model"):
        has_loops, methods = classes.fuse_class(module)
        has_gained |= has_loops
        if has_loops:  # such as a subclass of `nn.LSTM` with a loop of its own
            left.pop(name, None)
        left |= methods
    return left if has_gained or left else {"model": f"{_NO_LOOP}, and no recurrent layer"}
