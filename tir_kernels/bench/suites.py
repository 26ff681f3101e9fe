"""The suites: which cases, measured how, and grouped into which figures."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from tir_kernels.bench import meters
from tir_kernels.bench.cases import (
    AttentionCase,
    AttentionChainCase,
    Case,
    DecodeCase,
    Fp8LayerCase,
    GroupedCase,
    LayerCase,
    LinearCase,
    LinearChainCase,
    MatmulCase,
    MoeCase,
    PagedCase,
    QuantizedCase,
    RepackCase,
    ScaledCase,
    TrainingStepCase,
    WeightFormat,
)
from tir_kernels.bench.cases.experts import MIXTRAL, QWEN
from tir_kernels.bench.cases.flex import AGAINST_FLEX, AGAINST_OURS, SMALL_CALLS
from tir_kernels.bench.cases.paged import CONTIGUOUS
from tir_kernels.bench.meters import Meter
from tir_kernels.specs.formats import NAMED
from tir_kernels.specs.scaled import SCALINGS


@dataclass(frozen=True)
class Suite:
    title: str
    cases: list[Case]  # in the order in which they run
    groups: dict[str, list[Case]]  # each gives one figure against each peer
    meter: Meter = meters.GRAPH_TIME
    against_fastest: bool = False  # the peers count as one, the fastest for each case, and so any of them may refuse


def whole(title: str, cases: list, meter: Meter = meters.GRAPH_TIME) -> Suite:
    return Suite(title, cases, {"all": cases}, meter)


def grouped(title: str, groups: dict[str, list], meter: Meter = meters.GRAPH_TIME) -> Suite:
    return Suite(title, list(dict.fromkeys(case for cases in groups.values() for case in cases)), groups, meter)


GEMM = [(1024, 1024, 1024), (4096, 4096, 4096), (8192, 8192, 8192), (2048, 14336, 4096)]
GEMM_ODD = [(4097, 4097, 4097), (4104, 4104, 4104), (16, 4096, 4096), (128, 128, 65536)]
GEMM_FP32 = MatmulCase(4096, 4096, 4096, dtype=torch.float32)
GEMM_FP8 = [(4096, 4096, 4096), (2048, 14336, 4096), (16, 14336, 4096)]
LONG_ATTENTION = [AttentionCase(4, 2048 // dim, 4096, dim, causal) for dim in (64, 128) for causal in (False, True)]
ATTENTION = [*LONG_ATTENTION, AttentionCase(4, 8, 4096, 256), AttentionCase(32, 16, 512, 64)]
LAYERS = [(4096, 4096), (14336, 4096), (8192, 28672)]  # N, K
UNEVEN = (65536, *(100 + 1500 * n // 62 for n in range(63)))  # one long sequence, and 63 from 100 to 1,600
in_bfloat16 = partial(AttentionCase, dtype=torch.bfloat16)
MODELS = [
    in_bfloat16(2, 32, 8192, 128, causal=True, key_heads=8, name="Llama", peers=("cuDNN",)),
    in_bfloat16(1, 32, 4096, 192, causal=True, value_dim=128, name="DeepSeek", peers=("cuDNN",)),
    in_bfloat16(1, 24, 4608, 128, name="FLUX", peers=("cuDNN",)),
    in_bfloat16(16, 16, 1024, 72, name="DiT-XL", peers=("cuDNN",)),
    in_bfloat16(128, 12, 197, 64, name="ViT-B", peers=("cuDNN",)),
    in_bfloat16(8, 10, 4096, 64, keys=77, name="SDXL", peers=("cuDNN",)),
    in_bfloat16(4, 1, 4096, 512, name="VAE", peers=("efficient",)),
]
latent = partial(PagedCase, (4096,) * 64, key_heads=1, dim=576, latent_dim=512)
MOE_TRAINING = [MoeCase(layer, 4096, backward=True) for layer in (QWEN, MIXTRAL)]


def experts(title: str, bits: int | None, more: dict[str, list]) -> Suite:
    groups: dict[str, list] = {
        f"T={n}": [MoeCase(layer, n, bits) for layer in (QWEN, MIXTRAL)] for n in (1, 32, 4096)
    } | more
    return Suite(title, [case for same_layer in zip(*groups.values(), strict=True) for case in same_layer], groups)


def sweep() -> Suite:
    """Varies one thing at a time, about B4 H16 S2048 in bfloat16 with a head size of 64 or 128."""
    groups = {
        "head sizes": [in_bfloat16(4, 16, 2048, dim) for dim in (16, 32, 40, 80, 96, 112, 160, 256)],
        "lengths": [
            *(in_bfloat16(8192 // length, 16, length, 64) for length in (16, 49, 128, 257, 577)),
            *(in_bfloat16(4, 16, length, 128, keys=keys) for length, keys in ((32, 4096), (256, 4096), (4096, 32))),
            in_bfloat16(1, 2, 16384, 128, causal=True),
        ],
        "grouping": [in_bfloat16(4, 16, 2048, 128, causal=True, key_heads=heads) for heads in (1, 4)],
        "dtypes": [AttentionCase(4, 16, 1024, dim, dtype=torch.float32) for dim in (64, 128)],
        "options": [
            in_bfloat16(4, 16, 1024, 64, bias=True),
            # The efficient back end keeps its seed on the host, where a captured backward pass cannot read it.
            in_bfloat16(4, 16, 1024, 128, causal=True, dropout=0.1, peers=("flash", "cuDNN")),
        ],
    }
    groups = {name: [*cases, *(replace(c, backward=True) for c in cases)] for name, cases in groups.items()}
    heads = (32, 32, 128), (64, 8, 64), (32, 1, 128), (8, 4, 256)
    decoding = [DecodeCase(8, 2048, *each, dtype=torch.bfloat16) for each in heads]
    title = "attention's sizes and options, against the fastest of PyTorch's back ends for each"
    return replace(grouped(title, groups | {"decoding": decoding}), against_fastest=True)


def attention(title: str, *, backward: bool) -> Suite:
    groups = {"all": ATTENTION, "S4096 D64 and D128": LONG_ATTENTION}
    return grouped(title, {name: [replace(c, backward=backward) for c in cases] for name, cases in groups.items()})


def both_passes(title: str, *cases: AttentionCase, meter: Meter = meters.GRAPH_TIME) -> Suite:
    return grouped(title, {"forward": list(cases), "backward": [replace(c, backward=True) for c in cases]}, meter)


def quantized(title: str, form: WeightFormat, peers_by_rows: dict[int, tuple[str, ...]]) -> Suite:
    """Runs layer by layer, so that each weight is made once. `F.linear` in float16 is always a peer."""
    cases = [QuantizedCase(m, n, k, form, ("F.linear", *more)) for n, k in LAYERS for m, more in peers_by_rows.items()]
    return Suite(title, list(cases), {f"M={m}": [case for case in cases if case.m == m] for m in peers_by_rows})


def formats() -> Suite:
    """Runs weight by weight, so that each is made once."""
    forms = [WeightFormat.named(name, torch.bfloat16) for name in map(str, NAMED)]
    rows = 1, 16
    cases = [QuantizedCase(m, n, k, form, dense_dtype=form.dtype) for n, k in LAYERS for form in forms for m in rows]
    groups: dict[str, list[Case]] = {
        f"{form.label} M={m}": [case for case in cases if (case.form, case.m) == (form, m)]
        for form in forms
        for m in rows
    }
    return Suite("FP8, MXFP4 and NF4 weights, against bfloat16 ones", list(cases), groups)


SUITES = {
    "gemm": whole("float16 products in a linear layer's layout", [MatmulCase(*shape) for shape in GEMM]),
    "gemm-transposes": grouped(
        "the other three layouts; a linear layer's is NT",
        {layout: [MatmulCase(*shape, layout) for shape in GEMM] for layout in ("NN", "TN", "TT")},
    ),
    "gemm-odd": whole("unaligned, skinny and deep products", [MatmulCase(*shape) for shape in GEMM_ODD]),
    "gemm-fp32": grouped("float32 products", {"full precision": [GEMM_FP32], "TF32": [replace(GEMM_FP32, tf32=True)]}),
    "fp8": grouped(
        "products of 8-bit floats",
        {f"by {scaling}": [ScaledCase(*shape, scaling) for shape in GEMM_FP8] for scaling in SCALINGS},
    ),
    "fp8-layers": whole(
        "FP8 weights with fp8_activations, against bfloat16", [Fp8LayerCase(2048, n, k) for n, k in LAYERS]
    ),
    "gemm-autocast": whole("float32 operands under autocast", [MatmulCase(4096, 4096, 4096, autocast=True)]),
    "linear-gelu": whole(
        "linear, bias and GELU fused, against PyTorch's two calls",
        [LinearCase(2048, 14336, 4096, "gelu"), LinearCase(8192, 3072, 768, "gelu")],
    ),
    "attention": attention("attention forward", backward=False),
    "attention-backward": attention("attention's backward pass alone", backward=True),
    "attention-short": both_passes(
        "causal attention over short sequences",
        *(AttentionCase(1, 32, length, 128, causal=True) for length in (1024, 2048)),
        AttentionCase(8, 12, 1024, 64, causal=True),
    ),
    "attention-bias": both_passes(
        "attention with an additive mask", AttentionCase(4, 16, 4096, 128, bias=True, peers=("efficient", "cuDNN"))
    ),
    "attention-fp32": both_passes(
        "float32 attention", AttentionCase(4, 16, 2048, 64, dtype=torch.float32, peers=("efficient",))
    ),
    "attention-window": whole(
        "a sliding window, against our own causal attention",
        [AttentionCase(1, 16, 16384, 128, causal=True, window=512, peers=("our causal",))],
    ),
    "attention-memory": both_passes(
        "attention's peak memory beyond its inputs",
        *(AttentionCase(1, 4, length, 128, peers=("flash",)) for length in (8192, 81920)),
        meter=meters.PEAK_MEMORY,
    ),
    "decode": whole("one token, 32 query heads on 8 key heads, D128", [DecodeCase(1, 8192), DecodeCase(32, 4096)]),
    "models": both_passes("attention as real models call it", *MODELS),
    "dropout": both_passes(
        "attention with a dropout of 0.1",
        in_bfloat16(32, 12, 512, 64, dropout=0.1, name="BERT", peers=("flash", "cuDNN")),
        in_bfloat16(8, 12, 1024, 64, causal=True, dropout=0.1, name="GPT-2", peers=("flash", "cuDNN")),
    ),
    "paged": whole("decoding over shuffled pages of 16", [PagedCase((4096,) * 32, tokens) for tokens in (1, 4)]),
    "paged-uneven": whole("decoding one long sequence among short ones", [PagedCase(UNEVEN)]),
    "paged-latent": grouped(
        "DeepSeek's latent attention, whose values are a view of its keys",
        {"16 heads": [latent(heads=16)], "more rows": [latent(heads=16, new_tokens=4), latent(heads=128)]},
    ),
    "paged-prefill": whole("a chunk of a prompt over pages", [PagedCase((8192,) * 4, 1024, peer=CONTIGUOUS)]),
    "flex": grouped("programmable attention against compiled FlexAttention", AGAINST_FLEX),
    "flex-own": grouped("programmable attention against our other paths", AGAINST_OURS),
    "flex-host": whole("the host's time for a small programmable call", SMALL_CALLS, meters.HOST_TIME),
    "attention-sweep": sweep(),
    "quantized": quantized(
        "4 bits in groups of 128",
        WeightFormat(),
        {1: ("int4pack",), 16: ("int4pack",), 64: (), 256: (), 2048: ("tk.linear",)},
    ),
    "quantized-zeros": quantized("4 bits with zero points", WeightFormat(zero_points=True), {1: (), 16: ()}),
    "quantized-bf16": quantized("4 bits by bfloat16", WeightFormat(dtype=torch.bfloat16), {1: (), 16: ()}),
    "quantized-8bit": quantized("8 bits in groups of 128", WeightFormat(bits=8), {1: (), 16: ()}),
    "formats": formats(),
    "quantized-repack": whole("from plain codes to the kernels' layout", [RepackCase(4096, 14336)], meters.WALL_TIME),
    "quantized-memory": whole("what a 4-bit layer keeps allocated", [LayerCase(14336, 4096)], meters.KEPT_MEMORY),
    "moe": experts("a layer of experts", None, {"product": [GroupedCase(layer, 4096) for layer in (QWEN, MIXTRAL)]}),
    "moe-4bit": experts("4-bit experts, against bfloat16 ones", 4, {}),
    "moe-training": whole("a layer of experts, forward and backward", MOE_TRAINING),
    "moe-memory": whole("the memory of those passes, gradients included", MOE_TRAINING, meters.PEAK_MEMORY),
    "host": whole(
        "the host's time for a small eager call",
        [
            MatmulCase(128, 128, 128),
            LinearCase(128, 128, 128),
            AttentionCase(1, 2, 128, 64, peers=("PyTorch",)),
            DecodeCase(1, 256, peers=("PyTorch",)),
            QuantizedCase(1, 256, 256),
        ],
        meters.HOST_TIME,
    ),
    "eager": grouped(
        "forward and backward passes with no CUDA graph",
        {
            "attention": [AttentionChainCase((2, 4, 128, 64))],
            "linear": [LinearChainCase(256)],
            "ViT-B": [TrainingStepCase("vit_base_patch16_224", 32)],
        },
        meters.STEP_TIME,
    ),
}
