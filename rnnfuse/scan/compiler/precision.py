"""The one floating type that a kernel computes in."""

import torch

from rnnfuse.scan.compiler.pointwise import computing_type
from rnnfuse.scan.graph import VIEWS, Node, Varies

_ONE_DTYPE = "Keep the step in one dtype."


class Precision:
    """float64 if the step is, and otherwise float32, also for a 16-bit step."""

    def __init__(self, narrowest: int, device: torch.device) -> None:
        """`narrowest` is the size in bytes of the least precise type that the caller chose."""
        self.dtype, self.device = torch.float32, device
        self._narrowest, self._seen = narrowest, set[torch.dtype]()

    def note(self, node: Node) -> None:
        """Of a node that the kernel computes. Raises if it would then give other values."""
        # A tuple's dtype is only a placeholder, so it must not count for an integer part of it.
        if node.is_tuple or (node.name == "getitem" and not node.dtype.is_floating_point):
            return
        if node.device != self.device:
            problem = f"is on {node.device}, and the state on {self.device}"
            raise node.refusal(problem, "Keep the step on one device.")
        if node.name == "_to_copy" and node.dtype.is_floating_point:
            source = node.args[0].dtype
            kept = min(source.itemsize, self._narrowest)
            if source.is_floating_point and node.dtype.itemsize < kept:
                raise node.refusal(f"rounds to {node.dtype}", _ONE_DTYPE)
        if node.name in VIEWS and node.varies != Varies.WITH_STATE:
            return  # it computes nothing, and is converted as it is read
        if any(part.dtype.is_floating_point for part in (node, *node.operands)):
            dtype = torch.float64 if computing_type(node) == torch.float64 else torch.float32
            if self._seen - {dtype}:
                raise node.refusal("mixes float64 with another type", _ONE_DTYPE)
            self._seen, self.dtype = {dtype}, dtype
