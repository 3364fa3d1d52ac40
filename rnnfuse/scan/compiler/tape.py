"""What forward saves for backward: the fewest values from which the rest can be computed again.

Memory, not arithmetic, is what a tape costs. Of the smallest tapes, this is the one that leaves the
least to recompute: the minimum cut that lies nearest to backward.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from typing import Any

from rnnfuse.scan.compiler.expressions import SELECTIONS, Value
from rnnfuse.scan.graph import closure

_VARYING = ("state", "input", "product", "total")
_UNLIMITED = 1 << 30


def choose_tape(
    computed: Collection[Value], needed: Iterable[Value], maxima: Iterable[Value]
) -> list[Value]:
    """From the values that forward has `computed`, for those that backward has `needed`."""
    values = closure(needed, lambda value: value.args)
    exact = _compared_with(maxima, values).intersection(computed)
    # The flow runs from backward to the leaves. A value is an edge from its exit to its entry.
    room: dict[Any, dict[Any, int]] = defaultdict(lambda: defaultdict(int))
    for value in values:
        room[value, "exit"][value, "entry"] = 1 if value in computed else _UNLIMITED
        for arg in value.args:
            room[value, "entry"][arg, "exit"] = _UNLIMITED
        if value.op in _VARYING or value in exact:
            room[value, "entry"]["leaves"] = _UNLIMITED
    for value in needed:
        room["backward"][value, "exit"] = _UNLIMITED

    while "leaves" in (came_from := _reach(room)):
        end = "leaves"
        while (start := came_from[end]) is not None:
            room[start][end] -= 1
            room[end][start] += 1
            end = start
    return [v for v in values if (v, "exit") in came_from and (v, "entry") not in came_from]


def _compared_with(maxima: Iterable[Value], values: list[Value]) -> set[Value]:
    """These cannot be computed again: with another FMA, none of them need equal the maximum."""
    derived, compared = set(maxima), set()
    for value in values:
        if not derived.isdisjoint(value.args):
            derived.add(value)
        if value.op in SELECTIONS and not derived.isdisjoint(value.args[:2]):
            compared |= {side for side in value.args[:2] if side.args}
    return compared


def _reach(room: dict[Any, dict[Any, int]]) -> dict[Any, Any]:
    came_from: dict[Any, Any] = {"backward": None}
    waiting = deque(came_from)
    while waiting:
        start = waiting.popleft()
        for end, left in room[start].items():
            if left > 0 and end not in came_from:
                came_from[end] = start
                waiting.append(end)
    return came_from
