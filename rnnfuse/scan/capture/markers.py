"""What has to survive AOTAutograd's trace, which sees only ATen operators, below autograd.

Three operators stand for what autograd treats specially: a value without its gradient, a gradient
without its value, and a custom Function. They exist only on fake tensors. An annotation keeps each
operator's line of source.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
import torch.fx.traceback
from torch import Tensor, fx

from rnnfuse.scan.unfusable import Origin, Unfusable


@cache
def _library() -> torch.library.Library:
    library = torch.library.Library("rnnfuse_capture", "DEF")
    library.define("stop_gradient(Tensor x) -> Tensor")
    library.define("gradient_only(Tensor x) -> Tensor")
    library.define("opaque(int key, Tensor[] operands, Tensor[] like) -> Tensor[]")
    library.impl("stop_gradient", torch.empty_like, "Meta")
    library.impl("gradient_only", torch.empty_like, "Meta")
    library.impl("opaque", lambda key, operands, like: list(map(torch.empty_like, like)), "Meta")
    return library


def stop_gradient() -> Callable[[Tensor], Tensor]:
    """The operator for a copy of a tensor through which no gradient passes."""
    _library()
    return torch.ops.rnnfuse_capture.stop_gradient.default


def gradient_only() -> Callable[[Tensor], Tensor]:
    """The operator for `x - x.detach()`, which is zero also where `x` is infinite."""
    _library()
    return torch.ops.rnnfuse_capture.gradient_only.default


def opaque() -> Callable[[int, list[Tensor], list[Tensor]], list[Tensor]]:
    """The operator for a `CustomFunction`. Its results are like the tensors in `like`."""
    _library()
    return torch.ops.rnnfuse_capture.opaque.default


@contextmanager
def originating(origin: Origin | None) -> Iterator[None]:
    with torch.fx.traceback.annotate({"rnnfuse_origin": origin}):
        yield


def origin_of(node: fx.Node) -> Origin | None:
    return node.meta.get("custom", {}).get("rnnfuse_origin")


def write_refusal(origin: Origin | None) -> Unfusable:
    writer = f"`{origin.operation}`" if origin else "the step"
    problem = f"{writer} changes a tensor that the step did not make"
    return Unfusable(problem, "Compute a new tensor, and carry it in the state.", origin)
