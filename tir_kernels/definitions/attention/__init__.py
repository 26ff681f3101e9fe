"""Attention, its gradients, and the small kernels around them."""
