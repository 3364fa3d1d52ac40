"""Elementwise arithmetic in the few primitives that every backend has.

Truth is 1 or 0. Equal expressions are one `Value`, so nothing is computed twice.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any

from rnnfuse.scan.unfusable import Unfusable

MOST_VALUES = 4000  # of both passes; more take too long to compile

INFIX = {"add": "+", "sub": "-", "mul": "*"}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}
# `if_less(a, b, x, y)` is `a < b ? x : y`.
SELECTIONS = {"if_less": "<", "if_at_most": "<=", "if_equal": "=="}
# Those with ATen's name and meaning.
FUNCTIONS = (
    *("abs", "sqrt", "exp", "expm1", "log", "log1p", "sigmoid", "tanh", "erf"),
    *("sin", "cos", "atan", "floor", "round"),
)
_TRITON_NAMES = {"abs": "tl.abs", "div": "divide", "round": "library.rint"}


def in_triton(op: str, args: list[str]) -> str:
    """A primitive that is written alike in both shapes of kernel."""
    if op in INFIX:
        return f" {INFIX[op]} ".join(args)
    if op in SELECTIONS:
        return f"tl.where({args[0]} {SELECTIONS[op]} {args[1]}, {args[2]}, {args[3]})"
    return f"{_TRITON_NAMES.get(op, f'library.{op}')}({', '.join(args)})"


class Value:
    def __init__(self, pool: "Pool", op: str, args: tuple["Value", ...], data: Any) -> None:
        self.pool, self.op, self.args, self.data, self.order = pool, op, args, data, len(pool)

    def equals(self, number: float) -> bool:
        return self.op == "number" and float(self.data) == number

    def __add__(self, other: "Value | float") -> "Value":
        return self.pool.compute("add", self, other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self.pool.compute("mul", self, other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self.pool.compute("sub", self, other)

    def __rsub__(self, other: "Value | float") -> "Value":
        return self.pool.compute("sub", other, self)

    def __neg__(self) -> "Value":
        return self * -1

    __radd__, __rmul__ = __add__, __mul__


class Pool(dict[Hashable, Value]):
    def value(self, op: str, args: tuple[Value, ...] = (), data: Hashable = None) -> Value:
        if (op, args, data) not in self:
            self.require_room()
            self[op, args, data] = Value(self, op, args, data)
        return self[op, args, data]

    def require_room(self) -> None:
        if len(self) >= MOST_VALUES:
            raise Unfusable(
                f"the step takes more than {MOST_VALUES} elementwise operations",
                "Split it into several scans, such as one for each layer.",
            )

    def lift(self, given: Value | float | str) -> Value:
        return given if isinstance(given, Value) else self.value("number", (), repr(float(given)))

    def compute(self, op: str, *given: Value | float) -> Value:
        args = list(map(self.lift, given))
        if op in ("add", "mul"):
            args.sort(key=lambda value: (value.op == "number", value.order))
            if args[0].equals(_NEUTRAL[op]):
                return args[1]
        if op in _NEUTRAL and args[1].equals(_NEUTRAL[op]):
            return args[0]
        if op == "div" and args[1].equals(2):  # exact, and in every gradient of `minimum`
            return self.compute("mul", args[0], 0.5)
        if op == "if_equal" and _is_truth(args[0]) and args[1].equals(0):
            return self.value(args[0].op, (*args[0].args[:2], args[3], args[2]))
        return self.value(op, tuple(args))


def _is_truth(value: Value) -> bool:
    return value.op in SELECTIONS and value.args[2].equals(1) and value.args[3].equals(0)


def _primitive(op: str) -> Callable[..., Value]:
    def compute(*args: Value | float) -> Value:
        return next(a for a in args if isinstance(a, Value)).pool.compute(op, *args)

    return compute


_less, _at_most, _equal = map(_primitive, SELECTIONS)
_divide, _power, _fmod = map(_primitive, ("div", "pow", "fmod"))
_abs, _sqrt, _floor = map(_primitive, ("abs", "sqrt", "floor"))
_exp, _expm1, _log, _log1p = map(_primitive, ("exp", "expm1", "log", "log1p"))


def where(condition: Value, a: Value | float, b: Value | float) -> Value:
    return _equal(condition, 0, b, a)


def _reciprocal(x: Value) -> Value:
    return _divide(1, x)


def _half_exp(x: Value) -> Value:
    """exp(x) / 2, which is still finite where exp(x) has just overflowed."""
    root = _exp(x * 0.5)
    return root * (root * 0.5)


def _sinh(x: Value) -> Value:
    return _less(_abs(x), 20, (_expm1(x) - _expm1(-x)) * 0.5, _sign(x) * _half_exp(_abs(x)))


def _maximum(a: Value, b: Value | float) -> Value:
    """NaN in either is NaN."""
    return _less(a, b, b, a if _is_number(b) else _equal(b, b, a, b))


def _minimum(a: Value, b: Value | float) -> Value:
    return _less(b, a, b, a if _is_number(b) else _equal(b, b, a, b))


def _is_number(value: Value | float) -> bool:
    return not isinstance(value, Value) and value == value


def _clamp(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    x = x if min is None else _maximum(x, min)
    return x if max is None else _minimum(x, max)


def _pow(x: Any, exponent: Value | float) -> Value:
    if isinstance(exponent, Value) or abs(exponent) not in (0, 0.5, 1, 2, 3, 4):
        return _power(x, exponent)
    if exponent < 0:
        return _reciprocal(_pow(x, -exponent))
    return (
        _sqrt(x) if exponent == 0.5 else _pow(x, exponent - 1) * x if exponent else x.pool.lift(1)
    )


def _lerp(a: Value, b: Value, weight: Value | float) -> Value:
    """Exact at both ends."""
    weight = a.pool.lift(weight)
    near = _less(weight, 0.5, 1, 0)
    return where(near, a, b) + (b - a) * where(near, weight, weight - 1)


def _div(a: Value, b: Value | float, rounding_mode: str | None = None) -> Value:
    if rounding_mode != "floor":
        return NotImplemented if rounding_mode else _divide(a, b)
    # As Python's: a quotient that rounds up to a whole number must not count as that number.
    quotient = _divide(a - _fmod(a, b), b) - _has_other_sign(_fmod(a, b), b)
    return _equal(a.pool.lift(b), 0, _divide(a, b), _primitive("round")(quotient))


def _has_other_sign(rest: Value, b: Value | float) -> Value:
    return _less(rest * _sign(rest.pool.lift(b)), 0, 1, 0)


def _remainder(a: Value | float, b: Value | float) -> Value:
    rest = _fmod(a, b)
    return where(_has_other_sign(rest, b), rest + b, rest)


def _asinh(x: Value) -> Value:
    size = _abs(x)
    near = _log1p(size + _divide(x * x, _sqrt(x * x + 1) + 1))
    return _sign(x) * _less(size, 1e9, near, _log(size) + math.log(2))


def _shrink_backward(grad: Value, x: Value, limit: float) -> Value:
    return _at_most(_abs(x), limit, 0, grad)


def _sign(x: Value) -> Value:
    return _less(0, x, 1, _less(x, 0, -1, 0))


# ATen's operators, with their own arguments. PyTorch's decompositions lead the rest to these.
OPERATORS: dict[str, Callable[..., Value]] = {
    **{name: _primitive(name) for name in FUNCTIONS},
    "round": lambda x, decimals=0: NotImplemented if decimals else x.pool.compute("round", x),
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": lambda a, b: a * b,
    "div": _div,
    "floor_divide": lambda a, b: _div(a, b, "floor"),
    "remainder": _remainder,
    "neg": lambda x: -x,
    "addcmul": lambda a, b, c, value=1: a + b * c * value,
    "rsqrt": lambda x: _reciprocal(_sqrt(x)),
    "pow": _pow,
    "ceil": lambda x: -_floor(-x),
    "trunc": lambda x: _less(x, 0, -_floor(-x), _floor(x)),
    "reciprocal": _reciprocal,
    "exp2": lambda x: _power(2, x),
    "log2": lambda x: _log(x) * (1 / math.log(2)),
    "log10": lambda x: _log(x) * (1 / math.log(10)),
    "sinh": _sinh,
    "cosh": lambda x: _half_exp(x) + _half_exp(-x),
    "tan": lambda x: _divide(_primitive("sin")(x), _primitive("cos")(x)),
    "asinh": _asinh,
    "atanh": lambda x: (_log1p(x) - _log1p(-x)) * 0.5,
    "lerp": _lerp,
    "sign": _sign,
    "sgn": _sign,
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": _clamp,
    "clamp_min": _maximum,
    "clamp_max": _minimum,
    "hardtanh": lambda x, min=-1, max=1: _clamp(x, min, max),
    "relu": lambda x: _maximum(x, 0),
    "lt": lambda a, b: _less(a, b, 1, 0),
    "gt": lambda a, b: _less(b, a, 1, 0),
    "le": lambda a, b: _at_most(a, b, 1, 0),
    "ge": lambda a, b: _at_most(b, a, 1, 0),
    "eq": lambda a, b: _equal(a, b, 1, 0),
    "ne": lambda a, b: _equal(a, b, 0, 1),
    "isnan": lambda x: _equal(x, x, 0, 1),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda a: where(a, 0, 1)),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda a, b: where(a, b, 0)),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda a, b: where(a, 1, b)),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), lambda a, b: where(a, where(b, 0, 1), b)),
    **dict.fromkeys(("softshrink_backward", "hardshrink_backward"), _shrink_backward),
    # PyTorch's own slope is a float32, whatever the type.
    "hardsigmoid_backward": lambda grad, x: _less(_abs(x), 3, grad * 0.1666666716337204, 0),
}
