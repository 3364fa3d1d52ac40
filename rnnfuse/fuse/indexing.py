"""Recognises `x[:, t]` and its kin: a sequence that the loop leaves alone, at the step's number."""

import ast
from typing import Any

from torch import Tensor, nn

from rnnfuse.fuse.formulas import Formulas
from rnnfuse.fuse.plan import Indexed, LoopPlan


def indexed(
    node: ast.Subscript, formulas: Formulas, plan: LoopPlan
) -> tuple[Indexed, list[ast.expr]] | None:
    """That place, and the index into what is there. The plan learns what the loop goes over."""
    parts = list(node.slice.elts) if isinstance(node.slice, ast.Tuple) else [node.slice]
    numbered = [part for part in parts if formulas.uses_number(part) and formulas.expanded(part)]
    if not numbered or (base := formulas.look_up(node.value)) is None:
        return None
    part, k = numbered[0], parts.index(numbered[0])
    sequence: Any = formulas.values[base]
    is_tensor = formulas.category(base) is Tensor
    is_list = formulas.category(base) in (list, tuple)
    example = sequence[0] if is_list and sequence else sequence
    plan.indexes_tensor |= is_tensor or type(example) is Tensor
    plan.indexes_layers |= isinstance(example, nn.Module)
    is_item = is_list and part is node.slice and not isinstance(part, ast.Slice)
    if not (is_tensor or is_item) or (axis := _axis(parts[:k], parts[k + 1 :], formulas)) is None:
        return None

    match part:
        case ast.Slice(ast.expr() as lower, ast.expr() as upper, None):
            if not (formulas.uses_number(lower) and formulas.uses_number(upper)):
                return None
            position, stop = formulas.formula(lower), formulas.formula(upper)
            parts[k] = ast.copy_location(ast.Slice(), part)
        case ast.Slice():
            return None
        case _:
            position, stop = formulas.formula(parts.pop(k)), None
    return position and (Indexed(base, axis, position, stop), parts)


def _axis(before: list[ast.expr], after: list[ast.expr], formulas: Formulas) -> int | None:
    """The axis that an index acts on, between these others."""
    from_end = any(getattr(part, "value", None) is Ellipsis for part in before)
    axes = 0
    for part in after if from_end else before:
        is_slice = isinstance(part, ast.Slice)
        category = slice if is_slice else formulas.category(formulas.look_up(part))
        if category not in (slice, int, type(None)):
            return None
        axes += category is not type(None)
    return -1 - axes if from_end else axes
