"""The launcher and the cuBLAS calls, as the simulated driver sees them."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import pytest
import torch

pytest.importorskip("cuda.bindings")

from cuda.bindings.driver import CUresult, CUstreamCaptureMode

from rnnfuse.accuracy import Case, check
from rnnfuse.backends import cuda
from rnnfuse.backends.cuda import driver
from rnnfuse.backends.cuda.device import CudaProgram, LaunchShape, Limits
from rnnfuse.backends.cuda.resident import ResidentKernel
from rnnfuse.backends.cuda.resident.tiling import Tiling
from rnnfuse.backends.cuda.step import StepKernel
from rnnfuse.backends.gpu import cublas, nvidia
from rnnfuse.backends.gpu.recurrence import problem_of
from rnnfuse.backends.gpu.sequence import KernelBackend
from rnnfuse.layer import Needs
from tests.simulated_gpu.bridge import Refusal, handlers
from tests.simulated_gpu.device import recording

pytestmark = pytest.mark.simulated_gpu

GPU = torch.device("cuda", 0)
STRICT_MATH = cublas.MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
NUMBER_BLOCKS = CudaProgram(
    '#include "cuda/ptx.h"\n'
    "struct Numbers { int* values; };\n"
    'extern "C" __global__ void number(Numbers n) {\n'
    "  n.values[rnnfuse::ptx::block_index()] = rnnfuse::ptx::block_index();\n"
    "}\n",
    "number",
)


class Numbers(ctypes.Structure):
    _fields_ = (("values", ctypes.c_void_p),)

    def __init__(self, count, device=GPU):
        self.tensor = torch.full((count,), -1, dtype=torch.int32, device=device)
        self.values = self.tensor.data_ptr()


@pytest.fixture(autouse=True)
def _leaves_the_thread_as_it_was():
    torch.cuda.synchronize()
    context = int(nvidia.call("cuCtxGetCurrent"))
    yield
    assert int(nvidia.call("cuCtxGetCurrent")) == context
    default = CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    assert nvidia.call("cuThreadExchangeStreamCaptureMode", default) == default


@contextmanager
def on_a_side_stream():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        yield stream.cuda_stream


@pytest.mark.parametrize(("arch", "shared_kib", "cluster"), [(80, 163, 1), (90, 227, 16)])
def test_limits_come_from_the_driver(monkeypatch, arch, shared_kib, cluster):
    monkeypatch.setenv("SIMULATED_GPU_ARCH", str(arch))
    with recording() as ran:
        assert driver.Gpu(0).limits == Limits(arch, 20, shared_kib * 1024, 64 * 1024, cluster)
    assert not ran


@pytest.mark.parametrize(
    "launch",
    [
        LaunchShape((3, 1, 1), 32),
        LaunchShape((3, 1, 1), 32, shared_bytes=227 * 1024),
        LaunchShape((32, 1, 1), 32, cluster=16),
        LaunchShape((20, 1, 1), 32, cooperative=True),
    ],
)
def test_launch_reaches_the_driver(launch):
    numbers = Numbers(launch.grid[0])
    with recording() as ran:
        driver.device_for(GPU).launch(NUMBER_BLOCKS, launch, numbers)
    assert numbers.tensor.tolist() == list(range(launch.grid[0]))
    assert ran == [("cuda/number", 0, 0, launch)]


def test_any_device_and_stream_from_a_new_thread(monkeypatch):
    loads, load = [], handlers["cuModuleLoadData"]
    monkeypatch.setitem(handlers, "cuModuleLoadData", lambda *given: loads.append(load(*given)))
    monkeypatch.setattr(driver, "_gpu", cache(driver.Gpu))

    def launch(stream, numbers):
        with torch.cuda.stream(stream), torch.cuda.device(0):
            driver.device_for(stream.device).launch(
                NUMBER_BLOCKS, LaunchShape((1, 1, 1), 32), numbers
            )

    streams = [torch.cuda.Stream(index) for index in (1, 0, 1)]
    with recording("cuda/") as ran:
        for stream in streams:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(launch, stream, Numbers(1, stream.device)).result()
    expected = [(stream.device.index, stream.cuda_stream) for stream in streams]
    assert [(work.device, work.stream) for work in ran] == expected
    assert len(loads) == 2


def test_first_launch_during_a_capture():
    numbers, graph = Numbers(2), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        driver.Gpu(0).launch(NUMBER_BLOCKS, LaunchShape((2, 1, 1), 32), numbers)
    assert numbers.tensor.tolist() == [-1, -1]
    graph.replay()
    assert numbers.tensor.tolist() == [0, 1]


def test_resident_blocks():
    def blocks(**fields):
        return driver.device_for(GPU).resident_blocks(
            NUMBER_BLOCKS, LaunchShape((48, 1, 1), 32)._replace(**fields)
        )

    assert [blocks(), blocks(cluster=8), blocks(shared_bytes=200_000)] == [20, 16, 20]
    assert [blocks(cluster=24), blocks(shared_bytes=300_000), blocks(threads=2048)] == [0, 0, 0]


def test_refusals_are_raised():
    class Longer(Numbers):
        _fields_ = (("extra", ctypes.c_int64),)

    device = driver.device_for(GPU)
    with pytest.raises(TypeError, match="takes 8 bytes of arguments, not 16"):
        device.launch(NUMBER_BLOCKS, LaunchShape((1, 1, 1), 32), Longer(1))
    with pytest.raises(nvidia.DriverError, match="COOPERATIVE_LAUNCH_TOO_LARGE"):
        device.launch(NUMBER_BLOCKS, LaunchShape((21, 1, 1), 32, cooperative=True), Numbers(21))


def test_a_driver_that_cannot_load_our_kernels_is_unavailable(monkeypatch):
    def refuse(*_):
        raise Refusal(CUresult.CUDA_ERROR_NO_BINARY_FOR_GPU)

    monkeypatch.setitem(handlers, "cuModuleLoadData", refuse)
    monkeypatch.setattr(driver, "_gpu", driver.Gpu)
    assert "NO_BINARY_FOR_GPU" in cuda.unavailable(GPU)


def step_tier(layer):
    return KernelBackend(StepKernel(problem_of(layer), driver.device_for(GPU)))


def infer(case):
    layer, _ = case.build(GPU)
    return step_tier(layer).forward(layer, False)


def checked_gemms(backend, case):
    """Holds the backend to the accuracy rule, on a side stream. Gives the `Gemm`s that ran."""
    with on_a_side_stream() as stream, recording() as ran:
        check(backend, case, GPU)
    assert {work.stream for work in ran} == {stream}
    return [work.details for work in ran if work.name == "cublas/gemm"]


@pytest.mark.parametrize(
    ("case", "compute"),
    [
        (Case("gru", 7, 2, 5, directions=2, ragged="packed"), cublas.COMPUTE_32F),
        (Case("lstm_proj", 5, 1, 7, torch.float16, directions=2), cublas.COMPUTE_32F),
        (Case("lswm", 5, 3, 7, torch.float64), cublas.COMPUTE_64F),
        (Case("gru", 5, 3, 1, tf32=True), cublas.COMPUTE_32F_FAST_TF32),
    ],
)
def test_step_tier_through_the_native_loop(set_matmul_precision, case, compute):
    # PyTorch then leaves its cuBLAS handle in TF32 mode, which a product must not inherit.
    set_matmul_precision("tf32")
    gemms = checked_gemms(step_tier(case.build(GPU)[0]), case)
    assert {(gemm.compute, gemm.math) for gemm in gemms} == {(compute, STRICT_MATH)}


@pytest.mark.parametrize("steps", [1, 40])
def test_a_step_is_one_product_and_one_kernel(steps):
    with recording("cuda/|cublas/") as ran:
        infer(Case("gru", steps, 1, 3))
    assert [work.name for work in ran] == ["cublas/gemm", "cuda/step_forward"] * (1 + steps)


@pytest.mark.parametrize(("steps", "copies", "products"), [(1, 0, 12), (3, 12, 3 * 3)])
def test_weights_are_joined_only_to_save_launches(steps, copies, products):
    with recording("cuda/|cublas/|driver/") as ran:
        infer(Case("lswm", steps, 1, 3, directions=2))
    assert len(ran) == copies + products + 1 + 2 * steps


@pytest.mark.parametrize("tiling", [("cluster", 2, 1, 4), ("grid", 2, 1, 4)], ids=lambda t: t[0])
def test_resident_tiers_through_the_native_loop(tiling):
    case = Case("lstm", 3, 5, 32, torch.bfloat16, input_size=3, directions=2, ragged="lengths")
    problem = problem_of(case.build(GPU)[0])
    kernel = ResidentKernel(Tiling(problem, *tiling), driver.device_for(GPU))
    modes = [(gemm.compute, gemm.math) for gemm in checked_gemms(KernelBackend(kernel), case)]
    assert modes == [(cublas.COMPUTE_32F, STRICT_MATH)] * (2 + 4 + 2)


def test_a_misaligned_view_is_copied_before_anything_is_launched():
    layer, _ = Case("gru", 2, 1, 4).build(GPU)
    backend = step_tier(layer)
    shifted = [torch.cat([p.new_zeros(1), p.flatten()])[1:].view_as(p) for p in layer.parameters[0]]
    with recording("cuda/") as ran:
        results = backend.forward(layer._replace(parameters=[shifted]), False)
    assert len(ran) == 3
    torch.testing.assert_close(results, backend.forward(layer, False), rtol=0, atol=0)


def test_step_tier_inside_a_users_capture():
    (layer, _), graph = Case("gru", 9, 1, 3).build(GPU), torch.cuda.CUDAGraph()
    with recording("cuda/|cublas/") as ran:
        with torch.cuda.graph(graph):
            step_tier(layer).forward(layer, False)
        assert not ran
        graph.replay()
    assert len(ran) == 2 + 2 * 9  # the inputs, to open, then a product and a kernel a step


@pytest.mark.parametrize(
    ("failing", "status", "error", "completed"),
    [
        ("cublasGemmStridedBatchedEx", 13, RuntimeError, 6),
        ("cuLaunchKernelEx", CUresult.CUDA_ERROR_OUT_OF_MEMORY, torch.OutOfMemoryError, 7),
    ],
)
def test_the_native_loop_stops_at_a_failure_and_raises(
    monkeypatch, failing, status, error, completed
):
    serve = handlers[failing]

    def fail_later(*arguments):
        if len(ran) >= 6:
            raise Refusal(status)
        serve(*arguments)

    monkeypatch.setitem(handlers, failing, fail_later)
    with recording("cuda/|cublas/") as ran, pytest.raises(error, match=failing):
        infer(Case("gru", 9, 1, 3))
    assert len(ran) == completed


@pytest.mark.parametrize("layout", ["sliced", "transposed", "expanded"])
@pytest.mark.parametrize("shape", [(3, 2, 5), (1, 1, 5), (3, 2, 1)])
def test_input_of_any_strides(layout, shape):
    case = Case("gru", *shape[:2], 4, input_size=shape[2])
    layer, grads = case.build(GPU)
    backend = step_tier(layer)
    x = {
        "sliced": torch.cat([layer.x, layer.x], 1)[:, shape[2] :],
        "transposed": layer.x.t().contiguous().t(),
        "expanded": layer.x[:1].expand_as(layer.x),
    }[layout]

    def train(x):
        results, tape = backend.forward(layer._replace(x=x), True)
        return results, backend.backward(layer._replace(x=x), tape, grads, Needs())

    torch.testing.assert_close(train(x), train(x.contiguous()))


def test_autocast_gradients_are_written_in_float32():
    case = Case("lstm", 3, 2, 6, torch.bfloat16, input_size=3)
    layer, grads = case.build(GPU)
    backend = step_tier(layer)

    def gradients(layer):
        return backend.backward(layer, backend.forward(layer, True)[1], grads, Needs()).parameters[
            0
        ]

    wide = gradients(layer._replace(parameters=[[p.float() for p in layer.parameters[0]]]))
    assert {gradient.dtype for gradient in wide} == {torch.float32}
    assert not any(torch.equal(gradient, gradient.bfloat16().float()) for gradient in wide)
    torch.testing.assert_close([gradient.bfloat16() for gradient in wide], gradients(layer))
