"""transformers' continuous batching gives the tokens that eager attention gives for each prompt alone."""

import pytest
import torch

from tests.integrations.models import small, switched, transformers
from tir_kernels.integrations.transformers import paged

LENGTHS, NEW_TOKENS = (5, 41, 17, 30, 9), 6


def generate_batch(model, prompts, page_size=16, **options):
    """With 24 tokens a step, long prompts come in chunks, beside other requests' decoding."""
    is_old = not hasattr(transformers.ContinuousBatchingConfig, "page_size")
    options |= {"block_size" if is_old else "page_size": page_size}
    batching = transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=24, **options)
    greedy = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1, pad_token_id=0)
    results = model.generate_batch(prompts, greedy, continuous_batching_config=batching, progress_bar=False)
    return [result.generated_tokens for result in results.values()]


def one_by_one(model, prompts):
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
    batches = (torch.tensor([prompt], device=model.device) for prompt in prompts)
    return [model.generate(ids, **options)[0, -NEW_TOKENS:].tolist() for ids in batches]


@pytest.fixture
def prompts():
    return [torch.randint(3, 96, (length,)).tolist() for length in LENGTHS]


@pytest.fixture
def paged_calls(monkeypatch):
    """The `max_seqlen_q` of each call over pages."""
    calls, attention = [], paged.kvcache_attention

    def noted(*arguments, **options):
        calls.append(options["max_seqlen_q"])
        return attention(*arguments, **options)

    monkeypatch.setattr(paged, "kvcache_attention", noted)
    return calls


@pytest.mark.devices("cpu", "cuda")
def test_decoding_and_mixed_batches_read_the_pages_where_they_lie(device, prompts, paged_calls):
    eager = small("llama", device)
    model = switched(eager)
    assert generate_batch(model, prompts) == one_by_one(eager, prompts)
    assert min(paged_calls) == 1 < max(paged_calls)
    assert model.config._attn_implementation == "tir_kernels"


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize(
    "family", ["mistral", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("gemma2", "gpt_oss"))]
)
def test_windows_softcap_and_sinks(device, prompts, family):
    eager = small(family, device)
    assert generate_batch(switched(eager), prompts) == one_by_one(eager, prompts)


def test_pages_that_the_kernels_cannot_read_are_gathered(prompts, paged_calls):
    eager = small("llama")
    assert generate_batch(switched(eager), prompts, page_size=24) == one_by_one(eager, prompts)
    assert not paged_calls


def test_tokens_that_pad_a_batch_leave_the_cache_alone():
    pages = paged.Pages(torch.zeros(3, 16, 1, 8), torch.zeros(3, 16, 1, 8), group=0, spare_slot=0)
    packing = paged.Packing(torch.tensor([0, 1, 1]), torch.tensor([0, 18, 18]), 1, 1)
    new = torch.ones(1, 1, 2, 8)
    paged.in_place(pages, packing, new, new, {"block_table": torch.tensor([[[2, 1], [-1, -1]]])})
    assert pages.keys.flatten(0, 1)[:, 0, 0].nonzero().flatten().tolist() == [0, 17]
