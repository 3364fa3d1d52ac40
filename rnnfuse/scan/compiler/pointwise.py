"""An elementwise operator or `autograd.Function`, with the derivative that autograd gives it.

Both passes are traced on their own and lowered to primitives, so no derivative is written here.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnfuse import disk_cache, torch_private
from rnnfuse.scan.capture import aten
from rnnfuse.scan.compiler.expressions import OPERATORS, Pool, Value, where
from rnnfuse.scan.compiler.recipe import Instruction, Recipe
from rnnfuse.scan.compiler.rewrites import rewritten
from rnnfuse.scan.graph import VIEWS, Node, Varies, ancestry, substitute
from rnnfuse.scan.unfusable import Unfusable

# Elementwise too, though not every release of PyTorch says so.
_UNTAGGED = (
    *("detach", "_to_copy", "masked_fill", "where", "threshold", "hardtanh", "leaky_relu", "elu"),
    *("celu", "gelu", "softplus", "hardsigmoid", "hardswish", "hardshrink", "softshrink", "mish"),
    *("_prelu_kernel", "custom_function", "gradient_only"),
)
_SAME = ("clone", "alias", "detach", "expand", "_to_copy", "reshape")
_FILLED = {"zeros": 0, "ones": 1, "zero": 0, "empty": 0}
_FILLED_WITH_LAST = ("full", "fill", "scalar_tensor")


@dataclass(frozen=True, eq=False)
class Pointwise:
    """Compared by identity: two calls of one Function may not share a backward pass."""

    recipe: Recipe
    is_linear: bool = True  # whether backward may be given its gradient in shares


@dataclass(frozen=True)
class Operand:
    """Stands for a tensor among an operator's arguments."""

    number: int


class _BothPasses(NamedTuple):
    grad: Node  # of the result
    operands: list[Node]
    result: Node
    grads: list[Node | None]  # of the operands


def is_function(node: Node) -> bool:
    return node.name == "custom_function"


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.name in _UNTAGGED


def computing_type(node: Node) -> torch.dtype:
    """The floating type that an elementwise node computes in, if it has one."""
    floating = [o for o in (node, *node.operands) if o.dtype.is_floating_point]
    if node.dtype.is_floating_point or not floating:
        return node.dtype if floating else torch.float32
    return max(floating, key=lambda o: (bool(o.shape), o.dtype.itemsize)).dtype


def of_node(node: Node) -> Pointwise:
    try:
        if is_function(node):
            return _of_function(node)
        numbers = iter(range(len(node.operands)))
        arguments = node.args, tuple(node.kwargs.items())
        args, kwargs = substitute(arguments, lambda _: Operand(next(numbers)))
        booleans = tuple(operand.dtype == torch.bool for operand in node.operands)
        return of_operator(node.target, args, kwargs, booleans, computing_type(node))
    except Unfusable as refusal:
        if is_function(node):
            raise node.refusal(f"cannot be fused: {refusal.problem}") from None
        raise node.refusal("has no fused form") from None


@lru_cache(maxsize=1024)
def of_operator(
    target: Callable[..., Tensor],
    args: tuple[object, ...],
    kwargs: tuple[tuple[str, object], ...],
    booleans: tuple[bool, ...],
    dtype: torch.dtype = torch.float32,
) -> Pointwise:
    """A trace takes tens of milliseconds, so recipes are kept on disk."""
    identity = getattr(target, "__name__", ""), str(target).partition(" at 0x")[0]
    name = f"recipe-{disk_cache.digest(identity, args, kwargs, booleans, dtype, _software())}"
    if not (stored := disk_cache.read(name)):
        examples = [
            torch.empty(2, dtype=torch.bool if b else dtype, device="cpu") for b in booleans
        ]
        operands = [Node.source("", example, Varies.WITH_STATE, True) for example in examples]
        recipe = _recipe(_trace(partial(_call, target, args, kwargs), operands))
        disk_cache.write(name, stored := json.dumps(recipe).encode())
    instructions, result, grads = json.loads(stored)
    return Pointwise(Recipe([Instruction(*each) for each in instructions], result, grads))


def has_linear_backward(node: Node) -> bool:
    """Of a custom Function, elementwise or not."""
    try:
        return not node.is_tuple and _is_linear(_trace_function(node, broadcast=False))
    except Unfusable:
        return False


def differentiated_operands(node: Node) -> list[Node]:
    """Those that get a gradient. A custom Function's backward may return `None` for some."""
    if is_function(node) and not node.is_tuple and node.requires_grad:
        with suppress(Unfusable):
            pairs = zip(node.operands, _trace_function(node, broadcast=False).grads, strict=True)
            return [operand for operand, grad in pairs if grad is not None]
    return node.operands


def _of_function(node: Node) -> Pointwise:
    if node.is_tuple:
        raise Unfusable("it returns several tensors")
    passes = _trace_function(node, broadcast=True)
    recipe, is_linear = _recipe(passes), _is_linear(passes)
    if not (is_linear or recipe.keeps_zero_gradient()):
        raise Unfusable("its backward may turn a gradient of zero into another")
    return Pointwise(recipe, is_linear)


def _trace_function(node: Node, broadcast: bool) -> _BothPasses:
    """With `broadcast`, on operands that have the result's shape, as they do in a kernel."""
    assert node.target is not None
    operands = []
    for operand in node.operands:
        if broadcast and not _broadcasts(operand.shape, node.shape):
            raise Unfusable("its result has another shape than its arguments")
        with torch_private.fake_tensors():
            example = operand.empty().new_empty(node.shape if broadcast else operand.shape)
        operands.append(Node.source("", example, Varies.WITH_STATE, operand.requires_grad))
    return _trace(node.target, operands, node.shape)


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, other) for size, other in pairs)


