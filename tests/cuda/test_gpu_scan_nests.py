"""Steps that run as loop nests on a GPU, against the plain loop on the CPU."""

import re
from functools import partial

import pytest
import torch
from torch import nn

import rnnfuse
from rnnfuse import EagerLoopWarning
from tests.cuda.on_gpu import assert_agree, train, with_twin
from tests.cuda.test_gpu_graphs import captured
from tests.cuda.test_gpu_scan import by_the_loop
from tests.scan.conftest import forget_programs
from tests.simulated_gpu.device import recording

generated = pytest.importorskip("rnnfuse.backends.triton.generated")

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::RuntimeWarning")]

STEPS, BATCH = 12, 2


class Crf(nn.Module):
    def __init__(self, tags=3):
        super().__init__()
        self.transitions = nn.Parameter(torch.randn(tags, tags) / 3)

    def step(self, score, emission):
        return torch.logsumexp(score[:, :, None] + self.transitions, 1) + emission - 1, None

    def forward(self, xs):
        return rnnfuse.scan(self.step, torch.zeros_like(xs[0]), xs)[0]


class Lookup(Crf):
    def step(self, score, emission):
        return self.transitions[score.argmax(1)] + emission, None


@pytest.fixture(autouse=True)
def _no_programs():
    forget_programs()


def test_by_default_and_in_a_graph(passes, monkeypatch):
    monkeypatch.setattr("tests.cuda.test_gpu_graphs.CALLS_IN_A_GRAPH", 1)
    device = f"cuda:{torch.cuda.device_count() - 1}"  # not the current one, if there are two
    (module, twin), xs = with_twin(Crf(), device), torch.randn(STEPS, BATCH, 3)
    given = xs.to(device)
    assert_agree(train(module, given), by_the_loop(twin, xs))
    module, given = module.cuda(), xs.cuda()
    graph, results = captured(partial(train, module, given))
    given.neg_()
    graph.replay()
    assert_agree(results, by_the_loop(twin, -xs))
    assert set(passes) == {("triton", "forward"), ("triton", "backward")}


def test_a_lookup_is_checked_on_the_host_and_so_is_not_captured(passes):
    (module, twin), xs = with_twin(Lookup()), torch.randn(STEPS, BATCH, 3)
    given = xs.cuda()
    assert_agree(train(module, given), by_the_loop(twin, xs))
    assert ("triton", "backward") in passes
    with (
        pytest.warns(EagerLoopWarning, match="checked on the host"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        module(given)


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(("variable", "verb"), [("FAULT", "faulted"), ("HANG", "hung")])
def test_a_bad_kernel_stays_in_the_child(variable, verb, monkeypatch, tmp_path):
    monkeypatch.setenv(f"SIMULATED_GPU_{variable}", "triton/nests_backward")
    monkeypatch.setenv("RNNFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(generated, "_problems", {})
    run = generated.ChildWorker.run

    def impatient(worker, task):
        if verb == "hung" and "launch" in repr(task):
            worker._seconds = 2
        return run(worker, task)

    monkeypatch.setattr(generated.ChildWorker, "run", impatient)
    (module, twin), xs = with_twin(Crf()), torch.randn(STEPS, BATCH, 3)
    for _ in ("tried", "read from the disk"):
        with recording("triton") as ran, pytest.warns(EagerLoopWarning) as warned:
            assert_agree(train(module, xs.cuda()), by_the_loop(twin, xs))
        (warning,) = warned
        assert re.search(rf"test run in a child process \(it {verb}", str(warning.message))
        assert not ran
        forget_programs()
        generated._problems.clear()
        monkeypatch.setattr(generated, "ChildWorker", None)
