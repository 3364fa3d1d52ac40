"""One description of a batch of sequences: dense, `batch_first`, packed or padded.

Every per-step tensor has one *row* for each (time, sequence) pair, in one of three orders:

    time-major    row = t * size + b
    batch_first   row = b * steps + t
    packed        row = sum(batch_sizes[:t]) + b

At its step s, a sequence of length n is at t = s going forward and t = n - 1 - s in reverse.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor


class Batch(NamedTuple):
    steps: int
    size: int
    batch_first: bool = False
    batch_sizes: Tensor | None = None  # int64 [steps] on the CPU, never growing, when packed
    lengths: Tensor | None = None  # int64 [size] within [0, steps], when padded
    restarts: Tensor | None = None  # bool [rows, directions]: enter this row in the default state

    @property
    def ragged(self) -> Literal["packed", "lengths"] | None:
        if self.batch_sizes is not None:
            return "packed"
        return None if self.lengths is None else "lengths"

    @property
    def tensors(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        return self.batch_sizes, self.lengths, self.restarts

    def by_time(self, rows: Tensor) -> Tensor:
        """View the rows of a batch that is not packed as `[steps, size, ...]`."""
        if self.batch_first:
            return rows.unflatten(0, (self.size, self.steps)).transpose(0, 1)
        return rows.unflatten(0, (self.steps, self.size))

    def active(self) -> Tensor | None:
        """Booleans `[steps, size]`, true where a sequence has a step. `None` if all do."""
        if self.batch_sizes is not None:
            return torch.arange(self.size, device="cpu") < self.batch_sizes[:, None]
        if self.lengths is not None:
            return torch.arange(self.steps, device=self.lengths.device)[:, None] < self.lengths
        return None

    def pad(self, rows: Tensor) -> Tensor:
        """Rows as `[steps, size, width]`, with zeros past the end of each sequence."""
        active = self.active()
        if active is None:
            return self.by_time(rows)
        if self.batch_sizes is None:
            return self.by_time(rows).masked_fill(~active[..., None], 0)
        padded = rows.new_zeros(self.steps * self.size, rows.shape[1])
        return self.by_time(padded.index_copy(0, _positions(active, rows), rows))

    def unpad(self, padded: Tensor) -> Tensor:
        """The inverse of `pad`. Rows of padding are zero."""
        active = self.active()
        if active is not None:
            if self.batch_sizes is not None:
                return padded.flatten(0, 1).index_select(0, _positions(active, padded))
            padded = padded.masked_fill(~active[..., None], 0)
        return (padded.transpose(0, 1) if self.batch_first else padded).flatten(0, 1)

    def without_padding(self, rows: Tensor) -> Tensor:
        """With zeros in the rows of padding. Those may hold NaN, which no zero factor cancels."""
        if self.lengths is None:
            return rows
        padding = torch.arange(self.steps, device=rows.device) >= self.lengths[:, None]
        return rows.masked_fill((padding if self.batch_first else padding.t()).reshape(-1, 1), 0)

    def with_resets(self, resets: Tensor, directions: int) -> "Batch":
        """Mark where each direction restarts, from `resets`, booleans `[steps, size]`."""
        marks = [resets]
        if directions == 2:  # the reverse direction meets a boundary at t as it enters t - 1
            active = self.active()
            moved = active is not None and active.device != resets.device
            active = send(active, resets.device) if moved else active  # type: ignore[arg-type]
            later = resets if active is None else resets & active
            marks.append(torch.cat([later[1:], torch.zeros_like(later[:1])]))
        if self.batch_sizes is not None:
            return self._replace(restarts=self.unpad(torch.stack(marks, 2)))
        in_order = torch.stack(marks, 2)
        in_order = in_order.transpose(0, 1) if self.batch_first else in_order
        return self._replace(restarts=in_order.flatten(0, 1).contiguous())


def send(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.is_cpu and device.type == "cuda" and not torch.compiler.is_compiling():
        # From a private pinned copy the transfer neither waits for the GPU nor sees later writes.
        # PyTorch keeps what is pinned during a capture for as long as the graph lives.
        return tensor.clone().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _positions(active: Tensor, like: Tensor) -> Tensor:
    return send(active.flatten().nonzero().squeeze(1), like.device)
