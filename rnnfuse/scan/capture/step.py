"""Dynamo's graph of a step, and the `Graph` that it comes to for given sizes.

Dynamo keeps every size and every Python number symbolic, so one `CapturedStep` serves many calls.
A `Graph` has concrete sizes. It still serves any batch size, and any value of a float that is only
computed with, where that can be shown. `CapturedStep.key` lists the rest.
"""

import itertools
import operator
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from rnnfuse import torch_private
from rnnfuse.layer.tensors import is_plain
from rnnfuse.scan.arguments import Pytree, split_result
from rnnfuse.scan.capture import aten, unread
from rnnfuse.scan.capture.checkpoints import inline_checkpoints
from rnnfuse.scan.capture.floats import Floats, is_arithmetic
from rnnfuse.scan.capture.interpreter import StepInterpreter, concrete, example_of
from rnnfuse.scan.graph import Graph, Node, Varies, ancestry
from rnnfuse.scan.unfusable import FirstStepDiffers, Origin, Unfusable

_SMALLEST_STAND_IN = 37  # for the batch. A small prime would too often divide a size by chance.


class Place(NamedTuple):
    """Where a tensor is: among the step's states or inputs, or the graph's arguments or outputs."""

    among: str
    number: int


class StepNodes(NamedTuple):
    states: list[fx.Node]
    others: list[fx.Node]  # the graph's other placeholders
    next_states: list[fx.Node]
    outputs: list[fx.Node]


