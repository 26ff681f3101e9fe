"""What generation asks a card to compile, learnt with every launch left out. Heads are as wide as Llama 3's."""

from dataclasses import replace

import pytest
import torch

import tir_kernels as tk
from tests.integrations.models import padded, small, switched
from tir_kernels import runtime
from tir_kernels.cli.tracing import traced
from tir_kernels.compiler.link import ARCHS
from tir_kernels.runtime.records import kernels_for
from tir_kernels.specs import CARDS, Attention, Gemm, Merge, QuantizedMatmul, SumParts

PLAIN = Attention("float16", head_dim=128, value_dim=128)
MASKED, QUANTIZED = replace(PLAIN, mask="bool"), QuantizedMatmul("float16")
PROMPTS, BATCHES = [(1,), (5,), (33,), (400,), (9, 9)], [(5, 2), (300, 17, 64)]


def model_of(name):
    return switched(small(name, dtype=torch.float16, head_dim=128, num_hidden_layers=1))


def asked(model, batches, arch="sm_90a", **options):
    def generate():
        for lengths in batches:
            model.generate(**padded("cpu", "left", lengths), max_new_tokens=3, min_new_tokens=3, **options)

    specs = {spec for _, (spec, _) in traced(generate, runtime.Target(CARDS["H200"], arch)).launches}
    return {spec for spec in specs if not isinstance(spec, Merge | SumParts)}  # the others' companions


def compiled(specs, card, arch):
    """A miss leads to a build of its relatives, those of tuning records too."""
    target = runtime.Target(CARDS[card], arch)
    return {kernel for spec in specs for kernel in target.relatives(kernels_for(spec, target.card, arch)[0], spec)}


def test_prompts_of_any_length_ask_for_one_spec():
    assert asked(model_of("llama"), PROMPTS) == {PLAIN}


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_padding_and_static_caches_ask_for_one_more_and_all_fit_twelve_kernels(name, cache):
    specs = asked(model_of(name), PROMPTS + BATCHES, cache_implementation=cache)
    assert specs == {PLAIN, MASKED}
    assert all(len(compiled(specs, "H200", arch)) <= 12 for arch in ARCHS)


def test_quantized_model_takes_no_detour_on_hopper_and_fits_twelve_kernels():
    specs = asked(tk.quantize_model(model_of("llama")), PROMPTS + BATCHES)
    assert specs == {PLAIN, MASKED, QUANTIZED}
    for card in ("H100", "H200"):
        assert len(compiled(specs, card, "sm_90a")) <= 12


def test_quantized_layers_ask_sm_80_for_one_spec_and_its_detour():
    specs = asked(tk.quantize_model(model_of("llama")), PROMPTS, "sm_80") - {PLAIN}
    assert specs <= {kernel.spec for kernel in compiled([QUANTIZED], "H200", "sm_80")}
    assert {QUANTIZED, Gemm("float16")} <= specs
