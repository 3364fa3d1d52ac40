"""What a caller passes to `scan`, and what a step returns, checked and flattened."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnfuse.runtime.checks import describe
from rnnfuse.runtime.inputs import Lengths, read_lengths
from rnnfuse.torch_private import tree_flatten, tree_unflatten

Leaf = Tensor | float | None
_NUMBERS = (bool, int, float)


class Pytree:
    """A tensor, or tuples, lists and dicts of them. It may also hold `None` and Python numbers."""

    def __init__(self, pytree: object, what: str) -> None:
        self.leaves: list[Leaf]
        self.spec: Any  # `Tensor`, `tuple` for a flat one, or else a pytree's
        if isinstance(pytree, Tensor):
            self.leaves, self.spec = [pytree], Tensor
        elif type(pytree) is tuple and all(isinstance(leaf, Tensor) for leaf in pytree):
            self.leaves, self.spec = list(pytree), tuple
        else:
            self.leaves, self.spec = tree_flatten(pytree)
            for leaf in self.leaves:
                if not (leaf is None or isinstance(leaf, (Tensor, *_NUMBERS))):
                    raise TypeError(
                        f"{what} must be a tensor or a pytree of them, got {describe(leaf)}"
                    )
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    @property
    def structure(self) -> Hashable:
        if self.spec is Tensor or self.spec is tuple:
            return self.spec, len(self.leaves)
        return repr(self.spec), *[leaf is None for leaf in self.leaves]

    @property
    def has_numbers(self) -> bool:
        return any(isinstance(leaf, _NUMBERS) for leaf in self.leaves)

    def holding(self, tensors: Sequence[Tensor]) -> Any:
        """A pytree like this one, with other tensors in it."""
        if self.spec is Tensor:
            return tensors[0]
        if self.spec is tuple:
            return tuple(tensors)
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        return tree_unflatten(leaves, self.spec)

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Pytree":
        return Pytree(self.holding(tensors), "a pytree")

    def matched(self, pytree: Any, what: str, like: str) -> list[Any]:
        """What another pytree has at each of this one's leaves. Tensors must keep their shapes."""
        if self.spec is Tensor:
            parts = [pytree]
        elif (
            self.spec is tuple and type(pytree) in (tuple, list) and len(pytree) == len(self.leaves)
        ):
            parts = list(pytree)
        else:
            spec = tree_flatten(tuple(self.leaves))[1] if self.spec is tuple else self.spec
            try:
                parts = spec.flatten_up_to(pytree)
            except ValueError as error:
                raise ValueError(f"{what} must have the structure of {like}: {error}") from None
        for part, leaf in zip(parts, self.leaves):  # noqa: B905 (equal, and this is in the loop)
            if isinstance(leaf, Tensor) and (
                not isinstance(part, Tensor) or part.shape != leaf.shape
            ):
                raise ValueError(f"{what} has {describe(part)} where {like} has {describe(leaf)}")
        return parts

    def following(self, state: object) -> "Pytree":
        """The state after this one. A number or `None` may have turned into anything."""
        parts = self.matched(state, "the step's new state", "init")
        if len(self.tensors) < len(self.leaves):
            return Pytree(tree_unflatten(parts, self.spec), "the step's new state")
        following = Pytree.__new__(Pytree)
        following.spec, following.leaves, following.tensors = self.spec, parts, parts
        return following


def split_result(result: object) -> tuple[object, object]:
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise TypeError(f"the step must return a pair (state, output), got {describe(result)}")
    return result[0], result[1]