class CapturedStep:
    """`arguments`, here and below, are the values of the graph's placeholders in one call."""

    def __init__(self, module: fx.GraphModule) -> None:
        inline_checkpoints(module)
        self.module = module
        self.variants: dict[Hashable, Any] = {}  # what the runtime has built, by `key`
        self.is_bound = False
        self.refusal: Unfusable | None = None
        self.backward_settings: dict[str, Callable[[], object]] = {}  # as in `Graph`
        self.methods: list[torch_private.Method] = []  # of modules, which Dynamo does not guard
        self._placeholders = list(module.graph.find_nodes(op="placeholder"))
        self._outputs = torch_private.tree_leaves(module.graph.output_node().args)
        self._origins = {node: _origin(node) for node in module.graph.nodes}
        # Returned in place of the graph's outputs, to show where each one ends up.
        self.tokens = tuple(torch.empty(0, device="cpu") for _ in self._outputs)

    def bind(self, state: Pytree, x: Pytree, arguments: Sequence[object], result: object) -> None:
        """Finds what each placeholder and output is for, from the call that was captured."""
        aten.require_few_operators(len(self._origins) - len(self._placeholders))
        places = {id(t): Place("arguments", k) for k, t in enumerate(arguments)}
        places |= {id(t): Place("outputs", k) for k, t in enumerate(self.tokens)}
        places |= {id(t): Place("states", k) for k, t in enumerate(state.tensors)}
        places |= {id(t): Place("inputs", k) for k, t in enumerate(x.tensors)}
        self._places = [  # two sizes that happen to be equal are one object
            places[id(value)] if isinstance(value, Tensor) else Place("arguments", k)
            for k, value in enumerate(arguments)
        ]
        for value, node in zip(arguments, self._placeholders, strict=True):
            if not isinstance(example_of(node), (Tensor, torch.SymInt)) or (
                isinstance(value, Tensor) and not is_plain(value)
            ):
                problem = "the step uses a sparse tensor, a tensor subclass or a generator"
                raise Unfusable(problem, "Use plain tensors and the default generator.")
        self._floats = Floats(self._placeholders, self._places, self._origins)

        stepped, y = split_result(result)
        try:
            self.ys = Pytree(y, "the step's output")
            parts = _parts(state, stepped)
        except (TypeError, ValueError) as error:  # the loop will raise it
            raise Unfusable(str(error)) from None
        if any(id(tensor) not in places for tensor in (*parts, *self.ys.tensors)):
            problem = "the step returns a value that it has not computed from tensors"
            raise Unfusable(problem, "Return tensors, in tuples, lists or dicts.")
        self._next_states = [places[id(tensor)] for tensor in parts]
        self._results = [places[id(tensor)] for tensor in self.ys.tensors]

        self._externals = [
            k
            for k, (node, place) in enumerate(zip(self._placeholders, self._places, strict=True))
            if place.among == "arguments"
            and isinstance(example_of(node), Tensor)
            and not self._floats.only_reads(node)
        ]
        self._has_matrix_state = any(part.dim() > 1 for part in state.tensors)
        self._batch_symbol = self._find_batch_symbol()
        self._set_any_batch(self._batch_symbol is not None and self._is_linear_in_batch())
        self.is_bound = True

    # What a call needs.

    def key(self, arguments: Sequence[Tensor | int]) -> Hashable:
        """The sizes and numbers that a `Graph` is made for."""
        return *[arguments[k] for k in self._fixed_sizes], *self._floats.fixed(arguments)

    def externals(self, arguments: Sequence[Any]) -> list[Tensor]:
        """The values of `Graph.externals`."""
        return [arguments[k] for k in self._externals] + self._floats.tensors(arguments)

    def batch(self, arguments: Sequence[Any], graph: Graph) -> int:
        return arguments[self._batch_place] if graph.any_batch else graph.batch

    def tensor_arguments(self) -> list[int]:
        """The places of the arguments that are weights or other tensors of the user's."""
        return [k for k in self._externals if not self._floats.reads(self._placeholders[k])]

    def nodes(self) -> "StepNodes":
        """Where the step's tensors are in Dynamo's graph."""
        nodes: dict[str, Any] = {"outputs": self._outputs}
        for node, place in zip(self._placeholders, self._places, strict=True):
            nodes.setdefault(place.among, {})[place.number] = node
        states = nodes.get("states", {})
        return StepNodes(
            states=[states[k] for k in range(len(states))],
            others=[node for node in self._placeholders if node not in states.values()],
            next_states=_taken(self._next_states, nodes),
            outputs=_taken(self._results, nodes),
        )

    def run(
        self, arguments: Sequence[Tensor | int], states: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """One step, as PyTorch runs the captured graph: the next states and the outputs."""
        tensors = {"states": states, "inputs": inputs, "arguments": arguments}
        tensors["outputs"] = self.module.forward(*_taken(self._places, tensors))
        return _taken(self._next_states, tensors), _taken(self._results, tensors)

    # Tracing.

    def graphs(self, state: Pytree, x: Pytree, arguments: Sequence[Any]) -> Iterator[Graph]:
        """The step with each axis that may be its batch, the likeliest first."""
        sizes = {
            example_of(node).node.expr: value
            for node, value in zip(self._placeholders, arguments, strict=True)
            if isinstance(example_of(node), torch.SymInt)
        }
        is_flat = not self._has_matrix_state
        if self._any_batch:
            stand_in = self._stand_in(sizes)
            try:
                graph = self._trace(state, x, arguments, sizes, stand_in)
            except Unfusable:
                raise
            except Exception:  # the step holds only for some batch sizes, in any of torch's words
                pass
            else:
                if not _indexes_batch(graph):
                    yield graph
                    # A vector's axis may instead be its width, and a batch of 1 has no symbol.
                    # Or the step has not shown that another tensor's first axis is the batch.
                    has_one = any(part.shape[:1] == (1,) for part in state.tensors)
                    if not (is_flat or has_one or self._has_untied_batch(sizes)):
                        return
        self._set_any_batch(False)
        graph = self._trace(state, x, arguments, sizes, None)
        guess = sizes.get(self._batch_symbol) or _guess_batch(state, x)
        for batch in dict.fromkeys([1, guess] if is_flat else [guess, 1]):
            graph.batch = batch
            yield graph

    def _trace(
        self,
        state: Pytree,
        x: Pytree,
        arguments: Sequence[Any],
        sizes: dict[sympy.Expr, int],
        stand_in: int | None,
    ) -> Graph:
        """With a `stand_in`, that takes the place of the batch size."""
        sizes = {expr: size for expr, size in sizes.items() if expr.is_Symbol}
        if stand_in:
            sizes[self._batch_symbol] = stand_in
        examples = {
            place: example_of(node)
            for node, place in zip(self._placeholders, self._places, strict=True)
        }

        def source(name: str, like: Tensor, varies: Varies, requires_grad: bool) -> Node:
            shape, strides = ([concrete(n, sizes) for n in s] for s in (like.shape, like.stride()))
            with torch_private.fake_tensors():
                example = torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)
            return Node.source(name, example, varies, requires_grad)

        states, inputs = (
            [source(name, examples[Place(name, k)], varies, True) for k in range(len(n.tensors))]
            for name, n, varies in (
                ("states", state, Varies.WITH_STATE),
                ("inputs", x, Varies.WITH_INPUT),
            )
        )
        externals = [
            source("external", examples[self._places[k]], Varies.NEVER, arguments[k].requires_grad)
            for k in self._externals
        ]
        floats = [
            source("float", like, Varies.NEVER, False) for like in self._floats.tensors(arguments)
        ]
        interpreter = StepInterpreter(self.module, self._origins, self._floats, sizes)

        def step(*flat: Tensor) -> list[Tensor]:
            given = iter(flat)
            tensors: dict[str, Any] = {
                "states": list(itertools.islice(given, len(states))),
                "inputs": list(itertools.islice(given, len(inputs))),
                "arguments": [
                    concrete(examples[place], sizes) if type(value) is int else value
                    for place, value in zip(self._places, arguments, strict=True)
                ],
            }
            for k in self._externals:
                tensors["arguments"][k] = next(given)
            placeholders = _taken(self._places, tensors)
            tensors["outputs"] = interpreter.run_step(placeholders, arguments, list(given))
            returned = _taken(self._next_states + self._results, tensors)
            return returned + interpreter.failures + interpreter.checked

        operands = states + inputs + externals + floats
        traced, draws = aten.trace(step, operands, functions=interpreter.functions)
        nodes = [node for node in traced if node is not None]
        split = len(nodes) - len(interpreter.checked)
        results = nodes[:split] + unread.flags(nodes[split:], nodes[:split])
        returned = len(states) + len(self._results)
        return Graph(
            states=states,
            inputs=inputs,
            externals=externals + floats,
            draws=draws,
            next_states=results[: len(states)],
            outputs=results[len(states) : returned],
            failures=results[returned:],
            batch=stand_in or 1,
            any_batch=bool(stand_in),
            backward_settings=self.backward_settings,
        )

    # The batch axis.

    def _find_batch_symbol(self) -> sympy.Symbol | None:
        """Weights fix the widths, so the batch is a size of the state that is still free."""

        end = -1 if self._has_matrix_state else None

        def free(among: str) -> list[sympy.Expr]:
            tensors = [
                example_of(node)
                for node, place in zip(self._placeholders, self._places, strict=True)
                if place.among == among
            ]
            leading = [size for tensor in tensors for size in tensor.shape[:end]]
            return [s.node.expr for s in leading if isinstance(s, torch.SymInt)]

        of_state = [expr for expr in free("states") if expr.is_Symbol]
        return next(iter([expr for expr in free("inputs") if expr in of_state] + of_state), None)

    def _has_untied_batch(self, sizes: dict[sympy.Expr, int]) -> bool:
        tensors = [t for t in map(example_of, self._placeholders) if isinstance(t, Tensor)]
        leading: list[int | torch.SymInt] = [size for t in tensors for size in t.shape[:1]]
        symbols = {size.node.expr for size in leading if isinstance(size, torch.SymInt)}
        return [sizes.get(symbol) for symbol in symbols].count(sizes[self._batch_symbol]) > 1

    def _expressions(self) -> Iterator[sympy.Expr]:
        """Every size and number in the graph."""
        for module in self.module.modules():
            for node in module.graph.nodes:  # type: ignore[union-attr]
                values = torch_private.tree_leaves((example_of(node), node.args, node.kwargs))
                for value in values:
                    if isinstance(value, slice):
                        values += value.start, value.stop
                    for size in value.shape if isinstance(value, Tensor) else [value]:
                        if isinstance(size, (torch.SymInt, torch.SymFloat)):
                            yield size.node.expr
                        elif type(size) is int:
                            yield sympy.Integer(size)

    def _is_linear_in_batch(self) -> bool:
        """Whether the batch size is only used in sizes, each a whole multiple of it."""
        batch = self._batch_symbol

        def has_batch(value: object) -> bool:
            return isinstance(value, torch.SymInt) and value.node.expr.has(batch)

        for node in self.module.graph.nodes:
            if isinstance(example := example_of(node), Tensor):
                operands = map(example_of, node.all_input_nodes)
                if is_arithmetic(node) and any(map(has_batch, operands)):
                    return False
                if node.op == "placeholder" and sum(map(has_batch, example.shape)) > 1:
                    return False
        return all(
            not (expr / batch).has(batch) and expr.is_integer
            for expr in set(self._expressions())
            if expr.has(batch)
        )

    def _stand_in(self, sizes: dict[sympy.Expr, int]) -> int:
        values = {**sizes, self._batch_symbol: 1}
        numbers = {sympy.sympify(expr.xreplace(values)) for expr in set(self._expressions())}
        taken = [int(number) for number in numbers if number.is_Integer and number]
        prime = _SMALLEST_STAND_IN
        while any(number % prime == 0 for number in taken):
            prime = sympy.nextprime(prime)
        return int(prime)

    def _is_offset(self, number: fx.Node) -> bool:
        """Whether it only says where a view starts in its storage, on which no `Graph` depends."""
        tensors = [t for t in map(example_of, self._placeholders) if isinstance(t, Tensor)]
        sizes = [size for tensor in tensors for size in (*tensor.shape, *tensor.stride())]
        symbols = example_of(number).node.expr.free_symbols
        in_sizes = any(isinstance(s, torch.SymInt) and s.node.expr.has(*symbols) for s in sizes)
        return not (number.users or in_sizes)

    def _set_any_batch(self, any_batch: bool) -> None:
        self._any_batch = any_batch
        sizes = {
            k: example_of(node).node.expr
            for k, node in enumerate(self._placeholders)
            if isinstance(example_of(node), torch.SymInt) and not self._is_offset(node)
        }
        if any_batch:
            self._batch_place = next(k for k in sizes if sizes[k] == self._batch_symbol)
        self._fixed_sizes = [
            k for k in sizes if not (any_batch and sizes[k].has(self._batch_symbol))
        ]


