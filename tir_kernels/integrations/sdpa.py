"""Sends PyTorch's scaled_dot_product_attention to these kernels for the length of a block."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tir_kernels.ops.attention.sdpa import scaled_dot_product_attention

PYTORCHS = F.scaled_dot_product_attention


class Switch:
    """On while any thread is in a block. Autograd recomputes checkpoints in threads of its own, so it is for all."""

    def __init__(self) -> None:
        self.lock, self.blocks, self.undo = threading.Lock(), 0, ExitStack()

    def enter(self) -> None:
        with self.lock:
            if self.blocks == 0:
                self.install()
            self.blocks += 1

    def leave(self) -> None:
        with self.lock:
            self.blocks -= 1
            if self.blocks == 0:
                self.undo.close()

    def install(self) -> None:
        # The name is what torch.compile guards on. The operator serves those who imported the function earlier.
        self.undo.callback(setattr, F, "scaled_dot_product_attention", F.scaled_dot_product_attention)
        F.scaled_dot_product_attention = redirected
        library = self.undo.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for key in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA"):
            library.impl("scaled_dot_product_attention", scaled_dot_product_attention, key)
        # The fused path of nn.MultiheadAttention would go round both.
        self.undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)


SWITCH = Switch()


def redirected(*arguments: Any, **options: Any) -> Tensor:
    """A module that was imported inside a block may keep this name beyond it."""
    return (scaled_dot_product_attention if SWITCH.blocks else PYTORCHS)(*arguments, **options)


@contextmanager
def use_for_sdpa() -> Iterator[None]:
    """Inside the block, `F.scaled_dot_product_attention` runs on these kernels, in every thread. Blocks may nest."""
    SWITCH.enter()
    try:
        yield
    finally:
        SWITCH.leave()
