"""Each script's quick mode. recall.py and scaling.py are imported late: they need matplotlib."""

import json
import os
import re
import subprocess
import sys
from importlib import import_module

import pytest
import sentiment
import torch
from common.command import InputError
from torch.testing import assert_close

from tests.examples.conftest import EXAMPLES

pytestmark = pytest.mark.slow


def python(*arguments, **environment):
    command, variables = [sys.executable, *map(str, arguments)], os.environ | environment
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def plotted(script, folder, *arguments):
    import_module(script).main(["--quick", "--plot", str(folder / "plot.png"), *arguments])
    assert (folder / "plot.png").read_bytes().startswith(b"\x89PNG")
    return json.loads((folder / "plot.json").read_text())


@pytest.mark.parametrize(
    "script", ["demo", "sentiment", "recall", "scaling", "distributed", "characters", "plain_loop"]
)
def test_help(script, capsys):
    with pytest.raises(SystemExit, match="0"):
        import_module(script).main(["train"] * (script == "sentiment") + ["--help"])
    assert {"--seed", "--quick"} <= set(capsys.readouterr().out.split())


def test_demo():
    output = python(EXAMPLES / "demo.py", "--quick")
    first, second = map(float, re.findall(r"training loss (\S+),", output))
    assert second < first
    assert re.search(r"Held-out accuracy: .*% of 200 reviews\n.* ms for the eager loop", output)


def test_plain_loop(capsys, passes):
    import_module("plain_loop").main(["--quick"])
    losses = [float(loss) for loss in re.findall(r"training loss (\S+),", capsys.readouterr().out)]
    fused, as_written = losses[:2], losses[2:]
    assert fused[1] < fused[0]
    assert fused == pytest.approx(as_written, abs=0.005)
    assert len(passes) >= 2 * 2 * (1000 // 64)


def test_characters(tmp_path, capsys):
    characters, path = import_module("characters"), tmp_path / "text.txt"
    path.write_bytes(("abcdé\r\n" * 900).encode("utf-8-sig"))
    characters.main(["--quick", "--text", str(path), "--prompt", "ab", "--temperature", "0.01"])
    output = capsys.readouterr().out
    lswm, lstm = (int(n.replace(",", "")) for n in re.findall(r"([\d,]+) parameters", output))
    assert lstm == pytest.approx(lswm, rel=0.05)
    assert output.count("abcdé\\n") > 50
    with pytest.raises(InputError, match=r"lacks: \['z'\]"):
        characters.main(["--quick", "--text", str(path), "--prompt", "z"])
    path.write_bytes("é".encode("cp1252") * 900)
    with pytest.raises(InputError, match="--encoding"):
        characters.main(["--quick", "--text", str(path)])


def test_recall(tmp_path):
    results = plotted("recall", tmp_path)["results"]
    assert len(results) == 6
    for result in results:
        lswm = next(other for other in results if other["task"] == result["task"])
        assert result["parameters"] == pytest.approx(lswm["parameters"], rel=0.03)
        first, second = result["accuracies"]
        assert first != second


def test_recall_tasks_have_the_stated_answers():
    recall, generator = import_module("recall"), torch.Generator().manual_seed(0)
    chains, needles = (task.draw(50, 9, generator) for task in recall.TASKS.values())
    for tokens, answer in zip(chains.tokens.tolist(), chains.targets, strict=True):
        cups = ["ball"] + [""] * (recall.CUPS - 1)
        for a, b in (recall.SWAPS[token] for token in tokens):
            cups[a], cups[b] = cups[b], cups[a]
        assert cups.index("ball") == answer
    for tokens, answer in zip(needles.tokens.tolist(), needles.targets, strict=True):
        assert tokens.count(recall.SYMBOLS) == 1
        assert tokens[tokens.index(recall.SYMBOLS) + 1] == answer


def test_scaling(tmp_path):
    curves = plotted("scaling", tmp_path)["curves"]
    assert [curve["width"] for curve in curves] == [128, 256]
    for curve in curves:
        assert curve["steps"] == [1, 2, 4, 8]
        assert curve["bits"][-1] < curve["bits"][0]


def test_scaling_names_the_widths_it_leaves_out(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("scaling.time_step", lambda width, batch, seconds: width)
    assert plotted("scaling", tmp_path, "--widths", "8", "64")["left_out"] == [64]
    assert "width 64 would take 8.5 minutes" in capsys.readouterr().out
    with pytest.raises(InputError, match=r"plot\.png exists"):
        plotted("scaling", tmp_path)
    with pytest.raises(InputError, match="no width"):
        plotted("scaling", tmp_path, "--widths", "64", "--overwrite")


def test_two_processes_train_the_model_that_one_does(easy_csv, tmp_path, monkeypatch):
    # Of 240 reviews, a batch of 239 divides unevenly and leaves one that cannot be shared.
    shared = ["--data", str(easy_csv), "--quick", "--batch", "239", "--output"]
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    script = EXAMPLES / "distributed.py", *shared, tmp_path / "two.pt"
    output = python(
        *torchrun, *rendezvous, *script, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo"
    )
    assert output.count("Held out") == 1
    monkeypatch.setattr("common.command.best_device", lambda: torch.device("cpu"))
    sentiment.main(["train", *shared, str(tmp_path / "one.pt")])
    one, two = (torch.load(tmp_path / name)["weights"] for name in ("one.pt", "two.pt"))
    assert_close(two, one)
