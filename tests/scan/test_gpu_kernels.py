"""Generated cells on every GPU tier: on a GPU if there is one, or else emulated and interpreted."""

import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import rnnfuse
from rnnfuse.backends import selection
from rnnfuse.backends.cuda.resident.kernel import ResidentKernel
from rnnfuse.backends.cuda.resident.tiling import Tiling
from rnnfuse.backends.cuda.step import StepKernel
from rnnfuse.backends.gpu.recurrence import Problem, problem_of
from rnnfuse.backends.gpu.sequence import KernelBackend
from rnnfuse.bench.steps import STEPS, Step
from rnnfuse.layer import Needs, Results
from rnnfuse.layer import loop as layer_loop
from rnnfuse.scan.runtime import build
from rnnfuse.scan.runtime.cell_kernel import _Launch
from tests.cuda.test_resident import DEVICE, TIERS, device_for
from tests.scan.checking import call, check, loop, outcomes
from tests.triton_backend.test_compiled import compiling  # noqa: F401


class Everything(Step):
    """Every primitive and kind of exchange, held values, several widths, and two outputs."""

    def __init__(self, width):
        super().__init__(width)
        self.down, self.up = nn.Linear(2 * width, 7), nn.Linear(7, width)

    def initial(self, batch):
        return torch.randn(batch, self.width), torch.randn(batch, 7), torch.rand(batch, 1)

    def forward(self, state, x):
        h, narrow, scalar = state
        narrow = F.gelu(self.down(torch.cat([h - h.amax(1, True), x], 1))) + narrow.sin() / 2
        z = self.up(narrow.softmax(1)) + x.cos() * scalar
        z = (
            F.elu(z).atan()
            + (z.tanh() / 4 - 0.5) % 1
            + F.softplus(h).log() * (z * z + 1) ** -0.7
            + (9 * x).round() * h.tanh() / 30
        )
        h = torch.where(z <= h, z, z / (1 + h.abs()).sqrt())
        return (h, narrow, h.mean(1, True).sigmoid()), (h, narrow)


class Elementwise(Step):
    def __init__(self, width, normalised=False):
        super().__init__(width)
        self.decay, self.normalised = nn.Parameter(torch.rand(width)), normalised

    def forward(self, h, x):
        h = torch.tanh(self.decay * h + x)
        return F.normalize(h) if self.normalised else h, h


STEPS_HERE = STEPS | {
    "everything": Everything,
    "elementwise": Elementwise,
    "normalised": lambda width: Elementwise(width, True),
}


def triton_kernel(problem, tier):
    from rnnfuse.backends.triton import tiling
    from rnnfuse.backends.triton.kernel import TritonKernel
    from rnnfuse.backends.triton.target import target_for

    target = target_for(problem.device)
    offered = [*tiling.tilings(problem, target), *tiling._stepped(problem, target)]
    return TritonKernel(next(found for found in offered if found.tier == tier), target)


def kernel_for(problem, backend, tier):
    if backend == "triton":
        return triton_kernel(problem, tier)
    if tier == "step":
        return StepKernel(problem, device_for())
    if tier == "cluster" and device_for().limits.max_cluster < 4:
        pytest.skip("this GPU has no such clusters")
    return ResidentKernel(Tiling(problem, *TIERS[tier][1]), device_for())


def cases():
    tiers = [("cuda", tier) for tier in ("step", *TIERS)]
    tiers += [("triton", tier) for tier in ("resident", "streamed", "step")]
    quick = {("everything", "cuda", "step"), ("everything", "triton", "resident")}
    found = [("everything", *tier) for tier in tiers]
    found += [(name, *tiers[k]) for name in ("elementwise", "normalised") for k in (0, 4, 5)]
    found += [
        ("spiking", *tiers[1]),
        ("brits", *tiers[2]),
        ("slstm", *tiers[4]),
        ("lswm", *tiers[6]),
    ]
    return [pytest.param(*case, marks=[] if case in quick else pytest.mark.slow) for case in found]


def by_lengths(step, init, xs, reverse, lengths):
    with rnnfuse.backend("reference"):
        return rnnfuse.scan(step, init, xs, reverse=reverse, lengths=lengths)


