"""Packages from PyPI beside stock PyTorch: whole jobs under `enable`, models after `accelerate`.

    pip install sb3-contrib pytorch-forecasting speechbrain
    pip install --no-deps --target FOLDER resemblyzer==0.1.4 easyocr==1.7.2 \\
        openunmix==1.3.0 encodec==0.1.1 denoiser==0.1.5 einops
    python benchmarks/third_party.py FOLDER

Resemblyzer ships its trained weights; the other models get random ones. Their inputs are noise.
"""

import argparse
import sys
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

import torch
from third_party_jobs import JOBS, compare_job
from torch import Tensor, nn

import rnnfuse
from rnnfuse.bench.timing import interleaved

# Imported beside the models, for reading files and the like. No network uses them.
UNUSED = ("torchvision", "librosa", "webrtcvad", "resemblyzer.audio")
Example = tuple[nn.Module, tuple[Any, ...]]


def resemblyzer() -> Example:
    model = import_module("resemblyzer.voice_encoder").VoiceEncoder("cpu", verbose=False)
    return model, (torch.rand(8, 160, 40) / 10,)


def easyocr() -> Example:
    model = import_module("easyocr.model.vgg_model").Model(1, 256, 256, 97)
    return model, (torch.randn(1, 1, 64, 400), None)


def openunmix() -> Example:
    model = import_module("openunmix.model").OpenUnmix(nb_bins=2049, max_bin=1487)
    return model, (torch.rand(1, 2, 2049, 255),)


def encodec() -> Example:
    return import_module("encodec.modules").SEANetEncoder(), (torch.randn(1, 1, 24_000),)


def denoiser() -> Example:
    return import_module("denoiser.demucs").Demucs(hidden=48), (torch.randn(1, 1, 16_000),)


MODELS: dict[str, Callable[[], Example]] = {
    "Resemblyzer, speaker encoder": resemblyzer,
    "EasyOCR, recogniser": easyocr,
    "Open-Unmix, source separation": openunmix,
    "EnCodec, encoder": encodec,
    "Denoiser, speech enhancement": denoiser,
}


def expose(folder: Path) -> None:
    """Make the networks importable without their packages' start-up code."""
    sys.modules.update({name: MagicMock(__version__="1.0") for name in UNUSED})
    for load in MODELS.values():
        package = sys.modules[load.__name__] = ModuleType(load.__name__)
        package.__path__ = [str(folder / load.__name__)]


def train(model: nn.Module, inputs: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    output = model(*inputs)
    upstream = torch.arange(output.numel(), device=output.device).view(output.shape).sin()
    grads = torch.autograd.grad(output, [*model.parameters()], upstream, materialize_grads=True)
    return output.detach(), torch.cat([grad.flatten() for grad in grads])


def compare(load: Callable[[], Example], device: str, seconds: float) -> list[str]:
    torch.manual_seed(0)
    (stock, inputs), fused = load(), load()[0]
    fused.load_state_dict(stock.state_dict())
    models = {
        "stock": stock.to(device).eval(),
        "fused": rnnfuse.accelerate(fused.to(device).eval()),
    }
    inputs = tuple(x if x is None else x.to(device) for x in inputs)
    if "->" not in rnnfuse.explain(fused, *inputs):
        raise RuntimeError("no kernel would run")
    for layer in (*stock.modules(), *fused.modules()):
        if isinstance(layer, nn.RNNBase):  # cuDNN has no backward in eval mode
            layer.train().dropout = 0.0
    pairs = zip(train(stock, inputs), train(fused, inputs), strict=True)
    entries = [f"{(after - before).norm() / before.norm():.0e}" for before, after in pairs]
    for run in (torch.no_grad()(lambda model, inputs: model(*inputs)), train):
        calls = {name: partial(run, model, inputs) for name, model in models.items()}
        before, after = (t.median * 1e3 for t in interleaved(calls, device, seconds).values())
        entries.append(f"{before:.0f} / {after:.0f} ({before / after:.2f}x)")
    return entries


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where pip put the packages")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=1.5, help="for each timing")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    sys.path.append(str(arguments.folder))
    sys.modules["torchaudio"] = MagicMock(__version__="2.9")  # speechbrain only imports it
    print("| Job | Difference | Stock / `enable()`, s |\n|---|---|---|")
    for name, job in JOBS.items():
        print(f"| {name} | {' | '.join(compare_job(job, arguments.device))} |", flush=True)
    print()
    expose(arguments.folder)
    print("| Model | Output | Gradients | Inference, ms | Training, ms |\n|---|---|---|---|---|")
    for name, load in MODELS.items():
        entries = compare(load, arguments.device, arguments.seconds)
        print(f"| {name} | {' | '.join(entries)} |", flush=True)


if __name__ == "__main__":
    main()