def _parts(state: Pytree, stepped: object) -> list[Tensor]:
    """The next state's tensors. They are tokens, so their shapes cannot be compared yet."""
    like = state.with_tensors([torch.empty(0, device="cpu") for _ in state.tensors])
    parts = like.matched(stepped, "the step's new state", "init")
    pairs = list(zip(parts, state.leaves, strict=True))
    if any(part is not None for part, leaf in pairs if leaf is None):
        raise FirstStepDiffers("the state grows from step to step", "Keep its structure.")
    return [part for part, leaf in pairs if leaf is not None]


def _indexes_batch(graph: Graph) -> bool:
    """Tracing may have turned a place counted from the batch's end into one from its start."""
    for node in ancestry(graph.next_states + graph.outputs + graph.failures):
        if node.name in ("slice", "select", "slice_scatter"):
            dim, *places = [arg for arg in node.args if not isinstance(arg, Node)] or [0]
            places = [k for k in places[:2] if k and 0 < k < node.args[0].shape[dim]]
            if graph.scales(node.args[0].shape[dim]) and not all(map(graph.scales, places)):
                return True
    return False


def _taken(places: Sequence[Place], tensors: dict[str, Any]) -> list[Any]:
    return [tensors[place.among][place.number] for place in places]


def _guess_batch(state: Pytree, x: Pytree) -> int:
    """A leading size of the state, and of the input too if there is one."""
    leading = [size for part in state.tensors for size in part.shape[:-1] or part.shape]
    shared = [part.shape[0] for part in x.tensors if part.dim() and part.shape[0] in leading]
    return (shared + leading + [1])[0]


_SYMBOLS: dict[object, str] = {
    operator.matmul: "@",
    operator.mod: "%",
    operator.floordiv: "//",
    operator.truediv: "/",
    operator.pow: "**",
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.iadd: "+=",
    operator.isub: "-=",
    operator.imul: "*=",
    operator.itruediv: "/=",
    operator.getitem: "[...]",
    operator.setitem: "[...] =",
}


def _origin(node: fx.Node) -> Origin | None:
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    name = getattr(node.target, "__name__", str(node.target))
    name = "Function.apply" if name == "autograd_function_apply" else name
    written = _SYMBOLS.get(node.target, name)
    return Origin.innermost(written, ((file, int(line)) for file, line in frames))
