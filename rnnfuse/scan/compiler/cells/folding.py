"""Products of one operand that follow or add to each other, as one product with a computed weight.

That is how a low-rank update, `W h + s B (A h)`, comes to cost a step no more than `W h`.
"""

from collections import Counter
from typing import NamedTuple

import torch

from rnnfuse.scan.compiler.rewrites import Rewrite, traced
from rnnfuse.scan.graph import Node, Varies, ancestry


class _Affine(NamedTuple):
    """`operand @ weight + bias`"""

    operand: Node
    weight: Node
    bias: Node | None


def folded(roots: list[Node], others: list[Node]) -> dict[Node, Node]:
    """What may stand for some nodes on the way to `roots`. The `others` are read as well."""
    nodes = ancestry([*roots, *others])
    readers = Counter([*roots, *others, *(o for node in nodes for o in node.operands)])
    forms: dict[Node, _Affine] = {}
    replacements = {}
    for node in ancestry(roots):
        if node.varies != Varies.WITH_STATE or len(node.shape) != 2 or node.kwargs:
            continue
        inner = [forms.get(o) if readers[o] == 1 else None for o in node.operands]
        if form := _fold(node, inner):
            forms[node], (x, weight, bias) = form, form
            product = (torch.mm, x, weight) if bias is None else (torch.addmm, bias, x, weight)
            replacements[node] = _computed(node, *product)
        elif node.name in ("mm", "addmm") and _only_operand_varies(node):
            forms[node] = _Affine(*node.args[-2:], *node.args[:-2] or [None])
    return replacements


def _fold(node: Node, inner: list[_Affine | None]) -> _Affine | None:
    first = inner[0] if inner else None
    if any(operand.dtype != node.dtype or node.dtype.itemsize < 4 for operand in node.operands):
        return None  # a sum of weights in 16 bits would lose a small update
    if node.name == "mm" and _only_operand_varies(node) and first and first.bias is None:
        if first.weight.shape[1] < min(first.weight.shape[0], node.shape[1]):  # of low rank
            return first._replace(weight=_computed(node, torch.mm, first.weight, node.args[1]))
    elif node.name == "mul" and first and first.bias is None and _is_scalar(node.args[1]):
        return first._replace(weight=_computed(node, torch.mul, first.weight, node.args[1]))
    elif node.name == "add" and first and (second := inner[-1]) and len(inner) == 2:
        alike = first.operand is second.operand and first.weight.shape == second.weight.shape
        if alike and not (first.bias and second.bias):
            weight = _computed(node, torch.add, first.weight, second.weight)
            return _Affine(first.operand, weight, first.bias or second.bias)
    return None


def _is_scalar(value: object) -> bool:
    return not isinstance(value, Node) or (value.varies == Varies.NEVER and not value.shape)


def _only_operand_varies(node: Node) -> bool:
    *bias, _, weight = node.args
    return all(part.varies == Varies.NEVER for part in (*bias, weight))


def _computed(near: Node, function: Rewrite, *args: Node | float) -> Node:
    return traced(function, args, {}, near.origin)
