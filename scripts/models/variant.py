"""ALiBi as a formula, against causal attention with no bias and with the same bias as a mask."""

from collections.abc import Callable

import torch
from llama import DEVICE, race

import tir_kernels as tk

B, H, L, D = (4, 16, 4096, 128) if DEVICE.type == "cuda" else (1, 2, 64, 64)
CALLS = 10


def main() -> None:
    alibi = tk.attention_variant(lambda query, key, slope: slope * (key - query))
    *inputs, grad = (torch.randn(B, H, L, D, dtype=torch.float16, device=DEVICE, requires_grad=True) for _ in range(4))
    slopes, at = 2 ** (-8 / H * torch.arange(1, H + 1, device=DEVICE)), torch.arange(L, device=DEVICE)
    bias = (slopes[:, None, None] * (at - at[:, None])).half()
    kinds = {
        "no bias": lambda: tk.attention(*inputs, causal="top_left"),
        "formula": lambda: alibi(*inputs, slopes, causal="top_left"),
        "mask": lambda: tk.attention(*inputs, mask=bias, causal="top_left"),
    }

    def repeated(call: Callable[[], torch.Tensor], backward: bool) -> Callable[[], None]:
        def run() -> None:
            for _ in range(CALLS):
                torch.autograd.grad(call(), inputs, grad) if backward else call()

        run()
        return run

    for title, backward in (("forward", False), ("forward and backward", True)):
        times = race({name: repeated(call, backward) for name, call in kinds.items()}, 7)
        print(f"{title}: " + ", ".join(f"{name} {time / CALLS * 1e3:.3f} ms" for name, time in times.items()))


if __name__ == "__main__":
    main()
