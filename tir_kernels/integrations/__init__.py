"""Where other code meets the operators: transformers, PyTorch's own attention function, a user's formulas."""
