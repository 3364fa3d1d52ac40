"""A compiled step: what PyTorch runs before and after the kernel, and the kernel between."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

import torch
from torch import Tensor

from rnnfuse.backends import windows
from rnnfuse.scan import loop
from rnnfuse.scan.arguments import Arguments
from rnnfuse.scan.compiler.cost import Cost, Estimator
from rnnfuse.scan.compiler.pointwise import has_linear_backward, is_function
from rnnfuse.scan.graph import Graph, Node, Varies, ancestry
from rnnfuse.scan.runtime.gradients import Dependencies, differentiable
from rnnfuse.scan.runtime.kernel import Kernel, NeedsLoop, PreparedKernel, Settings
from rnnfuse.torch_private import any_requires_grad, is_any_autocast_enabled, without_autocast

_MOST_PREPARED = 64


class Program:
    """A step's graph, divided between PyTorch and one kernel.

    PyTorch computes the nodes in `once` a single time, and those in `before` and `after` over the
    whole sequence, on either side of the kernel.
    """

    def __init__(self, graph: Graph, rest: Graph, kernel: Kernel) -> None:
        """The `kernel` was made for `rest`, the step without the states that PyTorch steps itself.

        `compiler/cells/counters.py` says which those are. Loop nests leave none to PyTorch.
        """
        self.graph, self._rest, self.kernel = graph, rest, kernel
        self.reads_results = kernel.reads_results or bool(graph.failures)
        self.is_checked = False
        self._prepared: dict[Settings, PreparedKernel] = {}
        self._costs: dict[tuple[int, bool], tuple[Cost, Cost]] = {}
        self._counters = self._rest.inputs[len(graph.inputs) :]
        self._divide()

    def _divide(self) -> None:
        """Sorts what the kernel leaves to PyTorch by when it runs, and writes code for each."""
        graph, kernel = self.graph, self.kernel
        following = dict(zip(graph.states, graph.next_states, strict=True))
        varying = [*self._rest.inputs, *graph.draws]
        sources = {*graph.states, *varying, *graph.externals, *kernel.returned}
        nodes = ancestry([*kernel.operands, *self._rest.outputs], sources)
        self.once, self.before, self.after = ([n for n in nodes if n.varies == v] for v in Varies)
        for node in filter(is_function, self.once):
            if node.requires_grad and not has_linear_backward(node):
                raise node.refusal(
                    "has a backward that is not linear, and is applied to a weight at every step",
                    "Apply it once, before `scan`.",
                )
        if function := next(filter(is_function, self.before + self.after), None):
            raise function.refusal("cannot be run over all steps at once")

        read = {*kernel.operands, *self._rest.outputs}
        read |= {o for node in self.before + self.after for o in node.operands if not o.varies}
        read |= {o for node in self.after for o in node.operands}
        self._constants = [node for node in self.once if node in read]
        self._compute_constants = graph.function(graph.externals, self._constants)
        constants = [*graph.externals, *self._constants]
        hoisted = [node for node in self.before if node in read]
        self._run_before = _OverTime(graph, constants, varying, hoisted)
        outputs = [node for node in dict.fromkeys(self._rest.outputs) if node in self.after]
        self._run_after = _OverTime(graph, constants, varying + hoisted + kernel.returned, outputs)

        self._draw_at_once = _drawing_at_once(graph.draws)
        if graph.draws:
            self._draw = graph.function(graph.externals, graph.draws)
        counted = [following[node] for node in self._counters]
        needed = set(ancestry(counted, varying))
        self._each_step = [node for node in needed if node.target]
        self._each_step += [] if self._draw_at_once else graph.draws
        if counted:
            read_by_counters = {o for node in needed for o in node.operands} | set(counted)
            self._counted_from = [n for n in graph.inputs + graph.draws if n in read_by_counters]
            given = graph.externals + self._counters + self._counted_from
            self._count = graph.function(given, counted)

        self._is_lean = kernel.works_in_place and not (
            self.before or self.after or needed or graph.draws
        )
        sizes = [node.shape.numel() // graph.batch for node in self.before + self.after]
        self._values_per_step = max([kernel.values_per_step, *sizes])

    def costs(self, batch: int, training: bool) -> tuple[Cost, Cost]:
        """Of this program, and of the plain loop."""
        if (batch, training) not in self._costs:
            if len(self._costs) >= _MOST_PREPARED:
                self._costs.clear()
            estimator = Estimator(self.graph, batch, training)
            ours = estimator.in_pytorch(self.once, self._each_step, self.before + self.after)
            self._costs[batch, training] = ours.plus(self.kernel.cost(estimator)), estimator.loop()
        return self._costs[batch, training]

    def prepare(self, settings: Settings) -> PreparedKernel:
        """The first call of this compiles the kernel."""
        if (prepared := self._prepared.get(settings)) is None:
            if len(self._prepared) >= _MOST_PREPARED:
                self._prepared.clear()
            prepared = self._prepared[settings] = self.kernel.prepare(settings)
        return prepared

    def run(
        self, given: Arguments, externals: list[Tensor], settings: Settings
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The final states, and the outputs with time first."""
        if is_any_autocast_enabled():  # the graph has its casts
            with without_autocast():
                return self.run(given, externals, settings)
        if self.graph.draws:
            with _rewinding_on_failure(given.device):
                return self._run(given, externals, settings)
        return self._run(given, externals, settings)

    def _run(
        self, given: Arguments, externals: list[Tensor], settings: Settings
    ) -> tuple[list[Tensor], list[Tensor]]:
        kernel, batch = self.prepare(settings), settings.batch
        states, inputs = given.init.tensors, given.inputs
        if torch.is_grad_enabled() and any_requires_grad(*states, *inputs, *externals):
            sources = states, inputs + self._noise(given, externals, batch), externals
            fused = partial(self._run_window, kernel, given, batch)
            stepwise = partial(self._run_stepwise, given, batch)
            return differentiable(self._dependencies, given, sources, fused, stepwise)

        steps = windows.inference_steps(batch, self._values_per_step, given.device.type == "cpu")
        if given.steps <= steps or (self._is_lean and kernel.is_bounded):
            inputs = inputs + self._noise(given, externals, batch)
            return self._run_window(kernel, given, batch, states, inputs, externals)

        # Inference takes one window of time after another, which bounds its temporaries.
        spans = [slice(t, min(t + steps, given.steps)) for t in range(0, given.steps, steps)]
        outputs: list[Tensor] = []
        for times in reversed(spans) if given.reverse else spans:
            part = given.window(given.init, times)
            inputs = part.inputs + self._noise(part, externals, batch)
            states, pieces = self._run_window(kernel, part, batch, states, inputs, externals)
            outputs = outputs or [y.new_empty(given.steps, *y.shape[1:]) for y in pieces]
            for output, piece in zip(outputs, pieces, strict=True):
                output[times] = piece
        return states, outputs

    @cached_property
    def _dependencies(self) -> Dependencies:
        return Dependencies(self.graph, self.kernel.reads_results)

    def _noise(self, given: Arguments, externals: list[Tensor], batch: int) -> list[Tensor]:
        """In the loop's order, so that a seed gives the numbers that it gives the loop."""
        if not self.graph.draws:
            return []
        if self._draw_at_once:
            noise = self._draw_at_once(
                [given.steps, *self.graph.shape_at(self.graph.draws[0], batch)]
            )
            return [noise.flip(0) if given.reverse else noise]
        drawn = [self._draw(batch, *externals) for _ in range(given.steps)]
        return _stacked(drawn, given)

    def _run_window(
        self,
        kernel: PreparedKernel,
        given: Arguments,
        batch: int,
        states: Sequence[Tensor],
        inputs: Sequence[Tensor],
        externals: Sequence[Tensor],
    ) -> tuple[list[Tensor], list[Tensor]]:
        """`inputs` are those of the graph, and then its noise."""
        graph = self.graph
        if given.lengths is not None and not self._is_lean:
            count = len(graph.inputs)  # noise has no padding, and may have no batch
            inputs = [*given.filled_inputs(inputs[:count]), *inputs[count:]]
        nodes = graph.states + graph.inputs + graph.draws + graph.externals
        known = dict(zip(nodes, (*states, *inputs, *externals), strict=True))
        finals = {}
        if self._constants or self._counters or self.before:
            with _leaving_errors_to_the_loop():
                constants = self._compute_constants(batch, *externals) if self._constants else []
                known.update(zip(self._constants, constants, strict=True))
                if self._counters:
                    finals = self._run_counters(given, batch, known, externals)
                self._run_before(batch, known)
        computed = kernel(given, known, fills=bool(self.after))
        finals.update(zip(self._rest.states, computed.final, strict=True))
        known.update(zip(self.kernel.returned, computed.sequences, strict=True))
        if self.after:
            with _leaving_errors_to_the_loop():
                self._run_after(batch, known)
        if any(known[flags].any() for flags in graph.failures):
            raise NeedsLoop("a value is outside of what an operator takes")

        outputs: list[Tensor] = []
        for node in graph.outputs:
            outputs.append(self._output(node, known[node], given, outputs))
        return [finals[node] for node in graph.states], outputs

    def _output(self, node: Node, y: Tensor, given: Arguments, others: list[Tensor]) -> Tensor:
        """Like the loop's, it has memory of its own, which backward does not read."""
        is_kernels = node in self.kernel.returned
        if not node.varies:
            y = y.expand(given.steps, *y.shape)
        if given.lengths is not None and (self.after or node not in self.kernel.batch_first):
            return given.masked(y)
        is_own = is_kernels or (node in self.after and not y.requires_grad and y.is_contiguous())
        if is_own and (others or not is_kernels):
            memory = y.untyped_storage().data_ptr()
            is_own = all(memory != t.untyped_storage().data_ptr() for t in others)
        return y if is_own else y.clone(memory_format=torch.contiguous_format)

    def _run_counters(
        self, given: Arguments, batch: int, known: dict[Node, Tensor], externals: Sequence[Tensor]
    ) -> dict[Node, Tensor]:
        """Puts each counter's value at every step into `known`, and returns the final ones."""
        values, history = [known[node] for node in self._counters], []
        inputs = [known[node].unbind() for node in self._counted_from]
        active = None if given.lengths is None else given.active.unbind()
        times = range(given.steps)
        for t in reversed(times) if given.reverse else times:
            history.append(values)
            stepped = self._count(batch, *externals, *values, *[x[t] for x in inputs])
            values = loop.kept_where_ended(active[t], stepped, values) if active else stepped
        known.update(zip(self._counters, _stacked(history, given), strict=True))
        return dict(zip(self._counters, values, strict=True))

    @cached_property
    def _step(self) -> Callable[..., list[Tensor]]:
        graph = self.graph
        given = graph.states + graph.inputs + graph.draws + graph.externals
        return graph.function(given, graph.next_states + graph.outputs)

    def _run_stepwise(
        self,
        given: Arguments,
        batch: int,
        states: Sequence[Tensor],
        inputs: Sequence[Tensor],
        externals: Sequence[Tensor],
    ) -> tuple[list[Tensor], list[Tensor]]:
        """`_run_window` as a plain loop over the graph, which autograd differentiates by itself."""
        count, order = len(self.graph.inputs), -1 if given.reverse else 1
        draws = [iter(noise.unbind()[::order]) for noise in inputs[count:]]

        def step(state: tuple[Tensor, ...], x: tuple[Tensor, ...]) -> tuple[object, object]:
            results = self._step(batch, *state, *x, *map(next, draws), *externals)
            return tuple(results[: len(state)]), tuple(results[len(state) :])

        with without_autocast():
            scanned = loop.run(step, given.flattened(states, inputs[:count]))
        return scanned.final, scanned.outputs


