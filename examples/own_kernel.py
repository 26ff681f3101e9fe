"""A gated product, silu(x Wg^T) * (x Wu^T), as one kernel. docs/tutorial.md writes it step by step.

python examples/own_kernel.py
tir-kernels build --import examples/own_kernel.py --out kernels
tir-kernels tune --import examples/own_kernel.py gated_gemm 4096x4096 14336x4096 14336x4096
"""

import torch
import torch.nn.functional as F

from tir_kernels import lang


def reference(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


@lang.kernel("x[*M, K], gate[N, K], up[N, K] -> y[*M, N]", lang.gemm_tiling(right_operands=2), reference=reference)
def gated_gemm(config, x, gate, up, y):
    (M, K), (N, _) = x.shape, gate.shape
    rows, cols, depth = config.rows, config.cols, config.depth
    with lang.grid(lang.count(M, rows), lang.count(N, cols)) as (m, n):
        top, left = m * rows, n * cols
        gate_sums, up_sums = lang.zeros((rows, cols)), lang.zeros((rows, cols))
        with lang.scan(lang.count(K, depth), gate_sums, up_sums) as step:
            x_tile = x.load((top, step * depth), (rows, depth))
            gate_tile = gate.load((left, step * depth), (cols, depth))
            up_tile = up.load((left, step * depth), (cols, depth))
            gate_sums.add_product(x_tile, gate_tile.T)
            up_sums.add_product(x_tile, up_tile.T)
        y.store((top, left), (rows, cols), lambda i, j: lang.silu(gate_sums[i, j]) * up_sums[i, j])


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    M, N, K = (4096, 14336, 4096) if device == "cuda" else (70, 200, 136)
    x = torch.randn(M, K, device=device, dtype=torch.bfloat16)
    gate, up = torch.randn(2, N, K, device=device, dtype=torch.bfloat16) / K**0.5

    exact = reference(x.double(), gate.double(), up.double())
    ours, theirs = ((function(x, gate, up) - exact).abs().max().item() for function in (gated_gemm, reference))
    print(f"The largest error is {ours:.4f}. That of PyTorch's four calls is {theirs:.4f}.")
    assert ours <= 2 * theirs

    if device == "cuda":
        from torch.utils.benchmark import Timer

        for name, function in (("one kernel", gated_gemm), ("PyTorch", reference)):
            timer = Timer("function(*inputs)", globals={"function": function, "inputs": (x, gate, up)})
            print(f"{name}: {timer.blocked_autorange().median * 1e6:.0f} us")


if __name__ == "__main__":
    main()
