"""Seven kinds of attention, each a line or two of PyTorch: a picture of its mask, and its time beside FlexAttention's.

python examples/flex_variants.py [variant ...]
"""

import sys
import time
from functools import partial

import torch
from torch.nn.attention.flex_attention import and_masks, flex_attention

import tir_kernels as tk

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
B, H, S, D = (2, 16, 8192, 128) if ON_GPU else (1, 2, 512, 64)
PREFIX, WIDTH, WINDOW = (1000, 128, 1024) if ON_GPU else (100, 32, 128)

torch.manual_seed(0)
document = torch.bucketize(torch.arange(S), torch.randperm(S)[:11].sort().values).to(DEVICE)
slopes = torch.exp2(-8 * torch.arange(1, H + 1, device=DEVICE) / H)
table = torch.randn(H, 257, device=DEVICE)


def causal(b, h, i, j):
    return i >= j


def neighbourhood(b, h, i, j):
    return ((i // WIDTH - j // WIDTH).abs() <= 6) & ((i % WIDTH - j % WIDTH).abs() <= 6)


VARIANTS = {  # each has a score_mod and a mask_mod
    "causal": (None, causal),
    "documents": (None, and_masks(causal, lambda b, h, i, j: document[i] == document[j])),
    "prefix": (None, lambda b, h, i, j: (j < PREFIX) | (i >= j)),
    "neighbourhood": (None, neighbourhood),
    "alibi": (lambda score, b, h, i, j: score + slopes[h] * (j - i), causal),
    "relative": (lambda score, b, h, i, j: score + table[h, (j - i).clamp(-128, 128) + 128], None),
    "softcap-window": (
        lambda score, b, h, i, j: 30 * torch.tanh(score / 30),
        and_masks(causal, lambda b, h, i, j: i - j < WINDOW),
    ),
}


def picture(mask_mod, cells=16):
    """Queries run down and keys across. A cell is full (#), partial (+) or empty (.)."""
    if mask_mod is None:
        return "\n".join(["##" * cells] * cells)
    mask = tk.create_block_mask(mask_mod, None, None, S, S, DEVICE, BLOCK_SIZE=S // cells)
    rows = [[". "] * cells for _ in range(cells)]
    for sign, counts, indices in (
        ("++", mask.kv_num_blocks, mask.kv_indices),
        ("##", mask.full_kv_num_blocks, mask.full_kv_indices),
    ):
        for row, count, listed in zip(rows, counts[0, 0].tolist(), indices[0, 0].tolist(), strict=True):
            for column in listed[:count]:
                row[column] = sign
    return "\n".join(map("".join, rows))


def microseconds(call, repeats=20 if ON_GPU else 1):
    call().flatten()[0].item()
    start = time.perf_counter()
    for _ in range(repeats):
        result = call()
    result.flatten()[0].item()
    return (time.perf_counter() - start) / repeats * 1e6


def main(names):
    q, k, v = torch.randn(3, B, H, S, D, device=DEVICE, dtype=torch.float16)
    for name in names or VARIANTS:
        score_mod, mask_mod = VARIANTS[name]
        block_mask = mask_mod and tk.create_block_mask(mask_mod, None, None, S, S, DEVICE)
        torch.compiler.reset()
        peer = torch.compile(flex_attention) if ON_GPU else flex_attention
        ours, theirs = (partial(each, q, k, v, score_mod, block_mask) for each in (tk.flex_attention, peer))
        difference = (ours() - theirs()).abs().max().item()
        print(f"{name}\n{picture(mask_mod)}")
        print(f"{microseconds(ours):.0f} us, and FlexAttention {microseconds(theirs):.0f} us.", end=" ")
        print(f"The largest difference is {difference:.4f}\n")


if __name__ == "__main__":
    main([name for name in sys.argv[1:] if name in VARIANTS])