class Arguments:
    """One call. `inputs` are the tensors of `xs` with time first, whatever the caller's order."""

    def __init__(
        self,
        init: object,
        xs: object,
        *,
        reverse: bool = False,
        dim: int = 0,
        length: int | None = None,
        lengths: Lengths | None = None,
    ) -> None:
        self.init, self.xs = Pytree(init, "init"), Pytree(xs, "xs")
        self.reverse, self.dim = reverse, dim
        self._whole: Arguments | None = None  # the call that this is a window of
        inputs = self.xs.tensors
        self.inputs = [_time_first(x, dim) for x in inputs] if dim else inputs
        self.steps = self._read_steps(length)
        tensors = self.init.tensors or inputs
        self.device = tensors[0].device if tensors else torch.get_default_device()
        if self.device.type == "cpu" and len(tensors) > 1 and not tensors[0].dim():
            self.device = max(tensors, key=Tensor.dim).device  # a counter may stay on the CPU
        self.lengths = None if lengths is None else self._read_lengths(lengths)

    def _read_steps(self, length: int | None) -> int:
        if len(self.inputs) < len(self.xs.leaves) and self.xs.has_numbers:
            raise TypeError("xs must be a tensor or a pytree of them, got a Python number")
        if length is not None:
            if isinstance(length, bool) or not isinstance(length, (int, torch.SymInt, Tensor)):
                raise TypeError(f"length must be an integer, got {describe(length)}")
            if length < 0:
                raise ValueError(f"length must not be negative, got {length}")
        elif not self.inputs:
            raise ValueError("xs holds no tensor, so pass the number of steps as `length=`")
        steps = length
        for x in self.inputs:
            if not x.dim() or (steps is not None and x.shape[0] != steps):
                asked = "" if length is None else f" of length={length}"
                raise ValueError(
                    f"each tensor of xs must have one length of time{asked} at dim={self.dim}, "
                    f"got {_shapes(self.xs.tensors)}"
                )
            steps = x.shape[0]
        assert steps is not None
        return steps

    def _read_lengths(self, lengths: Lengths) -> Tensor:
        batched = [part for part in self.init.tensors if part.dim()]
        if not batched or any(part.shape[0] != batched[0].shape[0] for part in batched):
            raise ValueError(
                "with lengths, each tensor of init must be [batch, ...] or a scalar, "
                f"got {_shapes(self.init.tensors)}"
            )
        size = batched[0].shape[0]
        if any(x.dim() > 1 and x.shape[1] != size and x.shape[1] != 1 for x in self.inputs):
            raise ValueError(
                f"with lengths, each step of xs must be a scalar or have init's batch of {size} "
                f"first, got {_shapes(self.xs.tensors)} with time at dim={self.dim}"
            )
        return read_lengths(lengths, self.steps, size, self.device)

    def flattened(self, states: Sequence[Tensor], inputs: Sequence[Tensor]) -> "Arguments":
        """This call for a step whose state and input are tuples of these tensors."""
        other = copy.copy(self)
        other.init, other.xs = Pytree(tuple(states), "init"), Pytree(tuple(inputs), "xs")
        other.inputs, other._whole = list(inputs), None
        return other

    def window(self, init: Pytree, times: slice) -> "Arguments":
        """This call over some of its times, from another state."""
        other = copy.copy(self)
        other.init, other.steps = init, times.stop - times.start
        other.inputs, other._whole = [x[times] for x in self.inputs], self._whole or self
        if self.lengths is not None:
            other.lengths = (self.lengths - times.start).clamp(0, other.steps)
        return other

    @property
    def active(self) -> Tensor:
        """Booleans `[time, batch]`, if there are lengths."""
        assert self.lengths is not None
        return torch.arange(self.steps, device=self.device)[:, None] < self.lengths

    def filled_inputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """`filled`, from the whole call's inputs: a window of time may hold no real step."""
        whole = self._whole or self
        pairs = zip(inputs, whole.inputs, strict=True)
        return [self._filled(x, source, whole.lengths) for x, source in pairs]

    def filled(self, sequence: Tensor) -> Tensor:
        """The sequence with a real step's values in its padding.

        Zeros would not do: what a step makes of them may be infinite, and reach a gradient as NaN.
        """
        return self._filled(sequence, sequence, self.lengths)

    def _filled(self, sequence: Tensor, source: Tensor, lengths: Tensor | None) -> Tensor:
        if lengths is None or sequence.shape[1:2] != lengths.shape or not sequence.numel():
            return sequence
        real = source[0].detach().index_select(0, lengths.argmax()[None])
        real = real.masked_fill((lengths.max() == 0) | ~real.isfinite(), 1)
        return torch.where(along(self.active, sequence), sequence, real)

    def masked(self, output: Tensor) -> Tensor:
        """The output with zeros in its padding."""
        if self.lengths is None:
            return output
        if output.shape[1:2] != self.lengths.shape:
            shape = list(output.shape[1:])
            raise ValueError(f"with lengths, each output must be [batch, ...], got {shape}")
        return output.masked_fill(~along(self.active, output), 0)


def time_at(output: Tensor, dim: int) -> Tensor:
    """From time first to the caller's order. An output with too few axes has time last."""
    return output.movedim(0, max(min(dim, output.dim() - 1), -output.dim()))


def along(mask: Tensor, like: Tensor) -> Tensor:
    """A mask of the leading dimensions, ready to broadcast."""
    return mask.reshape(*mask.shape, *[1] * (like.dim() - mask.dim()))


def _time_first(x: Tensor, dim: int) -> Tensor:
    if x.dim() <= 1:  # one number for each time
        return x
    if not -x.dim() <= dim < x.dim():
        raise ValueError(f"dim={dim} is out of range for xs, which has {describe(x)}")
    return x.movedim(dim, 0)


def _shapes(tensors: list[Tensor]) -> str:
    return ", ".join(str(list(tensor.shape)) for tensor in tensors) or "no tensor"
