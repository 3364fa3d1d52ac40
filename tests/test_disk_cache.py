"""Where the disk cache is, when the environment names a relative path."""

import os
import subprocess
import sys

import pytest
import torch

import rnnfuse
from rnnfuse import disk_cache
from rnnfuse.backends import cpu_compiler


@pytest.fixture(autouse=True)
def _in_a_new_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RNNFUSE_CACHE_DIR")
    disk_cache._absolute.cache_clear()
    yield
    disk_cache._absolute.cache_clear()


def test_a_kernel_loads_from_the_working_directory(tmp_path, monkeypatch, passes):
    monkeypatch.setenv("RNNFUSE_CACHE_DIR", ".")
    weight, xs = torch.randn(16, 16) / 4, torch.randn(20, 3, 16)
    expected = initial = torch.zeros(3, 16)
    for x in xs:
        expected = torch.tanh(expected @ weight + x)

    cpu_compiler.load_unit.cache_clear()
    with rnnfuse.backend("cpu"):
        final, _ = rnnfuse.scan(lambda h, x: (torch.tanh(h @ weight + x), None), initial, xs)
    torch.testing.assert_close(final, expected)
    assert ("cpu", "forward") in passes
    assert list(tmp_path.glob("step-*"))


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("RNNFUSE_CACHE_DIR", ".", "."),
        ("RNNFUSE_CACHE_DIR", "a/b", "a/b"),
        ("RNNFUSE_CACHE_DIR", "~/a", "home/a"),
        ("XDG_CACHE_HOME", "a", "a/rnnfuse"),
    ],
)
def test_the_folder_stays_when_the_directory_changes(
    variable, value, expected, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv(variable, value)
    disk_cache.write("file", b"contents")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert disk_cache.folder() == tmp_path / expected
    assert disk_cache.read("file") == b"contents"


def test_a_relative_folder_starts_from_the_directory_at_import(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    program = """
import os, rnnfuse
os.chdir("elsewhere")
from rnnfuse import disk_cache
print(disk_cache.folder())
"""
    environment = os.environ | {"RNNFUSE_CACHE_DIR": "kernels"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.strip() == str(tmp_path / "kernels")


def test_a_deleted_working_directory_does_no_harm(tmp_path, monkeypatch):
    monkeypatch.setenv("RNNFUSE_CACHE_DIR", "kernels")
    tmp_path.rmdir()
    disk_cache.write("file", b"contents")
    assert disk_cache.read("file") is None
