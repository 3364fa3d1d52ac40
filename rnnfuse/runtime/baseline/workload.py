"""A call that `torch.nn` has, described so that a worker can time it on either side."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from rnnfuse import disk_cache
from rnnfuse.backends import selection, stock
from rnnfuse.backends.gpu import plan
from rnnfuse.backends.gpu.comparison import Comparison, comparison_for
from rnnfuse.backends.gpu.hardware import has_tf32
from rnnfuse.backends.gpu.recurrence import Problem
from rnnfuse.cells import Cell
from rnnfuse.runtime.prepared import describe_call
from rnnfuse.torch_private import is_cudnn_enabled


class Inputs(NamedTuple):
    x: Tensor  # packed rows, if there are `batch_sizes`
    batch_sizes: Tensor | None
    state: list[Tensor]
    weights: list[Tensor]  # as `torch.nn` lists them


@dataclass(frozen=True)
class StockWorkload(ABC):
    """A `comparison.TimedWorkload`. Each way into rnnfuse has a subclass, which makes the call."""

    cell: Cell
    device: torch.device
    dtype: torch.dtype  # that the kernels would compute in
    weight_dtype: torch.dtype
    autocast: torch.dtype | None
    input_size: int
    hidden: int
    output_width: int
    size: int
    layers: int
    bidirectional: bool
    bias: bool
    batch_first: bool
    packed: bool
    is_cell: bool
    dropout: float
    tf32: bool  # whether the switch that this call follows allows it
    window: int = field(default=2**63, repr=False)  # the steps that inference takes at a time
    training: bool = False  # whether backward will follow
    cudnn: bool = True  # whether that is switched on

    has_flat_weights: ClassVar[bool]  # whether a layer's weights lie in cuDNN's buffer

    @abstractmethod
    def forward(self, inputs: Inputs, on_kernels: bool) -> Callable[[], Tensor]:
        """A function that makes the call, and returns its output."""

    @property
    @abstractmethod
    def baseline(self) -> str:
        """What to call it."""

    @property
    def most_steps(self) -> int:
        gates = self.directions * self.cell.inputs * self.hidden
        return stock.most_steps(self.size, self.input_size, gates)

    @property
    def longest_timed(self) -> int:
        most = self.most_steps if self.training else min(self.window, self.most_steps)
        return 1 if self.is_cell else most

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def config(self) -> plan.Config:
        problem = Problem(
            cell=self.cell,
            hidden=self.hidden,
            output_width=self.output_width,
            dtype=self.dtype,
            tf32=self.tf32 and self.dtype == torch.float32 and has_tf32(self.device),
            batch=plan.batch_ceiling(self.size),
            directions=self.directions,
            device=self.device,
        )
        options = plan.KernelOptions(ragged="packed" if self.packed else None)
        return plan.Config(problem, options, tuple(selection.GPU.split("+")), self.training)

    @property
    def key(self) -> str:
        # cuDNN keeps its fastest kernels for batches that are a multiple of 8.
        size, dropout = int(self.size % 8 == 0), float(self.dropout > 0)
        return disk_cache.digest(
            replace(self, device=torch.device("meta"), size=size, dropout=dropout)
        )

    def build(self, steps: int, on_kernels: bool) -> Callable[[], object]:
        """This sets PyTorch's switches, so only a worker process may call it."""
        self._set_switches()
        inputs = self._inputs(steps, on_kernels)
        forward = self.forward(inputs, on_kernels)
        leaves = [inputs.x, *inputs.weights]
        autocast = torch.autocast(self.device.type, self.autocast, self.autocast is not None)

        def call() -> object:
            with torch.set_grad_enabled(self.training), autocast:
                output = forward()
            return self.training and torch.autograd.grad(output, leaves, output.detach())

        return call

    def __str__(self) -> str:
        return describe_call(
            self.cell,
            input_size=self.input_size,
            hidden=self.hidden,
            layers=self.layers,
            bidirectional=self.bidirectional,
            is_cell=self.is_cell,
            dtype=self.dtype,
            device=self.device,
        )

    def _set_switches(self) -> None:
        precision = "tf32" if self.tf32 else "ieee"
        torch.backends.cudnn.enabled = self.cudnn
        torch.backends.cudnn.rnn.fp32_precision = precision  # type: ignore[attr-defined]
        torch.backends.cuda.matmul.fp32_precision = precision

    def _inputs(self, steps: int, on_kernels: bool) -> Inputs:
        # Autocast would cast the weights of PyTorch's cell once for all the steps of a loop.
        dtype = self.dtype if self.is_cell and not on_kernels else self.weight_dtype
        weights: list[Tensor] = list(self._module().parameters())
        if self.is_cell or not self.has_flat_weights:
            weights = [w.detach().to(dtype, copy=True).requires_grad_() for w in weights]

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, device=self.device, dtype=self.dtype)

        batch_sizes, leading = None, [self.layers * self.directions, self.size]
        if self.is_cell:
            rows = leading = [self.size]
        elif self.packed:  # lengths spread evenly from half of the longest
            lengths = torch.linspace(steps, steps / 2, self.size).ceil()
            batch_sizes = (lengths > torch.arange(steps)[:, None]).sum(1)
            rows = [int(batch_sizes.sum())]
        else:
            rows = [self.size, steps] if self.batch_first else [steps, self.size]
        widths = self.cell.state_widths(self.hidden, self.output_width)
        x = draw(*rows, self.input_size).requires_grad_(self.training)
        return Inputs(x, batch_sizes, [draw(*leading, width) for width in widths], weights)

    def _module(self) -> nn.RNNBase:
        """A stock layer with such weights, which on a GPU it lays out as cuDNN wants them."""
        return nn.RNNBase(
            str(self.cell.stock).upper(),
            self.input_size,
            self.hidden,
            num_layers=self.layers,
            bias=self.bias,
            bidirectional=self.bidirectional,
            proj_size=self.output_width if self.cell.projected else 0,
            device=self.device,
            dtype=self.weight_dtype,
        )


class Comparisons(dict[tuple[bool, bool], Comparison]):
    """A call signature's, by whether backward will follow and whether cuDNN is switched on."""

    def __init__(self, workload: StockWorkload, most_inferred: int, first_steps: int) -> None:
        """The baseline takes `most_inferred` steps at most in inference."""
        self._workload, self._first_steps = workload, first_steps
        self.most_steps = {False: most_inferred, True: workload.most_steps}

    def __missing__(self, mode: tuple[bool, bool]) -> Comparison:
        training, cudnn = mode
        workload = replace(self._workload, training=training, cudnn=cudnn)
        return self.setdefault(mode, comparison_for(workload))

    def explain(self, steps: int) -> str:
        name, choices = self._workload.baseline, []
        for training, most in self.most_steps.items():
            if steps > most:
                choices.append(f"the kernels (too long for {name})")
            else:
                choices.append(self[training, is_cudnn_enabled()].explain(steps, name))
        return "in inference {}, in training {}".format(*choices)

    def __str__(self) -> str:
        return f"fused where faster: {self._workload}; {self.explain(self._first_steps)}"
