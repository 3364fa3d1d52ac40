"""Operators that only loop nests fuse, in terms of those that `lower.py` takes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rnnfuse.scan.compiler import rewrites
from rnnfuse.scan.compiler.rewrites import Rewrite, along, detached, gradient_only
from rnnfuse.scan.graph import Node

_LARGEST_SYSTEM = 8
_LARGEST_FOLDED_TABLE = 256  # rows. Multiplying them costs as much as some tens of steps.
_LONGEST_CUMSUM = 256  # its work is quadratic
_LONGEST_FILTER = 1024  # in weights for each output channel


def rewritten(node: Node) -> Any:
    """A node, or a tuple of them, with the same value and derivative."""
    if product := _embedded_product(node):
        return product
    if node.name == "index_put" and _is_row_write(node):
        return rewrites.rewritten(node, _put_in_rows)
    return rewrites.rewritten(node, _REWRITES.get(node.name))


def multiplies_an_embedding(node: Node) -> bool:
    return _small_embedding(node) is not None


def _small_embedding(product: Node) -> Node | None:
    """The lookup of a fed-back token, if constant weights multiply it and the table is small."""
    if product.name not in ("mm", "addmm") or product.kwargs:
        return None
    *bias, rows, weight = product.args
    while (
        rows.name in ("reshape", "select", "unsqueeze", "squeeze")
        and rows.shape.numel() == rows.args[0].shape.numel()
    ):
        rows = rows.args[0]
    if (
        rows.name != "embedding"
        or rows.args[2:]
        or any(n.varies for n in (*bias, weight, rows.args[0]))
    ):
        return None
    table = rows.args[0]
    is_per_column = all(len(b.shape) == 1 for b in bias) and table.shape[1] == weight.shape[0]
    return rows if is_per_column and table.shape[0] <= _LARGEST_FOLDED_TABLE else None


def _embedded_product(product: Node) -> Node | None:
    """The whole table is multiplied once, and each step looks up its row of that."""
    if (embedding := _small_embedding(product)) is None:
        return None

    def looked_up(table: Tensor, index: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        return torch.embedding(sum(bias, table @ weight), index.reshape(-1))

    *bias, _, weight = product.args
    return rewrites.traced(looked_up, (*embedding.args, weight, *bias), {}, product.origin)


def is_row_numbers(index: Node | None, source: Node) -> bool:
    """Whether it is `arange(len(source))`."""
    rows = source.shape[:1]
    return index is not None and index.name == "arange" and index.args in (rows, (0, *rows))


def _is_row_write(node: Node) -> bool:
    source, indices = node.args[:2]
    return len(indices) == 2 and is_row_numbers(indices[0], source) and len(indices[1].shape) == 1


def _put_in_rows(
    x: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    """`x[arange(len(x)), index] = values`"""
    index = indices[1].expand(len(x))
    if index.dtype == torch.bool:
        return NotImplemented
    index = torch.where(index < 0, index + x.shape[1], index)
    shape = len(x), 1, *x.shape[2:]
    values = values.expand(len(x), *x.shape[2:]).reshape(shape)
    index = index.view(len(x), *[1] * (x.dim() - 1)).expand(shape)
    return _scatter(x, 1, index, values, reduce="add" if accumulate else None)


def _put(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Tensor:
    """`x[:, index] = values`, with one place for the whole batch."""
    *others, index = indices
    dim = len(others)
    if (
        any(other is not None for other in others)
        or index.numel() != 1
        or index.dtype == torch.bool
    ):
        return NotImplemented
    taken = *x.shape[:dim], *index.shape, *x.shape[dim + 1 :]
    shape = *x.shape[:dim], 1, *x.shape[dim + 1 :]
    index = torch.where(index < 0, index + x.shape[dim], index).reshape([1] * x.dim())
    values = values.expand(taken).reshape(shape)
    return _scatter(x, dim, index, values, reduce="add" if accumulate else None, broadcasts=True)


def _scatter(
    x: Tensor,
    dim: int,
    index: Tensor,
    values: Tensor | float,
    reduce: str | None = None,
    broadcasts: bool = False,
) -> Tensor:
    """To one place in each row."""
    dim %= x.dim()
    shape = torch.Size([*x.shape[:dim], 1, *x.shape[dim + 1 :]])
    fits = not isinstance(values, Tensor) or values.shape == shape
    if not (fits and (broadcasts or index.shape == shape) and reduce in (None, "add")):
        return NotImplemented
    places = torch.arange(x.shape[dim], device=x.device)  # looking one up checks its range
    chosen = along(places, dim, x) == torch.embedding(places[:, None], index)[..., 0]
    return torch.where(chosen, x + values if reduce else values, x).to(x.dtype)


def _padded_embedding(table: Tensor, index: Tensor, padding: int, *_: bool) -> Tensor:
    rows = torch.embedding(table, index)
    return torch.where((index == padding)[..., None], detached(rows), rows)


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return NotImplemented
    for shift, dim in zip(shifts, dims, strict=True):
        if split := -shift % x.shape[dim]:
            x = torch.cat(x.tensor_split([split], dim)[::-1], dim)
    return x


def _slice_scatter(
    x: Tensor,
    part: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    start, end, _ = slice(start, end).indices(x.shape[dim])
    if step != 1:
        return NotImplemented
    before, _, after = x.tensor_split([start, max(start, end)], dim)
    return torch.cat([piece for piece in (before, part, after) if piece.numel()], dim)


def _select_scatter(x: Tensor, part: Tensor, dim: int, index: int) -> Tensor:
    index %= x.shape[dim]
    return _slice_scatter(x, part.unsqueeze(dim), dim, index, index + 1)


def _repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    x = x.view(*[1] * (len(counts) - x.dim()), *x.shape)
    pairs = list(zip(counts, x.shape, strict=True))
    spread = x.reshape([n for size in x.shape for n in (1, size)])
    return spread.expand([n for pair in pairs for n in pair]).reshape([a * b for a, b in pairs])


def _cumsum(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    size = x.shape[dim]
    is_count = x.dtype == torch.bool and dtype is None
    if not (x.is_floating_point() or is_count) or size > _LONGEST_CUMSUM:
        return NotImplemented
    is_earlier = torch.ones(size, size, dtype=torch.bool, device=x.device).triu()
    column = x.movedim(dim, -1)[..., None]
    terms = is_earlier & column if is_count else torch.where(is_earlier, column, 0)
    return terms.sum(-2).movedim(-1, dim)


def _any(x: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    dims = [dim] if isinstance(dim, int) else list(range(x.dim()) if dim is None else dim)
    return (x != 0).sum(dims, keepdim) > 0


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """A small one along one axis, as Tacotron 2 runs over its last attention weights."""
    stride, padding, dilation, is_transposed, _, groups = settings
    if x.dim() != 3 or is_transposed or groups != 1 or weight[0].numel() > _LONGEST_FILTER:
        return NotImplemented
    span = dilation[0] * (weight.shape[-1] - 1) + 1
    windows = pad(x, [padding[0]] * 2).unfold(-1, span, stride[0])[..., :: dilation[0]]
    result = (windows[:, None] * weight[:, :, None]).sum((2, 4))
    return result if bias is None else result + bias[:, None]


def _eliminated(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Gauss-Jordan with partial pivoting: the solution, and whether it must be left to the loop.

    The loop raises for a singular matrix, and LAPACK spreads infinities and NaN differently.
    """
    size = a.shape[-1]
    stack = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows = torch.cat([a.expand(*stack, -1, -1), b.expand(*stack, -1, -1)], -1)
    numbers = torch.arange(size, dtype=rewrites.exact_type(a), device=a.device)[:, None]
    is_singular: Any = False
    for k in range(size):
        candidates = torch.where(numbers >= k, detached(rows[..., :1]).abs(), -1)
        is_pivot = numbers == rewrites.first_maximum(candidates, -2)
        pivot_row = torch.where(is_pivot, rows, 0).sum(-2, keepdim=True)
        rows = torch.where(is_pivot, rows[..., k : k + 1, :], rows)
        is_singular = (pivot_row[..., 0, 0] == 0) | is_singular
        # The usual derivative of a quotient divides by the pivot twice, and overflows sooner.
        pivot = detached(pivot_row[..., :1])
        scaled = pivot_row[..., 1:] / pivot * (1 - gradient_only(pivot_row[..., :1] / pivot))
        rows = torch.where(numbers == k, scaled, rows[..., 1:] - rows[..., :1] * scaled)
    is_not_finite = (detached(rows) * 0).sum((-2, -1)) != 0
    return rows, (is_singular | is_not_finite).int()


def _solve(
    a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False
) -> tuple[Tensor, None, None, Tensor]:
    if a.shape[-1] > _LARGEST_SYSTEM or check_errors:
        return NotImplemented
    if b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1]):
        solution, info = _eliminated(a, b[..., None])
        return solution[..., 0], None, None, info
    solution, info = _eliminated(a, b) if left else _eliminated(a.mT, b.mT)
    return solution if left else solution.mT, None, None, info


def _inverse(a: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    if a.shape[-1] > _LARGEST_SYSTEM or check_errors:
        return NotImplemented
    return _eliminated(a, torch.eye(a.shape[-1], dtype=a.dtype, device=a.device))


_REWRITES: dict[str, Rewrite] = {
    "index_put": _put,
    "scatter": _scatter,
    "scatter_add": partial(_scatter, reduce="add"),
    "embedding": _padded_embedding,
    "roll": _roll,
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
    "repeat": _repeat,
    "cumsum": _cumsum,
    "any": _any,
    "all": lambda x, *args: ~_any(x == 0, *args),
    "dot": lambda a, b: (a * b).sum(),
    "convolution": _convolution,
    "_linalg_solve_ex": _solve,
    "linalg_inv_ex": _inverse,
}