class _OverTime:
    """Computes some nodes for all steps at once."""

    def __init__(
        self, graph: Graph, constants: list[Node], varying: list[Node], wanted: list[Node]
    ) -> None:
        self._wanted = wanted
        if not wanted:
            return
        nodes = ancestry(wanted, {*constants, *varying})
        read = {operand for node in nodes for operand in node.operands}
        self._given = [node for node in dict.fromkeys(constants + varying) if node in read]
        in_dims = None, *(0 if node.varies else None for node in self._given)
        self._function = torch.vmap(graph.function(self._given, wanted), in_dims)

    def __call__(self, batch: int, known: dict[Node, Tensor]) -> None:
        if self._wanted:
            results = self._function(batch, *[known[node] for node in self._given])
            known.update(zip(self._wanted, results, strict=True))


@contextmanager
def _leaving_errors_to_the_loop() -> Iterator[None]:
    """Operators run in another order here, so the loop may meet a different error first."""
    try:
        yield
    except (RuntimeError, IndexError) as error:
        headline = str(error).partition("\n")[0]
        raise NeedsLoop(f"an operator failed over all steps at once ({headline})") from error


@contextmanager
def _rewinding_on_failure(device: torch.device) -> Iterator[None]:
    """The loop that runs instead must draw the same numbers. A capture may not touch a GPU's."""
    is_readable = device.type == "cuda" and not torch.cuda.is_current_stream_capturing()
    generator = (
        torch.cuda.default_generators[device.index] if is_readable else torch.default_generator
    )
    before = generator.get_state()
    try:
        yield
    except Exception:
        generator.set_state(before)
        raise


def _drawing_at_once(draws: list[Node]) -> Callable[[list[int]], Tensor] | None:
    """On a CPU these take one number after another, so one large draw equals many small ones."""
    if len(draws) != 1 or draws[0].device.type != "cpu":
        return None
    (node,) = draws
    if node.name not in ("exponential", "uniform", "rand", "rand_like"):
        return None
    if not node.empty().is_contiguous() or node.dtype.itemsize < 4:
        return None
    method = "exponential_" if node.name == "exponential" else "uniform_"
    args = node.args[2:] if node.name in ("exponential", "uniform") else ()
    return lambda shape: getattr(torch.empty(shape, dtype=node.dtype, device="cpu"), method)(*args)


def _stacked(steps: Sequence[Sequence[Tensor]], given: Arguments) -> list[Tensor]:
    """From values in the order in which they were computed, to sequences in the order of time."""
    in_time = reversed(steps) if given.reverse else steps
    return [torch.stack(values) for values in zip(*in_time, strict=True)]
