import re
from importlib import import_module

import pytest
import torch


@pytest.mark.gpu
def test_the_demo_trains_on_a_gpu_as_on_the_cpu(monkeypatch, capsys, passes):
    """Its own code and data, at a size that the emulator can take."""
    demo = import_module("demo")
    split = demo.reviews.split

    def few_reviews(*arguments):
        training, held_out = split(*arguments)
        return training[:12], held_out[:4]

    monkeypatch.setattr(demo.reviews, "split", few_reviews)
    monkeypatch.setattr(demo, "WIDTH", 5)
    monkeypatch.setattr(demo, "BATCH", 4)

    def losses():
        demo.main(["--quick"])
        return [float(x) for x in re.findall(r"training loss (\S+),", capsys.readouterr().out)]

    on_gpu = losses()
    assert set(passes) == {("cuda", "forward"), ("cuda", "backward")}
    monkeypatch.setattr(demo.command, "best_device", lambda: torch.device("cpu"))
    assert on_gpu[1] < on_gpu[0]
    assert on_gpu == pytest.approx(losses(), abs=0.0011)  # they are printed to three places
