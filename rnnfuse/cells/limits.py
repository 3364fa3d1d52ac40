"""What the time loops ask of a cell's layout, in the terms of `csrc/cells/layout.h`."""

from itertools import groupby
from typing import Any

from rnnfuse import _cpu

LIMITS = _cpu.limits


class TooLarge(ValueError):
    pass


def check(cell: Any) -> None:
    sizes = {
        "stages": cell.stages,
        "inputs": cell.inputs,
        "states": cell.states + cell.held,
        "operands": cell.operands,
        "maps": len(cell.maps),
        "norms": len(cell.norms),
        "values of a norm": max((norm.values for norm in cell.norms), default=0),
        "vectors": len(cell.vectors),
        "adjoints": cell.adjoints,
        "parameters": len(cell.names),
    }
    for what, size in sizes.items():
        if size > LIMITS[what]:
            raise TooLarge(f"{size} {what}, where the kernels take {LIMITS[what]}")

    multiplying, observing = ([entry.stage for entry in table] for table in (cell.maps, cell.norms))
    runs = [operand for (_, operand), _ in groupby((m.stage, m.operand) for m in cell.maps)]
    rules = {
        "have an input, a state, a vector and a tape": all(
            (cell.inputs, cell.states, cell.vectors, cell.tape)
        ),
        "have an adjoint for each input": cell.adjoints >= cell.inputs,
        "list maps and norms by stage": _ascend(multiplying) and _ascend(observing),
        "list maps by matrix": _ascend([entry.matrix for entry in cell.maps]),
        "list vectors by tensor": _ascend([entry.tensor for entry in cell.vectors]),
        "keep each operand's maps together, in one stage": sorted(runs) == [*range(cell.operands)],
        "follow each stage but the last by either maps or norms": (
            sorted([*set(multiplying), *set(observing)]) == [*range(cell.stages - 1)]
        ),
        "take a sum or a maximum over one value": all(
            norm.values == 1 for norm in cell.norms if norm.reduction
        ),
    }
    for rule, kept in rules.items():
        if not kept:
            raise ValueError(f"the cell {cell.name} must {rule}")


def _ascend(numbers: list[int]) -> bool:
    return numbers == sorted(numbers)
