import pytest
import torch


@pytest.fixture
def no_tf32(monkeypatch):
    """By default cuDNN's RNNs, and rnnfuse's in their place, round float32 to TF32."""
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
