"""Lets `generate` prepare a compiled decoding step while the GPU still runs the one before.

After each step `generate` asks whether every sequence has ended. If it waits for the answer, the GPU then idles while
the host makes the next mask and checks the compiler's guards, which is a third of a 4-bit model's step. transformers
can instead read the answer a step late, and drop the extra token. 5.27 does so for compiled steps on CUDA. 5.17 has the
same code, but uses it only on Apple's GPUs.
"""

import inspect
from typing import Any

import torch
from transformers.generation.utils import DeferredStopCheck


def defer_for_static_caches() -> None:
    """Does nothing where transformers already asks whether the step is compiled, or when called again."""
    supported = DeferredStopCheck.is_supported
    if "is_compiled" in inspect.signature(supported).parameters or supported.__module__ == __name__:
        return

    def is_supported(device: torch.device, cache: Any, cache_is_returned: bool, is_assistant: bool) -> bool:
        # A cache that the caller sees again would have to be rolled back by the extra step.
        disposable = getattr(cache, "is_compileable", False) and not cache_is_returned and not is_assistant
        return (device.type == "cuda" and disposable) or supported(device, cache, cache_is_returned, is_assistant)

    DeferredStopCheck.is_supported = staticmethod(is_supported)
