"""Seeded random layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from rnnfuse.cells import CELLS, Cell, Parameters
from rnnfuse.layer import Batch, Layer, Results, state_dtype


@dataclass(frozen=True)
class Case:
    cell: str | Cell  # a built-in one may go by its name
    steps: int
    batch: int
    hidden: int
    dtype: torch.dtype = torch.float32
    input_size: int | None = None  # the hidden width by default; LSWM then has no projection
    proj_size: int | None = None  # two thirds of the hidden width by default, for `*_proj` cells
    directions: int = 1
    reverse: bool = False
    batch_first: bool = False
    ragged: Literal["packed", "lengths"] | None = None
    resets: bool = False
    dropout: bool = False
    return_states: bool = False
    bias: bool = True
    tf32: bool = False
    weight_scale: float = 1.0
    seed: int = 0

    def build(
        self, device: torch.device | str = "cpu", parameters: Sequence[Parameters] = ()
    ) -> tuple[Layer, Results]:
        """A layer and gradients for its results. Padding holds NaN. Global seeds are untouched.

        Cases that differ only in their batch and length can share their `parameters`.
        """
        generator = torch.Generator().manual_seed(self.seed)
        cell = CELLS[self.cell] if isinstance(self.cell, str) else self.cell
        hidden, carried = self.hidden, state_dtype(self.dtype)
        input_size = self.input_size or hidden
        output = (self.proj_size or max(1, hidden * 2 // 3)) if cell.projected else hidden

        def uniform(*shape: int) -> Tensor:
            return torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")

        def draw(*shape: int, scale: float = 1.0, centre: float = 0.0) -> Tensor:
            return uniform(*shape).mul_(2).sub_(1).mul_(scale).add_(centre).to(device, self.dtype)

        def parameter(name: str, shape: tuple[int, ...]) -> Tensor | None:
            if cell.generated and name == cell.names[-1]:  # the step's constants
                numbers = torch.tensor(cell.numbers, dtype=self.dtype, device=device)  # type: ignore[attr-defined]
                return numbers.repeat_interleave(hidden)
            unprojected = name in cell.projection and input_size == hidden
            if cell.generated and name == cell.names[0]:
                unprojected = input_size == cell.inputs * hidden
            if unprojected or (name.startswith("bias") and not self.bias):
                return None
            if name.startswith("gain"):
                return draw(*shape, scale=0.25, centre=0.75)
            return draw(*shape, scale=self.weight_scale / hidden**0.5)

        def state() -> list[Tensor]:
            widths = cell.state_widths(hidden, output)
            return [draw(self.directions, self.batch, width).to(carried) for width in widths]

        batch = self._batch(uniform(self.batch), device)
        rows = self.steps * self.batch if batch.batch_sizes is None else batch.batch_sizes.sum()
        x = draw(int(rows), input_size, scale=1.7)
        x = x.masked_fill(batch.without_padding(torch.ones_like(x)) == 0, torch.nan)
        if self.resets:
            batch = batch.with_resets(
                batch.pad((uniform(len(x), 1) < 0.2).to(device))[..., 0], self.directions
            )
        dropout_mask = (uniform(self.directions, self.batch, output) < 0.8) * 1.25
        shapes = cell.parameter_shapes(input_size, hidden, output)
        layer = Layer(
            cell=cell,
            batch=batch,
            x=x,
            initial=state(),
            parameters=parameters
            or [list(map(parameter, cell.names, shapes)) for _ in range(self.directions)],
            dropout_mask=dropout_mask.to(device, carried) if self.dropout else None,
            reverse=self.reverse,
            return_states=self.return_states,
            tf32=self.tf32,
        )
        sequences = [draw(len(x), self.directions * width) for width in layer.sequence_widths]
        return layer, Results(sequences, state())

    def _batch(self, shares: Tensor, device: torch.device | str) -> Batch:
        if self.ragged is None:
            return Batch(self.steps, self.batch, self.batch_first)
        lengths = (shares * (self.steps + 1)).long()
        lengths[self.batch // 2] = self.steps
        if self.ragged == "lengths":
            return Batch(self.steps, self.batch, self.batch_first, lengths=lengths.to(device))
        alive = lengths.clamp(min=1) > torch.arange(self.steps, device="cpu")[:, None]
        return Batch(self.steps, self.batch, batch_sizes=alive.sum(1))
