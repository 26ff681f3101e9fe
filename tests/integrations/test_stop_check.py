"""`generate` reads a step late whether its sequences have ended."""

import pytest
import torch

from tests.integrations.models import padded, small, switched, transformers
from tests.ops.marks import gpu_only
from tir_kernels.integrations.transformers.stop_check import DeferredStopCheck, defer_for_static_caches


@pytest.mark.parametrize(
    ("kind", "static", "returned", "assistant", "deferred"),
    [
        ("cuda", True, False, False, True),
        ("cuda", False, False, False, False),
        ("cuda", True, True, False, False),
        ("cuda", True, False, True, False),
        ("cpu", True, False, False, False),
        ("mps", False, False, False, True),
    ],
)
def test_older_transformers_defers_only_for_a_static_cache_of_its_own(
    monkeypatch, kind, static, returned, assistant, deferred
):
    def as_in_5_17(device, cache, cache_is_returned, is_assistant):
        return device.type == "mps"

    monkeypatch.setattr(DeferredStopCheck, "is_supported", staticmethod(as_in_5_17))
    defer_for_static_caches()
    config = transformers.LlamaConfig(num_hidden_layers=1)
    cache = transformers.StaticCache(config, max_cache_len=8) if static else transformers.DynamicCache(config=config)
    assert DeferredStopCheck.is_supported(torch.device(kind), cache, returned, is_assistant=assistant) == deferred


@gpu_only
def test_sequences_end_where_they_would(device):
    model, batch = switched(small("llama", device)), padded(device, "left", (6,))
    end = int(model.generate(**batch, max_new_tokens=3, eos_token_id=None)[0, -1])
    options = {"max_new_tokens": 9, "eos_token_id": end}
    assert torch.equal(
        model.generate(**batch, **options, cache_implementation="static"), model.generate(**batch, **options)
    )
    torch.compiler.reset()
