"""For any kernel, a call that runs it on ragged shapes, for more steps than it has stages, against float64."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from unittest.mock import patch

import torch

import tir_kernels as tk
from tests.ops.caches import assert_decode, cache
from tests.ops.inputs import BF16, F16, F32, qkv, randn, seeded
from tests.ops.tolerance import assert_matches, assert_one_tf32_pass, assert_quantized, assert_scaled
from tir_kernels import runtime
from tir_kernels.bench import reference
from tir_kernels.bench.cases import WeightFormat
from tir_kernels.bench.cases.scaled import scaled_operands
from tir_kernels.kinds.attention import Division
from tir_kernels.kinds.gemm import MANY_TILES
from tir_kernels.ops.attention import programs
from tir_kernels.ops.transpose import with_k_last
from tir_kernels.specs import BYTES, Kernel
from tir_kernels.specs.scaled import WIDENED

DTYPES = {"float16": F16, "bfloat16": BF16, "float32": F32}


@dataclass(frozen=True)
class Pinned(runtime.Target):
    """Gives one spec one kernel, whatever the sizes, and notes each of its launches."""

    inner: runtime.Target
    kernel: Kernel
    launches: list = field(default_factory=list, compare=False)

    def choose(self, spec, sizes):
        usual = self.inner.choose(spec, sizes)  # after a detour it has another spec
        return self.kernel if self.kernel.spec in (spec, usual.spec) else usual

    def load(self, kernel, spec):
        module = self.inner.load(kernel, spec)

        def launch(*arguments):
            self.launches.append(kernel)
            return module.function(*arguments)

        return module._replace(function=launch)


def assert_kernel_is_right(kernel, device):
    inner = runtime.target_of(device)
    target = Pinned(inner.card, inner.arch, inner, kernel)
    with runtime.using(target, device.type):
        PROBLEMS[kernel.spec.operator](kernel.spec, kernel.config, device)
    assert kernel in target.launches


def depth(config):
    """The last step is short, and a split product has parts to share."""
    return max(config.depth * config.slices * (config.stages + 1), 1024 * config.split)


def gemm(spec, config, device):
    odd = spec.a_alignment // BYTES[spec.dtype]  # the rows have just the spec's alignment
    m, n, k = config.rows + (8 if spec.a_transposed else 5), config.cols + 24, depth(config) + odd
    a, b = randn(device, m, k, dtype=DTYPES[spec.dtype]), randn(device, n, k, dtype=DTYPES[spec.dtype])
    a, b = (x.T.contiguous().T if turned else x for x, turned in ((a, spec.a_transposed), (b, spec.b_transposed)))
    if spec.tf32:
        assert_one_tf32_pass(a, b.T)
    else:
        assert_matches(tk.matmul, torch.matmul, a, b.T)


def scaled(spec, config, device):
    """Operands that are converted beforehand belong to large products only."""
    m, n = (MANY_TILES, MANY_TILES) if spec.a_dtype == WIDENED else (config.rows, config.cols)
    operands = scaled_operands(m + 5, n + 11, depth(config) + 24, spec.scaling, device)
    assert_scaled(*operands, out_dtype=DTYPES[spec.dtype])


def transpose(spec, config, device):
    """In batches, of which some repeat."""
    dtype, K = getattr(torch, spec.dtype), config.cols + 5
    x = torch.randint(1, 256, (2, 1, K, config.rows + 16), device=device).to(dtype).expand(2, 3, -1, -1).mT
    copy = with_k_last(x, dtype)
    assert copy.stride(-1) == 1 and torch.equal(copy[..., :K], x) and not copy[..., K:].any()


def sum_parts(spec, config, device):
    a, b = (randn(device, rows, 9224, dtype=DTYPES[spec.dtype]) for rows in (37, 43))
    assert_matches(tk.linear, reference.linear, a, b)


def quantized(spec, device, m, n, k, grad=False):
    form = WeightFormat(spec.bits, spec.group_size, spec.zero_points, DTYPES[spec.dtype], spec.format)
    assert_quantized(form, form.draw(n, k, device), randn(device, m, k, dtype=form.dtype, grad=grad))


def following_lists():
    """Makes a dense mask of any size skip its empty blocks."""
    return patch.multiple(programs, FEWEST_SHARERS=1, FEWEST_SCORES=1, SHORTEST=1)


def attention(spec, device, L, S, gradients=""):
    dtype = DTYPES[spec.dtype]
    inputs = qkv(device, L, S, spec.head_dim - 8, Dv=spec.value_dim - 8, Hkv=1, dtype=dtype, grad=False)
    wanted = {"mask": "", "qk": "qkv"}.get(gradients, gradients)  # "qk" is one of two kernels for all three
    q, k, v = (x.requires_grad_(name in wanted) for name, x in zip("qkv", inputs, strict=True))
    options = {"causal": "bottom_right", "softcap": 3.0 if spec.softcap else None}
    if spec.mask:
        mask = randn(device, L, S, dtype=DTYPES.get(spec.mask, F16), grad=gradients == "mask")
        options["mask"] = mask > -1 if spec.mask == "bool" else mask
    ours, formula = partial(tk.attention, return_lse=True), reference.attention
    if spec.dropout:  # a draw depends only on the seed and the position, so any kernel can show which were kept
        identity = torch.eye(S, dtype=F16, device=device)[None, None]
        keep = seeded(tk.attention)(identity.new_zeros(1, 2, L, 8), identity[..., :8], identity, dropout_p=0.5) != 0
        ours, formula = seeded(partial(ours, dropout_p=0.5)), partial(formula, dropout=2 * keep)
    with following_lists() if spec.is_sparse else nullcontext():
        assert_matches(ours, formula, q, k, v, **options)


def forward(spec, config, device):
    attention(
        spec, device, config.rows + 5, max(config.cols * (config.stages + 1), 2 * config.rows, 256 * config.split) + 11
    )


def backward(spec, config, device):
    length = max(config.rows, config.cols * config.stages)
    attention(spec, device, length + 5, length + 27, spec.gradients)


def around_backward(spec, config, device):
    assert_matches(partial(tk.attention, return_lse=True), reference.attention, *qkv(device, 70, 21, 56))


def merge(spec, config, device):
    """Each 256 keys are a part."""
    inputs = qkv(device, 3, 256 * config.parts + 11, 56, H=1, dtype=DTYPES[spec.dtype], grad=False)
    assert_matches(partial(tk.attention, return_lse=True), reference.attention, *inputs)


def divide_keys(spec, config, device):
    """Unpatched, a cache this small would be split evenly, with no such kernel."""
    with patch("tir_kernels.kinds.attention.division", return_value=Division(True, 10)):
        assert_decode(*cache(device, [1100, 0, 65, 300]))


def block_lists(spec, config, device):
    """A dense mask's blocks are classified and sorted. The keys of an empty block are never read."""
    i, j = torch.arange(140, device=device)[:, None], torch.arange(300, device=device)
    mask = (j < 128) | ((j >= 256) & ((i + j) % 3 > 0))
    q, k, v = qkv(device, 140, 300, H=1, grad=False)
    with following_lists():
        assert_matches(
            lambda q, k, v: tk.attention(q, k, v.index_fill(2, j[128:256], torch.nan), mask=mask, return_lse=True),
            partial(reference.attention, mask=mask),
            *(q, k, v),
        )


PROBLEMS = {
    "gemm": gemm,
    "scaled_matmul": scaled,
    "transpose": transpose,
    "sum_parts": sum_parts,
    "quantized_matmul": lambda spec, c, device: quantized(spec, device, c.rows + 3, c.cols + 11, depth(c) + 40),
    "dequantize": lambda spec, c, device: quantized(spec, device, 8, c.rows + 8, c.cols + 40, grad=True),
    "attention": forward,
    "attention_backward": backward,
    "row_statistics": around_backward,
    "query_gradient": around_backward,
    "merge": merge,
    "divide_keys": divide_keys,
    "classify_mask": block_lists,
    "sort_blocks": block_lists,
}
