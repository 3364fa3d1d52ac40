"""Runs a rewritten loop: decides which steps are fused and which stay in Python."""

import threading
from collections.abc import Iterable
from types import TracebackType
from typing import Any, NamedTuple

from rnnfuse import torch_private
from rnnfuse.backends import selection
from rnnfuse.fuse import iterables
from rnnfuse.fuse.attempt import Attempt, Fused
from rnnfuse.fuse.plan import LoopPlan, Span
from rnnfuse.fuse.report import LONG, Reporter
from rnnfuse.fuse.scope import Scope, Unknown
from rnnfuse.fuse.site import Site
from rnnfuse.fuse.snapshot import Snapshot, tensors_in
from rnnfuse.fuse.state import Unsettled
from rnnfuse.fuse.translate import translate
from rnnfuse.scan.runtime.dispatch import FEWEST_STEPS
from rnnfuse.scan.unfusable import Unfusable
from rnnfuse.torch_private import never_compiled

_MOST_WATCHED = 4  # steps in Python, for the state to settle
_MOST_TURNS = 12  # in a row that fuse nothing
_MOST_PLANS = 32


class _Failure(NamedTuple):
    refusal: Unfusable
    signature: object  # of the state that was refused
    may_pass: bool  # whether even that state deserves another try


class _ThreadState(threading.local):
    time_loops = 0  # that have ended. A loop around one is not itself a loop over time.


_thread = _ThreadState()


