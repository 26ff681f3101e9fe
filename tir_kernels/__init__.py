"""TensorIR kernels for PyTorch."""
