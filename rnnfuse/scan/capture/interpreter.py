"""Runs Dynamo's graph for AOTAutograd to trace, and marks what autograd would do with it.

The compiler differentiates the traced operators by itself. So `detach`, `torch.no_grad` and custom
Functions, which a trace below autograd would lose, become the operators of `markers.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import sympy
import torch
import torch.fx.traceback
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from rnnfuse import torch_private
from rnnfuse.scan.capture import markers, masking, unread
from rnnfuse.scan.capture.floats import Floats, value_refusal
from rnnfuse.scan.capture.functions import CustomFunction, Float
from rnnfuse.scan.capture.substitutes import SUBSTITUTES
from rnnfuse.scan.graph import substitute
from rnnfuse.scan.unfusable import Origin, Unfusable

_DETACHING = ("detach", "_get_data_attr")
# These change autograd's record of a tensor, or its mode, in ways that the markers do not follow.
_NOT_FOLLOWED = (
    *("detach_", "requires_grad_", "retain_grad", "register_hook", "backward", "grad"),
    *("_enter_inference_mode", "set_", "resize_", "resize_storage_bytes_"),
    *("_jvp_increment_nesting", "_grad_increment_nesting", "_vmap_increment_nesting"),
    *("_enter_dual_level", "_saved_tensors_hooks_disable", "manual_seed", "set_rng_state"),
)


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _requires_grad(node: fx.Node) -> bool:
    examples = torch_private.tree_leaves(example_of(node))
    return any(isinstance(example, Tensor) and example.requires_grad for example in examples)


def concrete(size: int | torch.SymInt, sizes: Mapping[sympy.Expr, int]) -> int:
    return size if isinstance(size, int) else int(size.node.expr.xreplace(sizes))


class _Watched(NamedTuple):
    """A tensor that must not be written to, and why not."""

    tensor: Tensor
    version: int
    refusal: Callable[[Origin | None], Unfusable]


class StepInterpreter(fx.Interpreter):
    def __init__(
        self,
        module: fx.GraphModule,
        origins: Mapping[fx.Node, Origin | None],
        floats: Floats,
        sizes: Mapping[sympy.Expr, int],
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.functions: dict[int, CustomFunction] = {}
        self._origins, self._floats, self._sizes = origins, floats, sizes
        self._differentiates = torch.is_grad_enabled()

    def run_step(
        self,
        placeholders: Sequence[Tensor | int],
        arguments: Sequence[Any],
        floats: Sequence[Tensor],
    ) -> Sequence[Tensor]:
        """`arguments` are a real call's, for its numbers. `floats` are for `Floats.uses`."""
        self._arguments, self._records_grad = arguments, self._differentiates
        uses = zip(self._floats.uses, floats, strict=True)
        self._float_operands = {(use.number, use.user): tensor for use, tensor in uses}
        self.failures: list[Tensor] = []  # as in `Graph`
        self.checked: list[Tensor] = []  # as in `unread.flags`
        self._watched: list[_Watched] = []
        for value in placeholders:
            self._watch(value, markers.write_refusal)
        with (
            torch.fx.traceback.preserve_node_meta(),
            torch_private.restoring_autocast(),
            torch_private.watching_operators(self._note_checked),
            sdpa_kernel(SDPBackend.MATH),  # attention as its products and its softmax
        ):
            return self.run(*placeholders)

    def run_node(self, node: fx.Node) -> object:
        origin = self._origins[node]
        self._require_known_shape(node, origin)
        with markers.originating(origin):
            try:
                result = self._run(node, origin)
            except torch_private.value_read_error():
                raise value_refusal(origin) from None
        for watched in self._watched:
            if torch_private.write_count(watched.tensor) != watched.version:
                raise watched.refusal(origin)
        self._check_shape(node, result)
        return result

    def _run(self, node: fx.Node, origin: Origin | None) -> object:
        if node.op not in ("call_function", "call_method", "call_module"):
            return super().run_node(node)
        name = str(getattr(node.target, "__name__", node.target))
        if node in self._floats.items:
            with torch_private.real_tensors():
                return self._arguments[self._floats.items[node]].item()
        if name in _NOT_FOLLOWED or node.op == "call_module":
            written = (
                "a function transform" if name.endswith(("_nesting", "_level")) else f"`{name}`"
            )
            problem = f"{written.replace('_enter_', '')} acts on autograd or on memory directly"
            raise Unfusable(problem, "Do that outside the step.", origin)

        def value_of(operand: fx.Node) -> fx.node.Argument:
            return self._float_operands.get((operand, node), self.env[operand])

        args: Any
        kwargs: Any
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), value_of)
        if name == "_set_grad_enabled":
            self._records_grad = args[0]
            return None
        if self._records_grad and not self._differentiates and _requires_grad(node):
            raise Unfusable("the step turns gradients on", "Do that around `scan`.", origin)
        if name == "_get_data_attr" and any(map(masking.masked_tensor, node.users)):
            return args[0]
        if masking.masked_tensor(node):
            return masking.fill(*args)
        if name in _DETACHING:
            return (
                self._stop_gradient(args[0]) if self._differentiates else args[0].view_as(args[0])
            )
        if name == "autograd_function_apply":
            return self._custom_function(node, args)
        if self._differentiates and not self._records_grad:
            args, kwargs = self._without_grad(node)
        if name in SUBSTITUTES:
            result = SUBSTITUTES[name](self._fails, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if name.startswith("_assert"):
            raise Unfusable(
                "the step checks a tensor's values", "Do that outside the step.", origin
            )
        return getattr(self, node.op)(node.target, args, kwargs)

    def _note_checked(
        self, operator: Callable[..., object], args: Sequence[object], results: object
    ) -> None:
        result = results[0] if isinstance(results, tuple) and results else results
        if isinstance(result, Tensor) and unread.may_raise(operator, args, result):
            self.checked.append(result)

    def _fails(self, flags: Tensor) -> None:
        self.failures.append(flags.any(-1) if flags.dim() > 1 else flags)

    def _without_grad(self, node: fx.Node) -> tuple[Sequence[object], Mapping[str, object]]:
        def stopped(operand: fx.Node) -> fx.node.Argument:
            value = self._float_operands.get((operand, node), self.env[operand])
            if not _requires_grad(operand):
                return value
            return substitute(value, self._stop_gradient, Tensor)

        return fx.node.map_arg((node.args, node.kwargs), stopped)

    def _stop_gradient(self, tensor: Tensor) -> Tensor:
        """The marker makes a copy, which equals a view only while neither is written to."""
        stopped = markers.stop_gradient()(tensor)
        self._watch(tensor, _hidden_write_refusal)
        self._watch(stopped, _hidden_write_refusal)
        return stopped

    def _custom_function(self, node: fx.Node, args: Sequence[object]) -> list[Tensor | None]:
        with torch_private.real_tensors():
            args = [
                Float(self._arguments[self._floats.position(operand)].item())
                if operand in self._floats.read_by_functions
                else arg
                for operand, arg in zip(cast(Any, node.args), args, strict=True)
            ]
        key, examples = len(self.functions), example_of(node)
        function = self.functions[key] = CustomFunction(node, args)
        like = [
            torch.empty(self._shape(example), dtype=example.dtype, device=example.device)
            for example in map(examples.__getitem__, function.used)
        ]
        operands = [arg for arg in args if isinstance(arg, Tensor)]
        results = markers.opaque()(key, operands, like)
        for tensor in (*operands, *results):  # a result may be a view of an operand
            self._watch(tensor, _hidden_write_refusal)
        by_place = dict(zip(function.used, results, strict=True))
        return [by_place.get(k) for k in range(len(examples))]

    def _watch(self, value: object, refusal: Callable[[Origin | None], Unfusable]) -> None:
        if isinstance(value, Tensor) and not value.is_inference():
            self._watched.append(_Watched(value, torch_private.write_count(value), refusal))

    def _shape(self, example: Tensor) -> list[int]:
        return [concrete(size, self._sizes) for size in example.shape]

    def _require_known_shape(self, node: fx.Node, origin: Origin | None) -> None:
        examples = torch_private.tree_leaves(example_of(node))
        sizes: list[int | torch.SymInt] = [
            size for t in examples if isinstance(t, Tensor) for size in t.shape
        ]
        symbols = [size.node.expr.free_symbols for size in sizes if isinstance(size, torch.SymInt)]
        if not set().union(*symbols) <= self._sizes.keys():
            problem = f"`{origin.operation if origin else node.name}` gives a shape that depends on"
            raise Unfusable(f"{problem} a tensor's values", "Mask with `torch.where`.", origin)

    def _check_shape(self, node: fx.Node, result: object) -> None:
        """Another size than Dynamo saw may lie outside of what its graph is right for."""
        example = example_of(node)
        if not (isinstance(result, Tensor) and isinstance(example, Tensor)):
            return
        if list(result.shape) != self._shape(example):
            raise ValueError(f"{node.name} has another shape than Dynamo's graph says")


def _hidden_write_refusal(origin: Origin | None) -> Unfusable:
    writer = f"`{origin.operation}`" if origin else "the step"
    problem = f"{writer} changes a tensor behind autograd's back"
    return Unfusable(problem, "Use the out-of-place operation.", origin)
