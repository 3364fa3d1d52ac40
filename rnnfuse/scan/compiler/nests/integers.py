"""ATen's elementwise operators on integers, in the `INTEGER_PRIMITIVES` of `ir.py`."""

from collections.abc import Callable, Sequence

import torch

from rnnfuse.scan.compiler.nests.ir import Op, Ops
from rnnfuse.scan.graph import Node, substitute


def is_integer(node: Node) -> bool:
    return not (node.dtype.is_floating_point or node.dtype == torch.bool)


def computes_in_integers(node: Node) -> bool:
    """A comparison of integers does, though it gives booleans."""
    numbers = [a for a in (*node.args, *node.kwargs.values()) if isinstance(a, float)]
    has_floats = numbers or any(o.dtype.is_floating_point for o in (node, *node.operands))
    return is_integer(node) or (any(map(is_integer, node.operands)) and not has_floats)


def checked(index: Op, size: int, wraps: bool, ops: Ops) -> Op:
    """The index, or 0 and a failed call if it is out of range."""
    if wraps:
        is_negative = ops.value("int_less", (index, ops.integer(0)))
        index = ops.value(
            "int_where", (is_negative, ops.value("int_add", (index, ops.integer(size))), index)
        )
    return ops.value("in_range", (index, ops.integer(size)))


def lower(node: Node, operands: Sequence[Op], ops: Ops) -> Op:
    given = iter(
        op if op.is_integer else ops.to_int(op, is_whole=source.dtype == torch.bool)
        for op, source in zip(operands, node.operands, strict=True)
    )
    args, values = substitute((node.args, tuple(node.kwargs.values())), lambda _: next(given))
    kwargs = dict(zip(node.kwargs, values, strict=True))
    operator = _operators(ops).get(node.name)
    has_floats = node.name != "_to_copy" and any(o.dtype.is_floating_point for o in node.operands)
    is_taken = not (has_floats or _wraps_a_number(node))
    result = operator(*args, **kwargs) if operator and is_taken else NotImplemented
    if result is NotImplemented:
        raise node.refusal("has no fused form for integers")
    if node.dtype == torch.bool:
        is_zero = ops.value("int_equal", (result, ops.integer(0)))
        return ops.value("to_float", (ops.value("int_xor", (is_zero, ops.integer(1))),))
    if node.dtype.itemsize < 8:
        limits = torch.iinfo(node.dtype)
        return ops.value("int_wrap", (result, ops.integer(limits.min), ops.integer(limits.max)))
    return result


def _wraps_a_number(node: Node) -> bool:
    """PyTorch converts a number to its tensor's type first, so that a byte of 44 equals 300."""
    numbers = [a for a in (*node.args, *node.kwargs.values()) if isinstance(a, int)]
    ranges = [torch.iinfo(operand.dtype) for operand in node.operands if is_integer(operand)]
    return any(not each.min <= number <= each.max for each in ranges for number in numbers)


def _operators(ops: Ops) -> dict[str, Callable[..., Op]]:
    def primitive(name: str) -> Callable[..., Op]:
        def compute(*args: Op | int) -> Op:
            lifted = tuple(arg if isinstance(arg, Op) else ops.integer(arg) for arg in args)
            return ops.value(f"int_{name}", lifted)

        return compute

    add, sub, mul, less, equal, where = map(
        primitive, ("add", "sub", "mul", "less", "equal", "where")
    )
    smaller, larger, xor, floor_divide = map(primitive, ("min", "max", "xor", "floor_divide"))

    def clamp(x: Op, min: Op | int | None = None, max: Op | int | None = None) -> Op:
        x = x if min is None else larger(x, min)
        return x if max is None else smaller(x, max)

    return {
        "_to_copy": lambda x, **_: x,
        "detach": lambda x: x,
        "add": lambda a, b, alpha=1: add(a, b if alpha == 1 else mul(b, alpha)),
        "sub": lambda a, b, alpha=1: sub(a, b if alpha == 1 else mul(b, alpha)),
        "rsub": lambda a, b, alpha=1: sub(b, mul(a, alpha)),
        "mul": mul,
        "neg": lambda x: sub(0, x),
        "abs": lambda x: larger(x, sub(0, x)),
        "floor_divide": floor_divide,
        "div": lambda a, b, rounding_mode=None: (
            floor_divide(a, b) if rounding_mode == "floor" else NotImplemented
        ),
        "remainder": primitive("remainder"),
        "minimum": smaller,
        "maximum": larger,
        "clamp": clamp,
        "clamp_min": larger,
        "clamp_max": smaller,
        "bitwise_and": primitive("and"),
        "bitwise_or": primitive("or"),
        "bitwise_xor": xor,
        "lt": less,
        "gt": lambda a, b: less(b, a),
        "le": lambda a, b: xor(less(b, a), 1),
        "ge": lambda a, b: xor(less(a, b), 1),
        "eq": equal,
        "ne": lambda a, b: xor(equal(a, b), 1),
        "where": where,
        "masked_fill": lambda x, mask, value: where(mask, value, x),
    }
