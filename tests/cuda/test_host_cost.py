"""The launches of a call, as `benchmarks/gpu/host_cost.py` counts them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("cuda.bindings")
if torch.cuda.is_available():
    pytest.skip("the idle driver needs the real one to be absent", allow_module_level=True)

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu" / "host_cost.py"
MOST_LAUNCHES = {"inference": 3, "training": 10}  # of a layer


@pytest.mark.parametrize(
    "names",
    [
        ["LSTMCell, bfloat16", "LSTM, bidirectional stack"],
        pytest.param([], marks=pytest.mark.slow),
    ],
    ids=["a cell and a stack", "every row"],
)
def test_launches(names, tmp_path):
    command = [sys.executable, SCRIPT, "--json", tmp_path / "rows.json", "--seconds", "0.01"]
    subprocess.run([*command, *(["--only", *names] if names else [])], check=True)
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert {row["mode"] for row in rows} == set(MOST_LAUNCHES)
    for row in rows:
        launches = MOST_LAUNCHES[row["mode"]]
        assert 2 * row["layers"] <= row["launches"] <= launches * row["layers"], row
