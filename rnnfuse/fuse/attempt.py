"""One try at running some steps of a loop fused. It runs all of them, or changes nothing."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin

from rnnfuse import torch_private
from rnnfuse.fuse import gathered, sequences, sharing, traced
from rnnfuse.fuse.gathered import Rows
from rnnfuse.fuse.plan import Appended, Formula, Indexed, Plan, Span, Written
from rnnfuse.fuse.scope import Scope, Unknown
from rnnfuse.fuse.sharing import Sharing
from rnnfuse.fuse.site import Site
from rnnfuse.fuse.snapshot import Snapshot, tensors_in
from rnnfuse.fuse.state import State, Unsettled, memory
from rnnfuse.fuse.translate import KEEP_IT, READS_OUTPUT
from rnnfuse.layer.tensors import is_plain
from rnnfuse.scan.arguments import Arguments
from rnnfuse.scan.capture import dynamo
from rnnfuse.scan.loop import Scanned, Step
from rnnfuse.scan.runtime import dispatch
from rnnfuse.scan.unfusable import Unfusable


class Fused(NamedTuple):
    stop: int  # the first step that is still to run
    variables: dict[str, Any]


class _Call(NamedTuple):
    step: Step
    given: Arguments
    lookup: dispatch.Lookup


class Attempt:
    """`watched` steps of this span have just run in Python. `before` is from before the last."""

    def __init__(
        self,
        site: Site,
        plan: Plan,
        scope: Scope,
        span: Span,
        before: Snapshot | None,
        watched: int,
    ) -> None:
        self._site, self._plan, self._scope, self._span = site, plan, scope, span
        self._before, self._watched = before, watched
        self._invariants = [scope.variables.get(name, Unknown) for name in plan.invariant]
        if not watched and (plan.needs_first_step or id(Unknown) in map(id, self._invariants)):
            raise Unsettled("the first step must run in Python")
        self.state = State(plan, scope, before)
        self.is_captured = False

    def run(self) -> Fused | None:
        """`None` if the span is too small to repay a kernel. Raises `Unfusable`."""
        self._targets = [self._span.lookups[_base(output)] for output in self._plan.outputs]
        self._check_containers()
        inputs = self._inputs()
        call = self._look_up(inputs)
        if self.state.carrier.slots and (left_out := self._needless_slots(call)):
            self.state = State(self._plan, self._scope, self._before, left_out)
            call = self._look_up(inputs)
        self.is_captured = True
        step, given, lookup = call
        shared = sharing.of(lookup.found)
        self._check_memory(shared, lookup.found)

        span = self._span
        if self._needs_last_step(shared):
            span = span._replace(stop=span.stop - 1)
            given = given.window(given.init, slice(0, given.steps - 1))
        positions = [
            sequences.positions_to_write(output, span) if isinstance(output, Written) else range(0)
            for output in self._plan.outputs
        ]
        try:
            scanned = dispatch.run_fused(step, given, lookup, recompute=False)
        except (IndexError, ValueError) as error:  # Python will raise it at its step and its line
            raise Unfusable(f"a step raises {error!r}") from None
        if scanned is None:
            return None
        final = [
            self.state.tensors[k] if k in shared.unchanged else scanned.final[first]
            for k, first in enumerate(shared.first_state)
        ]
        self._store_outputs(scanned, final, shared, span, positions)
        return Fused(span.stop, self.state.store(final))

    def _inputs(self) -> tuple[Tensor, ...]:
        span, sources = self._span, self._plan.inputs
        if not (sources or self.state.tensors):  # Dynamo captures no step that has no tensor
            return (torch.empty(span.stop - span.start),)
        inputs = [sequences.read(source, span) for source in sources]
        if Formula in map(type, sources):
            read = [
                x for x, source in zip(inputs, sources, strict=True) if type(source) is not Formula
            ]
            device = max([*self.state.tensors, *read] or inputs, key=Tensor.dim).device
            inputs = [
                x.to(device) if type(s) is Formula else x
                for x, s in zip(inputs, sources, strict=True)
            ]
        return tuple(inputs)

    def _look_up(self, inputs: tuple[Tensor, ...]) -> _Call:
        assert self._plan.step is not None
        state, span = self.state, self._span
        init = list(state.tensors)
        for k in state.written:  # backward may read these, and `State.store` changes them
            init[k] = init[k].clone()
        given = Arguments(tuple(init), inputs, length=span.stop - span.start)
        step = partial(self._plan.step, self._watched > 0, state.carrier, *self._invariants)
        if (lookup := dispatch.look_up(step, given, self._judge, self._check_lazy)) is None:
            raise Unsettled("a tensor of the loop's state is empty")
        return _Call(step, given, lookup)

    def _check_lazy(self) -> None:
        """Dynamo would initialise a lazy module, with other random numbers than the loop's."""
        modules = () if self._watched else Snapshot({}, self._plan.roots(self._scope)).modules
        if any(isinstance(module, LazyModuleMixin) for module in modules):
            raise Unsettled("a lazy module has not been called yet")

    def _judge(self) -> Unfusable | None:
        if refusal := dynamo.side_effect_refusal(self.state.is_undone):
            return Unfusable(refusal.problem, "Move that out of the loop.", refusal.origin)
        if problem := traced.capture.problem:
            return Unfusable(problem)
        if any(type(t) is list and torch_private.was_traced(t) for t in self._targets):
            return Unfusable(READS_OUTPUT.format("a list"), KEEP_IT)
        return None

    def _needless_slots(self, call: _Call) -> set[int]:
        """Those that no step reads, and those that only an earlier step has assigned."""
        shared = sharing.of(call.lookup.found)
        needless, owners = shared.unread | shared.unchanged, self.state.owners
        needed = {owner for k, owner in enumerate(owners) if k not in needless}
        return set(range(len(self.state.carrier.slots))) - needed

    def _check_containers(self) -> None:
        """What was looked up ahead of the steps must not be what they change."""
        state, span = self.state, self._span
        if not (self._targets or state.carrier.slots):
            return
        sources = self._sources()
        read, filled = (
            [*sources, *[listed for listed, _ in span.steps.lists]],
            set(map(id, self._targets)),
        )
        seen = *read, *self._scope.looked_into, *self._invariants, *state.carrier.containers
        lists = [id(value) for value in seen if type(value) is list]
        if len(filled) < len(self._targets) or not filled.isdisjoint(lists):
            raise Unfusable(READS_OUTPUT.format("a list"), KEEP_IT)
        if not state.carrier.slots:
            return
        changing = [*state.in_slots, *tensors_in(state.in_slots), *state.carrier.containers]
        if not set(map(_identity, changing)).isdisjoint(map(_identity, sources + self._targets)):
            raise Unfusable("the loop replaces a sequence that it indexes by the step", KEEP_IT)
        if not set(map(id, state.carrier.containers)).isdisjoint(map(id, read)):
            raise Unfusable("the loop changes the list that it goes through", KEEP_IT)

    def _sources(self) -> list[Any]:
        lookups = self._span.lookups
        return [lookups[source.base] for source in self._plan.inputs if isinstance(source, Indexed)]

    def _check_memory(self, shared: Sharing, found: dynamo.Found) -> None:
        """A write in place, in the loop or after it, must reach what it would have reached."""
        state = self.state
        if shared.gathers_view:
            problem = "the loop gathers a tensor that shares memory with an input or another output"
            raise Unfusable(problem, "Gather a `clone()` of it.")
        if shared.gathers_old_state and self._watched <= shared.delays:
            raise Unsettled("the loop gathers a state from before its start")
        written = [state.tensors[k] for k in state.written]
        written += [target for target in self._targets if isinstance(target, Tensor)]
        if not written:
            return
        read: list[Any] = [*state.tensors, *found.captured.externals(found.arguments)]
        for source in (*self._sources(), *self._span.steps.columns):
            read += source if isinstance(source, (list, tuple)) else [source]
        read += [target for target in self._targets if isinstance(target, Tensor)]
        memories = [memory(t) for t in read if isinstance(t, Tensor) and is_plain(t)]
        if any(
            memories.count(memory(t)) > 1 or (t.is_leaf and t.requires_grad) for t in written
        ) or not shared.shared.isdisjoint(state.written):
            problem = "the loop writes in place to a tensor that it also uses in another way"
            raise Unfusable(problem, f"Compute a new tensor. {KEEP_IT}")

    def _needs_last_step(self, shared: Sharing) -> bool:
        """Whether code after these steps can see something that only a step in Python gives."""
        site, state, span = self._site, self.state, self._span
        is_end = span.stop == span.steps.length
        visible = site.read_after if is_end else site.read_after | site.read_by_later_steps
        if not visible.isdisjoint(self._plan.temporary):
            return True
        if any(slot.layout is None for slot in state.carrier.slots):
            return True
        owners = state.owners if state.has_lists else [state.owners[k] for k in shared.entangled]
        return any(isinstance(owner, int) or owner in visible for owner in owners)

    def _store_outputs(
        self,
        scanned: Scanned,
        final: Sequence[Tensor],
        shared: Sharing,
        span: Span,
        positions: list[range],
    ) -> None:
        if not self._targets:
            return
        rows = [
            Rows(tensor, None if state is None else final[state])
            for tensor, state in zip(scanned.outputs, shared.state_of_output, strict=True)
        ]
        ys = scanned.ys.holding([rows[first] for first in shared.first_output])  # type: ignore[misc]
        steps = span.stop - span.start
        for output, target, y, places in zip(
            self._plan.outputs, self._targets, ys, positions, strict=True
        ):
            values = (y,) if isinstance(y, Rows) else y
            if isinstance(output, Appended):
                if isinstance(y, Rows) and output.name in self._site.private_lists:
                    target.append(y)
                else:
                    target += [item for step in gathered.items_of(values, steps) for item in step]
            elif values and isinstance(target, Tensor):
                sequences.write(output, span, values[0].tensor)
            elif values:
                items = gathered.items_of(values[0], steps)
                for position, item in zip(places, items, strict=True):
                    target[position] = item


def _identity(value: object) -> int:
    """A tensor has that of its views."""
    return memory(value) if isinstance(value, Tensor) and is_plain(value) else id(value)


def _base(output: Appended | Written) -> int:
    return output.base if isinstance(output, Appended) else output.place.base
