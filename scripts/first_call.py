"""Seconds from importing tir-kernels to a first result, in fresh processes: on an empty cache, then on the full one."""

import os
import subprocess
import sys
import tempfile
import time

import torch

OPERATORS = ("linear", "attention", "quantized_linear")


def first_call(operator: str) -> float:
    """PyTorch is imported and its device is ready before the clock starts."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    x = torch.ones(256, 128, dtype=torch.float16, device=device)
    x.sum().item()
    start = time.perf_counter()
    import tir_kernels as tk

    calls = {
        "linear": lambda: tk.linear(x, x),
        "attention": lambda: tk.attention(*[x[None, None]] * 3),
        "quantized_linear": lambda: tk.quantized_linear(x, tk.quantize(x)),
    }
    calls[operator]().cpu()
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | {"TIR_KERNELS_CACHE": cache, "TIR_KERNELS_PATH": ""}
        for state in ("empty cache", "full cache"):
            commands = {name: [sys.executable, __file__, name] for name in OPERATORS}
            running = {name: subprocess.Popen(x, env=variables, stdout=subprocess.PIPE) for name, x in commands.items()}
            print(f"{state}: " + ", ".join(f"{name} {float(x.communicate()[0]):.2f} s" for name, x in running.items()))


if __name__ == "__main__":
    print(first_call(sys.argv[1])) if sys.argv[1:] else main()