@cache
def _software() -> str:
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return disk_cache.digest(torch.__version__, [path.read_bytes() for path in sources])


def _call(
    target: Callable[..., Tensor],
    args: tuple[object, ...],
    kwargs: tuple[tuple[str, object], ...],
    *operands: Tensor,
) -> Tensor:
    args, kwargs = substitute((args, kwargs), lambda operand: operands[operand.number], Operand)
    return target(*args, **dict(kwargs))


def _trace(
    function: Callable[..., Tensor], operands: list[Node], shape: Sequence[int] = (2,)
) -> _BothPasses:
    def both_passes(grad: Tensor, *given: Tensor) -> list[Tensor | None]:
        pairs = zip(given, operands, strict=True)
        with torch.enable_grad():
            leaves = [t.detach().requires_grad_(node.requires_grad) for t, node in pairs]
            result = function(*leaves)
        if not result.requires_grad:
            return [result, *[None] * len(leaves)]
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        grad = grad.to(result.dtype, copy=True)  # a backward may write to it
        grads = iter(torch.autograd.grad(result, wanted, grad, allow_unused=True))
        return [result.detach(), *(next(grads) if t.requires_grad else None for t in leaves)]

    dtype = next((o.dtype for o in operands if o.dtype.is_floating_point), torch.float32)
    with torch_private.fake_tensors():
        example = torch.empty(shape, dtype=dtype, device=operands[0].device)
    grad = Node.source("", example, Varies.WITH_STATE, False)
    with torch.autograd.set_multithreading_enabled(False):
        (result, *grads), draws = aten.trace_alone(both_passes, [grad, *operands])
    if draws:
        raise Unfusable("it draws random numbers")
    assert result is not None
    return _BothPasses(grad, operands, result, grads)


def _is_linear(passes: _BothPasses) -> bool:
    """Whether the operands' gradients are linear in the result's, whatever the values."""
    reached, linear = {passes.grad}, {passes.grad}
    grads = [node for node in passes.grads if node is not None]
    for node in ancestry(grads):
        moving = [operand for operand in node.operands if operand in reached]
        if moving:
            reached.add(node)
            if linear.issuperset(moving) and _passes_linearly(node, moving):
                linear.add(node)
    return all(node in linear or _is_zero(node) for node in grads)


def _passes_linearly(node: Node, moving: list[Node]) -> bool:
    def are_linear(terms: Sequence[object]) -> bool:
        return all(term in moving or _is_zero(term) for term in terms)

    if node.name in (*VIEWS, "detach", "neg", "sum", "mean", "_to_copy"):
        return node.is_tuple or node.dtype.is_floating_point
    if node.name in ("mul", "mm", "bmm"):
        return len(moving) == 1
    if node.name == "div" or node.name.endswith("_backward"):
        return moving == [node.args[0]] and not node.kwargs.get("rounding_mode")
    if node.name in ("add", "sub"):
        return are_linear(node.args[:2])
    if node.name == "where":
        return are_linear(node.args[1:])
    return node.name == "masked_fill" and are_linear(node.args[::2])


def _is_zero(value: object) -> bool:
    if not isinstance(value, Node):
        return bool(value == 0)
    if value.name in _SAME:
        return _is_zero(value.args[0])
    return bool(_constant(value) == 0)


def _constant(node: Node) -> Node | float | None:
    """The one value that a factory fills its result with, or else `None`."""
    name = node.name.removesuffix("_like").removeprefix("new_")
    if name == "tensor" and node.shape.numel() == 1:
        return node.call(lambda operand: operand).item()
    return node.args[-1] if name in _FILLED_WITH_LAST else _FILLED.get(name)


def _recipe(passes: _BothPasses) -> Recipe:
    pool, sources = Pool(), [passes.grad, *passes.operands]
    known = {node: pool.value("source", (), k) for k, node in enumerate(sources)}
    result = _lower(passes.result, known, pool).order
    grads = [None if node is None else _lower(node, known, pool).order for node in passes.grads]
    values = list(pool.values())[len(sources) :]
    return Recipe(
        [Instruction(v.op, [a.order for a in v.args], v.data) for v in values], result, grads
    )


def _lower(root: Node, known: dict[Node, Any], pool: Pool) -> Value:
    for node in ancestry([root], known):
        if node in known:
            continue
        if node.name == "getitem":
            known[node] = _lower(known[node.args[0]][node.args[1]], known, pool)
            continue
        value = _primitives(node, known)
        if value is NotImplemented:
            if not (is_pointwise(node) or node.name.endswith("_backward")):
                raise Unfusable(f"`{node.name}` is not elementwise")
            known[node] = rewritten(node)
            if isinstance(known[node], Node):
                known[node] = _lower(known[node], known, pool)
        else:
            value = pool.lift(value)
            known[node] = where(value, 1, 0) if node.dtype == torch.bool else value
    return known[root]


def _primitives(node: Node, known: Mapping[Node, object]) -> Value | float:
    args = substitute(node.args, known.__getitem__)
    kwargs = {key: substitute(value, known.__getitem__) for key, value in node.kwargs.items()}
    if node.name in _SAME and _keeps_values(node):
        return args[0]
    if (constant := _constant(node)) is not None:
        return substitute(constant, known.__getitem__)
    return OPERATORS[node.name](*args, **kwargs) if node.name in OPERATORS else NotImplemented


def _keeps_values(node: Node) -> bool:
    (operand,) = node.operands
    truncates = operand.dtype.is_floating_point and not node.dtype.is_floating_point
    moves = operand.shape != node.shape and operand.shape.numel() != 1
    return not moves and not (truncates and node.dtype != torch.bool)
