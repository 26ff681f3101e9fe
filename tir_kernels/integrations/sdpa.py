"""Sends PyTorch's scaled_dot_product_attention to these kernels for the length of a block."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tir_kernels.ops.attention.sdpa import scaled_dot_product_attention
from tir_kernels.ops.imports import when_imported

PYTORCHS = F.scaled_dot_product_attention


class Switch:
    """On while any thread is in a block. Autograd recomputes checkpoints in threads of its own, so it is for all."""

    def __init__(self) -> None:
        self.lock, self.blocks, self.undo = threading.Lock(), 0, ExitStack()

    def enter(self) -> None:
        with self.lock:
            self.blocks += 1
            if self.blocks == 1:
                self.install()

    def leave(self) -> None:
        with self.lock:
            self.blocks -= 1
            if self.blocks == 0:
                self.undo.close()

    def install(self) -> None:
        # The name is what torch.compile guards on. The operator serves those who imported the function earlier.
        self.undo.callback(setattr, F, "scaled_dot_product_attention", F.scaled_dot_product_attention)
        F.scaled_dot_product_attention = redirected
        # A training loop may enter a block at every step. `torch.library` would add a walk up the stack each time.
        library: Any = torch._C._dispatch_library("IMPL", "aten", "", __file__, 0)
        self.undo.callback(library.reset)
        for key in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA"):
            library.impl("scaled_dot_product_attention", key, scaled_dot_product_attention, False)
        when_imported("torch.nn.attention.bias", self.redirect_causal_bias)
        # The fused path of nn.MultiheadAttention would go round both.
        self.undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)

    def redirect_causal_bias(self, module: Any) -> None:
        """A CausalBias knows PyTorch's function only by the name that we replace.

        Given to the function as it was imported earlier, it would pass for an ordinary mask, with garbage for values.
        """
        if not self.blocks:  # the module was imported only after the block
            return
        original = vars(module.CausalBias)["__torch_function__"]

        def torch_function(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is PYTORCHS:
                return scaled_dot_product_attention(*args, **(kwargs or {}))
            return original.__func__(cls, function, types, args, kwargs)

        self.undo.callback(setattr, module.CausalBias, "__torch_function__", original)
        module.CausalBias.__torch_function__ = classmethod(torch_function)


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