class Loop:
    """One loop of a function, over all its runs."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.reporter = Reporter(site)
        self._plans: list[LoopPlan] = []

    def plan(self, scope: Scope, steps: iterables.Steps, start: int) -> tuple[LoopPlan, Span]:
        for plan in self._plans:
            scope.looked_into.clear()
            if span := plan.span(scope, steps, start):
                return plan, span
        plan = translate(self.site, scope, steps, start)
        self._plans = [*self._plans[-_MOST_PLANS:], plan]
        span = plan.span(scope, steps, start)
        assert span is not None
        return plan, span


class Run:
    """One run of a loop. The function takes turns with it:

    with Run(loop, iterable) as run:
        while not run.is_done:
            run.advance(locals())
            ...  # assign `run.updates` to their variables
            for target in run.steps:
                body
    """

    @never_compiled
    def __init__(self, loop: Loop, iterable: Any) -> None:
        self._loop, self._iterable = loop, iterable
        self._steps = iterables.understood(iterable)
        self.is_done = False
        self.updates: dict[str, object] = {}
        self.steps: Iterable[object] = ()
        self._position = self._fused = 0
        self._turns = 0  # since steps were last fused
        self._time_loops = _thread.time_loops
        self._refusal: Unfusable | None = None
        self._is_over_time = False
        self._start_span(None)

    def _start_span(self, plan: LoopPlan | None) -> None:
        self._plan = plan
        self._watched = 0
        self._before: Snapshot | None = None
        self._looks_deep = bool(plan and plan.assigns_members)  # snapshots, into attributes too
        self._failure: _Failure | None = None

    def __enter__(self) -> "Run":
        return self

    @never_compiled
    def advance(self, variables: dict[str, object]) -> None:
        """Runs the next steps fused and sets `updates`, or sets `steps` for Python to run."""
        steps = self._steps
        is_off = selection.current.forced == selection.REFERENCE
        if steps is None or is_off or steps.length - self._position < FEWEST_STEPS:
            self._leave_rest()
        else:
            self._advance(Scope(dict(variables), self._loop.site.source.globals), steps)
        variables.clear()  # Python keeps this dictionary, and with it every tensor of the function

    def _advance(self, scope: Scope, steps: iterables.Steps) -> None:
        plan, span = self._loop.plan(scope, steps, self._position)
        if plan is not self._plan:
            self._start_span(plan)
        self._turns += 1
        if refusal := self._why_no_more(plan, steps):
            self._give_up(refusal, plan, scope, steps.length)
        elif span.stop - span.start < FEWEST_STEPS:
            self._leave(span.stop)
        elif plan.refusal:
            self._give_up(plan.refusal, plan, scope, span.stop)
        else:
            try:
                self._accept(self._try(plan, scope, span), span)
            except Unfusable as refusal:
                if isinstance(refusal, Unsettled) and self._watched < _MOST_WATCHED:
                    self._watch_step(plan, scope)
                else:
                    self._give_up(refusal, plan, scope, span.stop)

    def _why_no_more(self, plan: LoopPlan, steps: iterables.Steps) -> Unfusable | None:
        """Why Python must run all the steps that are left."""
        if plan.indexes_layers:
            return Unfusable("it is a loop over layers")
        if self._loop.site.refusal:
            return self._loop.site.refusal
        if _thread.time_loops != self._time_loops:
            return Unfusable("it has a loop over time inside it")
        if not torch_private.is_plain_mode():
            return Unfusable("the call is under a transform, a tracer or a dispatch mode")
        if steps.has_changed():
            return Unfusable("the loop changes the list that it goes through")
        if self._turns > _MOST_TURNS:
            problem = "a test in the loop changes its outcome every few steps"
            return self._refusal or Unfusable(problem, "Choose with `torch.where`, not `if`.")
        return None

    def _try(self, plan: LoopPlan, scope: Scope, span: Span) -> Fused | None:
        """Raises `Unsettled` if another step in Python may change the outcome."""
        attempt = Attempt(self._loop.site, plan, scope, span, self._before, self._watched)
        state, failure = attempt.state, self._failure
        if failure and not failure.may_pass and failure.signature == state.signature:
            raise failure.refusal.without_frames()
        try:
            return attempt.run()
        except Unsettled:
            raise
        except Unfusable as refusal:
            # What stops a capture may be work that only a first step does, or state in attributes.
            may_pass = not attempt.is_captured and not (failure and self._looks_deep)
            self._looks_deep |= may_pass
            self._failure = _Failure(refusal.without_frames(), state.signature, may_pass)
            raise Unsettled(refusal.problem, refusal.remedy, refusal.origin) from None

    def _accept(self, fused: Fused | None, span: Span) -> None:
        self._is_over_time = True
        if fused is None:
            self._leave(span.stop)
            return
        self._fused += fused.stop - self._position
        self._position, self._turns = fused.stop, 0
        self.updates, self.steps = fused.variables, ()
        self.is_done = fused.stop == span.steps.length
        self._plan = self._before = None

    def _watch_step(self, plan: LoopPlan, scope: Scope) -> None:
        carried = {name: scope.variables.get(name, Unknown) for name in plan.carried}
        roots = plan.roots(scope) if self._looks_deep else []
        self._before, self._watched = Snapshot(carried, roots), self._watched + 1
        self._leave(self._position + 1)

    def _leave(self, stop: int) -> None:
        """Gives Python the steps up to `stop`."""
        assert self._steps is not None
        if stop == self._steps.length:
            self._leave_rest()
        else:
            self.steps, self._position = self._steps.take(self._position, stop), stop

    def _leave_rest(self) -> None:
        self.is_done, self._before = True, None
        if self._steps is None or self._position == 0:
            self.steps = iterables.as_written(self._iterable)
        else:
            self.steps = self._steps.take(self._position, None)

    def _give_up(self, refusal: Unfusable, plan: LoopPlan, scope: Scope, stop: int) -> None:
        self._refusal = refusal.without_frames()
        # A loop that gathers outputs may keep its state in modules, out of sight.
        variables = plan.carried + plan.invariant if plan.outputs else plan.carried
        tensors = tensors_in(map(scope.variables.get, variables))
        is_recurrent = not plan.uses_number and next(tensors, None) is not None
        self._is_over_time |= (plan.indexes_tensor or is_recurrent) and not plan.indexes_layers
        self._leave(stop)

    @never_compiled
    def __exit__(
        self,
        error: type[BaseException] | None,
        value: BaseException | None,
        _: TracebackType | None,
    ) -> None:
        length = self._steps.length if self._steps else 0
        self._steps = self._iterable = self._before = None
        self.steps = ()
        if error is not None:
            return
        is_time_loop = self._is_over_time and _thread.time_loops == self._time_loops
        if self._is_over_time and (self._fused or length >= LONG):
            _thread.time_loops += 1
        self._loop.reporter.report(length, self._fused, self._refusal, is_time_loop)
