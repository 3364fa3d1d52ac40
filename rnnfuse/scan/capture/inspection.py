"""Finds a step that asks about its tensors as Python objects.

A step is captured once, on stand-ins. In the loop, a tensor's identity, strides, attributes and
place in autograd's graph can differ from step to step, so an answer cannot be compiled in.
"""

from typing import Any

import torch

from rnnfuse.runtime.reporting import LIBRARIES
from rnnfuse.scan.unfusable import Origin, Unfusable
from rnnfuse.torch_private import Instruction

_ABOUT_MEMORY = {"stride", "is_contiguous", "storage_offset", "data_ptr", "_base", "_is_view"}
_ABOUT_AUTOGRAD = {"requires_grad", "grad_fn", "is_leaf", "grad", "retains_grad", "_version"}


class Inspections:
    """Watches a capture, and keeps a refusal for the first such question."""

    def __init__(self) -> None:
        self.refusal: Unfusable | None = None

    def __call__(self, instruction: Instruction) -> None:
        file = instruction.code.co_filename
        if self.refusal or file.startswith(LIBRARIES):
            return
        if question := _question(instruction):
            self.refusal = Unfusable(
                f"the step asks for {question}, which can change from step to step",
                "Ask outside the step.",
                Origin("", file, instruction.line),
            )


def _question(instruction: Instruction) -> str | None:
    opname, argument, stack = instruction.opname, instruction.argument, instruction.stack
    if opname in ("LOAD_ATTR", "LOAD_METHOD") and _is_computed(stack[-1]):
        return _attribute(argument, instruction)
    if opname == "IS_OP":
        left, right = stack[-2:]
        if left is not right and left.is_tensor() and right.is_tensor():
            return "a tensor's identity" if _is_computed(left) or _is_computed(right) else None
    if opname in ("CALL", "CALL_FUNCTION") and argument in (2, 3):
        tensor, name = stack[-argument:][:2]
        callees = stack[-argument - 2 : -argument]  # Python may keep a null on either side of it
        if _is_computed(tensor) and any(map(_looks_up_by_name, callees)):
            return _attribute(name.as_python_constant(), instruction)
    return None


def _attribute(name: str, instruction: Instruction) -> str | None:
    # A Function's forward asks only so as to save less when there will be no backward.
    is_harmless = name == "requires_grad" and instruction.is_in_subgraph
    differs = name in _ABOUT_MEMORY | _ABOUT_AUTOGRAD or not hasattr(torch.Tensor, name)
    return f"a tensor's `{name}`" if differs and not is_harmless else None


def _is_computed(variable: Any) -> bool:
    """A weight has a source, and guards. The step's state and input are views, with neither."""
    return bool(variable is not None and variable.source is None and variable.is_tensor())


def _looks_up_by_name(variable: Any) -> bool:
    if variable is None:
        return False
    is_builtin = type(variable.realize()).__name__.endswith("BuiltinVariable")
    return is_builtin and variable.as_python_constant() in (getattr, hasattr)
