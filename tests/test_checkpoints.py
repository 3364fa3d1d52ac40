"""What a release saved opens whole in every later one. The files here are never rewritten."""

import io
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import rnnfuse
from tests import stored
from tests.drop_in.pairs import needs_torchscript
from tests.quantisation.simulation import error

DATA = Path(__file__).parent / "data"


def entries(contents):
    """A test parameter for each entry of each release's file of these contents."""
    found = []
    for path in sorted(DATA.glob(f"{contents}-*.pt")):
        saved = torch.load(path, weights_only=False)
        if isinstance(saved, list):
            saved = {f"{type(e['module']).__name__}-{number}": e for number, e in enumerate(saved)}
        found += [pytest.param(entry, id=f"{path.stem}-{name}") for name, entry in saved.items()]
    assert found, f"{DATA} has no {contents}"
    return found


def built_like(entry):
    module_class = getattr(stored, entry["class"], None) or getattr(rnnfuse, entry["class"])
    return module_class(*entry["args"], **entry["kwargs"])


def file_of(entry):
    return io.BytesIO(entry["file"].numpy().tobytes())


@pytest.mark.parametrize("contents", ["checkpoints", "quantised"])
def test_every_module_class_has_a_stored_file(contents):
    exported = {name: getattr(rnnfuse, name) for name in rnnfuse.__all__}
    modules = {name for name, value in exported.items() if hasattr(value, "load_state_dict")}
    saved = {entry.values[0]["class"] for entry in entries(contents)}
    assert modules == saved - set(vars(stored))


@pytest.mark.parametrize("entry", entries("checkpoints"))
def test_state_dict_and_pickled_module(entry):
    built = built_like(entry)
    built.load_state_dict(entry["state_dict"], strict=True)
    assert repr(entry["module"]) == repr(built)
    for module in (built, entry["module"]):
        assert_close(module.eval()(entry["input"]), entry["output"])


@pytest.mark.parametrize("entry", entries("modules"))
def test_accelerated_modules_subclasses_and_stacks(entry, passes):
    assert_close(entry["module"](entry["input"]), entry["output"])
    assert passes


@pytest.mark.parametrize("entry", entries("quantised"))
def test_quantised_state_dict_and_pickled_module(entry, passes):
    """The stored output is the reference's, since the kernels' rounding varies by processor."""
    built, pickled = rnnfuse.quantize(built_like(entry), entry["dtype"]), entry["module"]
    built.load_state_dict(entry["state_dict"], strict=True)
    assert repr(pickled) == repr(built)
    assert_close(pickled.state_dict(), built.state_dict(), rtol=0, atol=0)
    for module in (built, pickled):
        with rnnfuse.backend("reference"):
            assert_close(module(entry["input"]), entry["output"])
        passes.clear()
        with torch.no_grad():
            assert error(module(entry["input"]), entry["output"]) < 0.03
        assert set(passes) == {("cpu", "forward")}
    pickled.load_state_dict(entry["state_dict"], strict=True)  # through its pickled hook


@pytest.mark.slow
@pytest.mark.parametrize("entry", entries("programs"))
def test_an_exported_program_runs_and_trains_where_its_tensors_are(entry, passes):
    module = torch.export.load(file_of(entry)).module()
    output = module(*entry["args"], **entry["kwargs"])
    assert_close(output, entry["output"])
    sum(part.sin().sum() for part in tree_leaves(output)).backward()
    assert_close({name: p.grad for name, p in module.named_parameters()}, entry["grads"])
    assert set(passes) == {("cpu", "forward"), ("cpu", "backward")}


@needs_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("context", [nullcontext, rnnfuse.enable])
@pytest.mark.parametrize("entry", entries("torchscript"))
def test_a_torchscript_file_runs(entry, context):
    with context():
        assert_close(torch.jit.load(file_of(entry))(entry["input"]), entry["output"])
