"""A function of tensors as `Node`s: ATen operators, with every write turned into a new value.

AOTAutograd does the tracing. This file gives its graph the few regular forms that the compiler
takes, and refuses what a kernel could not do at every step.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.autograd.function import FunctionCtx

from rnnfuse import torch_private
from rnnfuse.scan.capture import markers
from rnnfuse.scan.capture.functions import CustomFunction
from rnnfuse.scan.graph import Node, Varies, substitute
from rnnfuse.scan.unfusable import Origin, Unfusable

aten = torch.ops.aten

_MOST_OPERATORS = 1000

_COPIES = ("clone", "alias", "lift_fresh", "lift_fresh_copy")
# These read no more of their first argument than its shape and type.
_FILLS = ("fill", "zero")
# What AOTAutograd makes of `tensor.uniform_()` and its kin. The method that was called draws in the
# order of the tensor's memory, which the functional operator need not.
_RANDOM_FILLS = {
    "normal_functional": "normal_",
    **{name: f"{name}_" for name in ("uniform", "exponential", "random", "cauchy", "geometric")},
    "log_normal": "log_normal_",
}


class Traced(NamedTuple):
    results: list[Node | None]
    draws: list[Node]


def trace(
    function: Callable[..., Sequence[Tensor | None]],
    operands: Sequence[Node],
    origin: Origin | None = None,
    functions: Mapping[int, CustomFunction] | None = None,
) -> Traced:
    """What `function` computes from tensors like the `operands`. It must not write to those.

    `functions` are the autograd Functions that it has called through `markers.opaque`.
    """
    with (
        torch_private.fake_tensors(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autograd.set_detect_anomaly(False),
        torch_private.without_saved_tensor_hooks(),
    ):
        examples = [node.empty() for node in operands]
        module = torch_private.functional_graph(function, examples)
    return _Converter(module, origin, functions or {}).convert(operands)


def trace_alone(
    function: Callable[..., Sequence[Tensor | None]],
    operands: Sequence[Node],
    origin: Origin | None = None,
) -> Traced:
    """For a part of a step, whose casts have already been made explicit."""
    try:
        with torch_private.without_autocast():
            return trace(function, operands, origin)
    except (RuntimeError, AssertionError) as error:
        raise Unfusable(f"tracing failed ({str(error).splitlines()[0]})") from None


def require_few_operators(count: int) -> None:
    if count > _MOST_OPERATORS:
        problem = f"the step runs more than {_MOST_OPERATORS} operators"
        raise Unfusable(problem, "Split it into several scans, such as one for each layer.")


class _Converter:
    def __init__(
        self,
        module: fx.GraphModule,
        origin: Origin | None,
        functions: Mapping[int, CustomFunction],
    ) -> None:
        self._module, self._functions = module, functions
        self._default_origin = self._origin = origin
        self._draws: list[Node] = []

    def convert(self, operands: Sequence[Node]) -> Traced:
        graph = self._module.graph
        require_few_operators(len(graph.nodes) - len(operands))
        placeholders = graph.find_nodes(op="placeholder")
        values: dict[fx.Node, Node | tuple[Node, ...]] = dict(
            zip(placeholders, operands, strict=True)
        )
        for node in graph.nodes:
            args = substitute(node.args, values.__getitem__, fx.Node)
            kwargs = {k: substitute(v, values.__getitem__, fx.Node) for k, v in node.kwargs.items()}
            self._origin = markers.origin_of(node) or self._default_origin
            if node.op == "get_attr":
                values[node] = self._constant(getattr(self._module, node.target))
            elif node.op == "call_function":
                values[node] = self._call(node.target, args, kwargs, node.meta.get("val"))
        (results,) = args
        return Traced(list(results), self._draws)

    def _constant(self, value: object) -> Node:
        if not isinstance(value, Tensor):  # the body of `torch.cond` or of another transform
            raise self._node("call", None, (), {}, None).refusal("has no fused form")

        def constant() -> Tensor:
            return value

        return self._node("tensor", constant, (), {}, value)

    def _call(
        self, target: Any, args: tuple[Any, ...], kwargs: dict[str, object], example: Any
    ) -> Node | tuple[Node, ...]:
        if target is operator.getitem:
            whole, index = args
            if isinstance(whole, tuple):
                return whole[index]
            return self._node("getitem", target, args, {}, example)
        if target is markers.stop_gradient():
            return self._node("detach", aten.detach.default, args, {}, example)
        if target is markers.gradient_only():
            return self._node("gradient_only", _gradient_only, args, {}, example)
        if target is markers.opaque():
            return self._custom_function(args[1], self._functions[args[0]], example)

        name = torch_private.operator_name(target)
        self._check(name, target, self._node(name, target, args, kwargs, example), example)
        if name in ("view", "_unsafe_view") and target is not aten.view.dtype:
            return self._node("reshape", torch.reshape, args, {}, example)  # strides may differ
        if name in _COPIES and args[0].strides == example.stride():  # nothing is written to
            return args[0]
        if name == "copy":
            source = self._cast(args[1], example.dtype, example.device)
            return self._node("expand", aten.expand.default, (source, example.shape), {}, example)
        if name == "index_put" and _assigns_by_mask(*args):
            (mask,), values = args[1], self._cast(args[2], example.dtype, example.device)
            return self._node("where", aten.where.self, (mask, values, args[0]), {}, example)
        if name == "select_scatter":
            return self._select_scatter(example, *args)
        if name == "slice_scatter":
            return self._slice_scatter(example, *args)
        if name == "native_dropout":
            return self._dropout(example, *args)

        is_random_fill = name in _RANDOM_FILLS or target is aten.bernoulli.p
        if is_random_fill or name in _FILLS or name.endswith("_like") or name.startswith("new_"):
            args = (self._uninitialised(args[0]), *args[1:])
        if is_random_fill:
            target, args = _filled_copy, (_RANDOM_FILLS.get(name, "bernoulli_"), *args)
            return self._draw(self._node(name, target, args, kwargs, example))
        if torch.Tag.pointwise in target.tags or name == "where":
            args = self._promoted(args, example)
        node = self._node(name, target, args, kwargs, example)
        return self._draw(node) if torch.Tag.nondeterministic_seeded in target.tags else node

    def _check(self, name: str, target: Callable[..., object], node: Node, example: object) -> None:
        tensors = [t for t in torch_private.tree_leaves(example) if isinstance(t, Tensor)]
        if getattr(target, "namespace", None) != "aten" or "as_strided" in name:
            raise node.refusal("has no fused form")
        if not tensors:
            raise node.refusal("checks or reads a tensor's values", "Do that outside the step.")
        if any(t.is_complex() or t.layout != torch.strided for t in tensors):
            raise node.refusal("gives a complex or sparse tensor", "Use real, dense tensors.")
        if name == "embedding" and any(node.args[3:4]) and node.requires_grad:
            raise node.refusal("scales its gradient by how often a token comes in one step")
        if name == "embedding" and any(node.args[4:5]) and node.requires_grad:
            raise node.refusal("has a sparse gradient")
        if torch_private.writes_to_arguments(target):
            raise markers.write_refusal(node.origin)

    def _custom_function(
        self, operands: tuple[Node, ...], function: CustomFunction, examples: list[Tensor]
    ) -> tuple[Node, ...]:
        if len(examples) > 1:
            whole = self._node("custom_function", function.apply, operands, {}, None)
            return tuple(
                self._node("getitem", operator.getitem, (whole, k), {}, example)
                for k, example in enumerate(examples)
            )

        def apply(*tensors: Tensor) -> Tensor:
            return function.apply(*tensors)[0]

        return (self._node("custom_function", apply, operands, {}, examples[0]),)

    def _promoted(self, args: tuple[object, ...], example: Any) -> tuple[object, ...]:
        """A 0-d tensor does not widen a result, but a sequence of them would. So it is cast.

        Under `vmap`, a number beside a 0-d integer takes its type: a byte over 256 is infinite.
        """
        wide = [arg for arg in args if isinstance(arg, Node) and arg.shape]
        wide = [arg for arg in wide if arg.dtype != torch.bool]

        def cast(arg: object) -> object:
            if not isinstance(arg, Node) or arg.shape or arg.dtype == torch.bool:
                return arg
            if not wide:
                is_floating = isinstance(example, Tensor) and example.is_floating_point()
                converts = is_floating and not arg.dtype.is_floating_point
                return self._cast(arg, example.dtype, arg.device) if converts else arg
            alike = [o for o in wide if o.dtype.is_floating_point == arg.dtype.is_floating_point]
            dtype = max(alike, key=lambda o: o.dtype.itemsize).dtype if alike else arg.dtype
            if arg.varies == Varies.NEVER and dtype.itemsize < 4:
                dtype = arg.dtype if arg.dtype.itemsize <= 4 else torch.float32
            return self._cast(arg, dtype, wide[0].device if arg.varies else arg.device)

        return tuple(map(cast, args))

    def _cast(self, node: Node, dtype: torch.dtype, device: torch.device) -> Node:
        if (node.dtype, node.device) == (dtype, device):
            return node
        with torch_private.fake_tensors():
            example = torch.empty(node.shape, dtype=dtype, device=device)
        kwargs = {"dtype": dtype, "device": device}
        return self._node("_to_copy", torch_private.cast_operator(), (node,), kwargs, example)

    def _select_scatter(
        self, example: Tensor, into: Node, part: Node, dim: int, index: int
    ) -> Node:
        """As a slice. Under `vmap`, PyTorch's own multiplies the gradient by the axis's size."""
        with torch_private.fake_tensors():
            like = part.empty().unsqueeze(dim)
        part = self._node("unsqueeze", aten.unsqueeze.default, (part, dim), {}, like)
        return self._slice_scatter(example, into, part, dim, index, index + 1 or None)

    def _slice_scatter(
        self, example: Tensor, into: Node, part: Node, dim: int = 0, *ends: int | None
    ) -> Node:
        """With its ends inside the axis. Under `vmap`, an open end overflows."""
        args = into, part, dim, *slice(*(*ends, None, None)[:3]).indices(into.shape[dim])
        return self._node("slice_scatter", aten.slice_scatter.default, args, {}, example)

    def _dropout(
        self, examples: Sequence[Tensor], x: Node, p: float, train: bool | None
    ) -> tuple[Node, Node]:
        """The mask depends on nothing, so it is drawn apart from what it is applied to."""
        dropped, kept = examples
        args = self._uninitialised(x), p, train is not False
        mask = self._draw(self._node("dropout", _dropout_mask, args, {}, dropped))
        return (
            self._node("mul", aten.mul.Tensor, (x, mask), {}, dropped),
            self._node("ne", aten.ne.Scalar, (mask, 0), {}, kept),
        )

    def _draw(self, node: Node) -> Node:
        if node.varies != Varies.NEVER or node.requires_grad or node.is_tuple:
            remedy = "Draw one sample at a time, or transform noise of a fixed distribution."
            raise node.refusal("draws in a way that cannot be done before the first step", remedy)
        node.varies = Varies.WITH_INPUT
        self._draws.append(node)
        return node

    def _uninitialised(self, like: Node) -> Node:
        """It has the same strides, which decide the order of random numbers."""
        with torch_private.fake_tensors():
            example = like.empty()
        args, kwargs = (like.shape, like.strides), {"dtype": like.dtype, "device": like.device}
        return self._node("empty", torch.empty_strided, args, kwargs, example)

    def _node(
        self,
        name: str,
        target: Callable[..., object] | None,
        args: Sequence[object],
        kwargs: dict[str, Any],
        example: object,
    ) -> Node:
        return Node(name, target, substitute(args, lambda x: x), kwargs, example, self._origin)


def _assigns_by_mask(
    into: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False
) -> bool:
    mask, *others = indices
    whole = mask is not None and mask.dtype == torch.bool and mask.shape == into.shape
    return whole and not (others or accumulate or values.shape)


class _GradientOnly(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return torch.zeros_like(x)

    @staticmethod
    def setup_context(ctx: FunctionCtx, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        """Backward needs nothing."""

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> Tensor:
        return grad


def _gradient_only(x: Tensor) -> Tensor:
    return _GradientOnly.apply(x)


def _filled_copy(method: str, like: Tensor, *args: object, **kwargs: object) -> Tensor:
    return getattr(torch.empty_like(like), method)(*args, **kwargs)


def _dropout_mask(like: Tensor, p: float, train: bool) -> Tensor:
    return torch.dropout(torch.ones_like(like), p, train)
