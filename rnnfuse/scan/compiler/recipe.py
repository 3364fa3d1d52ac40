"""Both passes of an elementwise operator, as a list of the primitives in `expressions.py`.

A recipe is plain data, so it can be kept on disk and sent to another process.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from rnnfuse.scan.compiler.expressions import SELECTIONS, Value

T = TypeVar("T")  # what a recipe is followed on: values, numbers or tensors

_COMPARISONS = dict(zip(SELECTIONS, (torch.lt, torch.le, torch.eq), strict=True))
# Other primitives are polynomials. The last three go to the C library, a lane at a time.
_WORK = {
    **dict.fromkeys(("add", "sub", "mul", "abs", "floor", "round", "to_float", *SELECTIONS), 1),
    **dict.fromkeys(("div", "sqrt"), 5),
    **dict.fromkeys(("pow", "atan", "fmod"), 200),
}


class Instruction(NamedTuple):
    op: str
    args: list[int]
    number: str | None  # if `op` is "number"


class Recipe(NamedTuple):
    """Values go by number: the result's gradient, the operands, and one for each instruction."""

    instructions: list[Instruction]
    result: int
    grads: list[int | None]  # of each operand

    def forward(self, operands: Sequence[Value]) -> Value:
        pool = operands[0].pool
        return self._follow([operands[0], *operands], pool.lift, pool.compute, False)[self.result]

    def backward(self, operands: Sequence[Value], grad: Value) -> list[Value | None]:
        values = self._follow([grad, *operands], grad.pool.lift, grad.pool.compute, True)
        return [None if k is None else values[k] for k in self.grads]

    def __call__(self, *operands: Tensor) -> Tensor:
        """In PyTorch, on floating tensors of one shape. It can be differentiated once."""
        return _InPyTorch.apply(self, *operands)

    def forward_work(self) -> int:
        """In vector instructions, roughly."""
        count = max(self.result - len(self.grads), 0)
        return sum(work_of(op) for op, _, number in self.instructions[:count] if not number)

    def keeps_zero_gradient(self) -> bool:
        """Whether backward gives zeros for zeros. Kernels run it where the loop would skip it."""

        def fold(op: str, *args: float | None) -> float | None:
            if op in SELECTIONS and None in args[:2]:
                return args[2] if args[2] == args[3] else None
            if op in SELECTIONS:
                return args[2] if _COMPARISONS[op](*map(torch.tensor, args[:2])) else args[3]
            if None not in args:
                return float(_compute(op, *map(torch.tensor, args)))
            return 0.0 if (op == "mul" and 0 in args) or (op == "div" and args[0] == 0) else None

        values = self._follow([0.0, *[None] * len(self.grads)], float, fold, True)
        return all(k is None or values[k] == 0 for k in self.grads)

    def _follow(
        self,
        values: list[T],
        lift: Callable[[str], T],
        compute: Callable[..., T],
        both_passes: bool,
    ) -> list[T]:
        count = None if both_passes else max(self.result + 1 - len(values), 0)
        for op, args, number in self.instructions[:count]:
            values.append(lift(number) if number else compute(op, *(values[k] for k in args)))
        return values

    def _in_pytorch(self, tensors: list[Tensor], both_passes: bool) -> list[Tensor]:
        def lift(number: str) -> Tensor:
            return torch.full_like(tensors[0], float(number))

        return self._follow(tensors, lift, _compute, both_passes)


def work_of(primitive: str) -> int:
    """In vector instructions, roughly."""
    return _WORK.get(primitive, 15)


def _compute(op: str, *args: Tensor) -> Tensor:
    if op in _COMPARISONS:
        return torch.where(_COMPARISONS[op](args[0], args[1]), args[2], args[3])
    return getattr(torch, op)(*args)


class _Context(Protocol):
    recipe: Recipe
    saved_tensors: tuple[Tensor, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...


class _InPyTorch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, recipe: Recipe, *operands: Tensor) -> Tensor:
        ctx.recipe = recipe
        ctx.save_for_backward(*operands)
        return recipe._in_pytorch([operands[0], *operands], False)[recipe.result].clone()

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        values = ctx.recipe._in_pytorch([grad, *ctx.saved_tensors], True)
        return None, *(None if k is None else values[k] for k in ctx.recipe.grads)
