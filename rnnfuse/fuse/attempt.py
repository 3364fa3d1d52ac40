"""One try at running some steps of a loop fused. It runs all of them, or changes nothing."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin

from rnnfuse import torch_private
from rnnfuse.fuse import aliases, gathered, sequences, sharing, traced
from rnnfuse.fuse.gathered import Rows
from rnnfuse.fuse.plan import Appended, Formula, LoopPlan, Span, Written
from rnnfuse.fuse.scope import Scope, Unknown
from rnnfuse.fuse.sharing import Sharing
from rnnfuse.fuse.site import Site
from rnnfuse.fuse.snapshot import Snapshot
from rnnfuse.fuse.state import State, Unsettled
from rnnfuse.fuse.translate import KEEP_IT, READS_OUTPUT
from rnnfuse.scan.arguments import Arguments
from rnnfuse.scan.capture import dynamo
from rnnfuse.scan.loop import Scanned, Step
from rnnfuse.scan.runtime import dispatch
from rnnfuse.scan.unfusable import Unfusable


class Fused(NamedTuple):
    stop: int  # the first step that is still to run
    variables: dict[str, object]


class _Call(NamedTuple):
    step: Step
    given: Arguments
    lookup: dispatch.Lookup


class Attempt:
    """`watched` steps of this span have just run in Python. `before` is from before the last."""

    def __init__(
        self,
        site: Site,
        plan: LoopPlan,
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
        self._targets = plan.targets(span)

    def run(self) -> Fused | None:
        """`None` if the span is too small to repay a kernel. Raises `Unfusable`."""
        if self._targets or self.state.carrier.slots:
            aliases.check_containers(self._plan, self._span, self.state, self._scope)
        inputs = self._inputs()
        call = self._look_up(inputs)
        if self.state.carrier.slots and (left_out := self._needless_slots(call)):
            self.state = State(self._plan, self._scope, self._before, left_out)
            call = self._look_up(inputs)
        self.is_captured = True
        step, given, lookup = call
        shared = sharing.of(lookup.found)
        aliases.check_outputs(shared, self._watched)
        aliases.check_writes(self._plan, self._span, self.state, shared, lookup.found)
        if self._site.written_after and torch.is_grad_enabled():
            aliases.check_later_writes(self._site, self._scope, given, lookup.found)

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
        except (IndexError, ValueError, RuntimeError) as error:
            if type(error).__module__ != "builtins":  # such as a forced backend's
                raise
            # The data is at fault. Python will raise that at its step, and from the user's line.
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
        if numbers := [k for k, source in enumerate(sources) if type(source) is Formula]:
            tensors = self.state.tensors + [x for k, x in enumerate(inputs) if k not in numbers]
            device = max(tensors or inputs, key=Tensor.dim).device
            for k in numbers:
                inputs[k] = inputs[k].to(device)
        return tuple(inputs)

    def _look_up(self, inputs: tuple[Tensor, ...]) -> _Call:
        assert self._plan.step is not None
        state, span = self.state, self._span
        # Backward may read the first state, which `State.store` or later code may change in place.
        needs_copy = state.written or torch.is_grad_enabled()
        init = [tensor.clone() for tensor in state.tensors] if needs_copy else state.tensors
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
