"""What generation asks an H200 to compile, learnt with every launch left out."""

import pytest
import torch

import tir_kernels as tk
from tests.integrations.models import padded, small, switched
from tir_kernels import runtime
from tir_kernels.compiler.link import ARCHS
from tir_kernels.runtime.choice import family
from tir_kernels.specs import CARDS, Attention, Gemm, Merge, QuantizedMatmul, SumParts

PLAIN, MASKED = Attention("float16"), Attention("float16", mask="bool")


def asked(model, batches, **options):
    specs = set()

    class Noting(runtime.Target):
        def choose(self, spec, sizes):
            specs.add(spec)
            return super().choose(spec, sizes)

        def load(self, kernel, spec):
            return lambda *arguments: None

    with runtime.using(Noting(CARDS["H200"], "sm_80")):
        for lengths in batches:
            model.generate(**padded("cpu", "left", lengths), max_new_tokens=3, min_new_tokens=3, **options)
    return {spec for spec in specs if not isinstance(spec, Merge | SumParts)}  # these are in the others' families


PROMPTS, BATCHES = [(1,), (5,), (33,), (400,), (9, 9)], [(5, 2), (300, 17, 64)]


def test_prompts_of_any_length_ask_for_one_spec():
    assert asked(switched(small("llama", dtype=torch.float16)), PROMPTS) == {PLAIN}


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_padding_and_static_caches_ask_for_one_more_and_all_fit_twelve_kernels(name, cache):
    specs = asked(switched(small(name, dtype=torch.float16)), PROMPTS + BATCHES, cache_implementation=cache)
    assert specs == {PLAIN, MASKED}
    for arch in ARCHS:
        assert len({kernel for spec in specs for kernel in family(spec, CARDS["H200"], arch)}) <= 12


def test_quantized_layers_ask_for_one_spec_and_its_detour():
    model = tk.quantize_model(switched(small("llama", dtype=torch.float16)))
    specs = asked(model, PROMPTS) - {PLAIN}
    assert specs <= {kernel.spec for kernel in family(QuantizedMatmul("float16"), CARDS["H200"], "sm_80")}
    assert {QuantizedMatmul("float16"), Gemm("float16")} <= specs
