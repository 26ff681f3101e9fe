"""The kernels that the runtime can choose, found by asking it about every spec whose features bear on the choice."""

from functools import cache
from itertools import product

import pytest

from tests.hopper import is_specialized
from tir_kernels import kinds
from tir_kernels.compiler.link import ARCHS, runs_on
from tir_kernels.kinds.attention_backward import passes
from tir_kernels.specs import (
    CARDS,
    Attention,
    AttentionBackward,
    DivideKeys,
    Gemm,
    QuantizedMatmul,
    QueryGradient,
    RowStatistics,
)
from tir_kernels.specs.attention import HEAD_DIMS
from tir_kernels.specs.scaled import SCALINGS, ScaledGemm

DTYPES = "float16", "bfloat16", "float32"
BOTH = False, True


def attention_specs(every_pair):
    dims = [(dim, dim) for dim in (64, 128, *HEAD_DIMS)]
    dims += product(HEAD_DIMS, repeat=2) if every_pair else [(128, 96), (192, 128), (32, 1024)]
    for dropout, softcap, masked, dtype, (head, value) in product(BOTH, BOTH, range(4), DTYPES, dims):
        mask = (None, "bool", dtype, "float32")[masked]
        features = {"head_dim": head, "value_dim": value, "mask": mask, "softcap": softcap, "dropout": dropout}
        yield Attention(dtype, **features)
        for gradients in ["qkv", "q", "kv", "k", "v", *["mask"] * (masked > 1)]:
            yield AttentionBackward(dtype, **features, gradients=gradients)


def gemm_specs():
    for a_transposed, b_transposed, dtype, alignment in product(BOTH, BOTH, DTYPES, (16, 8, 4, 2)):
        if alignment > 2 or dtype != "float32":
            yield Gemm(dtype, None, None, a_transposed, b_transposed, a_alignment=alignment, b_alignment=alignment)
    yield Gemm("float32", tf32=True)
    yield Gemm("float16", a_dtype="float32", b_dtype="float32")


def quantized_specs():
    for dtype, zero_points, group_size, bits in product(DTYPES[:2], BOTH, (128, 32, 64, 256, None), (4, 8)):
        yield QuantizedMatmul(dtype, bits=bits, group_size=group_size, zero_points=zero_points, scale_dtype=dtype)


def scaled_specs():
    """Each scaling reads its scales in its own way. The biases and float32 results take the most shared memory."""
    for scaling, (dtype, bias) in product(SCALINGS, (("bfloat16", None), ("float32", "float32"))):
        yield ScaledGemm(dtype, scaling, bias_dtype=bias)


def specs(every_pair=False):
    """The plainest come first. With `every_pair`, each head dimension meets each value dimension."""
    helpers = RowStatistics("float16"), QueryGradient("float16"), DivideKeys("float32")
    products = *gemm_specs(), *quantized_specs(), *scaled_specs()
    return list(dict.fromkeys([*products, *attention_specs(every_pair), *helpers]))


def cards_for(arch):
    """One of each capability that runs `arch`'s schedules."""
    return list({card.capability: card for card in CARDS.values() if runs_on(arch, card.capability)}.values())


def chosen(some_specs, cards, arch):
    return list(dict.fromkeys(k for spec in some_specs for card in cards for k in kinds.kernels_for(spec, card, arch)))


def one_of_each(kernels, key):
    firsts = {}
    for kernel in kernels:
        firsts.setdefault(key(kernel), kernel)
    return list(firsts.values())


def side(kernel):
    """The backward pass has one definition that holds keys, one that holds queries, and one for the mask."""
    gradients = getattr(kernel.spec, "gradients", None)
    return gradients if gradients in ("q", "mask") else None


def shape_of_code(kernel):
    """What kernels have in common if they differ only in their sizes."""
    config = vars(kernel.config)
    flags = tuple(name for name, value in config.items() if value is True)
    ways = (
        config.get("slices", 1) > 1,
        config.get("warp_cols", 1) > 1,
        config.get("stages") == 1,
        "chunk" in config and config["chunk"] > 0,
    )
    return kernel.arch, kernel.spec.operator, side(kernel), flags, ways


def is_twin(kernel):
    """Whether it differs from an sm_80 kernel only by its early start."""
    return kernel.arch != "sm_80" and not is_specialized(kernel)


def kind(kernel):
    """One kernel of each is enough for the usual run."""
    return (kernel.arch, kernel.spec.operator) if is_twin(kernel) else shape_of_code(kernel)


@cache
def every_kernel():
    plain = specs()
    return [kernel for arch in ARCHS for kernel in chosen(plain, cards_for(arch), arch)]


def is_launched(kernel):
    """Some heads take two kernels for their three gradients, in place of the one that their spec would have."""
    return getattr(kernel.spec, "gradients", None) != "qkv" or passes(kernel.spec, kernel.arch) == ("qkv",)


def every_config():
    """Each config that some card can get, with the plainest spec that gets it."""
    launched = filter(is_launched, every_kernel())
    return one_of_each(
        launched, lambda k: (k.arch, k.spec.operator, side(k), getattr(k.spec, "scaling", None), k.config)
    )


def name(kernel):
    """For a test's id."""
    values = {**kernel.spec.changed(), **kernel.config.changed()}
    words = (key if value is True else value if key == "dtype" else f"{key}={value}" for key, value in values.items())
    return "-".join([kernel.arch, kernel.spec.operator, *words])


def parameters(kernels, usual):
    """Those that are not `usual` run only under `-m exhaustive`."""
    usual = set(usual)
    marks = {True: (), False: pytest.mark.exhaustive}
    return [pytest.param(kernel, id=name(kernel), marks=marks[kernel in usual]) for kernel in kernels]
