"""The choice among a layer's kernels. `test_cudnn_baseline.py` has their comparison with cuDNN."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

pytest.importorskip("cuda.bindings")

import rnnfuse
from rnnfuse import BackendUnavailable, accuracy
from rnnfuse.accuracy import Case, outcomes
from rnnfuse.backends.cuda.compiler import CompilationError
from rnnfuse.backends.gpu import benchmark, worker
from rnnfuse.backends.gpu.plan import Timing, at_length, config_of
from rnnfuse.backends.gpu.planner import KernelRejectedWarning, PlannedBackend
from rnnfuse.layer import Backend, loop
from tests.planted import Bench, Planted, line

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

CASE = Case("gru", 2, 3, 4)
DEFAULT, FORCED = PlannedBackend(("cuda", "triton")), PlannedBackend(("cuda",))


@pytest.fixture
def bench(monkeypatch, tmp_path):
    monkeypatch.setenv("RNNFUSE_CACHE_DIR", str(tmp_path / "cache"))
    return Bench(monkeypatch)


@pytest.fixture
def infer(bench):
    def run(backend=DEFAULT, **changes):
        backend.forward(replace(CASE, **changes).build()[0], False)
        return bench.used[-1][1]

    return run


def test_each_length_gets_its_fastest_kernel_by_intercept_and_slope(bench, infer):
    early, late = line(0, 1, slope=1), line(0, 10, slope=0.1)
    bench.offer(Planted("early", early), Planted("late", late), Planted("launches", line(99, 0)))
    assert [infer(steps=steps) for steps in (1, 9, 11)] == ["early", "early", "late"]
    assert bench.timed == ["early", "late", "launches"]
    assert DEFAULT.explain(CASE.build()[0]).startswith("early (3,000,000 us, the fastest of 3) in")


def test_a_time_is_read_off_the_nearest_lengths():
    times = [Timing(1, 5, 1), Timing(8, 9, 20), Timing(64, 8, 76)]
    assert [at_length(times, steps)[1:] for steps in (1, 8, 36, 1064)] == [
        (5, 1),
        (9, 20),
        (8, 48),
        (8, 1076),
    ]
    assert at_length(times[:1], 1) == (1, 5, 1)


def test_inference_plans_no_backward_pass(bench, infer):
    bench.offer(Planted("a", fault="gradient"))
    assert infer() == "a"


def test_a_new_length_or_nearby_batch_costs_nothing(bench, infer):
    bench.offer(Planted("a"))
    infer(batch=9)
    bench.tried.clear()
    for steps, batch in ((7, 9), (1, 16), (3, 12)):
        infer(steps=steps, batch=batch, batch_first=True)
    assert not bench.tried


@pytest.mark.parametrize(
    "change",
    [{"batch": 9}, {"hidden": 5}, {"resets": True, "ragged": "packed"}, {"ragged": "lengths"}],
    ids=str,
)
def test_another_configuration_is_checked_and_timed_anew(bench, infer, change):
    bench.offer(Planted("a"))
    infer()
    infer(**change)
    assert bench.timed == ["a", "a"]


def test_the_plan_is_kept_on_disk(bench, infer, tmp_path):
    bench.offer(Planted("a", line(2, 2)), Planted("b"))
    infer()
    bench.restart()
    assert (infer(), bench.tried) == ("b", set())
    assert not bench.children
    (stored,) = (tmp_path / "cache").glob("plan-*")
    stored.write_bytes(stored.read_bytes().replace(b"2", b"0", 3))
    bench.restart()
    assert (infer(), bench.tried) == ("b", {"a", "b"})


def test_an_unwritable_cache_plans_once_a_process(bench, infer, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    bench.offer(Planted("a"))
    infer()
    infer(steps=1)
    assert bench.timed == ["a"]


@pytest.mark.parametrize(
    ("fault", "message"), [("output", "sequence 0"), ("gradient", "weight_hh")]
)
def test_a_wrong_kernel_is_reported_and_never_used(bench, fault, message):
    bench.offer(Planted("bad", line(0, 0), fault), Planted("good"))
    layer, _ = CASE.build()
    with pytest.warns(KernelRejectedWarning, match=f"will not use bad.*{message}"):
        DEFAULT.forward(layer, True)
    assert (bench.used, bench.tried) == ([("forward", "good")], {"bad", "good"})
    bench.restart()  # a later process neither runs it again nor warns
    DEFAULT.forward(layer, True)
    assert (bench.used, bench.tried) == ([("forward", "good")], set())
    assert "bad was rejected" in DEFAULT.explain(layer)


def test_a_kernel_that_does_not_compile_is_left_out(bench, infer):
    broken = Planted("broken", line(0, 0))
    broken.commands = mock.Mock(side_effect=CompilationError("NVRTC_ERROR_COMPILATION"))
    bench.offer(broken, Planted("other"))
    with pytest.warns(KernelRejectedWarning, match="NVRTC_ERROR"):
        assert infer() == "other"


@pytest.mark.parametrize(
    "fault",
    [
        torch.OutOfMemoryError(),
        RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"),
        CompilationError("step: NVRTC_ERROR_OUT_OF_MEMORY"),
        RuntimeError("CUDA error: uncorrectable ECC error encountered"),
        RuntimeError("can't start new thread"),
        OSError("No space left on device"),
    ],
    ids=repr,
)
def test_what_the_machine_lacks_is_not_held_against_a_kernel(bench, infer, fault):
    bench.offer(Planted("a", fault=fault))
    with (
        pytest.warns(RuntimeWarning, match="cannot autotune"),
        pytest.raises(BackendUnavailable, match="no kernel could be checked"),
    ):
        infer()
    bench.kernels[0].fault = None
    assert (infer(), bench.timed) == ("a", [])
    bench.restart()
    assert (infer(), bench.timed) == ("a", ["a"])


def test_short_of_memory_a_layer_with_no_baseline_loops_for_now(bench):
    bench.offer(Planted("a", fault=torch.OutOfMemoryError()))
    layer, x = partial(rnnfuse.GRU(3, 4), lengths=[2, 1]), torch.randn(2, 2, 3)
    with (
        pytest.warns(RuntimeWarning, match="cannot autotune"),
        pytest.warns(rnnfuse.EagerLoopWarning, match="OutOfMemory"),
    ):
        expected = layer(x)
    with pytest.raises(BackendUnavailable):  # backward might find a kernel, and no tape
        torch.func.grad(lambda x: layer(x)[0].sum())(x)
    bench.kernels[0].fault = None
    torch.testing.assert_close(layer(x), expected)
    assert bench.used == [("forward", "a")]


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("RNNFUSE_PLAN_AFTER", "soon"),
        ("RNNFUSE_PLAN_TIMEOUT", "soon"),
        ("RNNFUSE_PLAN_TIMEOUT", "0"),
    ],
)
def test_a_bad_setting_is_named(bench, infer, monkeypatch, variable, value):
    bench.offer(Planted("a"))
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=f"{variable} must be"):
        infer()


def failing(monkeypatch, step, name, error):
    """Has the worker die with `error` at one step of one kernel."""
    run = worker.ThreadWorker.run

    def run_or_die(self, task):
        if repr(task.args[0]) == f"operator.methodcaller({step!r}, {name!r})":
            raise error
        return run(self, task)

    monkeypatch.setattr(worker.ThreadWorker, "run", run_or_die)


@pytest.mark.parametrize("step", ["launch", "time"])
@pytest.mark.parametrize("error", [worker.Hung("no answer"), worker.Crashed("Aborted")], ids=repr)
def test_a_hang_or_a_crash_rules_out_the_tier_for_every_layer(
    bench, infer, monkeypatch, step, error
):
    fast = line(0, 0)
    bench.offer(*(Planted(f"x/bad {k}", fast) for k in range(3)), Planted("x/good"))
    failing(monkeypatch, step, "x/bad 1", error)
    with pytest.warns(KernelRejectedWarning, match=f"its x/bad kernels.*{error}") as warned:
        assert infer() == "x/good"
    assert (len(warned), bench.children) == (1, 2)
    assert "x/bad 2" not in bench.tried
    bench.restart()
    assert (infer(cell="lstm", hidden=5), bench.tried) == ("x/good", {"x/good"})


def test_a_tier_that_faults_is_dropped_from_plans_that_had_chosen_it(bench, infer, monkeypatch):
    bench.offer(Planted("x/bad", line(0, 0)), Planted("x/good"))
    assert infer() == "x/bad"
    failing(monkeypatch, "launch", "x/bad", worker.Hung("no answer"))
    with pytest.warns(KernelRejectedWarning):
        infer(hidden=5)
    bench.restart()
    assert (infer(), bench.children) == ("x/good", 0)


def test_a_compiler_that_hangs_costs_one_kernel_and_not_its_tier(bench, infer, monkeypatch):
    bench.offer(Planted("x/tier 0", line(0, 0)), Planted("x/tier 1"))
    failing(monkeypatch, "compile", "x/tier 0", worker.Hung("no answer"))
    with pytest.warns(KernelRejectedWarning, match="its compiler hung"):
        assert infer() == "x/tier 1"


def test_a_slow_reference_is_not_remembered_as_a_hang(bench, infer, monkeypatch):
    class TimeLimit(BaseException):
        pass

    bench.offer(Planted("x/tier 0"))
    with monkeypatch.context() as patch:
        patch.setattr(accuracy.first_use, "run_eager", mock.Mock(side_effect=TimeLimit))
        run = worker.ThreadWorker.run

        def run_or_time_out(self, task):
            try:
                return run(self, task)
            except TimeLimit:
                raise worker.Hung("no answer") from None

        patch.setattr(worker.ThreadWorker, "run", run_or_time_out)
        warns = pytest.warns(KernelRejectedWarning, match="its reference hung")
        with warns, pytest.raises(BackendUnavailable):
            infer()
    bench.restart()
    assert infer() == "x/tier 0"


def test_compiling_launches_nothing(bench):
    bench.offer(Planted("a"))
    benchmark.Benchmark(config_of(CASE.build()[0], ("cuda",)), 3, 2).compile("a")
    assert (bench.used, bench.tried) == ([], set())


def test_an_interrupted_child_blames_nothing_and_is_started_again(bench, infer):
    bench.offer(Planted("a"))
    bench.no_child = worker.Interrupted()
    with pytest.raises(BackendUnavailable, match="interrupted"):
        infer()
    assert not bench.tried
    bench.no_child = None
    assert (infer(), bench.timed) == ("a", ["a"])


def test_with_no_child_one_kernel_is_checked_in_the_process_and_none_is_timed(bench, infer):
    bench.offer(Planted("bad", fault="output"), Planted("first", line(9, 9)), Planted("fast"))
    bench.no_child = worker.WorkerError("the GPU is busy")
    with pytest.warns(RuntimeWarning) as warned:
        assert (infer(), infer(steps=3)) == ("first", "first")
    assert ["GPU is busy" in str(w.message) for w in warned] == [True, False]
    assert (bench.tried, bench.timed, bench.children) == ({"bad", "first"}, [], 1)


def test_a_capture_tunes_nothing_and_checks_nothing_in_its_own_process(bench, infer):
    bench.offer(Planted("first", line(9, 9)), Planted("fast"))
    bench.capturing = True
    assert (infer(), bench.timed) == ("first", [])
    bench.no_child = worker.WorkerError("the GPU is busy")
    with (
        pytest.warns(RuntimeWarning, match="cannot autotune"),
        pytest.raises(BackendUnavailable, match="before capturing"),
    ):
        infer(hidden=5)
    bench.no_child, bench.capturing = None, False
    assert infer() == "fast"


def test_with_every_kernel_rejected_none_is_available(bench, infer):
    bench.offer(Planted("bad", fault="output"))
    for backend in (DEFAULT, FORCED):
        with pytest.warns(KernelRejectedWarning), pytest.raises(BackendUnavailable, match="bad"):
            infer(backend)
    assert not bench.used
    bench.restart()
    bench.kernels[0].fault = None  # a plan that rejects everything is not kept
    assert infer() == "bad"


def test_an_older_gpu_has_no_kernel_and_says_why(bench, infer):
    bench.reason = "the CUDA kernels need sm_75 or later, not sm_61"
    assert "not sm_61" in DEFAULT.explain(CASE.build()[0])
    with pytest.raises(BackendUnavailable, match="not sm_61"):
        infer(FORCED)


@pytest.mark.parametrize(
    "switch",
    [
        torch.use_deterministic_algorithms,
        lambda on: setattr(torch.backends.cudnn, "deterministic", on),
    ],
    ids=["torch", "cudnn"],
)
def test_the_fixed_rule_checks_and_does_not_time(bench, infer, switch, request):
    bench.offer(Planted("bad", fault="output"), Planted("slow", line(9, 9)), Planted("fast"))
    request.addfinalizer(lambda: switch(False))
    switch(True)
    with pytest.warns(KernelRejectedWarning):
        assert infer() == "slow"
    assert (bench.tried, bench.timed) == ({"bad", "slow"}, [])
    switch(False)
    assert infer() == "fast"
    switch(True)
    assert infer() == "slow"
    assert DEFAULT.explain(CASE.build()[0]).startswith("slow, by the fixed rule")


@pytest.mark.parametrize("backend", [DEFAULT, FORCED], ids=["default", "forced"])
def test_tuning_waits_for_enough_work_and_is_then_done_whole(bench, infer, monkeypatch, backend):
    monkeypatch.setenv("RNNFUSE_PLAN_AFTER", "1.5e-4")  # two and a half of these calls
    bench.offer(Planted("first", line(9, 9)), Planted("slow", line(5, 5)), Planted("fast"))
    assert [infer(backend) for _ in range(2)] == ["first"] * 2
    assert (bench.tried, bench.timed) == ({"first"}, [])
    assert [infer(backend) for _ in range(9)] == ["fast"] * 9
    assert (bench.timed, bench.children) == (["first", "slow", "fast"], 2)


def test_explain_launches_nothing(bench):
    bench.offer(Planted("a"), Planted("b"))
    assert DEFAULT.explain(CASE.build()[0]).startswith("a, by the fixed rule")
    assert (bench.tried, bench.used) == (set(), [])


def test_threads_share_one_tuning(bench, infer):
    bench.offer(Planted("a"), Planted("b"))
    barrier = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        names = list(pool.map(lambda _: (barrier.wait(), infer())[1], range(4)))
    assert (names, bench.timed) == (["a"] * 4, ["a", "b"])


def test_a_check_in_the_process_ignores_the_callers_modes_and_leaves_its_seed(bench):
    bench.offer(Planted("a"))
    bench.no_child = worker.WorkerError()
    layer, seed = CASE.build()[0], torch.get_rng_state()
    warns = pytest.warns(RuntimeWarning, match="cannot autotune")
    with warns, torch.inference_mode(), torch.autocast("cpu"):
        DEFAULT.forward(layer, False)
    assert bench.used == [("forward", "a")]
    assert torch.equal(torch.get_rng_state(), seed)


@pytest.mark.parametrize(
    ("values", "steps", "lengths"),
    [
        (16 * 256, 1, [1, 16, 128]),
        (2**19, 500, [1, 2, 16]),
        (2**24, 5, [1, 2, 5]),
        (2**24, 1, [1, 2]),
    ],
)
def test_a_large_call_is_timed_on_hardly_more_steps_than_it_has(values, steps, lengths):
    assert benchmark.timed_lengths(values, steps) == lengths


def test_the_stopwatch_queues_a_call_behind_a_busy_device(monkeypatch):
    log, clock = [], iter([0, 3, 10, 12, 20, 24])

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            log.append("record")

        def synchronize(self):
            log.append("wait")

        def elapsed_time(self, end):
            return 9000.0 - 1000 * log.count("wait") ** 2 % 7000

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(benchmark, "keep_gpu_busy", lambda cycles: log.append(cycles / 3e9))
    monkeypatch.setattr(benchmark, "perf_counter", clock.__next__)
    monkeypatch.setattr(benchmark, "_REPEATS", 3)
    assert benchmark.stopwatch(lambda: log.append("call"), torch.device("cuda")) == (2, 5)
    rounds = [[busy, "record", "call", "record", "wait"] for busy in (0, 3, 2)]
    assert log == ["call", *(entry for entries in rounds for entry in entries)]


class InOrder(torch.overrides.TorchFunctionMode):
    """Sums a product's terms one after another, as a GPU thread does."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not torch.nn.functional.linear:
            return func(*args, **(kwargs or {}))
        x, weight, bias = args
        total = x.new_zeros(*x.shape[:-1], len(weight))
        for column, row in zip(x.unbind(-1), weight.t().contiguous(), strict=True):
            total.addcmul_(column[..., None], row)
        return total + bias


