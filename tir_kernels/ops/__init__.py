"""PyTorch operators: check the arguments, allocate, launch, differentiate."""
