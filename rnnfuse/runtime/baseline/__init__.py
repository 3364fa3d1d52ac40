"""On a GPU, PyTorch's own operator (cuDNN) runs a call until the kernels have beaten it."""
