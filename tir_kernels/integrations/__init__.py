"""Ways into other people's code: transformers, and PyTorch's own attention function."""
