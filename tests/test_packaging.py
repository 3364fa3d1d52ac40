"""What users install: built from a copy of the tree, and run outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]

TRAIN = """
import sys, torch, rnnfuse
from importlib.resources import files
assert rnnfuse.__file__.startswith(sys.prefix), rnnfuse.__file__
assert (files("rnnfuse.csrc") / "cuda/ptx.h").is_file()
import rnnfuse.triton_kernels
torch.manual_seed(0)
model, tokens = rnnfuse.LSWM(9, 8), torch.randint(9, (4, 6))
assert "cpu/" in rnnfuse.explain(model, tokens)
optimiser, target, losses = torch.optim.Adam(model.parameters(), 0.02), torch.randn(4, 8), []
for _ in range(40):
    optimiser.zero_grad()
    loss = (model(tokens) - target).square().mean()
    loss.backward()
    optimiser.step()
    losses.append(loss.item())
assert losses[-1] < losses[0] / 4, losses
"""


def run(*command, cwd, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment = inherited | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def copy_of_the_tree(folder):
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


def install_and_train(requirement, folder, **variables):
    """The environment borrows torch by path; the editable install beside it stays inactive."""
    venv.create(folder, with_pip=True)
    python = folder / "bin/python"
    run(python, "-m", "pip", "install", "--no-deps", requirement, cwd=folder, **variables)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "torch.pth").write_text(str(Path(torch.__file__).parents[1]))
    run(python, "-c", TRAIN, cwd=folder, **variables)
    run(python, ROOT / "tests/cpu/shared_threads.py", cwd=folder, **variables)
    (extension,) = packages.glob("rnnfuse/_cpu*.so")
    assert not re.search("lib(.?omp|torch|c10|cuda)", run("ldd", extension, cwd=folder))
    return extension


def test_source_archive_and_the_wheel_built_from_it(tmp_path):
    tree = copy_of_the_tree(tmp_path / "tree")
    run("make", "wheel", f"PYTHON={sys.executable}", "VENV=.venv", cwd=tree)
    (wheel,) = tree.glob("dist/*.whl")
    audit = json.loads(run(".venv-wheel/bin/auditwheel", "show", "--json", wheel, cwd=tree))
    assert audit["overall_tag"].startswith("manylinux")
    assert audit["overall_tag"] in wheel.name
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"rnnfuse"}
    sources = [*ROOT.glob("csrc/cuda/**/*.h"), *ROOT.glob("csrc/cells/*.h")]
    sources += ROOT.glob("triton_kernels/**/*.py")
    assert {"rnnfuse/py.typed", *(f"rnnfuse/{path.relative_to(ROOT)}" for path in sources)} <= names

    programs = tmp_path / "env/bin"  # the only ones in reach: no compiler
    install_and_train(wheel, programs.parent, PATH=str(programs))
    demo = programs / "python", tree / "examples/demo.py", "--quick"
    assert "Held-out accuracy" in run(*demo, cwd=tmp_path, PATH=str(programs))


def test_git_url_with_clang(tmp_path):
    if not shutil.which("clang++"):
        pytest.skip("needs clang++")
    tree = copy_of_the_tree(tmp_path / "tree")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "copy"]):
        run("git", *command, cwd=tree)
    extension = install_and_train(f"git+{tree.as_uri()}", tmp_path / "env", CXX="clang++")
    assert b"clang version" in extension.read_bytes()
