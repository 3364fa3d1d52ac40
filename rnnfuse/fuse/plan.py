"""A loop's body as a step of `scan`, with all that is needed to call it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from rnnfuse.fuse.iterables import Item, Steps
from rnnfuse.fuse.scope import Getter, Scope, Unknown, category
from rnnfuse.scan.unfusable import Unfusable


class Span(NamedTuple):
    """Some consecutive steps of one run of a loop."""

    steps: Steps
    start: int
    stop: int
    lookups: Sequence[Any]  # the values of `LoopPlan.getters`


class Formula(NamedTuple):
    """Python arithmetic on the step's number, and on values that the loop leaves alone."""

    function: Callable[..., object] | None  # `None` for the step's number itself
    lookups: tuple[int, ...]  # its first arguments, as places in `Span.lookups`
    columns: tuple[int, ...]  # its other arguments, as places in `Steps.columns`

    def over(self, span: Span) -> Iterable[Any]:
        """Its value at each step."""
        numbers = [span.steps.columns[k][span.start : span.stop] for k in self.columns]
        if self.function is None:
            return numbers[0]
        function = partial(self.function, *[span.lookups[k] for k in self.lookups])
        return map(function, *numbers) if numbers else [function()]

    def truth(self, span: Span) -> object:
        """At the first step."""
        try:
            return bool(next(iter(self.over(span))))
        except Exception:  # the loop will raise it, if it gets there
            return Unknown


class Indexed(NamedTuple):
    """`base[..., position, ...]`, or `base[..., position:stop, ...]`."""

    base: int  # a place in `Span.lookups`
    axis: int
    position: Formula
    stop: Formula | None


class Appended(NamedTuple):
    """The list that `append` adds to."""

    base: int
    name: str | None  # if it is a variable


class Written(NamedTuple):
    """`place = value`."""

    place: Indexed
    within: Formula  # the index into one step of the base

    @property
    def base(self) -> int:
        return self.place.base


@dataclass
class LoopPlan:
    """It holds for runs whose lookups are of these categories, and whose tests come out alike."""

    item: Item
    getters: list[Getter] = field(default_factory=list)
    categories: list[object] = field(default_factory=list)
    tests: list[tuple[Formula, object]] = field(default_factory=list)

    refusal: Unfusable | None = None
    step: Callable[..., tuple[tuple[Tensor, ...], object]] | None = None
    carried: tuple[str, ...] = ()  # the variables that go from step to step
    invariant: tuple[str, ...] = ()  # those that the step only reads
    temporary: frozenset[str] = frozenset()  # those that each step assigns afresh
    augmented: frozenset[str] = frozenset()  # the carried ones that `+=` and its kin assign
    global_names: tuple[str, ...] = ()
    inputs: list[int | Indexed | Formula] = field(default_factory=list)  # an `int` is a column
    outputs: list[Appended | Written] = field(default_factory=list)
    needs_first_step: bool = False  # whether a step must have run in Python before fused ones
    assigns_members: bool = False  # whether it assigns to attributes or items of what it is given
    indexes_tensor: bool = False
    indexes_layers: bool = False
    uses_number: bool = False

    def sources(self, span: Span) -> list[Tensor | Sequence[object]]:
        """The tensors and lists that inputs are read from by index."""
        return [span.lookups[source.base] for source in self.inputs if type(source) is Indexed]

    def targets(self, span: Span) -> list[Any]:
        """The list or the tensor that each output goes to."""
        return [span.lookups[output.base] for output in self.outputs]

    def roots(self, scope: Scope) -> list[object]:
        """The values from which the step reaches all else."""
        variables = [scope.variables.get(name) for name in (*self.invariant, *self.carried)]
        return variables + [scope.globals.get(name) for name in self.global_names]

    def span(self, scope: Scope, steps: Steps, start: int) -> Span | None:
        """The steps from `start` on that this plan holds for, if it holds for any."""
        lookups = [scope.value(getter) for getter in self.getters]
        if steps.item != self.item or list(map(category, lookups)) != self.categories:
            return None
        span = Span(steps, start, steps.length, lookups)
        for test, outcome in self.tests:
            if test.truth(span) is not outcome:
                return None
        for test, outcome in self.tests:
            if test.columns:
                span = span._replace(stop=start + _count_alike(test.over(span), outcome))
        return span


def _count_alike(values: Iterable[object], outcome: object) -> int:
    """How many leading values have this truth. It is at least 1."""
    count = 0
    try:
        for value in values:
            if bool(value) is not outcome:
                break
            count += 1
    except Exception:  # the loop will raise it at that step
        pass
    return max(count, 1)
