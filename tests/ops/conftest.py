import functools

import pytest
import torch
from torch._dynamo.trace_rules import get_torch_obj_rule_map
from torch.utils._device import _device_constructors

# A default device and the compiler each list PyTorch's functions once, and must not find the poisoning ones.
_device_constructors()
get_torch_obj_rule_map()


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    """Fresh outputs and scratch start as NaN, so an element that no kernel writes cannot pass by luck.

    Gives the list of the shapes that were poisoned.
    """
    shapes = []

    def poisoning(allocate):
        @functools.wraps(allocate)
        def allocate_poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if tensor.is_floating_point():
                tensor.detach().fill_(torch.nan)
                shapes.append(tensor.shape)
            return tensor

        return allocate_poisoned

    for name in ("empty", "empty_like", "empty_strided"):
        monkeypatch.setattr(torch, name, poisoning(getattr(torch, name)))
    for name in ("new_empty", "new_empty_strided"):
        monkeypatch.setattr(torch.Tensor, name, poisoning(getattr(torch.Tensor, name)))
    return shapes