def test_the_first_use_check_has_room_for_the_order_of_summation_and_none_for_tf32():
    def backend(mode):
        def forward(layer, save):
            with mode:
                return loop.run(layer), ()

        return mock.Mock(Backend, forward=forward)

    case = Case("gru", 1, 8, 2048, input_size=16, weight_scale=3)
    first_use = accuracy.FirstUseCheck(case.build()[0], None, "cpu")
    assert first_use.check(backend(InOrder())) < 0.5
    with pytest.raises(accuracy.AccuracyError), mock.patch.object(accuracy.rule, "EAGER_DRAWS", 1):
        first_use.check(backend(outcomes.products_in_tf32(True)))
    first_use._room = 0
    with pytest.raises(accuracy.AccuracyError), mock.patch.object(accuracy.rule, "EAGER_DRAWS", 1):
        first_use.check(backend(InOrder()))


@pytest.mark.slow
def test_first_use_in_a_thread_that_outlives_the_main_one():
    script = """if True:
        import threading, torch, rnnfuse

        def serve():
            threading.main_thread().join()
            from rnnfuse.backends.cuda import compiler, driver
            from rnnfuse.backends.gpu.worker import ChildWorker

            child = ChildWorker("abc", 60)
            print(child.run(len), compiler.compile_program(driver._EMPTY_KERNEL, 80).image[:4])
            child.close()

        threading.Thread(target=serve).start()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "3 b'\\x7fELF'\n", done.stderr
