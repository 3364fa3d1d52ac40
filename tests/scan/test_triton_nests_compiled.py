"""Loop nests in Triton, as real GPUs would get them. No GPU is needed."""

import re

import pytest
import torch
from torch.utils._pytree import tree_map_only

pytest.importorskip("triton")

import rnnfuse
from rnnfuse.backends import selection
from rnnfuse.backends.triton import generated, launch
from rnnfuse.scan.compiler.nests.triton import BARRIER
from rnnfuse.scan.runtime import build
from tests.scan.test_nests import CASES
from tests.triton_backend.offline import TARGETS
from tests.triton_backend.test_compiled import compiling  # noqa: F401

pytestmark = pytest.mark.slow


def assert_barriers_hold(ir, source):
    """Triton copies and moves loads as it chooses layouts. Each still names its source line."""
    locations = dict(re.findall(r"^(#loc\d*) = (.*)$", ir, re.MULTILINE))

    def line_of(name):
        place = re.search(r'>":(\d+):|(#loc\d+)\)+$', locations[name])
        return int(place[1]) if place[1] else line_of(place[2])

    pattern = r"\b(?:tt\.|ttg\.|gpu\.|buffer_)(load|store|barrier)\b.* loc\((#loc\d+)\)$"
    found = [(verb, line_of(name)) for verb, name in re.findall(pattern, ir, re.MULTILINE)]
    assert all(verb in source.splitlines()[line - 1] for verb, line in found if verb != "store")
    assert {"load", "store"} <= {verb for verb, _ in found}
    for k, (verb, line) in enumerate(found):
        if verb == "barrier":
            assert all(other < line for _, other in found[:k])
            assert all(other > line for _, other in found[k + 1 :])
        elif source.splitlines()[line - 2].strip() == BARRIER and verb == "store":
            assert found[k - 1][0] == found[k + 1][0] == "barrier"


def assembly(name, target_name, dtype=torch.float32):
    """Of the forward and the backward kernel of a step."""
    target, found, sources = TARGETS[target_name], [], []

    def untried(launches):
        sources.append(launches[0].source)
        return [generated.Launcher(each) for each in launches]

    class Compiled(BaseException):
        pass

    def compile_only(entry, _, grid, warps, arguments, constants):
        kernel = launch.compile_for(entry, target, warps, arguments, constants)
        assert_barriers_hold(kernel.asm["ttgir"], sources[0])
        found.append(kernel.asm["ptx" if target.nvidia else "amdgcn"])
        if len(found) == 2:
            raise Compiled
        return launch.Run(None, ())

    def trained(tensor):
        return tensor.to(dtype).requires_grad_() if tensor.is_floating_point() else tensor

    step, *tensors = CASES[name]()
    weights, init, xs = tree_map_only(torch.Tensor, trained, tensors)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Compiled):  # noqa: PT012
        patch.setattr(generated, "tried", untried)
        patch.setattr(generated, "command", compile_only)
        patch.setattr(generated, "target_for", lambda _: target)
        patch.setattr(selection, "unavailable", lambda *_: None)
        patch.setattr(build, "_is_a_cell_on_gpu", lambda _: False)
        with rnnfuse.backend("triton"):
            rnnfuse.scan(lambda *a: step(weights, *a), init, xs)
    return found


def test_a_matrix_state_stays_in_registers_and_products_are_rounded(compiling):  # noqa: F811
    forward, backward = compiling(assembly, "delta_rule", "sm_90")
    assert "mul.rn.f32" in forward
    assert not re.search(r"\bfma\.|\batom\.|\bred\.|\.local", forward + backward)


def test_lookups_take_barriers_and_no_atomics(compiling):  # noqa: F811
    for ptx in compiling(assembly, "greedy", "sm_90"):
        assert "bar.sync" in ptx
        assert not re.search(r"\batom\.|\bred\.|ld\.global\.nc", ptx)


@pytest.mark.parametrize(
    ("name", "dtype"), [("delay_lines", torch.float32), ("crf", torch.float64)]
)
def test_amd(name, dtype, compiling):  # noqa: F811
    for code in compiling(assembly, name, "gfx942", dtype):
        assert "global_store" in code or "buffer_store" in code
        assert "_atomic_" not in code
