"""Checks the gated GEMM of examples/own_kernel.py in bfloat16, and times it against two separate products.

TIR_KERNELS_ARCH=sm_80 python scripts/gated_gemm.py
python scripts/gated_gemm.py --sizes 70 200 136    # small enough for the CPU
"""

import argparse
import runpy
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

import tir_kernels as tk
from tir_kernels import runtime
from tir_kernels.bench import meters

EXAMPLE = Path(__file__).parents[1] / "examples" / "own_kernel.py"
FUSED, PYTORCH, TWO_PRODUCTS = "one kernel", "F.linear twice", "tk.linear twice"


def two_products(x: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(tk.linear(x, gate)) * tk.linear(x, up)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs=3, default=(4096, 14336, 4096), metavar=("M", "N", "K"))
    M, N, K = parser.parse_args().sizes
    example = runpy.run_path(str(EXAMPLE))
    contestants = {FUSED: example["gated_gemm"], PYTORCH: example["reference"], TWO_PRODUCTS: two_products}

    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    place = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    print(f"{M} x {N} x {K} in bfloat16 on {place}, for {runtime.target_of(device).arch}")
    torch.manual_seed(0)
    x = torch.randn(M, K, device=device, dtype=torch.bfloat16)
    gate, up = torch.randn(2, N, K, device=device, dtype=torch.bfloat16) / K**0.5

    exact = example["reference"](x.float(), gate.float(), up.float())
    errors = {name: (function(x, gate, up) - exact).abs().max().item() for name, function in contestants.items()}
    if not errors[FUSED] <= 2 * errors[PYTORCH]:  # so that a NaN fails too
        raise SystemExit(f"The kernel is wrong. The largest errors against float32 are {errors}.")

    meter = meters.GRAPH_TIME if device.type == "cuda" else meters.STEP_TIME
    with meters.capturable(device):
        samplers = {name: meter.start([partial(function, x, gate, up)]) for name, function in contestants.items()}
        times = meters.race(samplers, meter.rounds)
    for name, time in times.items():
        print(f"{name:16} {time:9.1f} {meter.unit}, largest error {errors[name]:.4f}")
    for name in (PYTORCH, TWO_PRODUCTS):
        print(f"Against {name}: {times[name] / times[FUSED]:.3f}x")


if __name__ == "__main__":
    main()
