"""The type of a Function's `ctx`. Each Function extends it with the attributes that it sets."""

from typing import Protocol, TypeVar

from torch import Tensor

Saved = TypeVar("Saved", bound=Tensor | None)


class Context(Protocol[Saved]):
    saved_tensors: tuple[Saved, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Saved) -> None: ...

    def mark_non_differentiable(self, *outputs: Tensor) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...
