"""Statements as loop nests in C++, in the terms of `csrc/cpu/nests.h`.

Only loop bounds, primitives and numbers are written, and so nothing of the user's text.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from rnnfuse.scan.compiler.expressions import SELECTIONS
from rnnfuse.scan.compiler.nests.ir import MAY_FAIL, Index, Op
from rnnfuse.scan.compiler.nests.layout import NestTiling, address, choose_nest
from rnnfuse.scan.compiler.nests.schedule import Element, Statement, Term

_INFIX = {"add": "+", "sub": "-", "int_and": "&", "int_or": "|", "int_xor": "^"}
_INFIX |= {"int_less": "<", "int_equal": "=="}
_MOST_IN_ONE_NEST = 12  # statements. More would spill registers, and compile slowly.
_SCALAR_PRIMITIVES = {"load", "number", "add", "sub", "mul", "div", *SELECTIONS}


class _Run(NamedTuple):
    """Some of a loop's iterations, in blocks of `size`. A short vector is a run of its own."""

    loop: str
    start: int
    stop: int
    size: int
    lanes: int  # 1 for any loop but the vector's


def indented(lines: Iterator[str] | list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def block(header: str, lines: Iterator[str] | list[str]) -> list[str]:
    return [f"{header} {{".lstrip(), *indented(lines), "}"]


def nests(
    statements: Iterable[Statement], tiling: NestTiling, name: Callable[[Op], str]
) -> Iterator[list[str]]:
    """Neighbours share a nest where they can, so that a value is still in its register."""
    group: list[_NestPrinter] = []
    for statement in statements:
        printer = _NestPrinter(statement, tiling, name)
        if group and not (len(group) < _MOST_IN_ONE_NEST and all(map(printer.may_join, group))):
            yield group[0].lines(group[1:])
            group = []
        group.append(printer)
    if group:
        yield group[0].lines(group[1:])


class _NestPrinter:
    def __init__(self, statement: Statement, tiling: NestTiling, name: Callable[[Op], str]) -> None:
        self._statement, self._tiling, self._name = statement, tiling, name
        self._nest = choose_nest(statement, tiling)
        self._terms = {term: f"v{k}" for k, term in enumerate(statement.body)}
        kept = [loop for loop in self._nest.extents if loop in statement.target_loops]
        self._reduced = [loop for loop in self._nest.extents if loop not in kept]
        # The loop that the largest operand does not vary with goes inside, so that it is reused.
        blocked = list(self._nest.blocked)[::-1]
        unblocked = sorted(
            (k for k in kept if k not in blocked), key=lambda k: k == self._nest.vector
        )
        self._kept = unblocked + blocked
        self._reduced.sort(key=lambda loop: loop == self._nest.vector)
        # In vectors, a recurrence of one number would wait for a broadcast after each statement.
        is_plain = all(term.op in _SCALAR_PRIMITIVES for term in statement.body)
        self._is_scalar = is_plain and self._nest.vector is None and not self._reduced

    def may_join(self, earlier: "_NestPrinter") -> bool:
        """Whether both have the same loops, and no iteration reads what another one writes."""
        ours, theirs = self._nest, earlier._nest
        if (ours.extents, ours.vector) != (theirs.extents, theirs.vector):
            return False
        return self._keeps_apart(earlier) and earlier._keeps_apart(self)

    def _keeps_apart(self, other: "_NestPrinter") -> bool:
        """Whether each iteration writes a place of its own, and `other` touches only that one."""
        target = self._statement.target
        if self._reduced or target.lookups or any(len(i.terms) > 1 for i in target.indices):
            return False
        memory, place = self._name(target.buffer), address(target, self._tiling)
        touched = (*other._statement.reads, other._statement.target)
        return all(
            address(element, self._tiling) == place
            for element in touched
            if self._name(element.buffer) == memory
        )

    def lines(self, joined: Sequence["_NestPrinter"]) -> list[str]:
        """The nest, with the `joined` statements after this one in its innermost loop."""
        lines = []
        for runs in itertools.product(*map(self._runs, self._kept)):
            inner = self._reduction(runs) if self._reduced else self._elementwise(runs)
            if joined:
                inner = block("", inner)
                inner += [line for each in joined for line in block("", each._elementwise(runs))]
            for run in reversed(runs):
                inner = self._loop(run, inner)
            lines += inner if runs else block("", inner)
        return lines

    def _runs(self, loop: str) -> list[_Run]:
        extent, size = self._nest.extents[loop], self._nest.blocked.get(loop, 1)
        lanes = self._tiling.lanes if loop == self._nest.vector else 1
        whole = extent // lanes
        blocks = whole // size * size * lanes
        runs = [
            _Run(loop, 0, blocks, size, lanes),
            _Run(loop, blocks, whole * lanes, whole % size, lanes),
            _Run(loop, whole * lanes, extent, 1, extent % lanes),
        ]
        return [run for run in runs if run.stop > run.start]

    def _loop(self, run: _Run, inner: list[str]) -> list[str]:
        name = f"{run.loop}_first" if run.loop in self._nest.blocked else run.loop
        step = run.size * run.lanes
        # Unrolled, a short loop would only take longer to compile.
        pragma = "RNNFUSE_NO_UNROLL " * (run.stop - run.start > step)
        return block(
            f"{pragma}for (Index {name} = {run.start}; {name} < {run.stop}; {name} += {step})",
            inner,
        )

    def _each_in_block(self, runs: tuple[_Run, ...], inner: list[str]) -> list[str]:
        """`k` counts the members of the block."""
        count, positions = 1, []
        for run in runs:
            if run.loop in self._nest.blocked:
                offset = f"k / {count} % {run.size} * {run.lanes}"
                positions.append(f"const Index {run.loop} = {run.loop}_first + {offset};")
                count *= run.size
        return block(f"RNNFUSE_UNROLL for (int k = 0; k < {count}; ++k)", positions + inner)

    def _lanes(self, runs: tuple[_Run, ...]) -> int:
        return next((run.lanes for run in runs if run.loop == self._nest.vector), 1)

    def _elementwise(self, runs: tuple[_Run, ...]) -> list[str]:
        lanes = self._lanes(runs)
        return [*self._body(lanes), self._store(self._terms[self._statement.result], lanes)]

    def _reduction(self, runs: tuple[_Run, ...]) -> list[str]:
        statement, count = self._statement, math.prod(run.size for run in runs)
        combine = statement.combine.title()
        lines = [f"V sums[{count}];", f"start<{combine}>(sums);"]
        for inner_runs in itertools.product(*map(self._runs, self._reduced)):
            inner = self._each_in_block(runs, self._accumulation(runs + inner_runs))
            for run in reversed(inner_runs):
                inner = self._loop(run, inner)
            lines += inner
        value = "sums[k]"
        if self._nest.vector in self._reduced:
            lines.append(f"const V totals = across_lanes<{combine}, T>(sums);")
            value = "broadcast(totals[k])"
        places = list(self._body(1, self._lookups()))
        return lines + self._each_in_block(runs, [*places, self._store(value, self._lanes(runs))])

    def _accumulation(self, runs: tuple[_Run, ...]) -> list[str]:
        statement, lanes, result = self._statement, self._lanes(runs), self._statement.result
        combine, value = statement.combine.title(), self._terms[result]
        is_short = self._nest.vector in self._reduced and lanes < self._tiling.lanes
        if is_short:
            value = f"padded<{combine}>({value}, {lanes})"
        elif combine == "Sum" and result.op == "mul":  # as a fused multiply-add
            value = " * ".join(self._terms[arg] for arg in result.args)
        return [*self._body(lanes), f"sums[k] = {combine}::of(sums[k], {value});"]

    def _lookups(self) -> set[Term]:
        """The terms that the target's place is computed from."""
        found: set[Term] = set()
        waiting = self._statement.target.lookups
        while waiting:
            found.add(term := waiting.pop())
            waiting += term.data.lookups if term.op == "load" else term.args
        return found

    def _body(self, lanes: int, only: set[Term] | None = None) -> Iterator[str]:
        for term, name in self._terms.items():
            if only is None or term in only:
                of_type = "Index" if term.is_integer else "T" if self._is_scalar else "V"
                yield f"const {of_type} {name} = {self._expression(term, lanes)};"

    def _expression(self, term: Term, lanes: int) -> str:
        args = [self._terms[arg] for arg in term.args]
        if term.op == "load":
            pointer, stride = self._pointer(term.data)
            is_scalar = term.is_integer or self._is_scalar
            return f"*({pointer})" if is_scalar else f"read<{lanes}, {stride}>({pointer})"
        if term.op == "number":
            number = f"T({_literal(float(term.data))})"
            return number if self._is_scalar else f"broadcast({number})"
        if term.op == "integer":
            return f"Index({term.data % 2**64}ull)"
        if term.op == "to_float":
            return f"broadcast(T({args[0]}))"
        if term.op in SELECTIONS and self._is_scalar:
            left, right, then, otherwise = args
            return f"blend({left} {SELECTIONS[term.op]} {right}, {then}, {otherwise})"
        if term.op in _INFIX:
            return f" {_INFIX[term.op]} ".join(args)
        return f"{term.op}({', '.join(args + ['failed'] * (term.op in MAY_FAIL))})"

    def _store(self, value: str, lanes: int) -> str:
        statement = self._statement
        pointer, stride = self._pointer(statement.target)
        if statement.result.is_integer:
            return f"*({pointer}) = {value};"
        if self._is_scalar:
            return f"*({pointer}) {'+=' if statement.accumulates else '='} {value};"
        verb = "add_to" if statement.accumulates else "write"
        return f"{verb}<{lanes}, {stride}>({pointer}, {value});"

    def _pointer(self, element: Element) -> tuple[str, int]:
        """And how far apart its lanes are."""
        place: Index = address(element, self._tiling)
        parts = [self._name(element.buffer)] + [str(place.offset)] * bool(place.offset)
        for variable, factor in place.terms:
            name = self._terms[variable] if isinstance(variable, Term) else variable
            parts.append(f"{name} * {factor}" if factor != 1 else str(name))
        return " + ".join(parts), place.factor(self._nest.vector)


def _literal(number: float) -> str:
    if math.isfinite(number):
        return number.hex() if number != int(number) or abs(number) > 1e6 else repr(number)
    return '__builtin_nan("")' if number != number else f"{'-' * (number < 0)}__builtin_inf()"
