import os
import tempfile
from functools import partial

import pytest
import torch

import rnnfuse
from rnnfuse.backends.gpu import autotune, comparison
from rnnfuse.layer import contract
from rnnfuse.runtime import dispatch, reporting
from rnnfuse.runtime.baseline import operators as operator_baseline
from tests import simulated_gpu, skips
from tests.watching import watching_kernels

# These are read at first use. No test depends on what an earlier run left in a cache.
_cache = tempfile.TemporaryDirectory(prefix="rnnfuse-tests-")
os.environ["RNNFUSE_CACHE_DIR"] = _cache.name
os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(_cache.name, "inductor")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_configure(config):
    config.pluginmanager.register(skips)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    has_gpu = torch.cuda.is_available() and not torch.version.hip
    for item in items:
        if item.get_closest_marker("simulated_gpu"):
            item.add_marker("gpu")
            if not simulated_gpu.is_active():
                item.add_marker(pytest.mark.skip(skips.NO_SIMULATED_GPU))
        elif item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(skips.NO_GPU))


@pytest.fixture(autouse=True)
def _fresh():
    """A prepared call would remember what an earlier test patched."""
    torch.manual_seed(0)
    dispatch._prepared.clear()
    contract._prepared.cache_clear()
    reporting._warned.clear()
    autotune._autotuners.clear()
    comparison._comparisons.clear()
    operator_baseline._comparisons.clear()


@pytest.fixture
def poisoned():
    """Fresh tensors hold NaN, so whatever a kernel fails to write shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def set_matmul_precision():
    """Sets PyTorch's switch for this test. `monkeypatch` could not restore it."""
    previous = torch.backends.cuda.matmul.fp32_precision
    yield partial(setattr, torch.backends.cuda.matmul, "fp32_precision")
    torch.backends.cuda.matmul.fp32_precision = previous


@pytest.fixture
def passes():
    """Collects (backend, "forward" or "backward") for every pass that reaches a kernel."""
    with watching_kernels() as seen:
        yield seen


@pytest.fixture(params=["cpu", "triton", pytest.param("cuda", marks=pytest.mark.slow)])
def device(request, passes, monkeypatch):
    """Forces each kernel backend in turn, gives its device, and proves that it alone ran.

    With no GPU, Triton is interpreted and CUDA emulated.
    """
    name, on_gpu = request.param, request.param != "cpu" and torch.cuda.is_available()
    if name == "cuda" and not on_gpu:
        from tests.emulator import EmulatedDevice

        emulated = EmulatedDevice()
        monkeypatch.setattr("rnnfuse.backends.cuda.driver.device_for", lambda _: emulated)
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    with rnnfuse.backend(name):
        yield torch.device("cuda" if on_gpu else "cpu")
    assert {backend for backend, _ in passes} == {name}