@pytest.mark.parametrize(("name", "backend", "tier"), cases())
def test_tiers(name, backend, tier, passes, monkeypatch):
    class OneKernel(KernelBackend):
        def prepare(self, kind):
            return KernelBackend(kernel_for(Problem.of(kind), backend, tier)).prepare(kind)

    monkeypatch.setattr(selection, "get", lambda *_: OneKernel(None))
    monkeypatch.setattr(selection, "unavailable", lambda *_: None)
    step = STEPS_HERE[name](TIERS[tier][0] if tier in TIERS else 20 + 4 * (name == "slstm"))
    ragged = {"reverse": True, "lengths": [4, 0, 2, 4, 1], "reference": by_lengths}
    options = {"reference": loop} if tier in ("block", "streamed") else ragged
    with rnnfuse.backend(backend):
        check(call, step, step.initial(5), step.inputs(4, 5), device=DEVICE, **options)
    assert passes == [(backend, "forward"), (backend, "backward")]


def generated(name, width):
    """A step as a layer of its generated cell, as a GPU backend gets it."""
    step, layers = STEPS_HERE[name](width), []

    class Keeping(BaseException):
        pass

    def keep(launch, batch, tensors):
        layers.append(launch.layer(batch, [t if t is None else t.detach() for t in tensors]))
        raise Keeping

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Keeping):  # noqa: PT012
        patch.setattr(_Launch, "__call__", keep)
        patch.setattr(build, "check", lambda *_: None)
        patch.setattr(selection, "choose", lambda _: "cuda")
        rnnfuse.scan(step, step.initial(8), step.inputs(5, 8))
    return layers[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "width", "tier"),
    [
        ("dreamer", 256, "cluster"),
        ("everything", 32, "block"),
        ("everything", 32, "step"),
        ("normalised", 32, "step"),
    ],
)
def test_nvrtc_compiles_them(name, width, tier):
    pytest.importorskip("cuda.bindings")
    from rnnfuse.backends.cuda import candidates, compiler
    from rnnfuse.backends.cuda.offline import OfflineDevice

    problem = problem_of(generated(name, width))._replace(tf32=True)
    kernel = next(found for found in candidates(problem, OfflineDevice(90)) if found.tier == tier)
    for program, _ in kernel.programs().values():
        cubin = compiler.compile_program(program, 90)
        assert cubin.spill_bytes == 0
        assert cubin.stack_bytes == 0 or name == "everything"  # whose sine has a slow path


def launches_of_triton(target, name, tier, pass_name):
    from tests.triton_backend.offline import record

    layer = generated(name, 32)
    grads = Results([torch.ones(40, 32) for _ in layer.initial], layer.initial)
    return len(record(target, SimpleNamespace(build=lambda: (layer, grads)), tier, pass_name))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        ("sm_90", "everything", "resident", "forward"),
        ("gfx942", "everything", "resident", "inference"),
        ("sm_80", "sligru", "streamed", "backward"),
        ("sm_90", "elementwise", "resident", "backward"),
    ],
    ids="-".join,
)
def test_triton_compiles_them(case, compiling):  # noqa: F811
    assert compiling(launches_of_triton, *case) == 1


@pytest.mark.parametrize("name", ["everything", "spiking", "slstm"])
def test_a_pickled_cell_has_the_reference_step(name):
    """A GPU's kernels are checked against it, in another process."""
    layer = generated(name, 8)
    layer = layer._replace(cell=pickle.loads(pickle.dumps(layer.cell)))
    x = layer.x.requires_grad_()
    expected = layer_loop.run(layer)
    grads = Results(*([torch.randn_like(t) for t in part] for part in expected))
    layer = layer._replace(x=x.detach())
    results, tape = selection.get("cpu").forward(layer, True)
    torch.testing.assert_close(results, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        selection.get("cpu").backward(layer, tape, grads, Needs(True, False)).x,
        torch.autograd.grad(tree_leaves(expected), x, tree_leaves(grads))[0],
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_stock_cells_and_dropout_on_a_gpu(kind, passes):
    """There they come to other operators than on a CPU."""
    cell, h = kind(6, 6).cuda(), torch.randn(3, 6, device="cuda")
    init, xs = (h, h) if kind is nn.LSTMCell else h, torch.randn(6, 3, 6, device="cuda")

    def step(state, x):
        return cell(F.dropout(x, 0.3), state), tree_leaves(state)[0]

    with rnnfuse.backend("cuda"):
        ours = outcomes(lambda: rnnfuse.scan(step, init, xs), list(cell.parameters()))
    theirs = outcomes(lambda: loop(step, init, xs), list(cell.parameters()))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    assert ("cuda", "backward") in passes
