"""What each stage of each pass reads, computes and writes, and so the cell's layout.

Products, inputs, vectors and the tape can be read at any stage. Any other value that outlives its
stage is carried in a slot of the state: one whose old value is spent, or else a held one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rnnfuse.scan.compiler.cells.differentiate import Passes
from rnnfuse.scan.compiler.cells.numbering import Numbering
from rnnfuse.scan.compiler.cells.slots import Recurrence
from rnnfuse.scan.compiler.cells.tape import choose_tape
from rnnfuse.scan.compiler.expressions import Value
from rnnfuse.scan.graph import closure

_FLEETING = ("total", "operand_grad", "pooled")  # there to be read for one stage only


class Read(NamedTuple):
    verb: str  # a method of the `unit`
    slot: int


_CARRIED = Read("", 0)  # until it has a slot


class Write(NamedTuple):
    verb: str
    slot: int
    value: Value


@dataclass
class Stage:
    reads: dict[Value, Read] = field(default_factory=dict)
    computed: list[Value] = field(default_factory=list)  # in order, numbers too
    writes: list[Write] = field(default_factory=list)


class Schedule:
    def __init__(self, recurrence: Recurrence, numbering: Numbering) -> None:
        self._numbering, self._passes = numbering, Passes(recurrence, numbering)
        self.numbers: list[Value] = []  # those that are passed as vectors, after the others
        self.states = len(recurrence.carried)
        low, gradient, stage = self._passes.forward, self._passes.gradient, numbering.stage
        feeding = {value.args[0]: stage[value] for value in numbering.maps}

        # The inputs' adjoints come first. Any other slot with the same gradient shares one.
        self.adjoints = list(map(gradient, numbering.inputs)) or [gradient(None)]
        learned = [v for v in numbering.vectors if v.data.block.node.requires_grad]
        for value in map(gradient, numbering.maps + learned):
            self.adjoints += [] if value in self.adjoints else [value]

        forward: list[list[Write]] = [[] for _ in range(numbering.stages)]
        backward: list[list[Write]] = [[] for _ in range(numbering.stages)]
        for k, operand in enumerate(numbering.operands):
            forward[feeding[operand]].append(Write("feed", k, low[operand]))
            backward[feeding[operand]].append(Write("refeed", k, low[operand]))
        for m, value in enumerate(numbering.maps):
            backward[stage[value] + 1].append(Write("multiply", m, gradient(value)))
        for n, value in enumerate(numbering.totals):
            forward[stage[value]].append(Write("observe", n, low[value.args[0]]))
            backward[stage[value] + 1].append(Write("pool", n, gradient(value)))
        emits = [Write("emit", k, value) for k, value in enumerate(self.adjoints)]
        states = [low[value] for _, value in recurrence.carried]
        grads = [gradient(now) for now, _ in recurrence.carried]

        computed = set(closure(_roots(forward, states), lambda value: value.args))
        needed = _roots([*backward, emits], grads)
        maxima = [low[value] for value in numbering.totals if value.op != "sum"]
        self.tape = choose_tape(computed, needed, maxima)
        places = {value: k for k, value in enumerate(self.tape)}
        self.taped = [places.get(low[operand], -1) for operand in numbering.operands]
        saves = [Write("save", k, value) for k, value in enumerate(self.tape)]

        # When, counted in the order of its pass, each result of an exchange can first be read.
        last, pool = numbering.stages - 1, self._passes.pool
        arrivals = {low[value]: at + 1 for value, at in stage.items()}
        for k, value in enumerate(numbering.operands):
            arrivals[pool.value("operand_grad", (), k)] = last - feeding[value]
        for n, value in enumerate(numbering.totals):
            arrivals[pool.value("pooled", (), n)] = last - stage[value]

        taped = {value: Read("saved", k) for k, value in enumerate(self.tape)}
        ahead = _Pass("state", states, {}, arrivals, self._leaf, forward, saves)
        back = _Pass("grad", grads, taped, arrivals, self._leaf, backward[::-1], emits)
        self.forward, self.backward = ahead.stages, back.stages[::-1]
        self.held = max(ahead.held, back.held)

    def adjoint(self, value: Value) -> int:
        """Of a map or a vector. One that learns nothing names any, and its sum is not used."""
        gradient = self._passes.gradient(value)
        return self.adjoints.index(gradient) if gradient in self.adjoints else 0

    def _leaf(self, value: Value) -> Read | None:
        """All but the plainest numbers are passed at run time, so a new one compiles nothing."""
        if value.op != "number":
            return None if value.args else Read(value.op, value.data)
        number = float(value.data)
        if abs(number) <= 8 and (2 * number).is_integer():
            return None
        self.numbers += [] if value in self.numbers else [value]
        return Read("vector", len(self._numbering.vectors) + self.numbers.index(value))


class _Pass:
    """A state is computed as early as can be, and anything else when it is first needed."""

    def __init__(
        self,
        verb: str,
        finals: list[Value],
        taped: dict[Value, Read],
        arrivals: dict[Value, int],
        leaf: Callable[[Value], Read | None],
        due: Sequence[list[Write]],
        anytime: list[Write],
    ) -> None:
        """`due` has what each stage must write. The others are written where they are computed."""
        self.stages, self.held = [Stage(writes=list(writes)) for writes in due], 0
        self._verb, self._finals, self._taped = verb, finals, taped
        self._home: dict[Value, int] = {}  # the stage that computes a value which does not last
        used = set(closure(_roots(due, finals), self._args))
        values = closure(_roots([*due, anytime], finals), self._args)
        lasting = self._lasting(values)
        earliest: dict[Value, int] = {}
        for value in values:
            arrival = 0 if value in taped else arrivals.get(value, 0)
            earliest[value] = max((earliest[arg] for arg in self._args(value)), default=arrival)
        prompt = [*finals, *(write.value for write in anytime if write.value not in used)]
        prompt += [value for value in values if value.op in _FLEETING and value not in taped]

        self._home = {value: -1 for value in values if value.op == verb}
        self._spent = dict(self._home)  # the last stage that needs it
        first_used: dict[Value, int] = {}
        for position, stage in enumerate(self.stages):
            wanted = _roots([stage.writes], [v for v in prompt if earliest[v] == position])
            for value in closure(wanted + finals * (stage is self.stages[-1]), self._args):
                first_used.setdefault(value, position)
                if value in self._home:
                    self._spent[value], stage.reads[value] = position, _CARRIED
                    continue
                if read := taped.get(value) or leaf(value):
                    stage.reads[value] = read
                else:
                    stage.computed.append(value)
                if value not in lasting:
                    self._home[value] = self._spent[value] = position
        for write in anytime:
            self.stages[first_used[write.value]].writes.append(write)
        self._carry()

    def _args(self, value: Value) -> Sequence[Value]:
        return () if value in self._taped or value in self._home else value.args

    def _lasting(self, values: list[Value]) -> set[Value]:
        """Those that each stage reads or computes for itself: any that follow from the tape too."""
        constant, lasting = set(), set()
        for value in values:
            if value in self._taped or value.op in ("number", "vector"):
                constant.add(value)
            elif value.op in ("input", "product"):
                lasting.add(value)
            elif value.args and constant.issuperset(value.args):
                constant.add(value)
        return constant | lasting

    def _carry(self) -> None:
        slot = {value: value.data for value, home in self._home.items() if home < 0}
        holding, states = {k: value for value, k in slot.items()}, len(self._finals)
        last = len(self.stages) - 1
        idle = [k for k, final in enumerate(self._finals) if self._home.get(final, last) == last]
        for position, stage in enumerate(self.stages):
            carried = (value for value, read in stage.reads.items() if read is _CARRIED)
            stage.reads |= {value: Read(self._verb, slot[value]) for value in carried}
            holding = {k: value for k, value in holding.items() if self._spent[value] > position}
            moves = []
            for value in (v for v, home in self._home.items() if home == position < self._spent[v]):
                own = [k for k, final in enumerate(self._finals) if final is value]
                spare = range(states, states + len(holding) + 1)
                slot[value] = next(k for k in (*own, *idle, *spare) if k not in holding)
                holding[slot[value]], self.held = value, max(self.held, slot[value] + 1 - states)
                moves.append((slot[value], value))
            if position == last:
                moves = [(k, final) for k, final in enumerate(self._finals) if slot.get(final) != k]
            stage.writes += [Write(f"set_{self._verb}", *move) for move in moves]


def _roots(writes: Sequence[Sequence[Write]], finals: list[Value]) -> list[Value]:
    return [write.value for stage in writes for write in stage] + finals
