"""Seconds that a first call takes from empty caches, against a cold `torch.compile(flex_attention)`.

Each runs alone, in a fresh process. PyTorch is imported and its device is ready before the clock starts, but importing
tir-kernels or flex_attention counts.
"""

import os
import subprocess
import sys
import tempfile
import time

import torch

PEER = "flex_attention"
OPERATORS = ("linear", "attention", "a new formula")
CACHES = ("TIR_KERNELS_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def first_call(name: str) -> float:
    device, size = ("cuda", 4096) if torch.cuda.is_available() else ("cpu", 128)
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device=device)
    heads = torch.randn(2, 16, size, 128, dtype=torch.bfloat16, device=device)
    matrix.sum().item()
    start = time.perf_counter()
    if name == PEER:
        from torch.nn.attention.flex_attention import flex_attention

        result = torch.compile(flex_attention)(heads, heads, heads)
    else:
        import tir_kernels as tk

        if name == "a new formula":
            result = tk.flex_attention(heads, heads, heads, lambda score, b, h, i, j: score + matrix[h, 0] * (j - i))
        else:
            result = tk.linear(matrix, matrix) if name == "linear" else tk.attention(heads, heads, heads)
    result.flatten()[0].item()
    return time.perf_counter() - start


def cold(name: str) -> float:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        variables = os.environ | {cache: f"{folder}/{cache}" for cache in CACHES} | {"TIR_KERNELS_PATH": ""}
        return float(subprocess.check_output([sys.executable, __file__, name], env=variables))


def main() -> None:
    peer = cold(PEER)
    print(f"torch.compile({PEER}): {peer:.2f} s")
    for name in OPERATORS:
        seconds = cold(name)
        print(f"{name}: {seconds:.2f} s, {peer / seconds:.1f}x")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(first_call(sys.argv[1]))
    else:
        main()
