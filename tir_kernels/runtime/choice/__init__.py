"""Which kernel a call takes. Sizes put a call into one of a few regimes, and each regime has one config for a card."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from tir_kernels.runtime.choice import attention, hopper, products
from tir_kernels.specs import Attention, Card, Config, Gemm, Kernel, Merge, QuantizedMatmul, RowsConfig, Spec, SumParts

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Policy:
    configs: Callable[[Any, Card], dict[str, Any]]  # by regime; a regime that is not there takes the first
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
    "merge": Policy(attention.merge_configs),
}
HOPPER_POLICIES = POLICIES | {
    "gemm": Policy(hopper.gemm_configs, hopper.gemm_regime),
    "quantized_matmul": Policy(hopper.quantized_configs, hopper.quantized_regime),
    "dequantize": Policy(lambda spec, card: {}),
    "attention": Policy(hopper.forward_configs, hopper.forward_regime),
    "attention_backward": Policy(hopper.backward_configs),
}


def policy(spec: Spec, arch: str) -> Policy:
    return (HOPPER_POLICIES if arch == "sm_90a" else POLICIES)[spec.operator]


@cache
def regimes(spec: Spec, card: Card, arch: str) -> dict[str, Kernel]:
    """All are of one architecture: `arch`, or sm_80 where that has nothing of its own for the spec."""
    configs = policy(spec, arch).configs(spec, card)
    return {name: Kernel(spec, config, arch) for name, config in configs.items()} or regimes(spec, card, "sm_80")


def choose(spec: Spec, sizes: Sizes, card: Card, arch: str) -> Kernel:
    """The kernel may be of another spec, where a detour is faster. The operator then takes that detour."""
    if isinstance(spec, Gemm) and products.is_worth_copying(sizes, card):
        spec = products.aligned(spec)
    if isinstance(spec, QuantizedMatmul) and arch != "sm_90a" and products.is_worth_dequantizing(sizes):
        spec = products.dequantizer(spec)
    available = regimes(spec, card, arch)
    first, *others = available.values()
    if not others:
        return first
    return available.get(policy(spec, first.arch).regime(spec, sizes, card), first)


def family(spec: Spec, card: Card, arch: str) -> list[Kernel]:
    """Every kernel that a call with this spec can take, whatever its sizes."""
    own = list(regimes(spec, card, arch).values())
    splits = any(getattr(kernel.config, "split", False) for kernel in own)
    others: list[Spec] = []
    if isinstance(spec, Gemm):
        others += [SumParts(spec.dtype, spec.addend, spec.activation)] * splits
        others += [products.aligned(spec)] * (spec != products.aligned(spec) and arch != "cpu")
    elif isinstance(spec, QuantizedMatmul) and arch != "sm_90a":
        others += [products.dequantizer(spec), Gemm(spec.dtype, spec.addend, spec.activation)]
    elif isinstance(spec, Attention) and splits:
        others += [Merge(spec.dtype)]
    return list(dict.fromkeys([*own, *(kernel for other in others for kernel in family(other, card, arch))]))
