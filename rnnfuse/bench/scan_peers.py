"""The other ways to run a user's step. Each gives the outputs, then any parameters' gradients."""

import operator
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from rnnfuse import torch_private
from rnnfuse.bench.job import Call
from rnnfuse.bench.peers import Absent
from rnnfuse.bench.steps import Nest
from rnnfuse.scan.capture.aten import trace_alone
from rnnfuse.scan.graph import Node, Varies, ancestry, substitute
from rnnfuse.scan.unfusable import Unfusable
from rnnfuse.torch_private import tree_flatten, tree_leaves, tree_map_only, tree_unflatten


class _Array(Protocol):
    """One of JAX's, which need not be installed."""

    shape: tuple[int, ...]

    def __add__(self, other: object) -> "_Array": ...

    def __mul__(self, other: object) -> "_Array": ...


_Arrays = list[_Array]


class ScanJob(NamedTuple):
    step: nn.Module
    init: Nest
    xs: Nest
    seed: Tensor | None  # the outputs' gradient, in training

    def call(self, outputs: Callable[[], Tensor], module: nn.Module | None = None) -> Call:
        if self.seed is None:
            return lambda: [outputs()]
        parameters = list((module or self.step).parameters())
        return lambda: [ys := outputs(), *torch.autograd.grad(ys, parameters, self.seed)]


class _Loop(nn.Module):
    """TorchScript learns the types of the state and the input from the attributes."""

    def __init__(self, job: ScanJob) -> None:
        super().__init__()
        self.step, self.init = job.step, job.init
        leaves, spec = tree_flatten(job.xs)
        self.inputs = [tree_unflatten(x, spec) for x in zip(*leaves, strict=True)]

    def forward(self) -> Tensor:
        state, ys = self.init, []
        for x in self.inputs:
            state, y = self.step(state, x)
            ys.append(y)
        return torch.stack(ys)


def eager(job: ScanJob) -> Call:
    return job.call(_Loop(job))


def torchscript(job: ScanJob) -> Call:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is deprecated
        try:
            call = job.call(torch_private.script(_Loop(job)))
        except RuntimeError:
            raise Absent("cannot compile this step") from None
    call(), call()  # it profiles before it optimises
    return call


def compiled_scan(job: ScanJob) -> Call:
    scan = torch_private.scan_function()

    def step(state: Nest, x: Nest) -> tuple[Nest, Tensor]:
        # It takes no result that is also another.
        state, y = job.step(state, x)
        return tree_map_only(Tensor, torch.clone, state), y.clone()

    torch.compiler.reset()
    compiled = torch.compile(
        lambda init, xs: scan(step, init, xs)[1], fullgraph=True, dynamic=False
    )
    return job.call(lambda: compiled(job.init, job.xs))


def jax_scan(job: ScanJob) -> Call:
    """The step's operators, one for one."""
    if find_spec("jax") is None or tree_leaves(job.init)[0].is_cuda:
        raise Absent("is not installed" if find_spec("jax") is None else "is timed on a CPU only")
    jax, first = import_module("jax"), tree_map_only(Tensor, lambda x: x[0], job.xs)
    groups = (
        [*job.step.parameters()],
        [*job.step.buffers()],
        tree_leaves(job.init),
        tree_leaves(first),
    )
    sources = [Node.source("", t, Varies.NEVER, False) for group in groups for t in group]
    names = [name for name, _ in (*job.step.named_parameters(), *job.step.named_buffers())]

    def flat_step(*tensors: Tensor) -> list[Tensor]:
        arguments = tree_unflatten(tensors[len(names) :], tree_flatten((job.init, first))[1])
        weights = dict(zip(names, tensors, strict=False))
        return tree_leaves(torch.func.functional_call(job.step, weights, arguments))

    try:
        results: Any = trace_alone(flat_step, sources).results
    except Unfusable as error:
        raise Absent(f"cannot be given this step: {error}") from None
    table = _jax_operators(jax)

    def outputs(parameters: _Arrays, buffers: _Arrays, init: _Arrays, xs: _Arrays) -> _Array:
        def step(state: _Arrays, x: _Arrays) -> tuple[_Arrays, _Array]:
            given = *parameters, *buffers, *state, *x
            known = dict(zip(sources, given, strict=True))
            for node in ancestry(results, known):
                if node.name not in table:
                    raise Absent(f"cannot be given `{node.name}`")
                known[node] = table[node.name](*substitute(node.args, known.get))
            return [known[node] for node in results[:-1]], known[results[-1]]

        return jax.lax.scan(step, init, xs)[1]

    @jax.jit
    def run(parameters: _Arrays, seed: _Array | None, *others: _Arrays) -> _Arrays:
        if seed is None:
            return [outputs(parameters, *others)]
        ys, pull_back = jax.vjp(lambda given: outputs(given, *others), parameters)
        return [ys, *pull_back(seed)[0]]

    tensors = groups[0], job.seed, *groups[1:3], tree_leaves(job.xs)
    arrays = tree_map_only(Tensor, lambda t: jax.numpy.asarray(t.detach().numpy()), tensors)
    return lambda: jax.block_until_ready(run(*arrays))


def _jax_operators(jax: ModuleType) -> dict[str, Callable[..., Any]]:
    numpy = jax.numpy

    def split(x: _Array, size: int, dim: int = 0) -> _Arrays:
        return numpy.split(x, x.shape[dim] // size, dim)

    def layer_norm(
        x: _Array, shape: Sequence[int], weight: _Array | None, bias: _Array | None, eps: float
    ) -> _Arrays:
        x = jax.nn.standardize(x, epsilon=eps)
        return [x if weight is None else x * weight + bias]

    return {
        **{name: getattr(numpy, name) for name in ("tanh", "exp", "abs", "maximum", "reshape")},
        **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "getitem")},
        **dict.fromkeys(("mm", "bmm"), numpy.matmul),
        **dict.fromkeys(("split", "unsafe_split"), split),
        **dict.fromkeys(("clone", "_to_copy"), lambda x: x),
        **dict.fromkeys(("t", "permute"), numpy.transpose),
        "addmm": lambda bias, a, b: a @ b + bias,
        "cat": numpy.concatenate,
        "div": operator.truediv,
        "lerp": lambda a, b, weight: a + weight * (b - a),
        "log_sigmoid_forward": lambda x: [jax.nn.log_sigmoid(x)],
        "native_layer_norm": layer_norm,
        "relu": jax.nn.relu,
        "rsub": lambda a, b: b - a,
        "sigmoid": jax.nn.sigmoid,
        "unsqueeze": numpy.expand_dims,
    }


SCAN_PEERS: dict[str, Callable[[ScanJob], Call]] = {
    "eager": eager,
    "torchscript": torchscript,
    "compiled-scan": compiled_scan,
    "jax": jax_scan,
}
