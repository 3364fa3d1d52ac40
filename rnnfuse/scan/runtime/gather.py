"""From the user's tensors to a kernel's, and back, in operators that autograd follows.

Each function here works out its indices once, and returns what is left to do at every call. Where a
kernel can read a tensor as it is, that is nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from rnnfuse.scan.compiler.cells.columns import ColumnGraph, Columns, Given, Matmul, State
from rnnfuse.scan.compiler.cells.numbering import runs
from rnnfuse.scan.compiler.cells.slots import SlotPlaces
from rnnfuse.scan.compiler.expressions import Value
from rnnfuse.scan.graph import Node

Known = Mapping[Node, Tensor]
Gather = Callable[[Known], Tensor]


class Gatherer:
    def __init__(self, graph: ColumnGraph, width: int) -> None:
        self.nodes: list[Node] = []  # all that the functions made so far will read
        self._graph, self._width = graph, width
        self._batch, self._dtype, self._device = graph.batch, graph.dtype, graph.device

    def rows(self, block: Given | State, columns: Sequence[int] | np.ndarray) -> Gather:
        """`[batch, columns]` after any dimension of time. A row that all share comes once."""
        node, take = block.node, self._taking(columns, block.size, -1)
        inner, size = block.inner, block.size
        as_is = node.shape == (self._batch if inner else 1, size) and inner in (0, size)
        self.nodes.append(node)
        if as_is and take is _whole and (node.dtype, node.device) == (self._dtype, self._device):
            return itemgetter(node)

        def gather(known: Known) -> Tensor:
            tensor = known[node]
            if not as_is:
                time = tensor.shape[: tensor.dim() - len(node.shape)]
                if 0 < inner < size:
                    tensor = tensor.reshape(*time, size // inner, -1, inner).transpose(-3, -2)
                tensor = tensor.reshape(*time, -1, size)
            return self._converted(take(tensor))

        return gather

    def vectors(self, run: list[Value]) -> Gather:
        node, size = run[0].data.block.node, run[0].data.block.size
        take = self._taking(_columns(run), size, 0)
        self.nodes.append(node)
        flat = len(node.shape) == 1
        if flat and take is _whole and (node.dtype, node.device) == (self._dtype, self._device):
            return itemgetter(node)
        return lambda known: self._converted(take(known[node] if flat else known[node].reshape(-1)))

    def matrix(self, run: list[Value], depth: int) -> Gather:
        """The weights of these slots of a product, a row for each unit, `depth` long."""
        block, _, places = run[0].data
        groups, rows = np.divmod(_columns(run), block.height)
        their_groups, columns = np.divmod(places, block.operand.shape[1])
        self.nodes.append(block.weight)
        tiles = []
        for group in np.intersect1d(groups, their_groups):
            ours, theirs = np.flatnonzero(groups == group), np.flatnonzero(their_groups == group)
            tiles.append((ours, theirs, self._tile(block, group, rows[ours], columns[theirs])))
        (ours, theirs, tile), spare = tiles[0], depth - len(places)
        if len(ours) == len(rows) and len(theirs) == len(places):
            return (lambda known: pad(tile(known), (0, spare))) if spare else tile
        placed = [(self._places(ours, theirs), tile) for ours, theirs, tile in tiles]

        def gather(known: Known) -> Tensor:
            matrix = torch.zeros(len(rows), depth, dtype=self._dtype, device=self._device)
            for where, tile in placed:
                matrix[where] = tile(known)
            return matrix

        return gather

    def projection(self, values: list[Value]) -> tuple[list[Gather], Gather]:
        """The parts of the operand that these inputs share, and the matrix that it goes through."""
        block, _, places = values[0].data
        ids = block.operand[0, list(places)]
        firsts = np.array([self._graph.block_of(column).first for column in ids])
        parts = []
        for part in np.split(ids, np.flatnonzero(np.diff(firsts)) + 1):
            given: Any = self._graph.block_of(part[0])
            parts.append(self.rows(given, part - given.first))
        matrices = [self.matrix(run, len(places)) for run in runs(values)]
        if len(matrices) == 1:
            return parts, matrices[0]
        return parts, lambda known: torch.cat([matrix(known) for matrix in matrices])

    def inputs(self, values: list[Value]) -> list[Gather]:
        """With PyTorch doing any products."""
        gathers = []
        for run in runs(values):
            block = run[0].data.block
            is_given = isinstance(block, Given)
            gathers.append(self.rows(block, _columns(run)) if is_given else self._projected(run))
        return gathers

    def side_by_side(self, parts: list[Gather], known: Known, steps: int, batch: int) -> Tensor:
        tensors, leading = [part(known) for part in parts], (steps, batch)
        if len(tensors) == 1 and tensors[0].shape[:-1] == leading:
            return tensors[0]
        return joined([tensor.expand(*leading, -1) for tensor in tensors], -1)

    def tensor(
        self, node: Node, columns: Columns, places_in_slots: SlotPlaces
    ) -> Callable[[Sequence[Tensor]], Tensor]:
        """From the kernel's slots to a tensor of the step, after any dimension of time."""
        take = self._taking(places_in_slots.places, len(places_in_slots.slots) * self._width, -1)
        size, inner = len(columns.ids), columns.inner
        shape = [-1 if self._graph.graph.scales(length) else length for length in node.shape]
        as_is = node.shape == (self._batch, size) and inner == size
        if (
            as_is
            and take is _whole
            and len(places_in_slots.slots) == 1
            and node.dtype == self._dtype
        ):
            return itemgetter(places_in_slots.slots[0])

        def gather(slots: Sequence[Tensor]) -> Tensor:
            tensor = take(joined([slots[k] for k in places_in_slots.slots], -1))
            if not as_is:
                time = tensor.shape[:-2]
                tensor = tensor.unflatten(-1, (-1, inner)).transpose(-3, -2)
                tensor = tensor.reshape([*time, *shape])
            return tensor if tensor.dtype == node.dtype else tensor.to(node.dtype)

        return gather

    def _projected(self, run: list[Value]) -> Gather:
        parts, matrix = self.projection(run)

        def gather(known: Known) -> Tensor:
            tensors = [part(known) for part in parts]
            leading = torch.broadcast_tensors(*(tensor[..., 0] for tensor in tensors))[0].shape
            return linear(joined([t.expand(*leading, -1) for t in tensors], -1), matrix(known))

        return gather

    def _tile(self, block: Matmul, group: int, rows: np.ndarray, columns: np.ndarray) -> Gather:
        take_rows = self._taking(rows, block.height, 0)
        take_columns = self._taking(columns, block.operand.shape[1], 1)
        node, which = block.weight, int(block.matrices[group])
        as_is = take_rows is take_columns is _whole and len(node.shape) == 2
        if as_is and not block.transposed and node.dtype == self._dtype:
            return itemgetter(node)

        def gather(known: Known) -> Tensor:
            matrix = known[node]
            matrix = matrix if matrix.dim() == 2 else matrix.flatten(0, -3)[which]
            matrix = matrix.t() if block.transposed else matrix
            return self._converted(take_columns(take_rows(matrix)))

        return gather

    def _places(
        self, rows: np.ndarray, columns: np.ndarray
    ) -> tuple[slice, slice] | tuple[Tensor, Tensor]:
        if _is_range(rows) and _is_range(columns):
            return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
        return self._index(rows)[:, None], self._index(columns)

    def _taking(
        self, given: Sequence[int] | np.ndarray, size: int, dim: int
    ) -> Callable[[Tensor], Tensor]:
        indices = np.asarray(given)
        first, count = int(indices[0]), len(indices)
        if _is_range(indices):
            return _whole if count == size else lambda t: t.narrow(dim, first, count)
        if (indices == first).all():
            return lambda t: t.narrow(dim, first, 1).repeat_interleave(count, dim)
        index = self._index(indices)
        return lambda t: t.index_select(dim, index)

    def _index(self, indices: np.ndarray) -> Tensor:
        with torch.inference_mode(False):  # a later call may save it for backward
            return torch.tensor(indices, device=self._device)

    def _converted(self, tensor: Tensor) -> Tensor:
        as_is = tensor.dtype == self._dtype and tensor.device == self._device
        return tensor if as_is else tensor.to(self._device, self._dtype)


def _whole(tensor: Tensor) -> Tensor:
    return tensor


def joined(tensors: list[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def _columns(run: list[Value]) -> np.ndarray:
    return np.concatenate([value.data.columns for value in run])


def _is_range(indices: np.ndarray) -> bool:
    return bool((np.diff(indices) == 1).all())
