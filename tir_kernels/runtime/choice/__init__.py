"""Which kernel a call takes. Sizes put a call into one of a few regimes, and each regime has one config for a card."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from tir_kernels.runtime.choice import attention, products
from tir_kernels.specs import (
    Attention,
    Card,
    Config,
    Gemm,
    Kernel,
    Merge,
    QuantizedMatmul,
    RowsConfig,
    Spec,
    SumParts,
)

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Policy:
    configs: Callable[[Any, Card], dict[str, Any]]  # by regime
    regime: Callable[[Any, Sizes, Card], str] = lambda spec, sizes, card: "any"


def fixed(config: Config) -> Policy:
    return Policy(lambda spec, card: {"any": config})


POLICIES = {
    "gemm": Policy(products.gemm_configs, products.gemm_regime),
    "sum_parts": fixed(RowsConfig(4, 32, parts=16)),
    "quantized_matmul": Policy(products.quantized_configs, products.quantized_regime),
    "dequantize": fixed(RowsConfig(64, 128)),
    "attention": Policy(attention.forward_configs, attention.forward_regime),
    "attention_backward": Policy(attention.backward_configs),
    "row_statistics": fixed(RowsConfig(64, 64)),
    "query_gradient": fixed(RowsConfig(64, 64)),
    "merge": Policy(attention.merge_configs, attention.merge_regime),
}


@cache
def configs(spec: Spec, card: Card) -> dict[str, Config]:
    return POLICIES[spec.operator].configs(spec, card)


def choose(spec: Spec, sizes: Sizes, card: Card, arch: str) -> Kernel:
    """The kernel may be of another spec, where a detour is faster. The operator then takes that detour."""
    if isinstance(spec, Gemm) and products.is_worth_copying(sizes, card):
        spec = products.aligned(spec)
    if isinstance(spec, QuantizedMatmul) and products.is_worth_dequantizing(sizes):
        spec = products.dequantizer(spec)
    available = configs(spec, card)
    regime = POLICIES[spec.operator].regime(spec, sizes, card)
    return Kernel(spec, available.get(regime, next(iter(available.values()))), arch)


def family(spec: Spec, card: Card, arch: str) -> list[Kernel]:
    """Every kernel that a call with this spec can take, whatever its sizes."""
    own = list(configs(spec, card).values())
    splits = any(getattr(config, "split", False) for config in own)
    others: list[Spec] = []
    if isinstance(spec, Gemm):
        others += [SumParts(spec.dtype, spec.addend, spec.activation)] * splits
        others += [products.aligned(spec)] * (spec != products.aligned(spec) and arch != "cpu")
    elif isinstance(spec, QuantizedMatmul):
        others += [products.dequantizer(spec), Gemm(spec.dtype, spec.addend, spec.activation)]
    elif isinstance(spec, Attention) and splits:
        others += [Merge(spec.dtype)]
    kernels = [Kernel(spec, config, arch) for config in own]
    return list(dict.fromkeys([*kernels, *(kernel for other in others for kernel in family(other, card, arch))]))
