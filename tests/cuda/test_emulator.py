"""The emulator, on kernels small enough to be right or wrong at a glance."""

import ctypes

import pytest
import torch

from rnnfuse.backends.cuda.device import CudaProgram, LaunchShape
from tests.emulator import EmulatedDevice, EmulatorFault

# One program holds every case, because compiling is what takes time.
_CASES = {
    "reverse": "shared[id] = data[at]; sync_block(); data[at] = shared[63 - id];",
    "reverse_racily": "shared[id] = data[at]; data[at] = shared[63 - id];",
    "swap_lanes": "data[at] = shuffle_xor(data[at], 1);",
    "read_shared": "data[at] = shared[id];",
    "read_past_end": "shared[id] = data[at + 1];",
    "write_before_start": "data[at - 1] = 0;",
    "write_past_shared": "shared[id + 1] = 0;",
    "read_misaligned": "if (id == 0) shared[0] = *reinterpret_cast<double*>(data + 1);",
    "shuffle_half_a_warp": "if (id % 32 < 16) shuffle_xor(1, 1);",
    "poll_for_ever": "while (true) yield();",
    "trap": "trap();",
    "store_to_unstarted_peer": """
        unsigned peer = peer_address(shared_address(shared), 1), word[] = {1};
        store_async(peer + 8, word, peer);""",
}
_PROGRAM = CudaProgram(
    """
using namespace rnnfuse::ptx;
struct Block { float* data; long long which; };
extern "C" __global__ void cases(Block block) {
  float *data = block.data, *shared = reinterpret_cast<float*>(shared_memory());
  int id = thread_index(), at = block_index() * block_threads() + id;
"""
    + "".join(f"if (block.which == {k}) {{ {body} }}\n" for k, body in enumerate(_CASES.values()))
    + "}",
    "cases",
)
_LAUNCH = LaunchShape((6, 1, 1), 64, shared_bytes=256, cluster=2)
_DATA = torch.arange(6 * 64.0).view(6, 64)


class Block(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("which", ctypes.c_int64))


def run(case, seed=0, launch=_LAUNCH):
    data, device = _DATA.clone(), EmulatedDevice(seed=seed, multiprocessors=4)
    block = Block(data.data_ptr(), list(_CASES).index(case))
    block.tensors = [data]
    device.launch(_PROGRAM, launch, block)
    assert device.launches == 1
    return data


@pytest.mark.parametrize("seed", range(4))
def test_a_right_kernel_is_right_under_any_schedule(seed):
    assert torch.equal(run("reverse", seed), _DATA.flip(1))
    assert torch.equal(run("swap_lanes", seed), _DATA.view(-1, 2).flip(1).view(6, 64))


def test_a_race_shows_and_depends_on_the_seed_alone():
    first, again, other = (run("reverse_racily", seed).isnan() for seed in (0, 0, 1))
    assert first.any()
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_shared_memory_starts_poisoned():
    assert run("read_shared").isnan().all()


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("read_past_end", r"block \(5, 0, 0\), thread 63: read of 4 bytes out of bounds"),
        ("write_before_start", "thread 0: write of 4 bytes out of bounds"),
        ("write_past_shared", "thread 63: write of 4 bytes out of bounds"),
        ("read_misaligned", "misaligned read of 8 bytes"),
        ("shuffle_half_a_warp", "deadlock.* 128 wait for their warp"),
        ("poll_for_ever", "deadlock: 256 threads poll"),
        ("trap", "trap"),
        ("store_to_unstarted_peer", "may not have started"),
    ],
)
def test_faults_are_exceptions(case, message):
    with pytest.raises(EmulatorFault, match=message):
        run(case)


@pytest.mark.parametrize(
    "change",
    [{"cooperative": True}, {"cluster": 4}, {"threads": 2048}, {"shared_bytes": 1 << 20}],
)
def test_a_launch_beyond_the_limits_is_refused(change):
    with pytest.raises(EmulatorFault, match="launch"):
        run("reverse", launch=_LAUNCH._replace(**change))
